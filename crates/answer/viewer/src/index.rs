//! All that the page can ask about, gathered in one pass while the trace is read.

use std::cell::RefCell;

use rustc_hash::FxHashMap;
use stackloom_analysis::spans::{MarkLanes, OpenCalls};
use stackloom_analysis::states::{GilOwners, Interval};
use stackloom_analysis::why::{History, Span};
use stackloom_analysis::{Analysis, FileLabels, Filter, Profile, Profiler, Scope, Weight};
use stackloom_model::{Batch, Event, Kind, Loss, Nanos, OpenFrames, Phase, Present, Trace};
use stackloom_query::RunningSummary;

use crate::answers::KeptCosts;
use crate::memory_log::MemoryLog;
use crate::tracks::{MemberState, Tracks};
use crate::tree::Tree;

/// A live view holds between one and two times this many events.
const LIVE_EVENTS: u64 = 10_000_000;
/// A batch of this many events pays for a second thread, which sums it up for the findings.
const EVENTS_FOR_A_THREAD: usize = 2000;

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
    pub(crate) report: RunningSummary,
    pub(crate) baseline: Option<Baseline>,
    pub(crate) tracks: Tracks,
    pub(crate) memory_log: MemoryLog,
    /// What the threads are doing at the end of what has been read, by tid.
    pub(crate) unfinished: FxHashMap<u32, Vec<Interval>>,
    pub(crate) last_costs: RefCell<Option<KeptCosts>>,
    open: OpenSpans,
    /// The count of events and the time when the past was last forgotten.
    last_forgetting: (u64, Nanos),
}

/// An earlier trace that this one is compared with.
pub(crate) struct Baseline {
    pub name: String,
    pub profile: Profile,
    pub trace: Trace,
    /// Profiles this trace in the same way.
    pub later: Profiler,
}

/// What has begun, and gets its piece of a lane when it ends.
#[derive(Default)]
struct OpenSpans {
    gil: GilOwners,
    marks: MarkLanes,
    calls: OpenCalls,
    frames: OpenFrames,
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
            report: RunningSummary::default(),
            baseline: None,
            tracks: Tracks::default(),
            memory_log: MemoryLog::default(),
            unfinished: FxHashMap::default(),
            last_costs: RefCell::default(),
            open: OpenSpans::default(),
            last_forgetting: (0, 0),
        }
    }

    /// `profile` weighs CPU time. Call this before the first batch.
    pub fn compare_with(&mut self, name: String, profile: Profile, trace: Trace) {
        self.baseline = Some(Baseline { name, profile, trace, later: Profiler::new(Weight::Cpu) });
    }

    pub fn feed(&mut self, batch: &Batch) {
        self.trace.absorb(batch);
        self.scope.advance(&self.trace, batch);
        let Self { trace, scope, history, tracks, open, report, tree, .. } = self;
        let (trace, scope) = (&*trace, &*scope);
        std::thread::scope(|threads| {
            let mut sum_up = move || report.feed(trace, batch, scope);
            if batch.events.len() < EVENTS_FOR_A_THREAD {
                sum_up();
            } else {
                threads.spawn(sum_up);
            }
            tree.grow(&trace.tables);
            for event in &batch.events {
                open.step(trace, batch, event, scope, history, tracks);
            }
        });
        // The timeline keeps the history of the GIL; this copy only tells of each new holding.
        open.gil.retain(|_, _| false);
        batch.events.iter().for_each(|event| self.memory_log.add(event, scope));
        if let Some(baseline) = &mut self.baseline {
            baseline.later.feed(trace, batch, scope);
        }
        let is_timed = |event: &Event| matches!(event.kind, Kind::Sample { duration: 1.., .. });
        self.is_timed = self.is_timed || batch.events.iter().any(is_timed);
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
        if self.live && self.events - self.last_forgetting.0 > LIVE_EVENTS {
            let (_, until) =
                std::mem::replace(&mut self.last_forgetting, (self.events, self.trace.end));
            self.forget(until);
        }
    }

    pub fn finish(&mut self, complete: bool) {
        let Self { trace, scope, history, tracks, open, .. } = self;
        trace.complete = complete;
        let tables = &trace.tables;
        history.finish(trace, scope);
        std::mem::take(&mut open.calls)
            .finish(trace.end)
            .for_each(|call| tracks.add_call(call, tables));
        for (range, lane) in open.marks.open(trace.end) {
            let range = history.unfinished(trace, &range);
            tracks.add_mark((range, lane), MemberState::Unfinished, tables, scope);
        }
        self.report.finish(trace, scope);
        self.unfinished.clear();
        self.finished = true;
        self.revision += 1;
    }

    /// Works out what only a question needs: labels, stutters, findings, and what each thread is in
    /// the middle of.
    pub(crate) fn catch_up(&mut self) {
        let tables = &self.trace.tables;
        if self.labelled_functions < tables.functions.len() {
            self.labels = FileLabels::new(tables);
            self.labelled_functions = tables.functions.len();
        }
        if !self.is_loading() {
            self.tracks.find_stutters();
            self.report.refresh(&self.trace, &self.scope);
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

    /// Summing up a file again and again would only put off its end.
    pub(crate) fn is_loading(&self) -> bool {
        !self.live && !self.finished
    }

    fn forget(&mut self, until: Nanos) {
        self.forgotten_until = until;
        self.history.retain(&[(until, Nanos::MAX)]);
        self.gaps.retain(|gap| gap.1 >= until);
        self.tracks.forget(until);
        self.memory_log.forget(until, &self.trace.tables);
    }

    /// The stretch that is shown, on the trace's clock.
    pub(crate) fn bounds(&self) -> Span {
        let (from, to) = self.scope.bounds();
        let from = from.max(self.trace.header.start).max(self.forgotten_until);
        (from, to.min(self.trace.end).max(from))
    }
}

impl OpenSpans {
    #[inline]
    fn step(
        &mut self,
        trace: &Trace,
        batch: &Batch,
        event: &Event,
        scope: &Scope,
        history: &mut History,
        tracks: &mut Tracks,
    ) {
        let tables = &trace.tables;
        if let Kind::Call { .. } | Kind::Return = event.kind {
            if let Some(call) = self.calls.step(tables, event) {
                tracks.add_call(call, tables);
            }
            return;
        }
        history.step(trace, batch, event, scope, |interval| {
            if let Interval::Waiting(wait) = interval {
                tracks.add_holding(self.gil.wait(tables, wait), tables);
            }
        });
        tracks.add_holding(self.gil.event(tables, event), tables);
        match event.kind {
            Kind::Mark { phase, .. } => {
                let state =
                    if phase == Phase::Instant { MemberState::Instant } else { MemberState::Ended };
                if let Some(mark) = self.marks.step(tables, event) {
                    tracks.add_mark(mark, state, tables, scope);
                }
            }
            Kind::Outbound { .. } => tracks.add_outbound(event, scope.admits(event), tables),
            Kind::Present { .. } => {
                if let Some(frame) = self.frames.step(tables, batch, event) {
                    let present = Present::decode(batch.payload(event));
                    tracks.add_frame(frame, present, scope.admits(event), tables);
                }
            }
            Kind::Counter { counter, value } if !event.thread.is_none() => {
                tracks.add_counter(event, counter, value, tables);
            }
            Kind::ProcessEnd { .. } => tracks.end_process(tables[event.thread].pid, event.time),
            _ => {}
        }
    }
}
