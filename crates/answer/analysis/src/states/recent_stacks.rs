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
pub struct RecentStacks {
    /// The reason and the length class of each wait, apart so that they are quick to search.
    keys: Vec<(WaitReason, u8)>,
    waits: Vec<Wait>,
}

/// Lengths within a factor of four or so are alike, and so are all under 16 µs.
fn length_class(wait: &Wait) -> u8 {
    (wait.duration() >> 12).max(1).ilog2() as u8 / 2
}

impl RecentStacks {
    #[inline]
    pub fn remember(&mut self, wait: &Wait) {
        if wait.stack.is_none() || wait.duration() >= LONG_WAIT {
            return;
        }
        let class = length_class(wait);
        match self.same(wait.reason, class) {
            Some(like) => self.waits[like] = *wait,
            None => {
                self.keys.push((wait.reason, class));
                self.waits.push(*wait);
            }
        }
    }

    #[inline]
    fn same(&self, reason: WaitReason, class: u8) -> Option<usize> {
        self.keys.iter().position(|&key| key == (reason, class))
    }

    fn nearest(&self, reason: WaitReason, class: u8) -> Option<usize> {
        let (mut nearest, mut least) = (None, u8::MAX);
        for (like, &(of, length)) in self.keys.iter().enumerate() {
            // The reason may have been rationed along with the stack.
            let fits = of == reason || reason == WaitReason::Other && of != WaitReason::Preempted;
            if fits && length.abs_diff(class) < least {
                (nearest, least) = (Some(like), length.abs_diff(class));
            }
        }
        nearest
    }

    #[inline]
    pub fn lend(&self, wait: &mut Wait) {
        if wait.duration() >= LONG_WAIT {
            return;
        }
        let class = length_class(wait);
        let Some(like) = self.same(wait.reason, class).or_else(|| self.nearest(wait.reason, class))
        else {
            return;
        };
        let like = &self.waits[like];
        (wait.stack, wait.reason) = (like.stack, like.reason);
        if (wait.woken_by, wait.waker) == (Waker::Thread, like.waker) && !like.waker_stack.is_none()
        {
            wait.waker_stack = like.waker_stack;
        }
        wait.evidence = wait.evidence.max(Evidence::BorrowedStack);
    }
}
