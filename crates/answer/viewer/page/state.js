// The view, which the address keeps, and the questions that it puts to the Rust side.

/** @type {View} */
const FIRST_VIEW = {
  zoom: null,
  range: null,
  tracks: [],
  weight: "cpu",
  tab: "flame",
  inverted: false,
  focus: [],
  search: "",
  sort: "own",
  reversed: false,
  span: null,
  function: null,
  group: null,
  order: "longest",
  groupSort: "total",
  groupsReversed: false,
  collapsed: [],
  scroll: [],
  theme: null,
};

/** @type {(value: any) => boolean} */
const isNumbers = (value) => Array.isArray(value) && value.every(Number.isSafeInteger);
/** @type {(value: any) => boolean} */
const isInterval = (value) => isNumbers(value) && value.length === 2 && 0 <= value[0] && value[0] < value[1];
/** @type {(...choices: unknown[]) => (value: any) => boolean} */
const isOneOf = (...choices) => (value) => choices.includes(value);

/** An address may have been edited or cut. @type {Record<keyof View, (value: any) => boolean>} */
const IS_VALID = {
  zoom: isInterval,
  range: isInterval,
  tracks: isNumbers,
  weight: isOneOf("cpu", "off-cpu", "wall", "live", "peak", "allocated", "touched", "copied"),
  tab: isOneOf("flame", "functions", "ranges", "changes"),
  inverted: isOneOf(true),
  focus: isNumbers,
  search: (value) => typeof value === "string",
  sort: isOneOf("own", "total", "name", "place"),
  reversed: isOneOf(true),
  span: (value) => Array.isArray(value?.lane) && isNumbers([value.track, value.lane[1], value.start]),
  function: Number.isSafeInteger,
  group: Number.isSafeInteger,
  order: isOneOf("longest", "first"),
  groupSort: isOneOf("name", "count", "total", "p50", "p99", "nanos"),
  groupsReversed: isOneOf(true),
  collapsed: isNumbers,
  scroll: isNumbers,
  theme: isOneOf("light", "dark"),
};

/** @returns {View} */
function viewInAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const entries = Object.entries(IS_VALID).flatMap(([key, isValid]) => {
    try {
      const value = JSON.parse(given.get(key) ?? "null");
      return isValid(value) ? [[key, value]] : [];
    } catch {
      return [];
    }
  });
  return { ...FIRST_VIEW, ...Object.fromEntries(entries) };
}

let view = viewInAddress();
let addressTimer = 0;

/** A change to one of these is a step that Back undoes. Zooming, scrolling and typing are not. */
const STEPS = /** @type {const} */ (["range", "tracks", "weight", "tab", "inverted", "span", "function", "group"]);

/** @type {(one: View, other: View) => boolean} */
const isStepApart = (one, other) => STEPS.some((key) => canonical(one[key]) !== canonical(other[key]));

/** @param {Partial<View>} change */
function update(change) {
  const next = { ...view, ...change };
  const isStep = isStepApart(view, next);
  if (isStep) keepInAddress(false);
  view = next;
  if (isStep) keepInAddress(true);
  else keepInAddressSoon();
  render();
}

/** Browsers limit how often an address may change. */
function keepInAddressSoon() {
  clearTimeout(addressTimer);
  addressTimer = setTimeout(() => keepInAddress(false), 100);
}

/** The history's state counts the steps that were taken on this page. @param {boolean} isStep */
function keepInAddress(isStep) {
  clearTimeout(addressTimer);
  const entries = Object.entries(view).filter(([key, value]) => IS_VALID[/** @type {keyof View} */ (key)](value));
  const changed = entries.filter(([key, value]) => canonical(value) !== canonical(FIRST_VIEW[/** @type {keyof View} */ (key)]));
  const hash = `#${new URLSearchParams(changed.map(([key, value]) => [key, JSON.stringify(value)]))}`;
  if (isStep) history.pushState(history.state + 1, "", hash);
  else if (hash !== (location.hash || "#")) history.replaceState(history.state, "", hash);
}

/** Goes a step back or, on a page that was opened at this view, makes the change. @param {Partial<View>} change */
const backButton = (change) => keyed("back", clickable("button.back", () => (history.state > 0 ? history.back() : update(change)), "Back"));

/** The parts whose scroll position the address keeps. */
const SCROLLED = ["scroller", "flame", "functions", "ranges", "inspector"];
/** The positions that an address asked for, until their parts have been drawn. @type {number[] | null} */
let wantedScroll = view.scroll;

function restoreScroll() {
  if (!wantedScroll || underWay > 0 || summary.revision < 0) return;
  SCROLLED.forEach((id, index) => (byId(id).scrollTop = wantedScroll?.[index] ?? 0));
  if (summary.progress !== "loading") wantedScroll = null;
}

function listenToAddress() {
  addEventListener("popstate", () => {
    clearTimeout(addressTimer);
    view = viewInAddress();
    wantedScroll = view.scroll;
    render();
  });
  for (const id of SCROLLED) {
    byId(id).addEventListener("scroll", () => {
      if (wantedScroll) return;
      view.scroll = SCROLLED.map((part) => Math.round(byId(part).scrollTop));
      keepInAddressSoon();
    });
  }
}

/** @returns {Selected} */
const selected = () => ({ range: view.range, tracks: view.tracks, weight: view.weight });

/** JSON that is equal for equal values. @param {unknown} value */
function canonical(value) {
  return JSON.stringify(value, (_, part) =>
    part?.constructor === Object ? Object.fromEntries(Object.entries(part).sort(([a], [b]) => (a < b ? -1 : 1))) : part,
  );
}

/** An exported page has no server: it carries the answers to the likely questions. */
const savedAnswers = new Map(
  /** @type {[object, unknown][]} */ (JSON.parse(byId("answers").textContent ?? "")).map(([question, answer]) => [
    "timeline" in question ? "timeline" : canonical(question),
    answer,
  ]),
);
const isSaved = savedAnswers.size > 0;

const DISCONNECTED = "stackloom view does not answer; trying again…";
let isDisconnected = false;
/** How often the connection has come back. Every question is then asked again. */
let reconnections = 0;

/** @type {<Name extends keyof Answers>(name: Name, question: Asked<Name>) => Promise<Answers[Name]>} */
async function ask(name, question) {
  const body = canonical({ [name]: question });
  if (isSaved) {
    const answer = savedAnswers.get(name === "timeline" ? name : body);
    if (answer) return /** @type {any} */ (answer);
    throw new Error(
      "This saved page holds the whole trace, its busiest threads, and its longest marks, frames and waits. " +
        "For any other selection, open the trace with “stackloom view”.",
    );
  }
  const response = await fetch("ask", { method: "POST", body }).catch(() => {
    if (!isDisconnected) loseConnection();
    throw new Error(DISCONNECTED);
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/**
 * Keeps the answer to the latest question of one kind. Only one is under way at a time, so that
 * dragging never builds up a queue.
 * @template {keyof Answers} Name
 */
class Follower {
  /** @type {Answers[Name] | null} */
  answer = null;
  error = "";
  /** @type {Asked<Name> | null} */
  #question = null;
  #wanted = "";
  #busy = false;

  /** @param {Name} name @param {() => void} changed */
  constructor(name, changed) {
    this.name = name;
    this.changed = changed;
  }

  /** @param {Asked<Name> | null} question */
  async want(question) {
    const key = canonical(question && [question, summary.revision, reconnections]);
    if (key === this.#wanted) return;
    [this.#question, this.#wanted] = [question, key];
    if (this.#busy) return;
    this.#busy = true;
    document.body.ariaBusy = `${++underWay > 0}`;
    for (let asked = ""; asked !== this.#wanted; ) {
      asked = this.#wanted;
      try {
        [this.answer, this.error] = [this.#question && (await ask(this.name, this.#question)), ""];
      } catch (error) {
        // What is on the screen stays while the connection is away.
        if (!isDisconnected) [this.answer, this.error] = [null, /** @type {Error} */ (error).message];
      }
      this.changed();
    }
    this.#busy = false;
    document.body.ariaBusy = `${--underWay > 0}`;
    restoreScroll();
  }
}

let underWay = 0;

/** @type {SummaryAnswer} */
let summary = {
  title: "",
  filter: "",
  progress: "loading",
  ending: null,
  compared_with: null,
  revision: -1,
  start: 0,
  end: 0,
  facts: [],
  notes: [],
  findings: [],
  gaps: [],
  tracks: [],
  slowest: [],
  more_slowest: 0,
  memory: [], memory_weights: [],
};
