// The flame graph and the function table of the selection.

const BOX_HEIGHT = 19;
const TABLE_ROWS = 300;
const WEIGHT_WORDS = {
  cpu: "on the CPU",
  "off-cpu": "off the CPU",
  wall: "of wall time",
  live: "allocated and still alive",
  peak: "on the heap at its peak",
  allocated: "allocated",
  touched: "touched first",
  copied: "copied on write",
};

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

/** As the Rust side searches. @param {{ name: string, place: string, file?: string }} named */
function matchesSearch({ name, place, file = "" }) {
  const wanted = view.search.toLowerCase();
  // Every path of a library has “python” in it, so folders count only if the search has one.
  const path = /[/\\]/.test(wanted) ? file : file.replace(/.*[/\\]/, "");
  return `${name} ${place} ${path}`.toLowerCase().includes(wanted);
}

/** @param {NamedFunction} named */
const isFound = (named) => view.search !== "" && matchesSearch(named);

const showsProfile = () => view.tab === "flame" || view.tab === "functions";

/** A saved page has nobody to ask, and may lack narrow boxes. It does know each function's total. */
function foundText() {
  const { total = 0, functions = [], is_whole = true } = profile.answer ?? {};
  if (search.answer?.function_count === 0 || (isSaved && !functions.some(isFound))) return "no match";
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
  changes.want(view.tab === "changes" ? {} : null);
  const { clientWidth, clientHeight } = byId("profile");
  const key = canonical([{ ...view, zoom: null, scroll: null }, view.tab === "ranges" && summary.slowest, clientWidth, clientHeight, colour("page")]);
  if (key !== profileKey) drawProfile();
  profileKey = key;
}

function drawProfile() {
  const { total = 0, unit = "ns" } = profile.answer ?? {};
  const threads = view.tracks.map((id) => summary.tracks.find((track) => track.id === id)?.name).join(", ");
  const [from, to] = view.range ?? [0, 0];
  const when = view.range ? ` · ${duration(to - from)} from ${moment(from, (to - from) / 100)}` : summary.filter ? "" : " · the whole trace";
  const what = unit === "samples" ? "samples" : WEIGHT_WORDS[view.weight];
  byId("selected").textContent = `${profile.answer ? `${amount(total, unit)} ${what} · ` : ""}${threads || (summary.filter ? `only ${summary.filter}` : "all threads")}${when}`;
  byId("clear").hidden = !view.range && !threads;

  byId("found").textContent = view.search && foundText();

  const nothing = view.weight === "off-cpu" ? "No waits were recorded in this selection." : "No samples fall in this selection.";
  byId("empty").textContent = profile.error || (profile.answer ? nothing : "");
  byId("empty").hidden = total > 0 || !showsProfile();
  byId("flame").hidden = total === 0 || view.tab !== "flame";
  byId("functions").hidden = total === 0 || view.tab !== "functions";
  byId("ranges").hidden = view.tab !== "ranges";
  byId("changes").hidden = view.tab !== "changes";
  ({ flame: drawFlame, functions: drawFunctions, ranges: drawRangeGroups, changes: drawChanges })[view.tab]();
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
  const listed = functions.filter(matchesSearch);
  listed.sort((a, b) => (reversed ? -1 : 1) * (isText ? a[sort].localeCompare(b[sort]) : b[sort] - a[sort]) || b.total - a.total);

  /** @type {(tag: string, key: View["sort"], title: string) => HTMLElement} */
  const heading = (tag, key, title) => {
    return sortHeading(tag, title, key === sort ? isText === reversed : null, () => update({ sort: key, reversed: key === sort && !reversed }));
  };
  const headings = [heading("th.cost", "own", "Self"), heading("th.cost", "total", "Total"), heading("th", "name", "Function"), heading("th.cost", "place", "Where")];
  const lines = listed.slice(0, TABLE_ROWS).map((cost) => {
    const costs = [cost.own, cost.total].map((part) => make("td", share(part, total, unit)));
    const line = make("tr", ...costs, make("td", functionButton(cost, false)), make("td.cost.clip.faint", cost.place));
    line.ariaSelected = `${cost.id === view.function}`;
    return line;
  });
  const table = make("table", make("thead", make("tr", ...headings)), make("tbody", ...lines));
  const left = (view.search && !search.answer ? listed.length : function_count) - lines.length;
  redraw(byId("functions"), lines.length ? [table, ...andMore(left)] : [make("p.faint", `No function or file matches “${view.search}”.`)]);
}
