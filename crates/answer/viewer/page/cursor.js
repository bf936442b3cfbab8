// The keyboard's place on the timeline: a lane, and a span in it.

/** `anchor` is where a range that Shift selects began. @type {{ track: number, lane: LaneName, run: Run | null, anchor: Run | null } | null} */
let cursor = null;

const trackRows = () => rows.filter((row) => !row.isProcess);

/** The runs of the cursor's lane that can be seen. */
function cursorRuns() {
  const row = trackRows().find(({ track }) => track.id === cursor?.track);
  const [from, to] = shownRange();
  return row && cursor ? runsOf(row.track, cursor.lane).filter(([start, end]) => end > from && start < to) : [];
}

/** @param {number} step */
function moveToLane(step) {
  const lanes = trackRows().flatMap((row) => row.track.lanes.map((lane) => ({ row, lane })));
  const index = lanes.findIndex(({ row, lane }) => row.track.id === cursor?.track && `${lane}` === `${cursor.lane}`);
  const next = lanes[index < 0 ? 0 : clamp(index + step, 0, lanes.length - 1)];
  if (!next) return;
  const time = cursor?.run?.[0];
  cursor = { track: next.row.track.id, lane: next.lane, run: null, anchor: null };
  if (time !== undefined) cursor.run = cursorRuns().find(([, end]) => end > time) ?? null;
  next.row.button.scrollIntoView({ block: "nearest" });
}

/** @type {(step: number, selects: boolean) => void} */
function moveToSpan(step, selects) {
  if (!cursor) return;
  const { run } = cursor;
  const runs = cursorRuns();
  const next = step > 0 ? runs.find(([start]) => !run || start > run[0]) : runs.findLast(([start]) => !run || start < run[0]);
  if (!next) return panBy((step * plotWidth()) / 2);
  cursor.run = next;
  cursor.anchor = selects ? (cursor.anchor ?? run ?? next) : null;
  if (!cursor.anchor) return;
  const { anchor, track } = cursor;
  const range = /** @type {Interval} */ ([Math.min(anchor[0], next[0]), Math.max(anchor[1], next[1])]);
  update({ range, tracks: cursor.lane[0] === "frames" || cursor.lane[0] === "memory" ? [] : [track], span: null, group: null, function: null, focus: [] });
}

function chooseAtCursor() {
  if (cursor?.run) chooseRun(cursor.run, { track: cursor.track, lane: cursor.lane, start: cursor.run[0] }, xOf(cursor.run[0]));
}

/** Tells a screen reader, and shows, where the cursor is. */
function announceCursor() {
  const row = trackRows().find(({ track }) => track.id === cursor?.track);
  const words = row && cursor ? [row.track.name, cursor.lane[0], ...(cursor.run ? describeRun(cursor.run, cursor.lane) : [])] : [];
  byId("cursor").textContent = words.join(" · ");
  drawTimeline();
}

/** @type {(pen: CanvasRenderingContext2D, x: (time: number) => number) => void} */
function drawCursor(pen, x) {
  const lane = cursor && document.activeElement === byId("lanes") && findLane(cursor.track, cursor.lane);
  if (!lane) return;
  const [left, right] = cursor?.run ? [x(cursor.run[0]), x(cursor.run[1])] : [1, plotWidth() - 1];
  Object.assign(pen, { strokeStyle: colour("accent"), lineWidth: 2 });
  pen.strokeRect(left - 1, lane.top - 1, Math.max(2, right - left + 2), lane.height + 2);
}

function listenToCursor() {
  const canvas = byId("lanes");
  /** @type {Record<string, (event: KeyboardEvent) => void>} */
  const actions = {
    ArrowUp: () => moveToLane(-1),
    ArrowDown: () => moveToLane(1),
    ArrowLeft: (event) => moveToSpan(-1, event.shiftKey),
    ArrowRight: (event) => moveToSpan(1, event.shiftKey),
    Enter: chooseAtCursor,
  };
  canvas.addEventListener("keydown", (event) => {
    // After a click, the arrows still pan.
    const pans = !cursor && event.key !== "ArrowUp" && event.key !== "ArrowDown";
    if (pans || event.altKey || event.ctrlKey || event.metaKey || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key](event);
    announceCursor();
  });
  canvas.addEventListener("focus", () => {
    if (!cursor && !isPointerDown) moveToLane(0);
    announceCursor();
  });
  canvas.addEventListener("blur", () => {
    byId("cursor").textContent = "";
    drawTimeline();
  });
  canvas.addEventListener("pointerdown", () => {
    cursor = null;
    announceCursor();
  });
}
