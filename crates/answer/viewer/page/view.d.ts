// The page's own types. Those of its questions and answers are generated, in answers.d.ts.

type Interval = [from: number, to: number];
type LaneName = [kind: LaneKind, level: number];

/** One span with a class and a label, or (class -1) the share of each class among many. */
type Run = [start: number, end: number, kind: number, ...rest: number[]];

/** Each question's name, with its type and its answer's. */
interface Questions {
  summary: [{}, SummaryAnswer];
  timeline: [{ range: Interval; width: number; tracks: number[] }, TimelineAnswer];
  profile: [{ selected: Selected; inverted: boolean }, ProfileAnswer];
  search: [{ selected: Selected; text: string }, SearchAnswer];
  function: [{ selected: Selected; id: number }, FunctionAnswer];
  span: [SpanAddress, SpanAnswer];
  why: [{ track: number; range: Interval; lane: LaneKind | null }, WhyAnswer];
  ranges: [{ key: number; order: RangeOrder }, RangesAnswer];
  changes: [{}, ChangesAnswer];
}

/** All that the address keeps. */
interface View extends Selected {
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
