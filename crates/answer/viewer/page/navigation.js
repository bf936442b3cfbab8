// The mouse and the keyboard on the timeline.

const SHORTEST_ZOOM = 100;
/** Zooming in this part of a live timeline's width keeps its newest edge in view. */
const NEWEST_PART = 0.2;

/** Whether the timeline moves on with a live trace. */
const isFollowing = () => summary.progress === "live" && shownRange()[1] >= summary.end;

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
  const keepsEdge = isFollowing() && x > plotWidth() * (1 - NEWEST_PART);
  zoomTo(keepsEdge ? summary.end : timeAt(x) - (length * x) / plotWidth(), length);
}

/** @param {number} pixels */
function panBy(pixels) {
  const [from, to] = shownRange();
  zoomTo(timeAt(pixels), to - from);
}

/** @param {Interval} interval */
const zoomAround = ([from, to]) => zoomTo(from - (to - from) * 0.15, (to - from) * 1.3);

/** Scrolls to a track, and first unfolds its process. @param {number} id */
function revealTrack(id) {
  const pid = summary.tracks.find((track) => track.id === id)?.pid;
  update({ collapsed: view.collapsed.filter((other) => other !== pid) });
  const row = rows.find((row) => !row.isProcess && row.track.id === id);
  const scroller = byId("scroller");
  if (row) scroller.scrollTop = Math.min(row.top, Math.max(scroller.scrollTop, row.top + row.height - scroller.clientHeight));
}

/** Selects a span. One that a thread's time can be accounted for also selects its range. @type {(place: SpanAddress, reveal?: boolean) => Promise<void>} */
async function chooseSpan(place, reveal = false) {
  const found = await ask("span", place).catch(() => null);
  /** @type {Partial<View>} */
  const change = { span: place, function: null };
  if (found && found.owner !== null && found.end > found.start) Object.assign(change, { range: [found.start, found.end], tracks: [found.owner], focus: [] });
  update(change);
  if (!found || !reveal) return;
  if (found.end > found.start) zoomAround([found.start, found.end]);
  else panBy(xOf(found.start) - plotWidth() / 2);
  revealTrack(place.track);
}

/** Many spans in one column are zoomed into. @type {(run: Run, place: SpanAddress, x: number) => void} */
function chooseRun(run, place, x) {
  if (run[2] < 0) zoomBy(0.1, x);
  else if (place.lane[0] !== "memory") chooseSpan(place);
}

const clearSelection = () => update({ range: null, tracks: [], span: null, function: null, group: null, focus: [] });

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
  showTip(event, ...(found ? describeRun(found.run, found.place.lane) : []), ...gap);
}

/** @type {(run: Run, lane: LaneName) => string[]} */
function describeRun([start, end, kind, ...rest], [laneKind]) {
  if (kind >= 0) return [timeline.answer?.labels[rest[0]] ?? "", `${duration(end - start)}, from ${moment(start, (end - start) / 100)}`];
  const shares = rest.flatMap((percent, index) => (percent ? [`${percent}% ${CLASSES[laneKind][index].replace("-", " ")}`] : []));
  return [shares.join(", "), "Too many to show apart: click to zoom in."];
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

/** @type {number | null} */
let pointerX = null;

/** Where the keys zoom to. */
function keyZoomX() {
  if (cursor?.run) return clamp(xOf(cursor.run[0]), 0, plotWidth());
  return pointerX ?? (isFollowing() ? plotWidth() : plotWidth() / 2);
}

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
      if (range) update({ range: range[0] < range[1] ? range : null, span: null, group: null, focus: [] });
      else if (hasMoved) return;
      else if (!found) clearSelection();
      else chooseRun(found.run, found.place, event.offsetX);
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
  [["w", "+", "="], () => zoomBy(0.7, keyZoomX())],
  [["s", "-"], () => zoomBy(1 / 0.7, keyZoomX())],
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
