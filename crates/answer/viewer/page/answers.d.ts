// Generated from the Rust types by tests/shapes.py. Do not edit.
// Times are nanoseconds from the trace's start.

type Activity = "running" | "runnable" | "blocked";

interface Bucket {
  from: number;
  to: number;
  count: number;
  longest: SpanAddress | null;
}

interface ChangeRow {
  /** `None` if this trace lacks the function. */
  id: FunctionId | null;
  name: string;
  kind: FunctionKind;
  place: string;
  file: string;
  /** Before, and after. */
  own: [number, number];
  total: [number, number];
}

interface ChangesAnswer {
  /** The CPU time of the earlier trace, and of this one. */
  before: number;
  after: number;
  functions: Array<ChangeRow>;
  more_functions: number;
}

interface DrawnLane {
  name: [LaneKind, number];
  runs: Array<DrawnRun>;
}

type DrawnRun = [number, number, number, number] | [number, number, number, number, number, number, number] | [number, number, number, number, number];

interface DrawnTrack {
  id: number;
  lanes: Array<DrawnLane>;
}

interface Evidence {
  weight: Weight;
  function: FunctionId | null;
  /** The stretch of `track` to explain. */
  range: [number, number] | null;
  track: number | null;
}

interface FileLines {
  file: string;
  lines: Array<Line>;
  /** Why the lines have no text, or why it may be the wrong text. */
  caveat: string | null;
}

type FindingKind = "cpu" | "wait" | "await" | "gil" | "stall" | "gc" | "import" | "throttled" | "deadlock" | "slow-request" | "repeated-call" | "memory" | "killed" | "failed";

interface FunctionAnswer {
  id: FunctionId;
  name: string;
  kind: FunctionKind;
  place: string;
  file: string;
  own: number;
  total: number;
  unit: Unit;
  /** The cost of the whole selection. */
  whole: number;
  callers: Array<FunctionCost>;
  more_callers: number;
  callees: Array<FunctionCost>;
  more_callees: number;
  /** Native code can have lines in several files. */
  files: Array<FileLines>;
}

interface FunctionCost {
  id: FunctionId;
  name: string;
  kind: FunctionKind;
  place: string;
  file: string;
  own: number;
  total: number;
}

type FunctionId = number;

type FunctionKind = "native" | "python" | "kernel";

type Heading = "Requests" | "Outbound calls" | "Frames" | "Marks" | "Statements served";

type LaneKind = "memory" | "frames" | "marks" | "states" | "gil" | "samples" | "calls" | "outbound";

interface Line {
  line: number;
  total: number;
  text: string | null;
}

interface MemoryRow {
  name: string;
  track: number;
  peak: string;
  last: string;
  limit: string;
}

interface NamedFunction {
  id: FunctionId;
  name: string;
  kind: FunctionKind;
  place: string;
  file: string;
}

interface ProfileAnswer {
  total: number;
  unit: Unit;
  functions: Array<FunctionCost>;
  /** How many functions have a cost, listed or not. */
  function_count: number;
  /** The depth, the index among the functions, and the total; each before its children. */
  boxes: Array<[number, number, number]>;
  /** Whether no box was left out. */
  is_whole: boolean;
}

type Progress = "loading" | "live" | "done";

type Question = { summary: {  } } | { timeline: { range: [number, number]; width: number; tracks: Array<number> } } | { profile: { selected: Selected; inverted: boolean } } | { search: { selected: Selected; text: string } } | { function: { selected: Selected; id: FunctionId } } | { span: SpanAddress } | { why: { track: number; range: [number, number]; lane: LaneKind | null } } | { ranges: { key: number; order: RangeOrder } } | { changes: {  } };

interface RangeGroup {
  key: number;
  heading: Heading;
  name: string;
  /** Of outbound calls. */
  peer: string | null;
  count: number;
  total: number;
  p50: number;
  p99: number;
  /** The length of the longest, and where it is. */
  nanos: number;
  place: SpanAddress;
}

type RangeOrder = "longest" | "first";

interface RangeRow {
  place: SpanAddress;
  nanos: number;
  /** What tells it from the others: its fields, its number or its thread. */
  description: string;
  unfinished: boolean;
}

interface RangesAnswer {
  name: string;
  count: number;
  /** Of the ranges that ended. Each bucket is longer than the last by one factor. */
  histogram: Array<Bucket>;
  rows: Array<RangeRow>;
}

interface SearchAnswer {
  /** The cost of the stacks that pass through a match. */
  found: number;
  /** The heaviest matches. */
  functions: Array<FunctionCost>;
  function_count: number;
}

interface Selected {
  range: [number, number] | null;
  /** Empty for all. */
  tracks: Array<number>;
  weight: Weight;
}

interface ShownFinding {
  kind: FindingKind;
  text: string;
  evidence: Evidence;
}

interface SpanAddress {
  track: number;
  lane: [LaneKind, number];
  start: number;
}

interface SpanAnswer {
  title: string;
  thread: string;
  start: number;
  end: number;
  /** Its length. A frame log can state another than that between its rows. */
  nanos: number;
  /** The thread whose time a mark, a call, a frame or a run is, if the trace can account for that. */
  owner: number | null;
  facts: Array<string>;
  /** Names and values. */
  fields: Array<[string, string]>;
  /** Of a sample or a wait, leaf first. */
  stack: Array<NamedFunction> | null;
  waker: WakerDetails | null;
}

interface SummaryAnswer {
  title: string;
  /** What the command's filters select, in words; empty for everything. */
  filter: string;
  progress: Progress;
  /** Why a live view is live no longer. */
  ending: string | null;
  compared_with: string | null;
  revision: number;
  /** Later than 0 once a live view has forgotten its oldest part. */
  start: number;
  end: number;
  facts: Array<string>;
  notes: Array<string>;
  gaps: Array<[number, number]>;
  tracks: Array<TrackRow>;
  findings: Array<ShownFinding>;
  slowest: Array<RangeGroup>;
  more_slowest: number;
  memory: Array<MemoryRow>;
  /** Those that the trace has, of `live`, `peak`, `allocated`, `touched` and `copied`. */
  memory_weights: Array<string>;
}

interface TimelineAnswer {
  labels: Array<string>;
  tracks: Array<DrawnTrack>;
}

interface TrackRow {
  id: number;
  pid: number;
  process: string;
  name: string;
  note: string;
  lanes: Array<[LaneKind, number]>;
}

type Unit = "ns" | "events" | "bytes" | "samples";

interface WakerDetails {
  track: number;
  thread: string;
  /** With its pid. */
  process: string;
  time: number;
  stack: Array<NamedFunction>;
}

type Weight = string;

interface WhyAnswer {
  thread: string;
  nanos: number;
  /** For a frame: how long a typical one takes. The causes are of its time beyond that. */
  typical: number | null;
  causes: Array<[string, number]>;
  parts: Array<WhyPart>;
  note: string | null;
}

interface WhyPart {
  state: Activity | null;
  what: string;
  function: string;
  thread: string;
  nanos: number;
  /** Root first. */
  stack: Array<string>;
  parts: Array<WhyPart>;
}
