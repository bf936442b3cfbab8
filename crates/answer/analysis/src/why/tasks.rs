//! Explains a stretch of an asyncio task or a greenlet. Its thread cannot do that alone, since it
//! goes on with other tasks.
//!
//! The task's own steps are explained as its thread's time. Between them it is suspended, and
//! waits for a child task, for a thread or a process, for the event loop, or for what it awaits.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use stackloom_model::{Nanos, StackId, TaskId, ThreadId, WaitReason};

use super::event_loop::EventLoop;
use super::explain::Explainer;
use super::node::Node;
use super::result::Activity;
use super::spans::{Span, overlapping, shared, united};
use super::task_logs::{TaskIndex, TaskLogs};
use crate::states::{Call, Code, Shape};
use crate::tasks::awaited_path;
use crate::{OrderedMap, PathId};

const DEEPEST_TASK: usize = 32;

/// What did the work that a task awaited.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Helper {
    Task(TaskIndex),
    Thread(ThreadId),
}

#[derive(Default)]
struct Await {
    nanos: Nanos,
    count: u64,
    reason: WaitReason,
    longest: Span,
    helpers: OrderedMap<Helper, Vec<Span>>,
}

/// One task's time, sorted by what it did.
#[derive(Default)]
struct Sorted {
    /// It ran, or it is not known to have been suspended.
    of_thread: Vec<Span>,
    behind_loop: Vec<Span>,
    awaits: OrderedMap<PathId, Await>,
}

struct TaskExplainer<'a, 'b> {
    explainer: &'b mut Explainer<'a>,
    tasks: &'b TaskLogs,
    event_loop: EventLoop<'a>,
    thread: ThreadId,
    shapes: FxHashMap<StackId, Shape>,
    /// The tasks that await the one being explained.
    chain: Vec<TaskIndex>,
}

impl Explainer<'_> {
    /// `task` needs only its name. If no sample shows it, this explains its thread. With `may_guess`,
    /// as for a request, a task that lived exactly as long as `span` will do in its place.
    pub fn explain_task(
        &mut self,
        thread: ThreadId,
        task: TaskId,
        span: Span,
        may_guess: bool,
    ) -> Vec<Node> {
        let tables = self.names.tables;
        let timeline = self.timeline;
        let Some(log) =
            timeline.threads.get(&tables[thread].tid).filter(|_| may_guess || !task.is_none())
        else {
            return self.explain(thread, &[span]);
        };
        let mut tasks = TaskLogs::of(tables, timeline, log, span);
        let named = tasks.find(tables[task].name, span);
        let guess = || tasks.unnamed_task_like(span).filter(|_| may_guess);
        let Some(subject) = named.or_else(guess) else {
            return self.explain(thread, &[span]);
        };
        let mut explainer = TaskExplainer {
            event_loop: EventLoop::new(tables, timeline, log, span, tasks.most_at_once(span)),
            thread: self.names.final_thread(log.thread),
            explainer: self,
            tasks: &tasks,
            shapes: FxHashMap::default(),
            chain: Vec::new(),
        };
        explainer.explain(subject, &[span])
    }
}

impl TaskExplainer<'_, '_> {
    fn explain(&mut self, task: TaskIndex, spans: &[Span]) -> Vec<Node> {
        if self.chain.contains(&task) || self.chain.len() == DEEPEST_TASK {
            return Vec::new();
        }
        self.chain.push(task);
        let mut sorted = Sorted::default();
        for &span in spans {
            self.sort(&mut sorted, task, span);
        }
        let of_task = Node { thread: self.thread, task: self.tasks[task].row, ..Node::default() };
        let mut nodes = self.explainer.explain(self.thread, &united(sorted.of_thread));
        let behind_loop = united(sorted.behind_loop);
        if !behind_loop.is_empty() {
            nodes.push(Node {
                state: Activity::Runnable,
                nanos: super::spans::length(behind_loop.iter().copied()),
                count: behind_loop.len() as u64,
                parts: self.explainer.explain(self.thread, &behind_loop),
                ..of_task
            });
        }
        for (path, awaited) in sorted.awaits {
            let mut parts = Vec::new();
            for (helper, spans) in awaited.helpers {
                parts.extend(match helper {
                    Helper::Task(child) => self.explain(child, &united(spans)),
                    Helper::Thread(other) => {
                        self.explainer.explain_for(self.thread, other, &united(spans))
                    }
                });
            }
            parts.sort_by_key(|node| Reverse(node.nanos));
            nodes.push(Node {
                state: Activity::Blocked,
                path,
                nanos: awaited.nanos,
                count: awaited.count,
                reason: Some(awaited.reason),
                outbound: self.event_loop.outbound_at(of_task.task, awaited.longest),
                parts,
                ..of_task
            });
        }
        self.chain.pop();
        nodes.sort_by_key(|node| Reverse(node.nanos));
        nodes
    }

    fn sort(&mut self, sorted: &mut Sorted, task: TaskIndex, span: Span) {
        let mut now = span.0;
        for &step in overlapping(&self.tasks[task].steps, span, |step| *step) {
            let Some(step) = shared(step, span) else { continue };
            self.sort_gap(sorted, task, (now, step.0));
            sorted.of_thread.push(step);
            now = step.1;
        }
        self.sort_gap(sorted, task, (now, span.1));
    }

    /// The task was not seen to run in `gap`. A suspension reaches as far as samples leave room for.
    fn sort_gap(&mut self, sorted: &mut Sorted, task: TaskIndex, gap: Span) {
        if gap.0 >= gap.1 {
            return;
        }
        let slack = self.tasks.slack;
        let mut now = gap.0;
        let seen = overlapping(&self.tasks[task].suspensions, gap, |seen| seen.span);
        for (index, suspension) in seen.iter().enumerate() {
            let Some((mut start, mut end)) = shared(suspension.span, gap) else { continue };
            if start - now <= slack {
                start = now;
            } else {
                sorted.of_thread.push((now, start));
            }
            if index + 1 == seen.len() && gap.1 - end <= slack {
                end = gap.1;
            }
            self.sort_await(sorted, task, suspension.stack, (start, end));
            now = end;
        }
        if now < gap.1 {
            sorted.of_thread.push((now, gap.1));
        }
    }

    fn sort_await(&mut self, sorted: &mut Sorted, task: TaskIndex, stack: StackId, span: Span) {
        let tables = self.explainer.names.tables;
        let shape = *self.shapes.entry(stack).or_insert_with(|| Shape::of(tables, stack));
        let children = self.tasks.awaited_children(task, span, shape.call == Call::Join);
        let mut helpers: Vec<_> =
            children.into_iter().map(|(child, span)| (Helper::Task(child), span)).collect();
        let mut end = span.1;
        if helpers.is_empty() {
            end = self.event_loop.busy_since(span);
            if end < span.1 {
                sorted.behind_loop.push((end, span.1));
            }
            let threads = self.event_loop.helpers(shape, (span.0, end), span.1, self.tasks.slack);
            helpers
                .extend(threads.into_iter().map(|(thread, span)| (Helper::Thread(thread), span)));
        }
        if end <= span.0 {
            return;
        }
        let names = &mut self.explainer.names;
        let path = match shape.code {
            Code::Library | Code::Unknown => awaited_path(names, self.tasks[task].row, stack),
            Code::Entry | Code::Handler => names.path(stack),
        };
        let awaited = sorted.awaits.entry(path).or_default();
        awaited.nanos += end - span.0;
        awaited.count += 1;
        if end - span.0 > awaited.longest.1 - awaited.longest.0 {
            awaited.longest = (span.0, end);
        }
        awaited.reason = reason(shape.call);
        for (helper, span) in helpers {
            awaited.helpers.entry(helper).or_default().push(span);
        }
    }
}

/// What a thread's wait in the same kind of call would be.
fn reason(call: Call) -> WaitReason {
    match call {
        Call::Sleep => WaitReason::Sleep,
        Call::Lock | Call::Take | Call::Signal => WaitReason::Lock,
        Call::Receive | Call::Accept => WaitReason::Network,
        Call::Subprocess => WaitReason::Child,
        _ => WaitReason::Other,
    }
}
