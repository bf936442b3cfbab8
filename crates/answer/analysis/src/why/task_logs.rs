//! The tasks of one thread's process during one stretch: when each ran, and which awaits which.

use std::ops::Index;

use stackloom_model::{Nanos, StringId, Tables, TaskId};

use super::spans::{Span, overlapping, shared, united};
use super::timeline::{Suspension, ThreadLog, Timeline};
use crate::OrderedMap;
use crate::tasks::{TaskIdentity, given_name};

/// Suspended tasks are sampled at most this often.
const LEAST_SAMPLE_INTERVAL: Nanos = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TaskIndex(usize);

/// Its lists are in order and apart.
#[derive(Clone, Debug, Default)]
pub(super) struct TaskLog {
    /// One of its rows; one with an awaiter if it has any.
    pub row: TaskId,
    pub steps: Vec<Span>,
    pub suspensions: Vec<Suspension>,
    children: Vec<TaskIndex>,
    /// From its first sample to its last.
    life: Span,
    is_awaited: bool,
    is_unnamed: bool,
    /// It was seen in two places at once, so it is several tasks that cannot be told apart.
    is_several: bool,
}

pub(super) struct TaskLogs {
    logs: OrderedMap<TaskIdentity, TaskLog>,
    /// How far from the truth the edge of a suspension can be.
    pub slack: Nanos,
}

impl Index<TaskIndex> for TaskLogs {
    type Output = TaskLog;

    fn index(&self, task: TaskIndex) -> &TaskLog {
        &self.logs[task.0]
    }
}

impl TaskLog {
    fn meet(&mut self, tables: &Tables, row: TaskId) -> &mut Self {
        if !self.is_awaited {
            self.row = row;
            self.is_unnamed = given_name(&tables[tables[row].name]).is_none();
            self.is_awaited = !tables[row].awaited_by.is_none();
        }
        self
    }

    fn tidy(&mut self) {
        self.steps = united(std::mem::take(&mut self.steps));
        self.suspensions.sort_by_key(|seen| seen.span);
        let mut now = 0;
        for seen in &mut self.suspensions {
            self.is_several |= seen.span.0.saturating_add(seen.interval) <= now;
            seen.span.0 = seen.span.0.max(now);
            now = now.max(seen.span.1);
        }
        self.suspensions.retain(|seen| seen.span.0 < seen.span.1);
        let sampled = |seen: &Suspension| {
            (seen.span.0.saturating_add(seen.interval).min(seen.span.1 - 1), seen.span.1)
        };
        let spans = self.suspensions.iter().map(sampled).chain(self.steps.iter().copied());
        self.life = spans.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).unwrap_or_default();
    }
}

impl TaskLogs {
    pub fn of(tables: &Tables, timeline: &Timeline, thread: &ThreadLog, span: Span) -> Self {
        let pid = tables[thread.thread].pid;
        let identity = |row| TaskIdentity::of(tables, pid, row);
        let mut logs = OrderedMap::<TaskIdentity, TaskLog>::default();
        // A first sample also stands for time in which its task may not have existed.
        let is_within = |seen: &&Suspension| {
            seen.span.0.saturating_add(seen.interval) <= span.1 && seen.span.1 > span.0
        };
        for seen in timeline.suspensions(pid).filter(is_within) {
            let log = logs.entry(identity(seen.task)).or_default();
            log.meet(tables, seen.task).suspensions.push(*seen);
        }
        for step in overlapping(&thread.steps, span, |step| step.span) {
            let log = logs.entry(identity(step.task)).or_default();
            log.meet(tables, step.task).steps.push(step.span);
        }
        for index in 0..logs.len() {
            logs[index].tidy();
            let awaiter = tables[logs[index].row].awaited_by;
            if logs[index].is_awaited {
                // A task that only awaits can be missed by every sample.
                let parent = logs.entry(identity(awaiter)).or_default();
                parent.meet(tables, awaiter).children.push(TaskIndex(index));
            }
        }
        let round = timeline.longest_task_round(pid, span).max(LEAST_SAMPLE_INTERVAL);
        Self { logs, slack: round.saturating_add(LEAST_SAMPLE_INTERVAL) }
    }

    /// The task of this name that was there during `span`.
    pub fn find(&mut self, name: StringId, span: Span) -> Option<TaskIndex> {
        let mut named: Vec<_> =
            (0..self.logs.len()).filter(|&at| self.logs.keys()[at].name == name).collect();
        named.sort_by_key(|&at| self.logs[at].life);
        let lives: Vec<_> = named.iter().map(|&at| self.logs[at].life).collect();
        if lives.windows(2).any(|pair| pair[1].0.saturating_add(self.slack) < pair[0].1) {
            let misfit =
                |life: Span| life.0.abs_diff(span.0).saturating_add(life.1.abs_diff(span.1));
            return named.into_iter().min_by_key(|&at| misfit(self.logs[at].life)).map(TaskIndex);
        }
        // They follow one another, so they are one task, awaited by others at different times.
        let (&first, others) = named.split_first()?;
        for &other in others {
            let other = std::mem::take(&mut self.logs[other]);
            let log = &mut self.logs[first];
            log.steps.extend(other.steps);
            log.suspensions.extend(other.suspensions);
            log.children.extend(other.children);
        }
        self.logs[first].tidy();
        Some(TaskIndex(first))
    }

    /// About how many tasks share the event loop.
    pub fn most_at_once(&self, span: Span) -> usize {
        let middle = span.0.midpoint(span.1);
        self.logs.values().filter(|log| (log.life.0..=log.life.1).contains(&middle)).count()
    }

    /// The children that kept `parent` suspended during `span`, each with its part of that: the
    /// one that ended last, before it the one that ended as that began, and so on.
    ///
    /// With `joins`, the parent is known to wait for a task, which may go on afterwards.
    pub fn awaited_children(
        &self,
        parent: TaskIndex,
        span: Span,
        joins: bool,
    ) -> Vec<(TaskIndex, Span)> {
        let mut children = self[parent].children.clone();
        if children.is_empty() && joins {
            children.extend(self.only_task_like(span, |task| task != parent));
        }
        children.retain(|&child| shared(self[child].life, span).is_some());
        children.sort_by_key(|&child| {
            let (start, end) = self[child].life;
            (end, std::cmp::Reverse(start))
        });
        let mut found = Vec::new();
        let mut end = span.1;
        while let Some(child) = children.pop().filter(|_| end > span.0) {
            let life = self[child].life;
            let outlives = life.1 > end.saturating_add(self.slack) && !(joins && found.is_empty());
            if outlives || life.0 >= end {
                continue;
            }
            if life.1.saturating_add(self.slack) < end {
                break;
            }
            let start = if life.0 <= span.0.saturating_add(self.slack) { span.0 } else { life.0 };
            found.push((child, (start, end)));
            end = start;
        }
        found
    }

    /// The task that a server made for a request, whose range does not name it.
    pub fn unnamed_task_like(&self, span: Span) -> Option<TaskIndex> {
        let may_be = |task| self[task].is_unnamed && !self[task].suspensions.is_empty();
        let longest_await = |task: TaskIndex| {
            let suspensions = self[task].suspensions.iter();
            suspensions.max_by_key(|seen| seen.span.1 - seen.span.0).map(|seen| seen.stack)
        };
        // Of several that awaited the same thing, any will do.
        let mut alike = self.tasks_like(span, may_be);
        let first = alike.next().filter(|&task| !self[task].is_several)?;
        alike.all(|other| longest_await(other) == longest_await(first)).then_some(first)
    }

    /// Where the trace does not say who awaits a task: the only one that began and ended with `span`.
    fn only_task_like(&self, span: Span, may_be: impl Fn(TaskIndex) -> bool) -> Option<TaskIndex> {
        let mut alike = self.tasks_like(span, may_be);
        let first = alike.next()?;
        (alike.next().is_none() && !self[first].is_several).then_some(first)
    }

    fn tasks_like(
        &self,
        span: Span,
        may_be: impl Fn(TaskIndex) -> bool,
    ) -> impl Iterator<Item = TaskIndex> {
        let is_near = |a: Nanos, b: Nanos| a.abs_diff(b) <= self.slack;
        (0..self.logs.len()).map(TaskIndex).filter(move |&task| {
            let log = &self[task];
            may_be(task)
                && !log.is_awaited
                && is_near(log.life.0, span.0)
                && is_near(log.life.1, span.1)
        })
    }
}
