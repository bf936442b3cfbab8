//! Stacks for the short waits that a capture, past its budget, timed but took no stack of.
//!
//! Each borrows from the thread's latest wait that has a stack, the same reason and about the same
//! length. The capture picks those by chance, so each stack gets its share of the waits; matching
//! the length keeps the time of slow waits from going to the stack of quick ones.

use stackloom_model::{Nanos, WaitReason, Waker};

use super::{Evidence, Wait};

/// A wait of this length always stands for itself alone.
const LONG_WAIT: Nanos = 20_000_000;

#[derive(Clone, Debug, Default)]
pub struct Donors(Vec<(u32, Wait)>);

/// Lengths within a factor of four or so are alike, and so are all under 16 µs.
fn length_class(wait: &Wait) -> u32 {
    (wait.duration() >> 12).max(1).ilog2() / 2
}

impl Donors {
    #[inline]
    pub fn remember(&mut self, wait: &Wait) {
        if wait.stack.is_none() || wait.duration() >= LONG_WAIT {
            return;
        }
        let class = length_class(wait);
        match self.0.iter_mut().find(|(of, donor)| *of == class && donor.reason == wait.reason) {
            Some((_, donor)) => *donor = *wait,
            None => self.0.push((class, *wait)),
        }
    }

    pub fn lend(&self, wait: &mut Wait) {
        if wait.duration() >= LONG_WAIT {
            return;
        }
        let fits = |donor: &Wait| match wait.reason {
            // The reason may have been rationed along with the stack.
            WaitReason::Other => donor.reason != WaitReason::Preempted,
            reason => donor.reason == reason,
        };
        let class = length_class(wait);
        let donors = self.0.iter().filter(|(_, donor)| fits(donor));
        let nearest = donors.min_by_key(|(of, donor)| (of.abs_diff(class), !donor.end));
        let Some((_, donor)) = nearest else { return };
        (wait.stack, wait.reason) = (donor.stack, donor.reason);
        if (wait.woken_by, wait.waker) == (Waker::Thread, donor.waker)
            && !donor.waker_stack.is_none()
        {
            wait.waker_stack = donor.waker_stack;
        }
        wait.evidence = wait.evidence.max(Evidence::BorrowedStack);
    }
}
