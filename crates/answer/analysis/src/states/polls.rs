//! Finds the waits that are one: a library that polls waits with a timeout, and then waits again.

use stackloom_model::{FunctionKind, Nanos, StackId, Tables, WaitReason, Waker};

use super::{Evidence, Wait};

/// Between two tries a thread runs for at most this part of the try before, within these bounds.
const RETRY_SHARE: Nanos = 10;
const LEAST_RETRY_TIME: Nanos = 100_000;
const MOST_RETRY_TIME: Nanos = 10_000_000;
/// Samples do not show that a wait timed out, so there only a far shorter run is taken for a retry.
const SAMPLED_RETRY_SHARE: Nanos = 50;

/// Follows the waits of one thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Polling {
    timed_out: Option<TimedOut>,
}

#[derive(Clone, Copy, Debug)]
struct TimedOut {
    stack: StackId,
    reason: WaitReason,
    /// A wait that begins later than this is a new one.
    retry_by: Nanos,
}

impl Wait {
    /// A wait for a CPU or the GIL can come at any point, and does not change what the thread is at.
    #[inline]
    pub fn is_delay(&self) -> bool {
        matches!(self.reason, WaitReason::Preempted | WaitReason::Gil)
    }
}

impl Polling {
    /// Whether `wait` goes on from the last one that was no [delay](Wait::is_delay).
    #[inline]
    pub fn is_retry(&mut self, tables: &Tables, wait: &Wait) -> bool {
        if wait.is_delay() {
            if let Some(earlier) = &mut self.timed_out {
                earlier.retry_by = earlier.retry_by.saturating_add(wait.duration());
            }
            return false;
        }
        let earlier = std::mem::replace(&mut self.timed_out, TimedOut::of(wait));
        !wait.is_summed() && earlier.is_some_and(|earlier| earlier.goes_on_in(tables, wait))
    }
}

impl TimedOut {
    #[inline]
    fn of(wait: &Wait) -> Option<Self> {
        let share = match (wait.woken_by, wait.evidence) {
            (_, Evidence::Summed) => return None,
            (Waker::Timer, _) => RETRY_SHARE,
            (_, Evidence::Sampled) => SAMPLED_RETRY_SHARE,
            _ => return None,
        };
        let retry_time = (wait.duration() / share).clamp(LEAST_RETRY_TIME, MOST_RETRY_TIME);
        let retry_by = wait.end.saturating_add(retry_time);
        Some(Self { stack: wait.stack, reason: wait.reason, retry_by })
    }

    fn goes_on_in(self, tables: &Tables, wait: &Wait) -> bool {
        if wait.start > self.retry_by || wait.reason != self.reason || wait.stack.is_none() {
            return false;
        }
        let call = call_of(tables, wait.stack);
        let is_same = wait.stack == self.stack || call == call_of(tables, self.stack);
        match wait.reason {
            // The user's sleeps are meant. A library's, in a row, are its way to wait for something.
            WaitReason::Sleep => {
                let sleeper = tables.function_of(tables[call].frame);
                is_same && sleeper.kind == FunctionKind::Python && !sleeper.is_own()
            }
            WaitReason::Other => false,
            _ => is_same,
        }
    }
}

/// A stack down to its innermost Python frame, or else without its kernel frames. What lies below
/// differs between a wait that a capture saw begin and one that it found.
pub(crate) fn call_of(tables: &Tables, stack: StackId) -> StackId {
    let outwards = || {
        std::iter::successors(Some(stack), |&stack| Some(tables[stack].caller))
            .take_while(|stack| !stack.is_none())
    };
    let kind = |stack: StackId| tables.function_of(tables[stack].frame).kind;
    outwards()
        .find(|&outer| kind(outer) == FunctionKind::Python)
        .or_else(|| outwards().find(|&outer| kind(outer) != FunctionKind::Kernel))
        .unwrap_or(stack)
}
