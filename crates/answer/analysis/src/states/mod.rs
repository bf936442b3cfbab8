//! What each thread was doing at each moment, worked out once for all who ask.
//!
//! The [`Tracker`] turns switches, wakes and samples into [`Interval`]s. Those of one thread come
//! in order and never overlap; each comes when it ends, since only then is all known about it.

mod gil_owners;
mod machine;
mod polls;
mod reasons;
mod recent_stacks;
mod shape;
mod stretch;
#[cfg(test)]
mod tests;
mod throttling;
mod tracker;

pub use gil_owners::{GilOwners, Holding};
pub(crate) use polls::{Polling, call_of};
pub use reasons::Reasons;
use schemars::JsonSchema;
use serde::Serialize;
pub(crate) use shape::{Call, Code, Shape};
use stackloom_model::{
    Batch, Event, Gil, Nanos, StackId, Tables, TaskId, ThreadId, Trace, WaitReason, Waker,
};
pub(crate) use throttling::{SHORTEST_THROTTLING, Throttling};
pub use tracker::Tracker;

use crate::{Analysis, Scope};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Interval {
    Running(Run),
    Waiting(Wait),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    pub thread: ThreadId,
    pub start: Nanos,
    pub end: Nanos,
    pub cpu: Option<u16>,
}

/// One stay off the CPU: blocked from `start` to `ready`, then runnable until `end`. A preempted
/// thread is ready from the start. The timed waits that make up one wait for the GIL are joined.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Wait {
    pub thread: ThreadId,
    pub start: Nanos,
    pub ready: Nanos,
    pub end: Nanos,
    pub reason: WaitReason,
    pub stack: StackId,
    pub task: TaskId,
    pub step: u16,
    pub gil: Gil,
    pub woken_by: Waker,
    /// `NONE` unless it was woken by a thread. A new thread is woken by its creator.
    pub waker: ThreadId,
    pub waker_stack: StackId,
    /// Its process exited, which wakes every thread to end it. That is no waker.
    pub ended_by_exit: bool,
    /// It timed out, and the thread waited again. Only `why`'s timeline sets this, and gives such
    /// a wait the waker of the last try.
    pub is_retried: bool,
    /// The CPU that it queued for.
    pub cpu: Option<u16>,
    pub evidence: Evidence,
    /// How many brief waits it stands for, if they were summed.
    pub summed: u32,
}

/// How well a wait is known, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Evidence {
    #[default]
    Exact,
    /// The times are exact. Stacks were rationed, and these are those of a like wait just before.
    BorrowedStack,
    /// It stands for brief waits of which only the number and the total time are known. Their place
    /// is right to within some milliseconds, and the stack and the waker are those of a like wait.
    Summed,
    /// The trace lacks the switch that ended it, so it ends at its wake or the thread's next event.
    EstimatedEnd,
    /// Made of equal samples in a row, which may be several waits.
    Sampled,
}

impl Evidence {
    /// What a report must tell its reader.
    pub fn caveat(self) -> Option<&'static str> {
        Some(match self {
            Self::Exact => return None,
            Self::BorrowedStack => {
                "Some short waits had their stacks sampled: each thread's times and counts are \
                 exact, but their split between stacks is an estimate."
            }
            Self::Summed => {
                "Brief waits were summed: each thread's totals by reason are exact, but their \
                 moments, stacks and wakers are estimates. --profile Default records each one."
            }
            Self::EstimatedEnd => {
                "The trace lacks the switches that end some waits, so these may be too long, and \
                 runnable time may be missing. (perf records them with --switch-events.)"
            }
            Self::Sampled => {
                "These waits are sampled. For wakers and exact counts, record with --sudo on Linux, \
                 or as administrator on Windows."
            }
        })
    }
}

/// Time by how well it is known.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EvidenceTimes([Nanos; 5]);

impl EvidenceTimes {
    #[inline]
    pub fn add(&mut self, evidence: Evidence, nanos: Nanos) {
        self.0[evidence as usize] = self.0[evidence as usize].saturating_add(nanos);
    }

    /// The worst that bears on a hundredth of the time or more.
    pub fn overall(&self) -> Evidence {
        let least = self.0.iter().map(|nanos| nanos / 100).sum();
        let worst_first =
            [Evidence::Sampled, Evidence::EstimatedEnd, Evidence::Summed, Evidence::BorrowedStack];
        let worst = worst_first.into_iter().find(|&evidence| self.0[evidence as usize] > least);
        worst.unwrap_or_default()
    }
}

impl Wait {
    #[inline]
    pub fn duration(&self) -> Nanos {
        self.end - self.start
    }

    #[inline]
    pub fn is_summed(&self) -> bool {
        self.evidence == Evidence::Summed
    }

    /// How many waits it stands for.
    #[inline]
    pub fn count(&self) -> u64 {
        self.summed.max(1).into()
    }
}

impl Interval {
    #[inline]
    pub fn thread(&self) -> ThreadId {
        match self {
            Self::Running(run) => run.thread,
            Self::Waiting(wait) => wait.thread,
        }
    }

    /// Its start and its end.
    #[inline]
    pub fn span(&self) -> (Nanos, Nanos) {
        match self {
            Self::Running(run) => (run.start, run.end),
            Self::Waiting(wait) => (wait.start, wait.end),
        }
    }
}

/// An analysis of intervals. It gets those of all threads, and applies the scope itself.
pub trait Follower {
    type Output;

    /// Called after the intervals that this event ended.
    #[inline]
    fn event(&mut self, _tables: &Tables, _event: &Event, _scope: &Scope) {}

    fn interval(&mut self, tables: &Tables, interval: &Interval, scope: &Scope);

    fn finish(self, trace: &Trace, scope: &Scope) -> Self::Output;
}

/// Two followers behind one tracker.
impl<A: Follower, B: Follower> Follower for (A, B) {
    type Output = (A::Output, B::Output);

    #[inline]
    fn event(&mut self, tables: &Tables, event: &Event, scope: &Scope) {
        self.0.event(tables, event, scope);
        self.1.event(tables, event, scope);
    }

    #[inline]
    fn interval(&mut self, tables: &Tables, interval: &Interval, scope: &Scope) {
        self.0.interval(tables, interval, scope);
        self.1.interval(tables, interval, scope);
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Self::Output {
        (self.0.finish(trace, scope), self.1.finish(trace, scope))
    }
}

/// Makes an [`Analysis`] of a [`Follower`].
#[derive(Clone, Debug, Default)]
pub struct Tracked<F> {
    tracker: Tracker,
    pub follower: F,
}

impl<F> Tracked<F> {
    pub fn new(follower: F) -> Self {
        Self { tracker: Tracker::default(), follower }
    }
}

impl<F: Follower> Analysis for Tracked<F> {
    type Output = F::Output;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        let tables = &trace.tables;
        for event in &batch.events {
            let mut emit = |interval: &Interval| self.follower.interval(tables, interval, scope);
            self.tracker.step(trace, event, &mut emit);
            self.follower.event(tables, event, scope);
        }
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> F::Output {
        self.tracker.finish(trace, |ended| self.follower.interval(&trace.tables, ended, scope));
        self.follower.finish(trace, scope)
    }
}
