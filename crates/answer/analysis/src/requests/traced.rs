//! The CPU time and the waits of the requests that belong to a distributed trace.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use stackloom_model::{
    Batch, Event, Kind, MarkRange, Nanos, OpenRanges, Phase, StackId, Tables, TaskId, ThreadId,
    Trace,
};

use crate::states::{Interval, Tracker};
use crate::{Analysis, OrderedMap, Scope};

/// Bounds the memory that a request which never ends can take.
const MAX_UNCLAIMED: usize = 1 << 14;
/// Bounds the result. Later requests are left out.
const MAX_PARTS: usize = 1 << 18;

/// From a W3C `traceparent` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SpanContext {
    pub trace_id: u128,
    /// The caller's span, or 0 if that is not known.
    pub span_id: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TracedPart {
    pub context: SpanContext,
    pub thread: ThreadId,
    pub stack: StackId,
    pub is_wait: bool,
}

/// A sample or a wait. Whose it is shows only when a request ends, since that names its task.
#[derive(Clone, Copy)]
struct Piece {
    start: Nanos,
    duration: Nanos,
    thread: ThreadId,
    stack: StackId,
    task: TaskId,
    is_wait: bool,
}

/// A thread that has requests open.
#[derive(Default)]
struct Server {
    open: usize,
    /// Whether it has had several open at once since it last had none.
    has_overlap: bool,
    unclaimed: VecDeque<Piece>,
}

/// Gives the time of each [`TracedPart`]. Time whose request is in doubt is in none.
#[derive(Default)]
pub struct TracedRequests {
    tracker: Tracker,
    requests: OpenRanges<Option<SpanContext>>,
    /// By tid.
    servers: FxHashMap<u32, Server>,
    parts: OrderedMap<TracedPart, Nanos>,
}

impl Analysis for TracedRequests {
    type Output = Vec<(TracedPart, Nanos)>;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        let tables = &trace.tables;
        for event in &batch.events {
            self.tracker.step(trace, event, &mut |interval: &Interval| {
                keep_wait(&mut self.servers, tables, interval, scope);
            });
            match event.kind {
                Kind::Sample { duration, task, .. } if scope.admits(event) => {
                    let Event { time: start, thread, stack, .. } = *event;
                    let piece = Piece { start, duration, thread, stack, task, is_wait: false };
                    keep(&mut self.servers, tables, piece);
                }
                Kind::Mark { phase, .. } if event.kind.is_request() => {
                    self.mark(tables, batch, event, phase);
                }
                _ => {}
            }
        }
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Self::Output {
        let tables = &trace.tables;
        std::mem::take(&mut self.tracker)
            .finish(trace, |interval| keep_wait(&mut self.servers, tables, interval, scope));
        for &(request, context) in std::mem::take(&mut self.requests).entries() {
            self.end(tables, request, context);
        }
        self.parts.into_iter().collect()
    }
}

impl TracedRequests {
    fn mark(&mut self, tables: &Tables, batch: &Batch, event: &Event, phase: Phase) {
        if phase == Phase::Begin {
            let server = self.servers.entry(tables[event.thread].tid).or_default();
            server.open += 1;
            server.has_overlap |= server.open > 1;
        }
        let begin = |_: &MarkRange| Some(context_of(tables, batch, event));
        if let Some((request, context)) = self.requests.step_with(tables, event, begin) {
            self.end(tables, request, context);
        }
    }

    fn end(&mut self, tables: &Tables, request: MarkRange, context: Option<SpanContext>) {
        let tid = tables[request.thread].tid;
        let Some(server) = self.servers.get_mut(&tid) else { return };
        if let Some(context) = context.filter(|_| self.parts.len() < MAX_PARTS) {
            let is_own = |piece: &Piece| match request.task.is_none() {
                true => piece.task.is_none() && !server.has_overlap,
                false => works_for(tables, piece.task, request.task),
            };
            let during =
                server.unclaimed.iter_mut().rev().take_while(|it| it.start >= request.start);
            for piece in during.filter(|piece| piece.duration > 0 && is_own(piece)) {
                let Piece { thread, stack, is_wait, .. } = *piece;
                let part = TracedPart { context, thread, stack, is_wait };
                let total = self.parts.entry(part).or_default();
                *total = total.saturating_add(std::mem::take(&mut piece.duration));
            }
        }
        server.open -= 1;
        if server.open == 0 {
            self.servers.remove(&tid);
        }
    }
}

/// Whether `task` is `owner`, or is awaited by it.
fn works_for(tables: &Tables, task: TaskId, owner: TaskId) -> bool {
    let name = tables[owner].name;
    let mut awaiters = std::iter::successors(Some(task), |&task| Some(tables[task].awaited_by))
        .take_while(|task| !task.is_none());
    &*tables[name] != "[unknown]" && awaiters.any(|task| tables[task].name == name)
}

fn context_of(tables: &Tables, batch: &Batch, begin: &Event) -> Option<SpanContext> {
    let number = |name| {
        let value = batch.fields(begin, tables).get(name)?;
        u128::from_str_radix(value.as_str()?, 16).ok()
    };
    let trace_id = number("trace_id").filter(|&id| id != 0)?;
    let span_id = number("parent_span_id").and_then(|id| id.try_into().ok());
    Some(SpanContext { trace_id, span_id: span_id.unwrap_or(0) })
}

fn keep_wait(
    servers: &mut FxHashMap<u32, Server>,
    tables: &Tables,
    interval: &Interval,
    scope: &Scope,
) {
    if let Interval::Waiting(wait) = interval {
        let piece = Piece {
            start: wait.start,
            duration: scope.overlap(wait.thread, wait.start, wait.end),
            thread: wait.thread,
            stack: wait.stack,
            task: wait.task,
            is_wait: true,
        };
        keep(servers, tables, piece);
    }
}

fn keep(servers: &mut FxHashMap<u32, Server>, tables: &Tables, piece: Piece) {
    let Some(server) = servers.get_mut(&tables[piece.thread].tid) else { return };
    if server.unclaimed.len() == MAX_UNCLAIMED {
        server.unclaimed.pop_front();
    }
    // A wait is known only after its end, which can be later than the next sample.
    let place = server.unclaimed.partition_point(|earlier| earlier.start <= piece.start);
    server.unclaimed.insert(place, piece);
}
