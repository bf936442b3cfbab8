// The mouse and the keyboard on the timeline.

const SHORTEST_ZOOM = 100;

/** @type {(from: number, length: number) => void} */
function zoomTo(from, length) {
  length = Math.max(SHORTEST_ZOOM, Math.round(length));
  if (length >= summary.end - summary.start) return update({ zoom: null });
  from = Math.round(clamp(from, summary.start, summary.end - length));
  update({ zoom: [from, from + length] });
}

/** Scales the view around a column. @type {(factor: number, x: number) => void} */
function zoomBy(factor, x) {
  const [from, to] = shownRange();
  const length = Math.max(SHORTEST_ZOOM, (to - from) * factor);
  zoomTo(timeAt(x) - (length * x) / plotWidth(), length);
}

/** @param {number} pixels */
function panBy(pixels) {
  const [from, to] = shownRange();
  zoomTo(timeAt(pixels), to - from);
}

/** @param {Interval} interval */
const zoomAround = ([from, to]) => zoomTo(from - (to - from) * 0.15, (to - from) * 1.3);

/** Selects a span. One that a thread's time can be accounted for also selects its range. @type {(place: Place, reveal?: boolean) => Promise<void>} */
async function chooseSpan(place, reveal = false) {
  const found = await ask("span", place).catch(() => null);
  update({ span: place, function: null });
  if (!found || found.owner === null || found.end <= found.start) return;
  update({ range: [found.start, found.end], tracks: [found.owner], focus: [] });
  if (!reveal) return;
  zoomAround([found.start, found.end]);
  rows.find((row) => !row.isProcess && row.track.id === place.track)?.button.scrollIntoView({ block: "nearest" });
}

const clearSelection = () => update({ range: null, tracks: [], span: null, function: null, focus: [] });

/** The run under the pointer, or one within a few pixels. @param {MouseEvent} event */
function runUnder({ offsetX, offsetY }) {
  for (const row of visibleRows().filter((row) => !row.isProcess)) {
    const lane = lanesOf(row).find(({ top, height }) => top <= offsetY && offsetY <= top + height);
    if (!lane) continue;
    for (const reach of [0, 3]) {
      const [from, to] = [timeAt(offsetX - reach), timeAt(offsetX + reach)];
      const run = runsOf(row.track, lane.name).find(([start, end]) => start <= to && end >= from);
      if (run) return { run, place: { track: row.track.id, lane: lane.name, start: run[0] } };
    }
  }
  return null;
}

/** @param {MouseEvent} event */
function describeUnder(event) {
  const found = runUnder(event);
  const time = timeAt(event.offsetX);
  const gap = summary.gaps.some(([from, to]) => from <= time && time <= to) ? ["Events were lost about here."] : [];
  if (!found) return showTip(event, ...gap);
  const [start, end, kind, ...rest] = found.run;
  if (kind >= 0) {
    const label = timeline.answer?.labels[rest[0]] ?? "";
    return showTip(event, label, `${duration(end - start)}, from ${moment(start, (end - start) / 100)}`, ...gap);
  }
  const classes = CLASSES[found.place.lane[0]];
  const shares = rest.flatMap((percent, index) => (percent ? [`${percent}% ${classes[index].replace("-", " ")}`] : []));
  showTip(event, shares.join(", "), "Too many to show apart: click to zoom in.", ...gap);
}

/**
 * Follows a drag that starts on an element. A press that hardly moves is no drag.
 * @type {(id: string, moved: (event: PointerEvent, first: PointerEvent, previous: PointerEvent) => void,
 *   ended?: (event: PointerEvent, hasMoved: boolean) => void) => void}
 */
function onDrag(id, moved, ended) {
  const element = byId(id);
  element.addEventListener("pointerdown", (first) => {
    if (first.button > 1) return;
    let previous = first;
    const listening = new AbortController();
    element.setPointerCapture(first.pointerId);
    element.addEventListener("pointermove", (event) => {
      if (previous === first && Math.hypot(event.x - first.x, event.y - first.y) < 4) return;
      moved(event, first, previous);
      previous = event;
    }, listening);
    element.addEventListener("pointerup", (event) => ended?.(event, previous !== first), listening);
    element.addEventListener("lostpointercapture", () => listening.abort(), listening);
  });
}

/** Where the keys zoom to. @type {number | null} */
let pointerX = null;

function listenToTimeline() {
  onDrag("ruler", (event, _, previous) => panBy(previous.x - event.x));
  onDrag("splitter", (event) => {
    isSizedByUser = true;
    byId("timeline").style.height = `${event.y - byId("timeline").offsetTop}px`;
  });
  onDrag(
    "lanes",
    (event, first, previous) => {
      if (first.shiftKey || first.button === 1) return panBy(previous.x - event.x);
      const ends = [event.offsetX, event.offsetX + first.x - event.x].map((x) => timeAt(clamp(x, 0, plotWidth())));
      dragged = [Math.min(...ends), Math.max(...ends)];
      drawTimeline();
    },
    (event, hasMoved) => {
      const [range, found] = [dragged, runUnder(event)];
      dragged = null;
      if (range) update({ range: range[0] < range[1] ? range : null, span: null, focus: [] });
      else if (hasMoved) return;
      else if (!found) clearSelection();
      else if (found.run[2] < 0) zoomBy(0.1, event.offsetX);
      else chooseSpan(found.place);
    },
  );
  for (const canvas of [byId("ruler"), byId("lanes")]) {
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) panBy(event.deltaX || event.deltaY);
      else zoomBy(Math.exp(clamp(event.deltaY * (event.ctrlKey ? 0.01 : 0.003), -1, 1)), event.offsetX);
    });
  }
  byId("lanes").addEventListener("mousemove", (event) => {
    pointerX = event.offsetX;
    if (dragged) showTip(event, duration(dragged[1] - dragged[0]));
    else describeUnder(event);
  });
  byId("lanes").addEventListener("mouseleave", (event) => {
    pointerX = null;
    showTip(event);
  });
  byId("scroller").addEventListener("scroll", renderTimeline);
}

/** @type {[keys: string[], action: () => void][]} */
const KEYS = [
  [["w", "+", "="], () => zoomBy(0.7, pointerX ?? plotWidth() / 2)],
  [["s", "-"], () => zoomBy(1 / 0.7, pointerX ?? plotWidth() / 2)],
  [["a", "arrowleft"], () => panBy(-plotWidth() / 8)],
  [["d", "arrowright"], () => panBy(plotWidth() / 8)],
  [["f"], () => zoomAround(span.answer ? [span.answer.start, span.answer.end] : (view.range ?? [0, summary.end]))],
  [["0"], () => update({ zoom: null })],
  [["escape"], clearSelection],
  [["/"], () => byId("search").focus()],
  [["t"], switchTheme],
];

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target instanceof HTMLInputElement) {
    if (event.key === "Escape" || event.key === "Enter") event.target.blur();
    return;
  }
  const entry = KEYS.find(([keys]) => keys.includes(event.key.toLowerCase()));
  if (entry) event.preventDefault();
  entry?.[1]();
}
