//! What `top` keeps of a source: a profile of all of it, and its last few seconds.

use std::collections::{BTreeMap, VecDeque};

use stackloom_analysis::{Analysis, Filter, Profile, Profiler, Scope, Weight};
use stackloom_model::{Batch, Event, FrameSpan, Kind, Nanos, OpenFrames, ThreadId, Trace};
use stackloom_query::RunningSummary;

pub const RECENT: Nanos = 5_000_000_000;

#[derive(Clone)]
pub struct Activity {
    pub trace: Trace,
    scope: Scope,
    whole: Profiler,
    /// When `whole` began: at the first batch, or at a reset.
    since: Option<Nanos>,
    recent: VecDeque<Event>,
    open_frames: OpenFrames,
    recent_frames: VecDeque<FrameSpan>,
    pub report: RunningSummary,
    pub has_ended: bool,
}

/// The recent frames of one swap chain.
pub struct Frames {
    pub thread: ThreadId,
    pub times: Vec<Nanos>,
}

impl Activity {
    pub fn new(trace: &Trace, filter: Filter) -> Self {
        Self {
            trace: trace.clone(),
            scope: Scope::new(filter, trace),
            whole: Profiler::new(Weight::Cpu),
            since: None,
            recent: VecDeque::new(),
            open_frames: OpenFrames::default(),
            recent_frames: VecDeque::new(),
            report: RunningSummary::default(),
            has_ended: false,
        }
    }

    pub fn take(&mut self, batch: &Batch) {
        self.trace.absorb(batch);
        self.scope.advance(&self.trace, batch);
        self.whole.feed(&self.trace, batch, &self.scope);
        self.report.feed(&self.trace, batch, &self.scope);
        for event in &batch.events {
            let frame = self.open_frames.step(&self.trace.tables, batch, event);
            if matches!(event.kind, Kind::Sample { .. } | Kind::Present { .. })
                && self.scope.admits(event)
            {
                self.since.get_or_insert(event.time);
                self.recent.push_back(*event);
                self.recent_frames.extend(frame);
            }
        }
        let oldest = self.end().saturating_sub(RECENT);
        self.recent.drain(..self.recent.partition_point(|event| event.time < oldest));
        self.recent_frames.drain(..self.recent_frames.partition_point(|frame| frame.end < oldest));
    }

    pub fn refresh_findings(&mut self) {
        self.report.refresh(&self.trace, &self.scope);
    }

    pub fn finish(&mut self) {
        self.report.finish(&self.trace, &self.scope);
        self.has_ended = true;
    }

    fn end(&self) -> Nanos {
        self.trace.end.min(self.scope.bounds().1)
    }

    pub fn reset(&mut self) {
        self.whole = Profiler::new(Weight::Cpu);
        self.since = Some(self.end());
        self.recent.clear();
        self.recent_frames.clear();
    }

    /// With the length of time that it covers.
    pub fn profile(&self, recent: bool) -> (Profile, Nanos) {
        let span = self.end().saturating_sub(self.since.unwrap_or(self.end()));
        if !recent {
            return (self.whole.clone().finish(&self.trace, &self.scope), span);
        }
        // These events have passed the filter already.
        let filter = Filter { plumbing: self.scope.filter().plumbing, ..Filter::default() };
        let (mut scope, mut profiler) =
            (Scope::new(filter, &self.trace), Profiler::new(Weight::Cpu));
        let batch = Batch { events: self.recent.iter().copied().collect(), ..Batch::default() };
        scope.advance(&self.trace, &batch);
        profiler.feed(&self.trace, &batch, &scope);
        (profiler.finish(&self.trace, &scope), span.min(RECENT))
    }

    /// The busiest swap chain first.
    pub fn frames(&self) -> Vec<Frames> {
        let mut chains = BTreeMap::new();
        for &FrameSpan { thread, swapchain, duration, .. } in &self.recent_frames {
            let key = (self.trace.tables[thread].pid, swapchain);
            chains.entry(key).or_insert(Frames { thread, times: Vec::new() }).times.push(duration);
        }
        let mut all: Vec<_> = chains.into_values().collect();
        all.sort_by_key(|frames| std::cmp::Reverse(frames.times.len()));
        all
    }
}
