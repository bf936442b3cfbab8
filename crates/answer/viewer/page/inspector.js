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
  why.want(range && tracks.length === 1 ? { track: tracks[0], range } : null);
  chosenFunction.want(view.function === null ? null : { selected: selected(), id: view.function });
  drawInspector();
}

let inspectorKey = "";

function drawInspector() {
  const error = chosenFunction.error || span.error || why.error;
  const parts = [chosenFunction.answer, span.answer, why.answer];
  // Drawing the same again would fold the tree and lose the scroll position.
  const key = JSON.stringify([error, parts, parts.some(Boolean) || [summary.notes, summary.slowest, !view.range]]);
  if (key === inspectorKey) return;
  inspectorKey = key;
  byId("inspector").replaceChildren(...details(error));
}

/** @param {string} error */
function details(error) {
  if (chosenFunction.answer) return functionDetails(chosenFunction.answer);
  const failure = error ? [make("p.faint", error)] : [];
  if (span.answer) return [...spanDetails(span.answer), ...(span.answer.owner !== null && why.answer ? whyDetails(why.answer) : failure)];
  if (why.answer) return [make("h2", `${duration(why.answer.nanos)} of the thread's time`), ...whyDetails(why.answer)];
  return error ? failure : overview();
}

function overview() {
  const slowest = summary.slowest.map(({ name, count, nanos, place }) => {
    const button = clickable("button.function.clip", () => chooseSpan(place, true), name, make("span.faint", `${count.toLocaleString("en")}×`));
    return make("tr", make("td", button), make("td.cost", duration(nanos)));
  });
  const help = [
    ["drag", "select a range; with one thread, see why it took so long"],
    ["click a name", "select a thread; Ctrl adds another"],
    ["click a span", "a wait and its waker, or why a mark or frame was slow"],
    ["wheel, W and S", "zoom; F fits the selection, 0 shows everything"],
    ["Shift-drag, A and D", "pan"],
    ["Esc", "clear the selection"],
  ];
  return [
    make("h2", view.range ? "Select a thread to see why this range took so long" : "Where did the time go?"),
    ...summary.notes.map((note) => make("p.faint", note)),
    ...(slowest.length ? [make("h3", "The longest of each mark and swap chain"), make("table", make("tbody", ...slowest))] : []),
    make("h3", "Getting around"),
    make("dl.keys", ...help.flatMap(([keys, does]) => [make("dt", keys), make("dd", does)])),
  ];
}

/** @param {NamedFunction[]} stack */
function stackList(stack) {
  return make("div.stack", ...(stack.length ? stack.map((frame) => functionButton(frame)) : [make("p.faint", "No stack was recorded.")]));
}

/** @param {SpanAnswer} answer */
function spanDetails({ title, thread, start, end, owner, facts, stack, waker }) {
  const when = `${thread}, from ${moment(start, (end - start) / 100)}`;
  const heading = [make("h2", end > start ? `${title} · ${duration(end - start)}` : title), make("p.faint", [when, ...facts].join(" · "))];
  if (owner !== null && end > start) return heading;
  const columns = [make("div", make("h3.clip", `${thread} was in`), stackList(stack))];
  if (waker) columns.push(make("div", make("h3.clip.alarm", `woken by ${waker.thread} in`), stackList(waker.stack)));
  return [...heading, make("div.pair", ...columns)];
}

/** @param {WhyAnswer} answer */
function whyDetails({ nanos, causes, parts, note }) {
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
    make("h3", "What it came down to"),
    ...causes.map(([sentence, part]) => make("p.cause", make("b", percent(part, nanos)), make("span", sentence))),
    make("h3", "All of its time. Under a wait: what others did meanwhile"),
    ...parts.map(branch),
    make("p.faint", note ?? ""),
  ];
}

/** @param {number} count */
const andMore = (count) => (count > 0 ? [make("p.faint", `… and ${count.toLocaleString("en")} more`)] : []);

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
  const back = clickable("button", () => update({ function: null }), "Back");
  back.style.float = "right";
  return [
    back,
    make("h2", name),
    make("p.faint", `${kind} ${place} · total ${amount(total, unit)} (${percent(total, whole)}) · self ${amount(own, unit)} (${percent(own, whole)})`),
    ...list("Callers", answer.callers, answer.more_callers),
    ...list("Callees", answer.callees, answer.more_callees),
    ...answer.files.flatMap(source),
  ];
}
