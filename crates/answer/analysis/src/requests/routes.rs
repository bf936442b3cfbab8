//! Counts and times by route, and the calls that a route's requests repeat.

use std::cmp::Reverse;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{
    Batch, Event, Kind, MarkRange, Nanos, OpenRanges, Phase, StackId, StringId, Tables, Thread,
    Trace,
};

use super::callers::{Callers, Votes, Work};
use super::outbound::{Call, Tally};
use super::pool_jobs::{Job, PoolJobs};
use crate::names::Names;
use crate::{Analysis, Durations, Location, OrderedMap, Scope, ThreadName};

/// A call that one request makes this often is repeated.
const REPEATS: u64 = 10;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Requests {
    /// The greatest total first.
    pub requests: Vec<RequestTime>,
    /// All of them were found in samples.
    pub sampled: bool,
    #[serde(skip)]
    pub(crate) repeated: Vec<RepeatedCall>,
}

/// The times are those of the requests that ended; a percentile is the one of nearest rank.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct RequestTime {
    pub name: Arc<str>,
    pub count: u64,
    pub total_ns: Nanos,
    pub p50_ns: Nanos,
    pub p99_ns: Nanos,
    pub max_ns: Nanos,
    pub unfinished: u64,
    /// They were found in samples, and are named for their handler.
    pub sampled: bool,
    /// The own function that answered it, where that is known.
    pub handler: Option<Arc<str>>,
    pub slowest: Option<Slowest>,
    /// What the slowest few spent their time on that typical ones did not; the greatest first. Only
    /// the requests view looks for it.
    pub slow_causes: Vec<SlowCause>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Slowest {
    /// From the trace's start.
    pub time_ns: Nanos,
    #[serde(flatten)]
    pub thread: ThreadName,
}

/// The times are those of one request, on average.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct SlowCause {
    pub text: String,
    #[serde(flatten)]
    pub location: Location,
    pub slow_ns: Nanos,
    pub typical_ns: Nanos,
}

/// One line makes the same call many times in a route's requests.
#[derive(Clone, Debug)]
pub(crate) struct RepeatedCall {
    pub route: Arc<str>,
    pub operation: Arc<str>,
    pub location: Location,
    /// The requests that repeat it, and its count and time in them together.
    pub requests: u64,
    pub calls: u64,
    pub total_ns: Nanos,
}

/// Makes [`Requests`] of those that a recorder saw. One counts, whole, if it begins within the scope.
#[derive(Clone, Debug, Default)]
pub struct RequestTotals {
    open: OpenRanges,
    pub(super) routes: OrderedMap<StringId, Route>,
    callers: Callers,
    pool_jobs: PoolJobs,
    /// By route: how many requests repeated the call, and its sums in them.
    repeated: OrderedMap<(StringId, Call), (u64, Tally)>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Route {
    pub durations: Durations,
    slowest: Option<MarkRange>,
    unfinished: u64,
    /// Each request, and each job that one had a pool run, names the handler that it was in most.
    handlers: Votes,
    job_handlers: Votes,
}

impl Route {
    /// A few jobs may have been another route's.
    fn handler(&self, requests: u64) -> Option<StringId> {
        let of_jobs = self.job_handlers.winner().filter(|&(_, jobs)| jobs > requests / 2);
        Some(of_jobs.or(self.handlers.winner())?.0)
    }
}

impl RequestTotals {
    /// Returns the request that `event` ends, if any.
    #[inline]
    pub(super) fn step(
        &mut self,
        tables: &Tables,
        event: &Event,
        scope: &Scope,
    ) -> Option<MarkRange> {
        match event.kind {
            Kind::Mark { phase, task, .. } if event.kind.is_request() => {
                if phase == Phase::Begin {
                    self.callers.take(tables, event.thread, task);
                }
                let begin =
                    |range: &MarkRange| scope.contains(range.thread, range.start).then_some(());
                let (request, ()) = self.open.step_with(tables, event, begin)?;
                self.count(request);
                self.count_work(tables, request, event.stack);
                return Some(request);
            }
            _ if self.open.is_empty() => {}
            Kind::Outbound { operation, peer, duration, task, step } => {
                let handler = self.callers.handler(tables, event.stack);
                let add = |work: &mut Work| {
                    let call = Call { peer, operation, stack: event.stack };
                    work.calls.entry(call).or_default().add(Tally::of(duration));
                    handler.into_iter().for_each(|handler| work.handlers.add(handler));
                };
                add(self.callers.of(tables, event.thread, task));
                if step != 0 {
                    let Thread { pid, tid, .. } = tables[event.thread];
                    let span = (event.time.saturating_sub(duration), event.time);
                    add(self.pool_jobs.call(pid, tid, step, span));
                }
            }
            Kind::Sample { task, .. }
            | Kind::TaskSample { task, .. }
            | Kind::Switch { task, .. }
            | Kind::Waiting { task, .. } => {
                self.callers.see(tables, event.thread, task, event.stack);
            }
            _ => {}
        }
        None
    }

    pub(super) fn count(&mut self, request: MarkRange) {
        let route = self.routes.entry(request.name).or_default();
        route.durations.push(request.duration());
        if route.slowest.is_none_or(|slowest| request.duration() > slowest.duration()) {
            route.slowest = Some(request);
        }
    }

    /// `reply` is the stack that wrote the reply.
    fn count_work(&mut self, tables: &Tables, request: MarkRange, reply: StackId) {
        self.callers.see(tables, request.thread, request.task, reply);
        let work = self.callers.take(tables, request.thread, request.task);
        if let Some((handler, _)) = work.handlers.winner() {
            self.routes.entry(request.name).or_default().handlers.add(handler);
        }
        let Thread { pid, tid, .. } = tables[request.thread];
        self.pool_jobs.forget_thread(pid, tid);
        if work.calls.keys().all(|call| self.callers.handler(tables, call.stack).is_none()) {
            let jobs = self.pool_jobs.request(pid, request);
            jobs.into_iter().for_each(|job| self.count_job(job));
        }
        self.count_calls(request.name, work);
    }

    fn count_job(&mut self, job: Job) {
        let Some(request) = job.request else { return };
        let route = self.routes.entry(request.name).or_default();
        job.handler().into_iter().for_each(|handler| route.job_handlers.add(handler));
        self.count_calls(request.name, job.work);
    }

    fn count_calls(&mut self, route: StringId, work: Work) {
        for (call, tally) in work.calls.into_iter().filter(|(_, tally)| tally.count >= REPEATS) {
            let (requests, sums) = self.repeated.entry((route, call)).or_default();
            *requests += 1;
            sums.add(tally);
        }
    }

    pub(super) fn oldest_open(&self) -> Option<Nanos> {
        self.open.iter().map(|request| request.start).min()
    }

    pub(crate) fn has_any(&self) -> bool {
        !self.routes.is_empty() || !self.open.is_empty()
    }
}

impl Analysis for RequestTotals {
    type Output = Requests;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        for event in &batch.events {
            self.step(&trace.tables, event, scope);
        }
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Requests {
        if !self.has_any() {
            return Requests { requests: Vec::new(), sampled: false, repeated: Vec::new() };
        }
        std::mem::take(&mut self.pool_jobs).finish().for_each(|job| self.count_job(job));
        let tables = &trace.tables;
        let mut names = Names::new(tables, scope.filter().plumbing);
        for request in self.open.iter() {
            self.routes.entry(request.name).or_default().unfinished += 1;
        }
        let request_time = |(name, route): (StringId, Route)| RequestTime {
            name: tables[name].clone(),
            count: route.durations.count,
            total_ns: route.durations.total,
            p50_ns: route.durations.percentile(50),
            p99_ns: route.durations.percentile(99),
            max_ns: route.durations.longest,
            unfinished: route.unfinished,
            sampled: false,
            handler: route.handler(route.durations.count).map(|name| tables[name].clone()),
            slowest: route.slowest.map(|slowest| Slowest {
                time_ns: trace.since_start(slowest.start),
                thread: names.thread(slowest.thread),
            }),
            slow_causes: Vec::new(),
        };
        let mut requests: Vec<_> = self.routes.into_iter().map(request_time).collect();
        requests.sort_by(|a, b| b.total_ns.cmp(&a.total_ns).then_with(|| a.name.cmp(&b.name)));

        let repeated = self.repeated.into_iter().map(|((route, call), (requests, sums))| {
            let path = names.path(call.stack);
            RepeatedCall {
                route: tables[route].clone(),
                operation: tables[call.operation].clone(),
                location: names.location(path),
                requests,
                calls: sums.count,
                total_ns: sums.total,
            }
        });
        let mut repeated: Vec<_> = repeated.collect();
        repeated.sort_by_key(|call| Reverse(call.total_ns));
        Requests { requests, sampled: false, repeated }
    }
}
