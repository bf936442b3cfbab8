//! Lays out the brief waits that a capture only added up.
//!
//! Their number and their time are known, and the stretch in which they lay, but not where in it.
//! They are spread evenly, so that the whole stretch has their exact totals and any part of it has
//! its share.

use stackloom_model::{Nanos, WaitReason};

use super::{Evidence, Interval, Run, Wait};

/// Running and each kind of wait take turns about this often.
const TURN: Nanos = 1_000_000;
const MOST_TURNS: u64 = 64;

#[derive(Clone, Copy, Debug)]
pub struct Sum {
    pub reason: WaitReason,
    pub count: u32,
    pub blocked: Nanos,
    pub runnable: Nanos,
}

#[derive(Clone, Debug)]
pub struct Stretch {
    /// The run that it would be without its waits.
    pub whole: Run,
    pub sums: Vec<Sum>,
}

/// The part of `total` that falls to the items `from..to` of `count`. The parts add up exactly.
fn share(total: u64, (from, to): (u64, u64), count: u64) -> u64 {
    let up_to = |items| (u128::from(total) * u128::from(items)).div_ceil(count.max(1).into());
    (up_to(to) - up_to(from)) as u64
}

impl Stretch {
    /// Gives intervals in order, which fill it without a gap.
    pub fn lay_out(mut self, mut emit: impl FnMut(Interval)) {
        let Run { thread, start, end, cpu } = self.whole;
        let length = end.saturating_sub(start);
        let running = length - self.fit_into(length);
        let turns = (length / TURN).clamp(1, MOST_TURNS);
        let mut time = start;
        for turn in 0..turns {
            for sum in &self.sums {
                let all = u64::from(sum.count.max(1));
                let waits = (share(all, (0, turn), turns), share(all, (0, turn + 1), turns));
                let ready = time + share(sum.blocked, waits, all);
                let end = ready + share(sum.runnable, waits, all);
                if time < end {
                    emit(Interval::Waiting(Wait {
                        thread,
                        start: time,
                        ready,
                        end,
                        reason: sum.reason,
                        cpu,
                        evidence: Evidence::Summed,
                        summed: (waits.1 - waits.0) as u32,
                        ..Wait::default()
                    }));
                }
                time = end;
            }
            let end = time + share(running, (turn, turn + 1), turns);
            emit(Interval::Running(Run { thread, start: time, end, cpu }));
            time = end;
        }
    }

    /// The trace may begin within the stretch, which then has no room for all of its waits. Returns
    /// the time of those that are left.
    fn fit_into(&mut self, length: Nanos) -> Nanos {
        let waited = |sums: &[Sum]| sums.iter().map(|sum| sum.blocked + sum.runnable).sum();
        let all: Nanos = waited(&self.sums);
        if all > length {
            let shrunk =
                |part: u64| (u128::from(part) * u128::from(length) / u128::from(all)) as u64;
            for sum in &mut self.sums {
                sum.count = shrunk(sum.count.into()) as u32;
                sum.blocked = shrunk(sum.blocked);
                sum.runnable = shrunk(sum.runnable);
            }
        }
        waited(&self.sums)
    }
}
