// The flame graph and the function table of the selection.

const BOX_HEIGHT = 19;
const TABLE_ROWS = 300;

/** @typedef {{ cost: FunctionCost, left: number, total: number, depth: number, parent: Box | null }} Box */

/** @type {Box[]} */
let boxes = [];
const profile = new Follower("profile", () => {
  layOutBoxes();
  drawProfile();
});
const search = new Follower("search", drawProfile);

function layOutBoxes() {
  const { functions = [], boxes: given = [] } = profile.answer ?? {};
  /** @type {Box[]} */
  const path = [];
  const nextLeft = [0];
  boxes = given.map(([depth, index, total]) => {
    const left = nextLeft[depth];
    nextLeft.splice(depth, Infinity, left + total, left);
    return (path[depth] = { cost: functions[index], left, total, depth, parent: path[depth - 1] ?? null });
  });
}

/** The part of the graph that fills its width. */
function focusedPart() {
  /** @type {Box | null} */
  let focus = null;
  for (const id of view.focus) focus = boxes.find((box) => box.parent === focus && box.cost.id === id) ?? focus;
  return focus ?? { left: 0, total: profile.answer?.total ?? 1, depth: -1 };
}

/** @param {NamedFunction} named */
function isFound({ name, place }) {
  return view.search !== "" && `${name} ${place}`.toLowerCase().includes(view.search.toLowerCase());
}

/** A saved page has nobody to ask, and may lack narrow boxes. It does know each function's total. */
function foundText() {
  const { total = 0, functions = [], is_whole = true } = profile.answer ?? {};
  if (!isSaved) return search.answer ? `${percent(search.answer.found, total)} matches` : "";
  let [drawn, end] = [0, 0];
  for (const box of boxes) {
    // A match inside another is counted already.
    if (box.left >= end && isFound(box.cost)) [drawn, end] = [drawn + box.total, box.left + box.total];
  }
  const matches = functions.filter(isFound);
  const found = matches.reduce((most, cost) => Math.max(most, cost.total), drawn);
  return `${is_whole || matches.length === 1 ? "" : "at least "}${percent(found, total)} matches`;
}

let profileKey = "";

function renderProfile() {
  profile.want({ selected: selected(), inverted: view.inverted });
  search.want(view.search && !isSaved ? { selected: selected(), text: view.search } : null);
  const { clientWidth, clientHeight } = byId("profile");
  const key = canonical([{ ...view, zoom: null }, clientWidth, clientHeight, colour("page")]);
  if (key !== profileKey) drawProfile();
  profileKey = key;
}

function drawProfile() {
  const { total = 0, unit = "ns" } = profile.answer ?? {};
  const threads = view.tracks.map((id) => summary.tracks.find((track) => track.id === id)?.name).join(", ");
  const [from, to] = view.range ?? [0, 0];
  const when = view.range ? `${duration(to - from)} from ${moment(from, (to - from) / 100)}` : "the whole trace";
  const what = unit === "samples" ? "samples" : { cpu: "on the CPU", "off-cpu": "off the CPU", wall: "of wall time" }[view.weight];
  byId("selected").textContent = `${profile.answer ? `${amount(total, unit)} ${what} · ` : ""}${threads || "all threads"} · ${when}`;
  byId("clear").hidden = !view.range && !threads;

  byId("found").textContent = view.search && foundText();

  const nothing = view.weight === "off-cpu" ? "No waits were recorded in this selection." : "No samples fall in this selection.";
  byId("empty").textContent = profile.error || (profile.answer ? nothing : "");
  byId("empty").hidden = total > 0;
  byId("flame").hidden = total === 0 || view.tab !== "flame";
  byId("functions").hidden = total === 0 || view.tab !== "functions";
  if (view.tab === "flame") drawFlame();
  else drawFunctions();
}

function drawFlame() {
  const { clientWidth: width, clientHeight: height } = byId("flame");
  const focus = focusedPart();
  const scale = width / focus.total;
  const shown = boxes.filter(({ left, total }) => left < focus.left + focus.total && left + total > focus.left && total * scale > 0.3);
  byId("flame-height").style.height = `${shown.reduce((deepest, box) => Math.max(deepest, box.depth + 2), 1) * BOX_HEIGHT}px`;
  const [pen, scrolled] = [freshCanvas("boxes", width, height), byId("flame").scrollTop];
  drawBox(pen, 0, -scrolled, width, BOX_HEIGHT - 1, "blocked", view.focus.length ? "all (click to zoom out)" : "all");
  for (const { cost, left, total, depth } of shown) {
    const [x, y] = [Math.max(0, (left - focus.left) * scale), (depth + 1) * BOX_HEIGHT - scrolled];
    if (y < -BOX_HEIGHT || y > height) continue;
    const size = Math.min(width, total * scale);
    pen.globalAlpha = depth < focus.depth ? 0.55 : 1;
    drawBox(pen, x, y, size, BOX_HEIGHT - 1, isFound(cost) ? "found" : cost.kind, cost.name, cost.kind);
    if (cost.id === view.function) {
      pen.strokeStyle = colour("ink");
      pen.stroke();
    }
  }
}

/** @param {MouseEvent} event */
function boxUnder({ offsetX, offsetY }) {
  const focus = focusedPart();
  const depth = Math.floor((offsetY + byId("flame").scrollTop) / BOX_HEIGHT) - 1;
  const at = focus.left + (offsetX / byId("flame").clientWidth) * focus.total;
  return boxes.find((box) => box.depth === depth && box.left <= at && at < box.left + box.total) ?? null;
}

function listenToFlame() {
  byId("flame").addEventListener("scroll", drawFlame);
  byId("boxes").addEventListener("mouseleave", (event) => showTip(event));
  byId("boxes").addEventListener("mousemove", (event) => {
    const box = boxUnder(event);
    if (!box || !profile.answer) return showTip(event);
    const { total, unit } = profile.answer;
    const { name, kind, place } = box.cost;
    showTip(event, name, `${kind} ${place}`, `${amount(box.total, unit)}, ${percent(box.total, total)}`);
  });
  byId("boxes").addEventListener("click", (event) => {
    const focus = [];
    for (let box = boxUnder(event); box; box = box.parent) focus.push(box.cost.id);
    update({ function: focus[0] ?? null, focus: focus.reverse() });
  });
}

function drawFunctions() {
  const { total = 0, unit = "ns" } = profile.answer ?? {};
  const { functions = [], function_count = 0 } = (view.search && search.answer) || profile.answer || {};
  const { sort, reversed } = view;
  const isText = sort === "name" || sort === "place";
  const listed = functions.filter((cost) => !view.search || isFound(cost));
  listed.sort((a, b) => (reversed ? -1 : 1) * (isText ? a[sort].localeCompare(b[sort]) : b[sort] - a[sort]) || b.total - a.total);

  /** @type {(tag: string, key: View["sort"], title: string) => HTMLElement} */
  const heading = (tag, key, title) => {
    const arrow = key !== sort ? "" : isText === reversed ? " ▾" : " ▴";
    return make(tag, clickable("button", () => update({ sort: key, reversed: key === sort && !reversed }), title + arrow));
  };
  const headings = [heading("th.cost", "own", "Self"), heading("th.cost", "total", "Total"), heading("th", "name", "Function"), heading("th.cost", "place", "Where")];
  const lines = listed.slice(0, TABLE_ROWS).map((cost) => {
    const costs = [cost.own, cost.total].map((part) => make("td", share(part, total, unit)));
    const line = make("tr", ...costs, make("td", functionButton(cost, false)), make("td.cost.clip.faint", cost.place));
    line.ariaSelected = `${cost.id === view.function}`;
    return line;
  });
  byId("functions").replaceChildren(make("table", make("thead", make("tr", ...headings)), make("tbody", ...lines)));
  const left = (view.search && !search.answer ? listed.length : function_count) - lines.length;
  if (left > 0) byId("functions").append(make("p.faint", `\u2003… and ${left.toLocaleString("en")} more; search to see them.`));
  if (lines.length === 0) byId("functions").replaceChildren(make("p.faint", `\u2003No function or file matches “${view.search}”.`));
}
