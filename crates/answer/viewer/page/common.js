// What every part of the page uses: elements, numbers, colours and canvases.
// Text from a trace only ever becomes a text node or canvas text, never markup.

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @param {string} tag A tag, and classes after dots.
 * @param {(Node | string)[]} children
 */
function make(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  element.append(...children);
  return element;
}

/** @type {(tag: string, action: (event: MouseEvent) => void, ...children: (Node | string)[]) => HTMLElement} */
function clickable(tag, action, ...children) {
  const element = make(tag, ...children);
  element.addEventListener("click", action);
  return element;
}

/** Names a control, so that it gets the focus back when it is drawn anew. @type {(key: string, element: HTMLElement) => HTMLElement} */
function keyed(key, element) {
  element.dataset.key = key;
  return element;
}

let isPointerDown = false;
/** @type {Map<HTMLElement, HTMLElement[]>} */
const postponed = new Map();

/**
 * Replaces an element's children, and keeps the focus. A click needs the same element under the
 * pointer from its press to its release, so between those two nothing is replaced.
 * @type {(parent: HTMLElement, children: HTMLElement[]) => void}
 */
function redraw(parent, children) {
  if (isPointerDown) return void postponed.set(parent, children);
  postponed.delete(parent);
  const focused = /** @type {HTMLElement | null} */ (document.activeElement);
  const hadFocus = focused !== parent && parent.contains(focused);
  parent.replaceChildren(...children);
  if (!hadFocus) return;
  const controls = /** @type {HTMLElement[]} */ ([...parent.querySelectorAll("[data-key]")]);
  (controls.find((control) => control.dataset.key === focused?.dataset.key) ?? parent).focus({ preventScroll: true });
}

function listenToPointer() {
  addEventListener("pointerdown", (event) => (isPointerDown = event.button === 0), true);
  const release = () => {
    isPointerDown = false;
    for (const [parent, children] of postponed) redraw(parent, children);
  };
  addEventListener("click", release, true);
  // If there is a click, it comes just after the release.
  for (const name of ["pointerup", "pointercancel"]) addEventListener(name, () => setTimeout(release), true);
}

/** `isDescending` is `null` unless the table is sorted by this column. @type {(tag: string, title: string, isDescending: boolean | null, choose: () => void) => HTMLElement} */
function sortHeading(tag, title, isDescending, choose) {
  const arrow = isDescending === null ? "" : isDescending ? " ▾" : " ▴";
  return make(tag, keyed(`sort ${title}`, clickable("button", choose, title + arrow)));
}

/** @param {number} number */
const count = (number) => number.toLocaleString("en");

/** @param {number} left */
const andMore = (left) => (left > 0 ? [make("p.faint", `… and ${count(left)} more`)] : []);

/** @type {(value: number, low: number, high: number) => number} */
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));

/** @param {number} nanos */
function duration(nanos) {
  const step = clamp(Math.floor(Math.log10(nanos * 1.0005 || 1) / 3), 0, 3);
  const value = nanos / 1000 ** step;
  return `${step === 0 || value >= 99.95 ? value.toFixed(0) : value.toPrecision(3)} ${["ns", "µs", "ms", "s"][step]}`;
}

/** A time in seconds, to the digit that `resolution` changes. @type {(nanos: number, resolution: number) => string} */
function moment(nanos, resolution) {
  return `${(nanos / 1e9).toFixed(clamp(9 - Math.floor(Math.log10(resolution || 1)), 0, 9))} s`;
}

/** @type {(value: number, unit: Unit) => string} */
const amount = (value, unit) => (unit === "ns" ? duration(value) : unit === "bytes" ? bytes(value) : count(value));

/** In powers of 1024, as the reports give them. @param {number} value */
function bytes(value) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(1, value)) / 10));
  const scaled = value / 1024 ** power;
  const decimals = power === 0 ? 0 : Number(scaled < 9.995) + Number(scaled < 99.95);
  return value === 0 ? "0" : `${scaled.toFixed(decimals)} ${["B", "KB", "MB", "GB"][power]}`;
}

/** @type {(part: number, whole: number) => string} */
const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;

/** An amount and its share, over a bar. @type {(part: number, whole: number, unit: Unit) => HTMLElement} */
function share(part, whole, unit) {
  if (part === 0) return make("span.share.faint", "–");
  const element = make("span.share", amount(part, unit), make("span.faint", percent(part, whole)));
  element.style.setProperty("--share", percent(part, whole));
  return element;
}

/** A function's name, which opens its details. @type {(named: NamedFunction, withPlace?: boolean) => HTMLElement} */
function functionButton({ id, name, kind, place }, withPlace = true) {
  const badge = make(`span.kind.${kind}`, { python: "Py", native: "N", kernel: "K" }[kind]);
  const button = clickable("button.function.clip", () => update({ function: id }), badge, name);
  if (withPlace && kind !== "kernel") button.append(make("span.faint", place));
  button.title = `${name}\n${place}`;
  return keyed(`function ${id}`, button);
}

/** @type {Map<string, string>} */
const colours = new Map();

/** A colour of the style sheet, in the present theme. @param {string} name */
function colour(name) {
  if (!colours.has(name)) {
    const probe = document.body.appendChild(make("i"));
    probe.style.color = `var(--${name})`;
    colours.set(name, getComputedStyle(probe).color);
    probe.remove();
  }
  return colours.get(name) ?? "";
}

const MONO = '11px ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace';

/** Clears a canvas, at the screen's resolution. @type {(id: string, width: number, height: number) => CanvasRenderingContext2D} */
function freshCanvas(id, width, height) {
  const canvas = /** @type {HTMLCanvasElement} */ (byId(id));
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.textBaseline = "middle";
  pen.font = MONO;
  return pen;
}

/** How many characters fit into a box. @param {number} width */
const roomIn = (width) => Math.floor((width - 8) / 6.65);

/**
 * Draws a box with as much of its text as fits. A frame's kind decides its shape and type style.
 * @type {(pen: CanvasRenderingContext2D, x: number, y: number, width: number, height: number,
 *   fill: string, text: string, kind?: string) => void}
 */
function drawBox(pen, x, y, width, height, fill, text, kind = fill) {
  pen.fillStyle = colour(fill);
  const drawn = width > 4 ? width - 1 : Math.max(width, 1);
  pen.beginPath();
  pen.roundRect(x, y, drawn, height, kind === "python" && width > 4 ? 6 : 0);
  pen.fill();
  if (kind === "kernel") {
    pen.fillStyle = STRIPES;
    pen.fill();
  }
  const room = roomIn(width);
  if (room < Math.min(4, text.length) || !text) return;
  pen.font = `${kind === "python" ? "bold" : kind === "kernel" ? "italic" : ""} ${MONO}`;
  pen.fillStyle = colour("ink");
  pen.fillText(text.length > room ? `${text.slice(0, room - 1)}…` : text, x + 4, y + height / 2 + 0.5, width - 6);
}

const STRIPES = (() => {
  const tile = new OffscreenCanvas(8, 8);
  const pen = /** @type {OffscreenCanvasRenderingContext2D} */ (tile.getContext("2d"));
  Object.assign(pen, { strokeStyle: "#8884", lineWidth: 2 });
  pen.stroke(new Path2D("M-2 10L10 -2M-2 2L2 -2M6 10L10 6"));
  return /** @type {CanvasPattern} */ (pen.createPattern(tile, "repeat"));
})();

/** Shows a heading and lines beside the pointer, or with none hides them. @type {(event: MouseEvent, ...lines: string[]) => void} */
function showTip(event, ...lines) {
  const tip = byId("tip");
  tip.hidden = lines.length === 0;
  tip.replaceChildren(...lines.map((line, index) => make(index ? "div.faint" : "div", line)));
  tip.style.left = "0";
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
  tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 4)}px`;
}
