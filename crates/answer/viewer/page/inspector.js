// The details of what is selected: a function, a wait, or a range and why it took so long.

const span = new Follower("span", () => {
  drawInspector();
  drawTimeline();
});
const why = new Follower("why", drawInspector);
const chosenFunction = new Follower("function", drawInspector);

function renderInspector() {
  const { range, tracks } = view;
  span.want(view.span);
  why.want(range && tracks.length === 1 ? { track: tracks[0], range, lane: view.span?.lane[0] ?? null } : null);
  ranges.want(view.group === null ? null : { key: view.group, order: view.order });
  chosenFunction.want(view.function === null ? null : { selected: selected(), id: view.function });
  drawInspector();
}

let inspectorKey = "";

function drawInspector() {
  const error = chosenFunction.error || span.error || why.error || ranges.error;
  const parts = [chosenFunction.answer, span.answer, why.answer, ranges.answer];
  const { notes, findings, slowest, memory, progress } = summary;
  // Drawing the same again would fold the tree and lose the scroll position.
  const key = JSON.stringify([error, parts, parts.some(Boolean) || [notes, findings, slowest, memory, progress, !view.range]]);
  if (key === inspectorKey) return;
  inspectorKey = key;
  redraw(byId("inspector"), details(error));
}

/** @param {string} error */
function details(error) {
  const failure = error ? [make("p.faint", error)] : [];
  if (chosenFunction.answer) return functionDetails(chosenFunction.answer);
  if (span.answer) {
    const explanation = span.answer.owner === null ? [] : why.answer ? whyDetails(why.answer) : failure;
    return [backButton({ span: null, range: null, tracks: [] }), ...spanDetails(span.answer), ...explanation];
  }
  if (span.error) return failure;
  if (why.answer) return [make("h2", `${duration(why.answer.nanos)} of ${why.answer.thread}'s time`), ...whyDetails(why.answer)];
  if (ranges.answer) return rangesDetails(ranges.answer);
  return error ? failure : overview();
}

/** Shows the function, the stretch of time or the lane that a finding is about. @param {Evidence} evidence */
function showEvidence(evidence) {
  const { function: id, range, track } = evidence;
  const weight = /** @type {View["weight"]} */ (evidence.weight);
  const tracks = range && track !== null ? [track] : [];
  update({ weight, range, tracks, function: range ? null : id, span: null, group: null, focus: [], tab: showsProfile() ? view.tab : "flame" });
  if (range) zoomAround(range);
  if (track !== null) revealTrack(track);
}

/** How many names of each heading the first page lists. */
const FIRST_GROUPS = 8;

/** The longest range of each name, under a heading for requests, for marks and so on. */
function groupOverview() {
  return [...new Set(summary.slowest.map((group) => group.heading))].flatMap((heading) => {
    const groups = summary.slowest.filter((group) => group.heading === heading);
    const lines = groups.slice(0, FIRST_GROUPS).map((group) => {
      const longest = clickable("button.function.clip", () => chooseSpan(group.place, true), ...groupLabel(group));
      const all = clickable("button.link", () => update({ group: group.key, tab: "ranges" }), `${count(group.count)}×`);
      longest.title = `Explain the longest “${group.name}”`;
      all.title = "List them";
      const cells = [make("td", keyed(`longest ${group.key}`, longest)), make("td.figure", keyed(`all ${group.key}`, all))];
      return make("tr", ...cells, make("td.figure", group.nanos ? duration(group.nanos) : "–"));
    });
    const more = clickable("button.link.faint", () => update({ tab: "ranges" }), `… and ${count(groups.length - lines.length)} more`);
    const headings = make("tr", make("th", heading), make("th.figure", "Count"), make("th.figure", "Longest"));
    return [make("table.apart", make("thead", headings), make("tbody", ...lines)), ...(groups.length > lines.length ? [keyed(heading, more)] : [])];
  });
}

function memoryOverview() {
  const lines = summary.memory.slice(0, FIRST_GROUPS).map(({ name, track, peak, last, limit }) => {
    const button = clickable("button.function.clip", () => revealTrack(track), name);
    return make("tr", make("td", keyed(`memory ${track}`, button)), ...[peak, last, limit].map((text) => make("td.figure", text)));
  });
  const headings = make("tr", make("th", "Resident memory"), ...["Peak", "Last", "Limit"].map((title) => make("th.figure", title)));
  return lines.length ? [make("table.apart", make("thead", headings), make("tbody", ...lines)), ...andMore(summary.memory.length - lines.length)] : [];
}

function overview() {
  const findings = summary.findings.map(({ text, evidence }, index) => {
    return keyed(`finding ${index}`, clickable("button.finding", () => showEvidence(evidence), make("b", `${index + 1}. `), text));
  });
  const help = [
    ["drag", "select a range; with one thread, see why it took so long"],
    ["click a name", "select a thread; Ctrl adds another"],
    ["click a span", "a wait and its waker, or why a mark or frame was slow"],
    ["wheel, W and S", "zoom; F fits the selection, 0 shows everything"],
    ["Shift-drag, A and D", "pan"],
    ["Tab to the lanes", "arrows move, Enter selects a span, Shift-arrow a range"],
    ["Esc", "clear the selection"],
  ];
  const heading = findings.length ? "Findings" : "Where did the time go?";
  return [
    make("h2", view.range ? "Select a thread to see why this range took so long" : heading),
    ...findings,
    ...summary.notes.map((note) => make("p.faint", note)),
    ...groupOverview(),
    ...memoryOverview(),
    make("h3", "Getting around"),
    make("dl.keys", ...help.flatMap(([keys, does]) => [make("dt", keys), make("dd", does)])),
  ];
}

/** @param {NamedFunction[]} stack */
function stackList(stack) {
  return make("div.stack", ...(stack.length ? stack.map((frame) => functionButton(frame)) : [make("p.faint", "No stack was recorded.")]));
}

/** @param {SpanAnswer} answer */
function spanDetails({ title, thread, start, nanos, facts, fields, stack, waker }) {
  const when = `${thread}, from ${moment(start, nanos / 100)}`;
  const heading = [make("h2", nanos ? `${title} · ${duration(nanos)}` : title), make("p.faint", [when, ...facts].join(" · "))];
  if (fields.length) heading.push(make("dl.fields", ...fields.flatMap(([name, value]) => [make("dt", name), make("dd", value)])));
  if (!stack) return heading;
  const columns = [make("div", make("h3.clip", `${thread} was in`), stackList(stack))];
  if (waker) {
    const link = clickable("button.link", () => revealTrack(waker.track), `${waker.thread} of ${waker.process}`);
    link.title = "Scroll to this thread";
    columns.push(make("div", make("h3.alarm", "woken by ", keyed("waker", link), " in"), stackList(waker.stack)));
  }
  return [...heading, make("div.pair", ...columns)];
}

/** @param {WhyAnswer} answer */
function whyDetails({ nanos, typical, causes, parts, note }) {
  /** @param {WhyPart} part @returns {HTMLElement} */
  const branch = (part) => {
    const words = make("span.clip.state", part.what);
    if (part.function) words.append(" in ", make("code", part.function));
    words.append(make("span.faint", `\u2002${part.thread}`));
    words.title = words.textContent ?? "";
    const state = part.what.startsWith("GIL") ? "gil-wait" : (part.state ?? "rest");
    const line = make("details", make(`summary.${state}`, words, share(part.nanos, nanos, "ns")));
    const stack = () => make("div.stack.faint", ...part.stack.toReversed().map((frame) => make("code.clip", frame)));
    line.addEventListener("toggle", () => line.append(stack()), { once: true });
    return make("div.part", line, ...part.parts.map(branch));
  };
  return [
    make("h3", typical === null ? "What it came down to" : `What it did beyond a typical frame of ${duration(typical)}`),
    ...causes.map(([sentence, part]) => make("p.cause", make("b", percent(part, nanos)), make("span", sentence))),
    make("h3", "All of its time. Under a wait: what others did meanwhile"),
    ...parts.map(branch),
    make("p.faint", note ?? ""),
  ];
}

/** @param {FunctionAnswer} answer */
function functionDetails(answer) {
  const { name, kind, place, own, total, whole, unit } = answer;
  /** @type {(title: string, costs: FunctionCost[], more: number) => HTMLElement[]} */
  const list = (title, costs, more) => {
    const listed = costs.map((cost) => make("tr", make("td", functionButton(cost)), make("td.cost", share(cost.total, total, unit))));
    return listed.length ? [make("h3", title), make("table", make("tbody", ...listed)), ...andMore(more)] : [];
  };
  /** @param {FileLines} file */
  const source = ({ file, lines, caveat }) => {
    const rows = lines.map(({ line, total: part, text }, index) => {
      const cells = [make("td.line", `${line}`), make("td.code", text ?? ""), make("td.cost", part ? share(part, total, unit) : "")];
      return make(index > 0 && lines[index - 1].line + 1 < line ? "tr.apart" : "tr", ...cells);
    });
    return [make("h3", `Lines of ${file}`), make("p.faint", caveat ?? ""), make("table.source", make("tbody", ...rows))];
  };
  return [
    backButton({ function: null }),
    make("h2", name),
    make("p.faint", `${kind} ${place} · total ${amount(total, unit)} (${percent(total, whole)}) · self ${amount(own, unit)} (${percent(own, whole)})`),
    ...list("Callers", answer.callers, answer.more_callers),
    ...list("Callees", answer.callees, answer.more_callees),
    ...answer.files.flatMap(source),
  ];
}
