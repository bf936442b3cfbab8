//! The requests view: asks `why` of each route's slowest few and of some typical ones, and compares.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;
use stackloom_model::{Batch, MarkRange, Nanos, StringId, Trace};

use super::routes::{RequestTime, RequestTotals, Requests, SlowCause};
use crate::why::{Activity, History, SampledCalls, Span, Wanted};
use crate::{Analysis, OrderedMap, Scope, text};

const SLOW_EXAMPLES: usize = 5;
const TYPICAL_EXAMPLES: usize = 9;
/// A slow request takes this many times its route's median, and this much more.
const SLOW_FACTOR: Nanos = 2;
const LEAST_EXCESS: Nanos = 2_000_000;
/// Only the routes with the most time are compared.
const MOST_ROUTES: usize = 50;
const MOST_CAUSES: usize = 3;

/// Makes [`Requests`]: of those that a recorder saw and, where it saw none of a process, of those in
/// samples.
#[derive(Clone, Debug)]
pub struct RequestsAnalysis {
    history: History,
    seen: Found,
    /// The processes of `seen`.
    servers: FxHashSet<u32>,
    calls: SampledCalls,
    sampled: Found,
}

#[derive(Clone, Debug, Default)]
struct Found {
    totals: RequestTotals,
    /// By route: the requests that the history still covers.
    examples: OrderedMap<StringId, Vec<MarkRange>>,
}

struct Examples {
    slow: Vec<MarkRange>,
    typical: Vec<MarkRange>,
}

impl Default for RequestsAnalysis {
    fn default() -> Self {
        Self {
            history: History::default(),
            seen: Found::default(),
            servers: FxHashSet::default(),
            calls: SampledCalls::new(Wanted::Requests(None)),
            sampled: Found::default(),
        }
    }
}

impl Found {
    fn add_sampled(&mut self, request: MarkRange, scope: &Scope) {
        if scope.contains(request.thread, request.start) {
            self.totals.count(request);
            self.examples.entry(request.name).or_default().push(request);
        }
    }

    /// Of the routes with the most time.
    fn choose(&mut self) -> Vec<(StringId, Examples)> {
        let routes = &mut self.totals.routes;
        routes.sort_by_cached_key(|_, route| Reverse(route.durations.total));
        let mut examples = std::mem::take(&mut self.examples);
        let choose = |(&name, route): (&StringId, &mut super::routes::Route)| {
            let median = route.durations.percentile(50);
            let mut typical = examples.swap_remove(&name).unwrap_or_default();
            typical.sort_by_key(|request| (request.duration().abs_diff(median), request.start));
            let least = median.saturating_mul(SLOW_FACTOR).max(median.saturating_add(LEAST_EXCESS));
            let mut slow: Vec<_> = typical.extract_if(.., |it| it.duration() >= least).collect();
            slow.reverse();
            // One far slower than the rest would be lost in their average.
            let slowest = slow.first().map_or(0, MarkRange::duration);
            slow.retain(|request| request.duration() >= slowest / 2);
            slow.truncate(SLOW_EXAMPLES);
            typical.truncate(TYPICAL_EXAMPLES);
            (name, Examples { slow, typical })
        };
        routes.iter_mut().take(MOST_ROUTES).map(choose).collect()
    }

    /// Forgets the requests that are no examples, and gives the spans of the others.
    fn keep_examples(&mut self) -> Vec<Span> {
        for (name, Examples { slow, typical }) in self.choose() {
            self.examples.insert(name, [slow, typical].concat());
        }
        self.examples.values().flatten().map(|request| (request.start, request.end)).collect()
    }

    fn finish(mut self, history: &History, trace: &Trace, scope: &Scope) -> Requests {
        let examples = self.choose();
        let mut requests = self.totals.finish(trace, scope);
        for (name, examples) in examples.into_iter().filter(|(_, it)| !it.slow.is_empty()) {
            let row = requests.requests.iter_mut().find(|row| row.name == trace.tables[name]);
            if let Some(row) = row {
                row.slow_causes = compare(history, trace, scope, &examples);
            }
        }
        requests
    }
}

impl Analysis for RequestsAnalysis {
    type Output = Requests;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        let tables = &trace.tables;
        for event in &batch.events {
            self.history.step_threads(trace, event, scope, |interval| {
                if !self.servers.contains(&tables[interval.thread()].pid) {
                    self.calls.interval(tables, interval);
                }
            });
            let pid = tables[event.thread].pid;
            if !self.servers.contains(&pid) {
                self.calls.event(tables, event);
                if event.kind.is_request() {
                    self.servers.insert(pid);
                    self.calls.forget_process(tables, pid);
                }
            }
            if let Some(request) = self.seen.totals.step(tables, event, scope) {
                self.seen.examples.entry(request.name).or_default().push(request);
            }
        }
        self.calls
            .take_ended(trace.end)
            .for_each(|request| self.sampled.add_sampled(request, scope));
        if self.history.timeline.wants_pruning() {
            let open = self.seen.totals.oldest_open().into_iter();
            let open = open.chain(self.calls.oldest_open());
            let mut spans = vec![(open.fold(History::still_open(trace), Nanos::min), Nanos::MAX)];
            spans.extend(self.seen.keep_examples());
            spans.extend(self.sampled.keep_examples());
            self.history.retain(&spans);
        }
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Requests {
        self.history.open_intervals(trace, |interval| self.calls.interval(&trace.tables, interval));
        self.history.finish(trace, scope);
        self.calls.finish().for_each(|request| self.sampled.add_sampled(request, scope));
        let mut requests = self.seen.finish(&self.history, trace, scope);
        let mut sampled = self.sampled.finish(&self.history, trace, scope).requests;
        // A request that was under way when the recording began shows only in samples.
        sampled.retain(|row| row.slowest.iter().all(|it| !self.servers.contains(&it.thread.pid)));
        requests.sampled = requests.requests.is_empty() && !sampled.is_empty();
        requests
            .requests
            .extend(sampled.into_iter().map(|row| RequestTime { sampled: true, ..row }));
        requests.requests.sort_by_key(|row| Reverse(row.total_ns));
        requests
    }
}

fn compare(history: &History, trace: &Trace, scope: &Scope, examples: &Examples) -> Vec<SlowCause> {
    let mut causes = OrderedMap::<_, SlowCause>::default();
    for (requests, is_slow) in [(&examples.slow, true), (&examples.typical, false)] {
        for &request in requests {
            let why = history.explain_range(trace, scope, request);
            for cause in &why.causes {
                let part = &cause.part;
                let place = (part.location.function.clone(), part.garbage_collection);
                // Which library function a thread ran most differs by chance between requests.
                let is_anywhere = part.state == Activity::Runnable
                    || part.state == Activity::Running && !part.location.is_own;
                let key = (part.state, part.reason, (!is_anywhere).then_some(place));
                let sums = causes.entry(key).or_insert_with(|| SlowCause {
                    text: text::cause_sentence(&why, cause),
                    location: part.location.clone(),
                    slow_ns: 0,
                    typical_ns: 0,
                });
                let sum = if is_slow { &mut sums.slow_ns } else { &mut sums.typical_ns };
                *sum = sum.saturating_add(part.total_ns / requests.len() as u64);
            }
        }
    }
    let excess = |cause: &SlowCause| cause.slow_ns.saturating_sub(cause.typical_ns);
    let mut causes: Vec<_> = causes.into_values().collect();
    causes.sort_by_key(|cause| Reverse(excess(cause)));
    let least = (causes.first().map_or(0, excess) / 5).max(1);
    causes.retain(|cause| excess(cause) >= least);
    causes.truncate(MOST_CAUSES);
    causes
}
