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
  const [, , rangesTab, changesTab] = byId("tab").querySelectorAll("button");
  const [, , , ...memoryWeights] = byId("weight").querySelectorAll("button");
  for (const button of memoryWeights) button.hidden = !summary.memory_weights.includes(button.value);
  rangesTab.hidden = summary.slowest.length === 0;
  rangesTab.textContent = summary.slowest[0]?.heading === "Requests" ? "Requests" : "Ranges";
  changesTab.hidden = summary.compared_with === null;
  byId("weight").hidden = byId("inverted").hidden = byId("selection").hidden = !showsProfile();
  byId("inverted").ariaPressed = `${view.inverted}`;
  if (searchBox.value !== view.search) searchBox.value = view.search;
  if (summary.revision < 0) return;
  renderTimeline();
  renderProfile();
  renderInspector();
  restoreScroll();
}

const RETRY_MS = 500;
const REFRESH_MS = { loading: 250, live: 500 };
let summaryTimer = 0;

/** @param {number} delay */
function followSummaryIn(delay) {
  clearTimeout(summaryTimer);
  summaryTimer = setTimeout(followSummary, delay);
}

function loseConnection() {
  isDisconnected = true;
  byId("progress").textContent = DISCONNECTED;
  followSummaryIn(RETRY_MS);
}

async function followSummary() {
  let wasFollowing;
  try {
    const latest = await ask("summary", {});
    wasFollowing = isFollowing();
    summary = latest;
  } catch (error) {
    byId("progress").textContent = /** @type {Error} */ (error).message;
    if (isDisconnected) followSummaryIn(RETRY_MS);
    return;
  }
  if (isDisconnected) reconnections++;
  isDisconnected = false;
  if (wasFollowing && view.zoom) view.zoom = [summary.end - (view.zoom[1] - view.zoom[0]), summary.end];
  document.title = `${summary.title} · stackloom`;
  byId("title").textContent = summary.title;
  byId("filter").textContent = summary.filter && `only ${summary.filter}`;
  byId("facts").textContent = summary.facts.join(" · ");
  byId("progress").textContent = { loading: "loading…", live: "● live", done: summary.ending ?? "" }[summary.progress];
  render();
  if (summary.progress !== "done") followSummaryIn(REFRESH_MS[summary.progress]);
}

for (const key of ["tab", "weight"]) {
  for (const button of byId(key).querySelectorAll("button")) button.addEventListener("click", () => update({ [key]: button.value }));
}
byId("inverted").addEventListener("click", () => update({ inverted: !view.inverted, focus: [] }));
byId("clear").addEventListener("click", clearSelection);
byId("theme").addEventListener("click", switchTheme);
searchBox.addEventListener("input", () => update({ search: searchBox.value }));
addEventListener("keydown", onKey);
prefersDark.addEventListener("change", () => {
  colours.clear();
  render();
});
new ResizeObserver(() => requestAnimationFrame(render)).observe(byId("profile"));
listenToAddress();
listenToPointer();
listenToTimeline();
listenToCursor();
listenToFlame();
followSummary();
