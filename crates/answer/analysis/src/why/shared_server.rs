//! Explains a server's time while a client waited for it. One thread can serve many clients, as in
//! Redis or an event loop, and what it did for the others is a queue to this one.

use std::cmp::Reverse;

use stackloom_model::{Nanos, StringId, Tables, ThreadId, WaitReason, is_statement};

use super::explain::Explainer;
use super::node::Node;
use super::result::Activity;
use super::spans::{Span, length, overlapping, shared, united, without};
use super::timeline::{ServedRequest, ThreadLog};
use crate::{OrderedMap, PathId};

/// Following a task is slow, so a wait must be this many times longer than a negligible one.
const WORTH_A_TASK: Nanos = 20;
/// How many requests that began before a wait are looked through for those that it overlaps.
const MOST_EARLIER: usize = 256;
/// PostgreSQL waits for everything in a poll, and only these callers tell for what.
const POLLERS: [(&str, WaitReason); 3] = [
    ("ProcSleep", WaitReason::Lock),
    ("secure_read", WaitReason::Network),
    ("pg_sleep", WaitReason::Sleep),
];

impl Explainer<'_> {
    pub fn true_reason(&self, reason: WaitReason, path: PathId) -> WaitReason {
        let tables = self.names.tables;
        let mut frames = self.names.paths.frames(path).take_while(|_| reason == WaitReason::Poll);
        let known = frames.find_map(|frame| {
            let name = &*tables[tables.function_of(frame).name];
            POLLERS.into_iter().find(|poller| poller.0 == name)
        });
        known.map_or(reason, |poller| poller.1)
    }

    /// The server woke its client at the end of each span. It need not have served any request.
    pub fn explain_server(&mut self, server: ThreadId, spans: &[Span]) -> Vec<Node> {
        let tables = self.names.tables;
        let log = self.timeline.threads.get(&tables[server].tid);
        let Some(log) = log.filter(|log| !log.requests.is_empty() && !self.ends_chain(server))
        else {
            return self.explain(server, spans);
        };
        let (mut nodes, mut plain) = (Vec::new(), Vec::new());
        let mut queues = OrderedMap::<StringId, Vec<Span>>::default();
        for &span in spans {
            let during = requests_during(log, span);
            let Some(own) = answered_last(&during, span.1).filter(|_| during.len() > 1) else {
                plain.push(span);
                continue;
            };
            let mut rest = vec![span];
            if let Some(served) = shared(own.span, span)
                && !own.task.is_none()
                && served.1 - served.0 >= self.negligible.saturating_mul(WORTH_A_TASK)
            {
                let mut parts = self.explain_task(server, own.task, served, false);
                let of_task = parts.iter_mut().filter(|part| !part.task.is_none());
                of_task.for_each(|part| part.request = Some(own.name));
                nodes.extend(parts);
                rest = without(&rest, &[served]);
            }
            let queue = without(&time_for_others(tables, &during, own, span), &idle(log, span));
            plain.extend(without(&rest, &queue));
            queues.entry(own.name).or_default().extend(queue);
        }
        nodes.extend(self.explain(server, &plain));
        for (name, queue) in queues.into_iter().filter(|(_, queue)| !queue.is_empty()) {
            nodes.push(Node {
                state: Activity::Runnable,
                thread: self.names.final_thread(server),
                nanos: length(queue.iter().copied()),
                count: queue.len() as u64,
                request: Some(name),
                is_queued_at_server: true,
                parts: self.explain(server, &queue),
                ..Node::default()
            });
        }
        nodes.sort_by_key(|node| Reverse(node.nanos));
        nodes
    }
}

fn requests_during(log: &ThreadLog, span: Span) -> Vec<ServedRequest> {
    let within = log.requests_before(span.1).take_while(|request| request.span.0 >= span.0).count();
    let near = log.requests_before(span.1).take(within + MOST_EARLIER);
    near.filter(|request| request.span.1 > span.0).copied().collect()
}

/// A reply is dated when its send returns, which is just after it has woken the client.
fn answered_last(requests: &[ServedRequest], woken: Nanos) -> Option<ServedRequest> {
    let distance =
        |request: &&ServedRequest| (request.span.1 < woken, request.span.1.abs_diff(woken));
    requests.iter().min_by_key(distance).copied()
}

/// The time in `span` when other requests were open and `own` had not been read. A database runs
/// each command as soon as it has read it, so there also the time after another was read.
fn time_for_others(
    tables: &Tables,
    all: &[ServedRequest],
    own: ServedRequest,
    span: Span,
) -> Vec<Span> {
    let runs_at_once = own.task.is_none() && is_statement(&tables[own.name]);
    let ahead = all.iter().filter_map(|other| match other.span.0.cmp(&own.span.0) {
        std::cmp::Ordering::Less => shared(other.span, (span.0, own.span.0)),
        std::cmp::Ordering::Greater if runs_at_once => shared(other.span, span),
        _ => None,
    });
    united(ahead.collect())
}

/// When the server had nothing to do.
fn idle(log: &ThreadLog, span: Span) -> Vec<Span> {
    let waits = overlapping(&log.waits, span, |wait| (wait.start, wait.end)).iter();
    let polls = waits.filter(|wait| wait.reason == WaitReason::Poll && wait.task.is_none());
    polls.map(|wait| (wait.start, wait.end)).collect()
}
