//! What a traced thread is doing, as far as the records so far tell.

use stackloom_model::{Collector, Loss, Nanos, StackId, ThreadId, Waker};

/// A wait of this length gets its stacks whatever the budget.
pub const LONG_WAIT: Nanos = 20_000_000;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Activity {
    #[default]
    Unknown,
    /// A wake can overtake the switch that it ends. It can also find that there is nothing to end.
    Running {
        early_wake: Option<Cause>,
    },
    Runnable {
        since: Nanos,
    },
    Blocked {
        since: Nanos,
        missing: Missing,
        early_wake: Option<Cause>,
    },
}

/// What the trace lacks of a wait's stack. Reading the blocked thread makes up for either.
#[derive(Clone, Copy, PartialEq)]
pub enum Missing {
    Nothing,
    Stack,
    PythonFrames,
    /// The stack will be taken when the wait ends, if that is long by then.
    StackForNow,
}

/// The last time that a thread lost its CPU within a system call.
#[derive(Clone, Copy, Default)]
pub struct Preemption {
    pub call: i64,
    pub first_argument: u64,
    pub from: Nanos,
    pub until: Nanos,
}

/// What woke a thread.
#[derive(Clone, Copy, PartialEq)]
pub struct Cause {
    pub by: Waker,
    pub thread: ThreadId,
    pub stack: StackId,
    pub time: Nanos,
}

impl Activity {
    pub const RUNNING: Self = Self::Running { early_wake: None };

    /// Goes on to `next`, and gives what was before. What a wait still lacks as it ends is lost.
    #[inline]
    pub fn change(&mut self, next: Self, time: Nanos, out: &mut Collector) -> Self {
        match *self {
            Self::Blocked { since, missing: Missing::Stack, .. } if time >= since + LONG_WAIT => {
                out.lose(Loss::MissingStack, 1, since, time);
            }
            Self::Blocked { since, missing: Missing::PythonFrames, .. } => {
                out.lose(Loss::MissingPythonFrames, 1, since, time.max(since));
            }
            _ => {}
        }
        std::mem::replace(self, next)
    }

    pub fn forget_ids(&mut self) {
        if let Self::Running { early_wake } | Self::Blocked { early_wake, .. } = self {
            *early_wake = None;
        }
    }
}
