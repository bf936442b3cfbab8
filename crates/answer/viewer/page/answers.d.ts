// What the Rust side answers. Times are nanoseconds from the trace's start.

type FrameKind = "python" | "native" | "kernel";
type Weight = "cpu" | "off-cpu" | "wall";
type Interval = [from: number, to: number];

/** A thread, or the frames of a swap chain. */
interface Track {
  id: number;
  pid: number;
  process: string;
  name: string;
  note: string;
  lanes: LaneName[];
}

type LaneKind = "samples" | "states" | "gil" | "marks" | "calls" | "frames";
type LaneName = [kind: LaneKind, level: number];

/** Points at one span of a lane. */
interface Place {
  track: number;
  lane: LaneName;
  start: number;
}

interface Summary {
  title: string;
  progress: "loading" | "live" | "done";
  revision: number;
  /** Later than 0 once a live view has forgotten its oldest part. */
  start: number;
  end: number;
  facts: string[];
  notes: string[];
  gaps: Interval[];
  tracks: Track[];
  slowest: { name: string; count: number; nanos: number; place: Place }[];
}

/** One span with a class and a label, or (class -1) the share of each class among many. */
type Run = [start: number, end: number, kind: number, ...rest: number[]];

interface TimelineAnswer {
  labels: string[];
  tracks: { id: number; lanes: { name: LaneName; runs: Run[] }[] }[];
}

interface NamedFunction {
  id: number;
  name: string;
  kind: FrameKind;
  place: string;
}

interface FunctionCost extends NamedFunction {
  own: number;
  total: number;
}

interface ProfileAnswer {
  total: number;
  unit: "ns" | "samples";
  functions: FunctionCost[];
  function_count: number;
  is_whole: boolean;
  /** Each before its children. `function` is an index into `functions`. */
  boxes: [depth: number, function: number, total: number][];
}

interface FunctionAnswer extends FunctionCost {
  unit: "ns" | "samples";
  whole: number;
  callers: FunctionCost[];
  callees: FunctionCost[];
  more_callers: number;
  more_callees: number;
  files: FileLines[];
}

interface FileLines {
  file: string;
  lines: { line: number; total: number; text: string | null }[];
  caveat: string | null;
}

interface SearchAnswer {
  found: number;
  functions: FunctionCost[];
  function_count: number;
}

interface SpanAnswer {
  title: string;
  thread: string;
  start: number;
  end: number;
  /** The thread whose time a mark, a call or a frame is. */
  owner: number | null;
  facts: string[];
  /** Leaf first. */
  stack: NamedFunction[];
  waker: { track: number | null; thread: string; time: number; stack: NamedFunction[] } | null;
}

interface WhyPart {
  state: "running" | "runnable" | "blocked" | null;
  what: string;
  function: string;
  thread: string;
  nanos: number;
  /** Root first. */
  stack: string[];
  parts: WhyPart[];
}

interface WhyAnswer {
  nanos: number;
  causes: [sentence: string, nanos: number][];
  parts: WhyPart[];
  note: string | null;
}

interface Selected {
  range: Interval | null;
  tracks: number[];
  weight: Weight;
}

interface Questions {
  summary: [{}, Summary];
  timeline: [{ range: Interval; width: number; tracks: number[] }, TimelineAnswer];
  profile: [{ selected: Selected; inverted: boolean }, ProfileAnswer];
  search: [{ selected: Selected; text: string }, SearchAnswer];
  function: [{ selected: Selected; id: number }, FunctionAnswer];
  span: [Place, SpanAnswer];
  why: [{ track: number; range: Interval }, WhyAnswer];
}

/** All that the address keeps. */
interface View extends Selected {
  /** `null` shows the whole trace, and follows a live one. */
  zoom: Interval | null;
  tab: "flame" | "functions";
  inverted: boolean;
  /** The functions from the flame graph's root to the box that fills its width. */
  focus: number[];
  search: string;
  sort: "own" | "total" | "name" | "place";
  reversed: boolean;
  span: Place | null;
  function: number | null;
  collapsed: number[];
  theme: "light" | "dark" | null;
}
