//! All that the page can ask about, gathered in one pass while the trace is read.

use std::cell::RefCell;
use std::collections::BTreeMap;

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};
use stackloom_analysis::spans::{CallSpan, FrameSpan, MarkLanes, OpenCalls, OpenFrames};
use stackloom_analysis::states::{GilOwners, Holding, Interval};
use stackloom_analysis::why::{History, Span};
use stackloom_analysis::{FileLabels, Filter, Scope};
use stackloom_model::*;

use crate::answers::KeptCosts;
use crate::lanes::{LaneKind, LaneName, Piece, Pieces, class_of};
use crate::sums::{CoverSums, StackSums};
use crate::tree::Tree;

pub const MARK_LANES: usize = 12;
pub const CALL_LANES: usize = 40;
/// A live view holds between one and two times this many events.
const LIVE_EVENTS: u64 = 10_000_000;

/// A thread's tid, or for a swap chain a number past all tids.
pub type TrackId = u64;
const FIRST_SWAPCHAIN: TrackId = 1 << 32;

/// What a track has besides its log in the history's timeline.
#[derive(Default)]
pub struct Track {
    pub thread: ThreadId,
    pub lanes: BTreeMap<LaneName, Pieces>,
    /// For a swap chain: the usual length of its latest frames.
    usual: Nanos,
    pub sums: LogSums,
}

#[derive(Default)]
pub struct LogSums {
    pub known: CoverSums,
    pub waits: CoverSums,
    pub samples: CoverSums,
    pub wait_stacks: StackSums,
    pub sample_stacks: StackSums,
}

/// The longest of the marks of one name, or of the frames of one swap chain.
pub struct Longest {
    pub count: u64,
    pub track: TrackId,
    pub lane: LaneName,
    pub span: Span,
}

pub struct Index {
    pub(crate) trace: Trace,
    pub(crate) scope: Scope,
    pub(crate) name: String,
    pub(crate) live: bool,
    pub(crate) finished: bool,
    /// Changes whenever an answer may have.
    pub(crate) revision: u64,
    pub(crate) events: u64,
    /// Records that the source left out, which `info` counts among the events.
    pub(crate) folded: u64,
    /// Whether samples stand for time, and not for a count of something else.
    pub(crate) is_timed: bool,
    pub(crate) gaps: Vec<Span>,
    pub(crate) forgotten_until: Nanos,
    pub(crate) tree: Tree,
    pub(crate) labels: FileLabels,
    labelled_functions: usize,
    pub(crate) history: History,
    pub(crate) tracks: Tracks,
    /// What the threads are doing at the end of what has been read, by tid.
    pub(crate) unfinished: FxHashMap<u32, Vec<Interval>>,
    pub(crate) last_costs: RefCell<Option<KeptCosts>>,
    gil: GilOwners,
    marks: MarkLanes,
    calls: OpenCalls,
    frames: OpenFrames,
    /// The count of events and the time when the past was last forgotten.
    checkpoint: (u64, Nanos),
}

#[derive(Default)]
pub struct Tracks {
    pub all: FxHashMap<TrackId, Track>,
    pub swapchains: IndexMap<(u32, u64), TrackId>,
    /// By a mark's name, or by a swap chain's track.
    pub longest: IndexMap<(StringId, TrackId), Longest, FxBuildHasher>,
    pub has_more_lanes: bool,
}

impl Index {
    /// `name` is what the user called the source.
    pub fn new(name: String, live: bool, trace: &Trace, filter: Filter) -> Self {
        let mut tree = Tree::new(filter.plumbing);
        tree.grow(&trace.tables);
        Self {
            trace: trace.clone(),
            scope: Scope::new(filter, trace),
            name,
            live,
            finished: false,
            revision: 0,
            events: 0,
            folded: 0,
            is_timed: false,
            gaps: Vec::new(),
            forgotten_until: 0,
            tree,
            labels: FileLabels::default(),
            labelled_functions: 0,
            history: History::default(),
            tracks: Tracks::default(),
            unfinished: FxHashMap::default(),
            last_costs: RefCell::default(),
            gil: GilOwners::default(),
            marks: MarkLanes::default(),
            calls: OpenCalls::default(),
            frames: OpenFrames::default(),
            checkpoint: (0, 0),
        }
    }

    pub fn feed(&mut self, batch: &Batch) {
        self.trace.absorb(batch);
        self.scope.advance(&self.trace, batch);
        self.tree.grow(&self.trace.tables);
        let Self { trace, scope, history, tracks, gil, .. } = self;
        let tables = &trace.tables;
        for event in &batch.events {
            if let Kind::Call { .. } | Kind::Return = event.kind {
                if let Some(call) = self.calls.step(tables, event) {
                    tracks.add_call(call, tables);
                }
                continue;
            }
            history.step(trace, batch, event, scope, |interval| {
                if let Interval::Waiting(wait) = interval {
                    tracks.add_holding(gil.wait(tables, wait), tables);
                }
            });
            tracks.add_holding(gil.event(tables, event), tables);
            self.is_timed |= matches!(event.kind, Kind::Sample { duration: 1.., .. });
            if let Some(mark) = self.marks.step(tables, event) {
                tracks.add_mark(mark, tables, scope);
            } else if let Some(frame) = self.frames.step(tables, batch, event) {
                tracks.add_frame(frame, tables, scope);
            }
        }
        // The timeline keeps the history of the GIL; this copy only tells of each new holding.
        gil.retain(|_, _| false);
        let gaps = batch
            .losses
            .iter()
            .filter(|lost| lost.cause.is_event() || lost.cause == Loss::BuffersLost);
        self.gaps.extend(gaps.map(|lost| (lost.from, lost.to)));
        self.events += batch.events.len() as u64;
        self.folded =
            batch.folded.iter().fold(self.folded, |sum, folded| sum.saturating_add(folded.1));
        self.revision += 1;
        self.unfinished.clear();
        if self.live && self.events - self.checkpoint.0 > LIVE_EVENTS {
            let (_, until) = std::mem::replace(&mut self.checkpoint, (self.events, self.trace.end));
            self.forget(until);
        }
    }

    pub fn finish(&mut self, complete: bool) {
        let Self { trace, scope, history, tracks, .. } = self;
        let tables = &trace.tables;
        history.finish(trace, scope);
        std::mem::take(&mut self.calls)
            .finish(trace.end)
            .for_each(|call| tracks.add_call(call, tables));
        self.marks.open(trace.end).for_each(|mark| tracks.add_mark(mark, tables, scope));
        trace.complete = complete;
        self.unfinished.clear();
        (self.finished, self.revision) = (true, self.revision + 1);
    }

    /// Gives each thread a track, and notes what it is in the middle of.
    pub(crate) fn catch_up(&mut self) {
        let tables = &self.trace.tables;
        if self.labelled_functions < tables.functions.len() {
            self.labels = FileLabels::new(tables);
            self.labelled_functions = tables.functions.len();
        }
        if self.unfinished.is_empty() {
            self.history.open_intervals(&self.trace, |open| {
                self.tracks.of(open.thread(), tables);
                self.unfinished.entry(tables[open.thread()].tid).or_default().push(*open);
            });
        }
        for log in self.history.timeline.threads.values() {
            self.tracks.of(log.thread, tables);
        }
    }

    fn forget(&mut self, until: Nanos) {
        self.forgotten_until = until;
        self.history.retain(&[(until, Nanos::MAX)]);
        self.gaps.retain(|gap| gap.1 >= until);
        self.tracks.longest.retain(|_, longest| longest.span.1 >= until);
        for track in self.tracks.all.values_mut() {
            track.sums = LogSums::default();
            track.lanes.values_mut().for_each(|lane| lane.forget(until));
        }
    }

    /// The stretch that is shown, on the trace's clock.
    pub(crate) fn bounds(&self) -> Span {
        let (from, to) = self.scope.bounds();
        let from = from.max(self.trace.header.start).max(self.forgotten_until);
        (from, to.min(self.trace.end).max(from))
    }
}

impl Tracks {
    #[inline]
    fn of(&mut self, thread: ThreadId, tables: &Tables) -> &mut Track {
        let track = self.all.entry(tables[thread].tid.into()).or_default();
        // A later row has the later name.
        track.thread = track.thread.max(thread);
        track
    }

    #[inline]
    fn add_call(
        &mut self,
        CallSpan { thread, frame, start, end, depth, .. }: CallSpan,
        tables: &Tables,
    ) {
        if depth >= CALL_LANES {
            self.has_more_lanes = true;
            return;
        }
        let piece =
            Piece { start, end, class: class_of(tables.function_of(frame).kind), value: frame.0 };
        self.of(thread, tables).lanes.entry((LaneKind::Calls, depth)).or_default().push(piece);
    }

    #[inline]
    fn add_holding(&mut self, holding: Option<Holding>, tables: &Tables) {
        if let Some(Holding { start, end, thread, .. }) = holding {
            self.of(thread, tables).lanes.entry((LaneKind::Gil, 0)).or_default().join(start, end);
        }
    }

    fn add_mark(&mut self, (mark, level): (MarkRange, usize), tables: &Tables, scope: &Scope) {
        let MarkRange { name, thread, start, end, .. } = mark;
        if level >= MARK_LANES {
            self.has_more_lanes = true;
            return;
        }
        let lane = (LaneKind::Marks, level);
        let pieces = self.of(thread, tables).lanes.entry(lane).or_default();
        let span = pieces.push(Piece { start, end, class: 0, value: name.0 });
        if start < end && scope.contains(thread, start) {
            self.rank(
                (name, 0),
                Longest { count: 0, track: tables[thread].tid.into(), lane, span },
            );
        }
    }

    fn add_frame(&mut self, frame: FrameSpan, tables: &Tables, scope: &Scope) {
        let FrameSpan { thread, swapchain, start, end, .. } = frame;
        let next = FIRST_SWAPCHAIN + self.swapchains.len() as u64;
        let id = *self.swapchains.entry((tables[thread].pid, swapchain)).or_insert(next);
        let (length, lane) = (end - start, (LaneKind::Frames, 0));
        let track = self.all.entry(id).or_insert_with(|| Track {
            thread,
            usual: length,
            ..Track::default()
        });
        let limit = track.usual.max(1000).saturating_mul(2);
        track.usual = track.usual - track.usual / 8 + length.min(limit) / 8;
        let piece = Piece { start, end, class: (length > limit).into(), value: thread.0 };
        let span = track.lanes.entry(lane).or_default().push(piece);
        if scope.contains(thread, start) {
            self.rank((StringId::NONE, id), Longest { count: 0, track: id, lane, span });
        }
    }

    fn rank(&mut self, key: (StringId, TrackId), new: Longest) {
        let longest = self.longest.entry(key).or_insert(Longest { ..new });
        if new.span.1 - new.span.0 > longest.span.1 - longest.span.0 {
            *longest = Longest { count: longest.count, ..new };
        }
        longest.count += 1;
    }
}
