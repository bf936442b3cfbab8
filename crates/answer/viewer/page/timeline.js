// Draws the timeline: a row for each process, and under it a row of lanes for each track.

const PROCESS_HEIGHT = 22;
/** @type {Record<LaneKind, number>} */
const LANE_HEIGHTS = { marks: 16, outbound: 14, states: 16, gil: 4, samples: 14, calls: 15, frames: 30, memory: 30 };
/** The colour of each class of span, in the order of the Rust side. @type {Record<LaneKind, string[]>} */
const CLASSES = {
  states: ["running", "runnable", "gil-wait", "blocked"],
  samples: ["python", "native", "kernel"],
  calls: ["python", "native", "kernel"],
  gil: ["gil"],
  marks: ["marks"],
  outbound: ["outbound"],
  frames: ["frames", "slow"],
  memory: ["memory"],
};

/** @typedef {{ track: TrackRow, isProcess: boolean, top: number, height: number, button: HTMLElement }} Row */

/** @type {Row[]} */
let rows = [];
let rowsKey = "";
let isSizedByUser = false;
const timeline = new Follower("timeline", drawTimeline);

const plotWidth = () => Math.max(1, byId("scroller").clientWidth - byId("names").offsetWidth);

/** @returns {Interval} */
const shownRange = () => view.zoom ?? [summary.start, Math.max(summary.end, summary.start + 1000)];

/** @param {number} time */
function xOf(time, width = plotWidth(), [from, to] = shownRange()) {
  return ((time - from) / (to - from)) * width;
}

/** @param {number} x */
function timeAt(x) {
  const [from, to] = shownRange();
  return Math.round(from + (x / plotWidth()) * (to - from));
}

/** Each lane of a row, and where it lies in the canvas. @param {Row} row */
function lanesOf(row) {
  let y = row.top + 3 - byId("scroller").scrollTop;
  return row.track.lanes.map((name) => {
    const [top, height] = [y, LANE_HEIGHTS[name[0]]];
    y += height + 1;
    return { name, top, height };
  });
}

/** @type {(track: TrackRow, lane: LaneName) => Run[]} */
function runsOf(track, [kind, level]) {
  const lanes = timeline.answer?.tracks.find(({ id }) => id === track.id)?.lanes;
  return /** @type {Run[]} */ (lanes?.find(({ name }) => name[0] === kind && name[1] === level)?.runs ?? []);
}

/** @type {<T>(list: T[], item: T) => T[]} */
const toggled = (list, item) => (list.includes(item) ? list.filter((other) => other !== item) : [...list, item]);

/** @type {(track: TrackRow, isProcess: boolean) => HTMLElement} */
function nameButton({ id, pid, process, name, lanes }, isProcess) {
  if (isProcess) {
    const label = make("span.clip", `${view.collapsed.includes(pid) ? "▸" : "▾"} ${process}`);
    const fold = () => update({ collapsed: toggled(view.collapsed, pid) });
    return keyed(`process ${pid}`, clickable("button.process", fold, label, make("span.faint", `pid ${pid}`)));
  }
  /** @param {MouseEvent} event */
  const choose = ({ ctrlKey, metaKey, shiftKey }) => {
    const keepsOthers = ctrlKey || metaKey || shiftKey || `${view.tracks}` === `${id}`;
    update({ tracks: keepsOthers ? toggled(view.tracks, id) : [id], span: null, group: null, focus: [] });
  };
  const button = clickable("button", choose, make("span.clip", name), make("span.faint"));
  button.title = name;
  // Frames and memory have no stacks to select.
  button.toggleAttribute("disabled", lanes[0][0] === "frames" || lanes[0][0] === "memory");
  return keyed(`track ${id}`, button);
}

function layOutRows() {
  const key = JSON.stringify([summary.tracks.map((track) => [track.id, track.process, track.name, track.lanes.length]), view.collapsed]);
  if (key !== rowsKey) {
    let top = 0;
    rowsKey = key;
    rows = summary.tracks.flatMap((track, index) => {
      const kinds = [];
      if (summary.tracks[index - 1]?.pid !== track.pid) kinds.push(true);
      if (!view.collapsed.includes(track.pid)) kinds.push(false);
      return kinds.map((isProcess) => {
        const height = isProcess ? PROCESS_HEIGHT : Math.max(23, track.lanes.reduce((sum, [kind]) => sum + LANE_HEIGHTS[kind] + 1, 6));
        const button = nameButton(track, isProcess);
        button.style.height = `${height}px`;
        top += height;
        return { track, isProcess, top: top - height, height, button };
      });
    });
    redraw(byId("names"), rows.map((row) => row.button));
    if (!isSizedByUser) byId("timeline").style.height = `min(50vh, ${top + 25}px)`;
  }
  const notes = new Map(summary.tracks.map((track) => [track.id, track.note]));
  for (const { track, button } of visibleRows().filter((row) => !row.isProcess)) {
    button.ariaPressed = `${view.tracks.includes(track.id)}`;
    button.children[1].textContent = notes.get(track.id) ?? "";
  }
}

function visibleRows() {
  const { scrollTop, clientHeight } = byId("scroller");
  return rows.filter((row) => row.top + row.height > scrollTop && row.top < scrollTop + clientHeight);
}

function renderTimeline() {
  layOutRows();
  const tracks = visibleRows().flatMap((row) => (row.isProcess ? [] : [row.track.id]));
  timeline.want({ range: shownRange(), width: plotWidth(), tracks });
  drawTimeline();
}

/** The range under the pointer while it drags. @type {Interval | null} */
let dragged = null;

function drawTimeline() {
  const [width, height, range] = [plotWidth(), byId("scroller").clientHeight, shownRange()];
  const [ruler, pen] = [freshCanvas("ruler", width, 24), freshCanvas("lanes", width, height)];
  /** @param {number} time */
  const x = (time) => clamp(xOf(time, width, range), -2, width + 2);

  const rough = ((range[1] - range[0]) / width) * 110;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(1, power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10));
  for (let tick = Math.ceil(range[0] / step); tick * step < range[1] && tick < Number.MAX_SAFE_INTEGER; tick++) {
    const left = Math.round(x(tick * step));
    ruler.fillStyle = pen.fillStyle = colour("line");
    ruler.fillRect(left, 0, 1, 24);
    pen.fillRect(left, 0, 0.5, height);
    ruler.fillStyle = colour("faint");
    ruler.fillText(moment(tick * step, step), left + 5, 13);
  }

  for (const row of visibleRows()) {
    const top = row.top - byId("scroller").scrollTop;
    pen.fillStyle = colour("panel");
    if (row.isProcess) pen.fillRect(0, top, width, row.height);
    pen.fillStyle = colour("line");
    pen.fillRect(0, top + row.height - 1, width, 1);
    for (const lane of row.isProcess ? [] : lanesOf(row)) {
      for (const run of runsOf(row.track, lane.name)) {
        if (run[1] >= range[0] && run[0] <= range[1]) drawRun(pen, run, x(run[0]), x(run[1]), lane);
      }
    }
  }

  for (const [from, to] of summary.gaps) {
    const [left, size] = [x(from), Math.max(2, x(to) - x(from))];
    ruler.fillStyle = colour("alarm");
    ruler.fillRect(left, 19, size, 5);
    pen.fillStyle = STRIPES;
    pen.fillRect(left, 0, size, height);
  }
  const chosen = dragged ?? view.range;
  if (chosen) {
    const [left, right] = chosen.map(x);
    Object.assign(pen, { fillStyle: colour("page"), globalAlpha: 0.45 });
    pen.fillRect(0, 0, left, height);
    pen.fillRect(right, 0, width - right, height);
    Object.assign(pen, { fillStyle: colour("accent"), globalAlpha: 1 });
    for (const edge of [left, right]) pen.fillRect(edge - 0.5, 0, 1, height);
    ruler.fillStyle = colour("accent");
    ruler.fillRect(left, 0, Math.max(1, right - left), 3);
  }
  drawChosenSpan(pen, x);
  drawCursor(pen, x);
}

/** @type {(pen: CanvasRenderingContext2D, run: Run, left: number, right: number, lane: { name: LaneName, top: number, height: number }) => void} */
function drawRun(pen, [, , kind, ...rest], left, right, { name, top, height }) {
  const classes = CLASSES[name[0]];
  if (name[0] === "memory") {
    const size = Math.max(1, (height * rest[1]) / 100);
    pen.fillStyle = colour("memory");
    pen.fillRect(Math.floor(left), top + height - size, Math.max(1, Math.floor(right) - Math.floor(left)), size);
    return;
  }
  if (kind >= 0) {
    let label = height > 10 ? (timeline.answer?.labels[rest[0]] ?? "") : "";
    // A state is named whole or not at all, and its function only if enough of that fits.
    if (name[0] === "states") {
      const [state, room] = [label.split(" in ")[0], roomIn(right - left)];
      label = room >= Math.min(label.length, state.length + 10) ? label : room >= state.length ? state : "";
    }
    drawBox(pen, left, top, Math.max(right - left, name[0] === "marks" || name[0] === "outbound" ? 2 : 0), height, classes[kind], label);
    return;
  }
  // Many spans in one column: a stack of their shares, in which even a small one shows.
  let bottom = top + height;
  rest.forEach((percent, index) => {
    if (percent === 0) return;
    const size = Math.min(bottom - top, classes.length === 1 && percent < 30 ? height * 0.3 : Math.max(1, (height * percent) / 100));
    pen.fillStyle = colour(classes[index]);
    pen.fillRect(Math.floor(left), (bottom -= size), Math.max(1, Math.floor(right) - Math.floor(left)), size);
  });
}

/** A level of marks that is too deep to be shown is stood for by the deepest that is. @type {(track: number | undefined, lane: LaneName) => { name: LaneName, top: number, height: number } | undefined} */
function findLane(track, [kind, level]) {
  const row = rows.find((row) => !row.isProcess && row.track.id === track);
  return row && (lanesOf(row).findLast(({ name }) => name[0] === kind && name[1] <= level) ?? lanesOf(row)[0]);
}

/** Outlines the selected span, and draws the arrow from its waker. @type {(pen: CanvasRenderingContext2D, x: (time: number) => number) => void} */
function drawChosenSpan(pen, x) {
  const lane = view.span && findLane(view.span.track, view.span.lane);
  if (!lane || !span.answer) return;
  const { start, end, title, waker } = span.answer;
  const [kind, level] = lane.name;
  if (view.span && level < view.span.lane[1]) drawBox(pen, x(start), lane.top, x(end) - x(start), lane.height, CLASSES[kind][0], title);
  Object.assign(pen, { strokeStyle: colour("ink"), fillStyle: colour("ink"), lineWidth: 1.5 });
  pen.strokeRect(x(start), lane.top, Math.max(1, x(end) - x(start)), lane.height);

  const source = findLane(waker?.track, ["states", 0]);
  if (!waker || !source) return;
  const [left, fromY] = [x(waker.time), source.top + source.height / 2];
  const direction = Math.sign(lane.top - source.top);
  const toY = lane.top + (direction > 0 ? 0 : lane.height);
  Object.assign(pen, { strokeStyle: colour("alarm"), fillStyle: colour("alarm"), lineWidth: 2 });
  pen.stroke(new Path2D(`M${left} ${fromY}V${toY - direction * 6}`));
  pen.fill(new Path2D(`M${left} ${toY}l-5 ${-direction * 9}h10zM${left - 4} ${fromY}a4 4 0 1 0 8 0a4 4 0 1 0 -8 0`));
}
