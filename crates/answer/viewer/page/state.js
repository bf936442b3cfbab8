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
  collapsed: [],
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
  weight: isOneOf("cpu", "off-cpu", "wall"),
  tab: isOneOf("flame", "functions"),
  inverted: isOneOf(true),
  focus: isNumbers,
  search: (value) => typeof value === "string",
  sort: isOneOf("own", "total", "name", "place"),
  reversed: isOneOf(true),
  span: (value) => Array.isArray(value?.lane) && isNumbers([value.track, value.lane[1], value.start]),
  function: Number.isSafeInteger,
  collapsed: isNumbers,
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

/** @param {Partial<View>} change */
function update(change) {
  view = { ...view, ...change };
  render();
  // Browsers limit how often an address may change.
  clearTimeout(addressTimer);
  addressTimer = setTimeout(() => {
    const entries = Object.entries(view).filter(([key, value]) => IS_VALID[/** @type {keyof View} */ (key)](value));
    const changed = entries.filter(([key, value]) => canonical(value) !== canonical(FIRST_VIEW[/** @type {keyof View} */ (key)]));
    history.replaceState(null, "", `#${new URLSearchParams(changed.map(([key, value]) => [key, JSON.stringify(value)]))}`);
  }, 100);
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

/** @type {<Name extends keyof Questions>(name: Name, question: Questions[Name][0]) => Promise<Questions[Name][1]>} */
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
    throw new Error("stackloom view has ended; start it again.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/**
 * Keeps the answer to the latest question of one kind. Only one is under way at a time, so that
 * dragging never builds up a queue.
 * @template {keyof Questions} Name
 */
class Follower {
  /** @type {Questions[Name][1] | null} */
  answer = null;
  error = "";
  /** @type {Questions[Name][0] | null} */
  #question = null;
  #wanted = "";
  #busy = false;

  /** @param {Name} name @param {() => void} changed */
  constructor(name, changed) {
    this.name = name;
    this.changed = changed;
  }

  /** @param {Questions[Name][0] | null} question */
  async want(question) {
    const key = canonical(question && [question, summary.revision]);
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
        [this.answer, this.error] = [null, /** @type {Error} */ (error).message];
      }
      this.changed();
    }
    this.#busy = false;
    document.body.ariaBusy = `${--underWay > 0}`;
  }
}

let underWay = 0;

/** @type {Summary} */
let summary = { title: "", progress: "loading", revision: -1, start: 0, end: 0, facts: [], notes: [], gaps: [], tracks: [], slowest: [] };
