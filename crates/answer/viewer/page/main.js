// Connects the controls, and follows the trace while it is loading or live.

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const searchBox = /** @type {HTMLInputElement} */ (byId("search"));

function switchTheme() {
  const isDark = view.theme ? view.theme === "dark" : prefersDark.matches;
  update({ theme: isDark ? "light" : "dark" });
}

function render() {
  if (document.documentElement.dataset.theme !== `${view.theme}`) colours.clear();
  document.documentElement.dataset.theme = `${view.theme}`;
  for (const key of /** @type {const} */ (["tab", "weight"])) {
    for (const button of byId(key).querySelectorAll("button")) button.ariaPressed = `${button.value === view[key]}`;
  }
  byId("inverted").ariaPressed = `${view.inverted}`;
  if (searchBox.value !== view.search) searchBox.value = view.search;
  if (summary.revision < 0) return;
  renderTimeline();
  renderProfile();
  renderInspector();
}

async function followSummary() {
  try {
    summary = await ask("summary", {});
  } catch (error) {
    byId("progress").textContent = /** @type {Error} */ (error).message;
    return;
  }
  document.title = `${summary.title} · stackloom`;
  byId("title").textContent = summary.title;
  byId("facts").textContent = summary.facts.join(" · ");
  byId("progress").textContent = { loading: "loading…", live: "● live", done: "" }[summary.progress];
  render();
  if (summary.progress !== "done") setTimeout(followSummary, summary.progress === "live" ? 500 : 250);
}

for (const key of ["tab", "weight"]) {
  for (const button of byId(key).querySelectorAll("button")) button.addEventListener("click", () => update({ [key]: button.value }));
}
byId("inverted").addEventListener("click", () => update({ inverted: !view.inverted, focus: [] }));
byId("clear").addEventListener("click", clearSelection);
byId("theme").addEventListener("click", switchTheme);
searchBox.addEventListener("input", () => update({ search: searchBox.value }));
addEventListener("keydown", onKey);
addEventListener("hashchange", () => update(viewInAddress()));
prefersDark.addEventListener("change", () => {
  colours.clear();
  render();
});
new ResizeObserver(() => requestAnimationFrame(render)).observe(byId("profile"));
listenToTimeline();
listenToFlame();
followSummary();
