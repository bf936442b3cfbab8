//! Counts and times by route, and the calls that a route's requests repeat.

use std::cmp::Reverse;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{
    Batch, Event, Kind, MarkRange, Nanos, OpenRanges, Phase, StackId, StringId, Tables, TaskId,
    ThreadId, Trace,
};

use super::outbound::{Call, Tally};
use crate::marks::percentile;
use crate::names::Names;
use crate::tasks::awaiters;
use crate::why::handler;
use crate::{Analysis, Location, OrderedMap, Scope, ThreadName};

/// A call that one request makes this often is repeated.
const REPEATS: u64 = 10;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Requests {
    /// The greatest total first.
    pub requests: Vec<RequestTime>,
    /// They were found in samples, and are named for their handlers.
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
    /// The calls of each since its request began.
    calls: FxHashMap<Caller, FxHashMap<Call, Tally>>,
    /// By route: how many requests repeated the call, and its sums in them.
    repeated: OrderedMap<(StringId, Call), (u64, Tally)>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Route {
    pub durations: Vec<Nanos>,
    slowest: Option<MarkRange>,
    unfinished: u64,
    /// One with own code, if any has been seen.
    stack: StackId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Caller {
    Thread {
        tid: u32,
    },
    /// With all the tasks that it awaits.
    Task {
        pid: u32,
        name: StringId,
    },
}

impl Caller {
    fn of(tables: &Tables, thread: ThreadId, task: TaskId) -> Self {
        if task.is_none() {
            return Self::Thread { tid: tables[thread].tid };
        }
        let root = awaiters(tables, task).last().map_or(task, |(root, _)| root);
        Self::Task { pid: tables[thread].pid, name: tables[root].name }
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
            Kind::Outbound { operation, peer, duration, task } if !self.open.is_empty() => {
                let calls = self.calls.entry(Caller::of(tables, event.thread, task)).or_default();
                let call = Call { peer, operation, stack: event.stack };
                calls.entry(call).or_default().add(Tally::of(duration));
                None
            }
            Kind::Mark { phase, task, .. } if event.kind.is_request() => {
                if phase == Phase::Begin {
                    self.calls.remove(&Caller::of(tables, event.thread, task));
                }
                let begin =
                    |range: &MarkRange| scope.contains(range.thread, range.start).then_some(());
                let (request, ()) = self.open.step_with(tables, event, begin)?;
                self.count(request);
                self.count_calls(tables, request, event.stack);
                Some(request)
            }
            _ => None,
        }
    }

    pub(super) fn count(&mut self, request: MarkRange) {
        let route = self.routes.entry(request.name).or_default();
        route.durations.push(request.duration());
        if route.slowest.is_none_or(|slowest| request.duration() > slowest.duration()) {
            route.slowest = Some(request);
        }
    }

    /// `reply` is the stack that wrote the reply.
    fn count_calls(&mut self, tables: &Tables, request: MarkRange, reply: StackId) {
        let calls = self.calls.remove(&Caller::of(tables, request.thread, request.task));
        let calls = calls.unwrap_or_default();
        let route = self.routes.entry(request.name).or_default();
        if route.stack.is_none() {
            let stacks = calls.keys().map(|call| call.stack).chain([reply]);
            route.stack =
                stacks.filter(|&stack| handler(tables, stack).is_some()).min().unwrap_or_default();
        }
        for (call, tally) in calls.into_iter().filter(|(_, tally)| tally.count >= REPEATS) {
            let (requests, sums) = self.repeated.entry((request.name, call)).or_default();
            *requests += 1;
            sums.add(tally);
        }
    }

    pub(super) fn oldest_open(&self) -> Option<Nanos> {
        self.open.iter().map(|request| request.start).min()
    }

    pub(super) fn has_any(&self) -> bool {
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
        let tables = &trace.tables;
        let mut names = Names::new(tables, scope.filter().plumbing);
        for request in self.open.iter() {
            self.routes.entry(request.name).or_default().unfinished += 1;
        }
        let request_time = |(name, mut route): (StringId, Route)| RequestTime {
            name: tables[name].clone(),
            count: route.durations.len() as u64,
            total_ns: route.durations.iter().copied().fold(0, Nanos::saturating_add),
            p50_ns: percentile(&mut route.durations, 50),
            p99_ns: percentile(&mut route.durations, 99),
            max_ns: percentile(&mut route.durations, 100),
            unfinished: route.unfinished,
            handler: handler(tables, route.stack).map(|name| tables[name].clone()),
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
