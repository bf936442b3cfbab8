//! What `top` keeps of a source: a profile of all of it, and its last few seconds.

use std::collections::{BTreeMap, VecDeque};

use stackloom_analysis::{Analysis, Filter, Profile, Profiler, Scope, Weight};
use stackloom_model::{Batch, Event, Kind, Nanos, ThreadId, Trace};

pub const RECENT: Nanos = 5_000_000_000;

#[derive(Clone)]
pub struct Activity {
    pub trace: Trace,
    scope: Scope,
    whole: Profiler,
    /// When `whole` began: at the first batch, or at a reset.
    since: Option<Nanos>,
    recent: VecDeque<Event>,
    pub has_ended: bool,
}

/// The recent frames of one swap chain.
pub struct Frames {
    pub thread: ThreadId,
    pub times: Vec<Nanos>,
}

impl Activity {
    pub fn new(trace: &Trace, filter: Filter) -> Self {
        let trace = trace.clone();
        let (scope, whole) = (Scope::new(filter, &trace), Profiler::new(Weight::Cpu));
        Self { trace, scope, whole, since: None, recent: VecDeque::new(), has_ended: false }
    }

    pub fn take(&mut self, batch: &Batch) {
        self.trace.absorb(batch);
        self.scope.advance(&self.trace, batch);
        self.whole.feed(&self.trace, batch, &self.scope);
        let is_shown = |event: &&Event| {
            matches!(event.kind, Kind::Sample { .. } | Kind::Present { .. })
                && self.scope.admits(event)
        };
        self.recent.extend(batch.events.iter().filter(is_shown));
        self.since = self.since.or(self.recent.front().map(|event| event.time));
        let oldest = self.end().saturating_sub(RECENT);
        self.recent.drain(..self.recent.partition_point(|event| event.time < oldest));
    }

    fn end(&self) -> Nanos {
        self.trace.end.min(self.scope.bounds().1)
    }

    pub fn reset(&mut self) {
        (self.whole, self.since) = (Profiler::new(Weight::Cpu), Some(self.end()));
        self.recent.clear();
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
        for event in &self.recent {
            let Kind::Present { swapchain } = event.kind else { continue };
            let (thread, key) = (event.thread, (self.trace.tables[event.thread].pid, swapchain));
            let (last, frames) =
                chains.entry(key).or_insert((None, Frames { thread, times: Vec::new() }));
            frames
                .times
                .extend(last.replace(event.time).map(|last| event.time.saturating_sub(last)));
        }
        let mut all: Vec<_> = chains.into_values().map(|(_, frames)| frames).collect();
        all.retain(|frames| !frames.times.is_empty());
        all.sort_by_key(|frames| std::cmp::Reverse(frames.times.len()));
        all
    }
}
