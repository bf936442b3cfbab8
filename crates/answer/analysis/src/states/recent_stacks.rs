//! Stacks for the short waits that a capture, past its budget, timed but took no stack of.
//!
//! Each borrows from the thread's latest wait that has a stack, the same reason and about the same
//! length. The capture picks those by chance, so each stack gets its share of the waits; matching
//! the length keeps the time of slow waits from going to the stack of quick ones.
//!
//! Of summed waits no single length is known. They borrow from the brief waits that were lately
//! drawn by chance, from each in proportion to the time that it stands for.

use std::collections::VecDeque;

use stackloom_model::{Nanos, WaitReason, Waker};

use super::{Evidence, Wait};

/// A wait of this length always stands for itself alone.
const LONG_WAIT: Nanos = 20_000_000;
/// No wait of this length is summed.
const NEVER_SUMMED: Nanos = 5_000_000;
const MOST_LENDERS: usize = 32;
const LENDER_LIFE: Nanos = 200_000_000;
/// Its multiples, taken modulo 2³², are spread evenly.
const GOLDEN_STEP: u32 = 0x9E37_79B9;

#[derive(Clone, Debug, Default)]
pub struct RecentStacks {
    /// The reason and the length class of each wait, apart so that they are quick to search.
    keys: Vec<(WaitReason, u8)>,
    waits: Vec<Wait>,
    /// Each with the time that it stands for. They are kept once the thread has had waits summed.
    lenders: Option<VecDeque<(Wait, Nanos)>>,
    /// Where in their time the last loan fell, as a fraction of 2³².
    position: u32,
}

/// Lengths within a factor of four or so are alike, and so are all under 16 µs.
#[inline]
fn length_class(wait: &Wait) -> u8 {
    (wait.duration() >> 12).max(1).ilog2() as u8 / 2
}

impl RecentStacks {
    /// The wait was drawn from `weight` short ones.
    #[inline]
    pub fn remember(&mut self, wait: &Wait, weight: u32) {
        if wait.stack.is_none() || wait.duration() >= LONG_WAIT {
            return;
        }
        if let Some(lenders) = &mut self.lenders
            && weight > 1
            && wait.duration() < NEVER_SUMMED
        {
            if lenders.len() == MOST_LENDERS {
                lenders.pop_front();
            }
            lenders.push_back((*wait, wait.duration() * Nanos::from(weight)));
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

    /// Without a lender, it borrows from the latest wait of about its mean length.
    pub fn lend_to_sum(&mut self, sum: &mut Wait) {
        let mean = Wait { end: sum.start + sum.duration() / sum.count(), ..*sum };
        let like = self.nearest(sum.reason, length_class(&mean)).map(|like| &self.waits[like]);
        let lenders = self.lenders.get_or_insert_default();
        while lenders
            .pop_front_if(|(old, _)| old.end.saturating_add(LENDER_LIFE) < sum.start)
            .is_some()
        {}
        let alike = || lenders.iter().filter(|(like, _)| like.reason == sum.reason);
        self.position = self.position.wrapping_add(GOLDEN_STEP);
        let all: Nanos = alike().map(|&(_, time)| time).sum();
        let drawn = ((u128::from(all) * u128::from(self.position)) >> 32) as Nanos;
        let mut passed = 0;
        let lender = alike().find(|&&(_, time)| {
            passed += time;
            passed > drawn
        });
        let lender = lender.map(|(wait, _)| wait).or(like.filter(|like| like.reason == sum.reason));
        if let Some(&Wait { stack, woken_by, waker, waker_stack, .. }) = lender {
            *sum = Wait { stack, woken_by, waker, waker_stack, ..*sum };
        }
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
