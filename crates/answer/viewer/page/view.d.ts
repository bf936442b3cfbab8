// The page's own types. Those of its questions and answers are generated, in answers.d.ts.

type Interval = [from: number, to: number];
type LaneName = [kind: LaneKind, level: number];

/** One span with a class and a label, or (class -1) the share of each class among many. */
type Run = [start: number, end: number, kind: number, ...rest: number[]];

/** By the name of the question. */
interface Answers {
  summary: SummaryAnswer;
  timeline: TimelineAnswer;
  profile: ProfileAnswer;
  search: SearchAnswer;
  function: FunctionAnswer;
  span: SpanAnswer;
  why: WhyAnswer;
  ranges: RangesAnswer;
  changes: ChangesAnswer;
}

/** What the question of one name holds. */
type Asked<Name extends keyof Answers> = Extract<Question, Record<Name, unknown>>[Name];

/** All that the address keeps. */
interface View extends Selected {
  weight: "cpu" | "off-cpu" | "wall" | "live" | "peak" | "allocated" | "touched" | "copied";
  /** `null` shows the whole trace, and follows a live one. */
  zoom: Interval | null;
  tab: "flame" | "functions" | "ranges" | "changes";
  inverted: boolean;
  /** The functions from the flame graph's root to the box that fills its width. */
  focus: number[];
  search: string;
  sort: "own" | "total" | "name" | "place";
  reversed: boolean;
  span: SpanAddress | null;
  function: number | null;
  /** The key of the name whose ranges are listed. */
  group: number | null;
  order: RangeOrder;
  groupSort: "name" | "count" | "total" | "p50" | "p99" | "nanos";
  groupsReversed: boolean;
  collapsed: number[];
  /** How far each of `SCROLLED` is scrolled. */
  scroll: number[];
  theme: "light" | "dark" | null;
}
