//! What an event loop's thread shows of why one of its tasks stayed suspended.

use std::cell::OnceCell;

use rustc_hash::FxHashMap;
use stackloom_model::{Nanos, Tables, TaskId, ThreadId, WaitReason, Waker};

use super::spans::{Span, length, overlapping, shared};
use super::timeline::{MARGIN, OutboundSpan, ThreadLog, Timeline};
use crate::states::{Call, Code, Shape, Wait};
use crate::tasks::DEFAULT_STALL;

/// A task whose result has come runs within this many rounds of the loop.
const ROUNDS_TO_RESUME: usize = 3;

pub(super) struct EventLoop<'a> {
    tables: &'a Tables,
    timeline: &'a Timeline,
    log: &'a ThreadLog,
    whole: Span,
    tasks_at_once: usize,
    /// In the order of their ends.
    jobs: OnceCell<Vec<Job>>,
}

/// What a pool's thread does between two waits for work.
#[derive(Clone, Copy)]
struct Job {
    thread: ThreadId,
    span: Span,
}

fn waits_within(log: &ThreadLog, span: Span) -> &[Wait] {
    overlapping(&log.waits, span, |wait| (wait.start, wait.end))
}

/// Whether it is the loop's own wait, for anything to do.
fn is_polling(wait: &Wait) -> bool {
    wait.task.is_none()
        && matches!(wait.reason, WaitReason::Poll | WaitReason::Network | WaitReason::Other)
}

impl<'a> EventLoop<'a> {
    /// It will be asked about parts of `whole`.
    pub fn new(
        tables: &'a Tables,
        timeline: &'a Timeline,
        log: &'a ThreadLog,
        whole: Span,
        tasks_at_once: usize,
    ) -> Self {
        Self { tables, timeline, log, whole, tasks_at_once, jobs: OnceCell::new() }
    }

    pub fn outbound_at(&self, task: TaskId, span: Span) -> Option<OutboundSpan> {
        self.log.outbound_at(self.tables, task, span.0.midpoint(span.1))
    }

    /// From when on a task that was suspended during `span` may have waited only for its turn.
    /// Each time that the loop goes round, it would have resumed a task that was ready.
    pub fn busy_since(&self, span: Span) -> Nanos {
        let waits = waits_within(self.log, span);
        let steps = overlapping(&self.log.steps, span, |step| step.span);
        let polls = || waits.iter().filter(|wait| is_polling(wait));
        let idle = length(polls().filter_map(|wait| shared((wait.start, wait.ready), span)));
        let stalls = steps.iter().filter(|step| step.span.1 - step.span.0 >= DEFAULT_STALL);
        let stalled = length(stalls.filter_map(|step| shared(step.span, span)));
        // Samples cannot tell one long await from many at one line, each held up by a stall.
        if idle < (span.1 - span.0) / 10 && stalled >= (span.1 - span.0) / 2 {
            return span.0;
        }

        let mut since = polls().next_back().map_or(span.0, |wait| wait.ready.clamp(span.0, span.1));
        let mut turns = FxHashMap::<_, usize>::default();
        let most_steps = ROUNDS_TO_RESUME * self.tasks_at_once.max(1);
        for (later, step) in steps.iter().rev().enumerate() {
            let turns = turns.entry(self.tables[step.task].name).or_default();
            *turns += 1;
            if *turns > ROUNDS_TO_RESUME || later >= most_steps || step.span.1 <= since {
                since = since.max(step.span.1.min(span.1));
                break;
            }
        }
        let callbacks = waits
            .iter()
            .filter(|wait| wait.task.is_none() && !is_polling(wait) && !wait.is_delay());
        let work = steps.iter().map(|step| step.span).chain(callbacks.map(|at| (at.start, at.end)));
        let busy = length(work.filter_map(|work| shared(work, (since, span.1))));
        if busy > (span.1 - since) / 2 { since } else { span.1 }
    }

    /// The threads that worked for an await during `span`, whose task ran again at `resumed`.
    pub fn helpers(
        &self,
        shape: Shape,
        span: Span,
        resumed: Nanos,
        slack: Nanos,
    ) -> Vec<(ThreadId, Span)> {
        // Within the slack any job would fit.
        if span.1 - span.0 <= slack {
            return Vec::new();
        }
        let mut helpers = Vec::new();
        // `run_in_executor` returns a bare future, which shows no frame.
        if shape.call == Call::InThread || shape.call == Call::Other && shape.is_direct {
            helpers = self.jobs_for(span, resumed, slack, shape.call == Call::InThread);
        }
        if helpers.is_empty() && matches!(shape.call, Call::Other | Call::Receive) {
            helpers.extend(self.server_for(span, slack).map(|server| (server, span)));
        }
        helpers
    }

    /// Jobs that fill `span` from its end back to its start. If there `must_be` one, then one
    /// that began late will do: it queued for a thread.
    fn jobs_for(
        &self,
        span: Span,
        resumed: Nanos,
        slack: Nanos,
        must_be: bool,
    ) -> Vec<(ThreadId, Span)> {
        let jobs = self.jobs.get_or_init(|| self.find_jobs());
        let earliest = span.0.saturating_sub(slack);
        let mut found = Vec::new();
        let mut end = span.1;
        let mut latest = resumed.saturating_add(slack);
        let mut is_only_choice = false;
        while end > span.0.saturating_add(slack) {
            let first = jobs.partition_point(|job| job.span.1 < end.saturating_sub(slack));
            let ending = jobs[first..].iter().take_while(|job| job.span.1 <= latest);
            let fitting: Vec<_> =
                ending.filter(|job| (earliest..end).contains(&job.span.0)).collect();
            let misfit =
                |job: &&&Job| job.span.0.abs_diff(span.0).saturating_add(job.span.1.abs_diff(end));
            let Some(job) = fitting.iter().min_by_key(misfit) else { break };
            is_only_choice |= found.is_empty() && fitting.len() == 1;
            found.extend(shared(job.span, (span.0, end)).map(|part| (job.thread, part)));
            end = job.span.0;
            latest = end;
        }
        if end > span.0.saturating_add(slack) {
            found.truncate(usize::from(must_be && is_only_choice));
        }
        found
    }

    fn find_jobs(&self) -> Vec<Job> {
        let own = self.tables[self.log.thread];
        let mut is_library = FxHashMap::default();
        let mut jobs = Vec::new();
        for log in self.timeline.threads.values() {
            let thread = log.thread;
            let is_sibling =
                self.tables[thread].pid == own.pid && self.tables[thread].tid != own.tid;
            let Some((mut start, last)) = log.life().filter(|_| is_sibling) else { continue };
            let first =
                log.waits.partition_point(|wait| wait.end < self.whole.0.saturating_sub(MARGIN));
            let mut end = last;
            for wait in log.waits[first..].iter().filter(|wait| wait.reason == WaitReason::Lock) {
                let shape = || Shape::of(self.tables, wait.stack).code == Code::Library;
                if !*is_library.entry(wait.stack).or_insert_with(shape) {
                    continue;
                }
                if wait.start > self.whole.1 {
                    end = wait.start;
                    break;
                }
                jobs.push(Job { thread, span: (start, wait.start) });
                start = wait.ready;
            }
            jobs.push(Job { thread, span: (start, end) });
        }
        jobs.retain(|job| job.span.0 < job.span.1);
        jobs.sort_by_key(|job| job.span.1);
        jobs
    }

    /// The thread that the loop woke as `span` began, and that alone woke the loop as it ended.
    fn server_for(&self, span: Span, slack: Nanos) -> Option<ThreadId> {
        let around = |time: Nanos| (time.saturating_sub(slack), time.saturating_add(slack));
        let ends_within = |wait: &Wait, (from, to): Span| (from..=to).contains(&wait.ready);
        let tid = |thread: ThreadId| self.tables[thread].tid;
        let asked_near_start = |server: ThreadId| {
            let Some(log) = self.timeline.threads.get(&tid(server)) else { return false };
            waits_within(log, around(span.0)).iter().any(|wait| {
                !wait.is_delay()
                    && ends_within(wait, around(span.0))
                    && tid(wait.waker) == tid(self.log.thread)
            })
        };
        let mut servers = waits_within(self.log, around(span.1))
            .iter()
            .filter(|wait| is_polling(wait) && !wait.is_retried && wait.woken_by == Waker::Thread)
            .filter(|wait| ends_within(wait, around(span.1)) && asked_near_start(wait.waker))
            .map(|wait| wait.waker);
        let server = servers.next()?;
        servers.all(|other| tid(other) == tid(server)).then_some(server)
    }
}
