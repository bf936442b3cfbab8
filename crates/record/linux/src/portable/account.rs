//! One thread's account: what the time since the last look at it is counted as.
//!
//! A look stands for all the periods since the last, in the state that it finds. That is unbiased
//! however seldom the looks are. The scheduler's totals then split the time of a thread that was
//! found ready into running and runnable, and keep either close to the truth.

use stackloom_model::{Loss, Nanos, WaitReason};
use stackloom_sampler::clock::{MICROSECOND, MILLISECOND};
use stackloom_sampler::{Fact, Outbox};

use crate::procfs::Schedule;

/// A long wait is reported in pieces of this length.
const WAIT_PIECE: Nanos = 250 * MILLISECOND;
/// A thread that has been in one wait for this long is looked at less often.
const IDLE_AFTER: Nanos = 100 * MILLISECOND;
/// A longer wait for a CPU than this is the doing of other programs, and not of the sampler.
pub const LONG_QUEUEING: Nanos = 250 * MICROSECOND;
/// For this long after such a wait, the thread is taken to compete for CPUs.
const CONTENTION_LIFE: Nanos = 500 * MILLISECOND;
/// About how much of a thread's time as a ready one decides whether it is short of CPUs.
const RECENT_READINESS: Nanos = 400 * MILLISECOND;
/// Less queueing than this can come from a few stalls on an idle machine.
const LEAST_SHORTAGE: Nanos = 20 * MILLISECOND;
/// About how many turns on a CPU the usual wait for one is the mean of.
const RECENT_TURNS: u64 = 8;
/// By how many periods the samples may be ahead of the scheduler's total, or behind it. Without
/// that room, the first sample of each turn on a CPU would weigh more or less than the others.
const LEEWAY_PERIODS: i64 = 4;
/// How many periods of CPU time may be added to one sample before another must be taken.
const MAX_REPEATS: u64 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitKind {
    Blocked,
    /// Blocked, and its stack has yet to be read.
    Unread,
    /// Ready, while other threads have the CPUs.
    Queued,
    /// Blocked at the place that has this hash, where nothing else tells whether it has run.
    At(u64),
}

struct Wait {
    kind: WaitKind,
    since: Nanos,
    unreported: Nanos,
}

pub struct Account {
    pid: u32,
    tid: u32,
    /// The end of the last period that has been counted.
    pub counted_to: Nanos,
    pub schedule: Schedule,
    /// Time that the scheduler has counted and no sample has yet. A sample may overdraw it.
    owed_running: i64,
    owed_runnable: i64,
    contended_until: Nanos,
    recently_running: Nanos,
    recently_runnable: Nanos,
    /// How long it has lately waited for each turn on a CPU.
    pub usual_queueing: Nanos,
    /// The CPU time that the last sample stands for so far, if there has been one.
    sampled: Option<Nanos>,
    wait: Option<Wait>,
}

impl Account {
    pub fn new(pid: u32, tid: u32, from: Nanos, schedule: Schedule) -> Self {
        Self {
            pid,
            tid,
            counted_to: from,
            schedule,
            owed_running: 0,
            owed_runnable: 0,
            contended_until: 0,
            recently_running: 0,
            recently_runnable: 0,
            usual_queueing: 0,
            sampled: None,
            wait: None,
        }
    }

    /// Takes in the scheduler's totals, and gives how much they have grown.
    pub fn update(&mut self, new: Schedule) -> Schedule {
        let old = std::mem::replace(&mut self.schedule, new);
        let growth = Schedule {
            running: new.running.saturating_sub(old.running),
            runnable: new.runnable.saturating_sub(old.runnable),
            turns: new.turns.wrapping_sub(old.turns),
        };
        self.owed_running += growth.running.cast_signed();
        self.owed_runnable += growth.runnable.cast_signed();
        if let Some(queueing) = growth.runnable.checked_div(growth.turns) {
            self.usual_queueing =
                (self.usual_queueing * (RECENT_TURNS - 1) + queueing) / RECENT_TURNS;
        }
        if growth.runnable > LONG_QUEUEING {
            self.contended_until = self.counted_to + growth.runnable + CONTENTION_LIFE;
        }
        self.recently_running += growth.running;
        self.recently_runnable += growth.runnable;
        while self.recently_running + self.recently_runnable > RECENT_READINESS {
            self.recently_running /= 2;
            self.recently_runnable /= 2;
        }
        growth
    }

    /// Whether it queues so much that the sampler's own CPU time is likely taken from the program.
    pub fn is_short_of_cpus(&self) -> bool {
        self.recently_runnable > LEAST_SHORTAGE.max(self.recently_running / 4)
    }

    pub fn is_contended(&self) -> bool {
        self.counted_to < self.contended_until
    }

    pub fn wait_kind(&self) -> Option<WaitKind> {
        self.wait.as_ref().map(|wait| wait.kind)
    }

    pub fn is_idle(&self) -> bool {
        self.wait.as_ref().is_some_and(|wait| match wait.kind {
            WaitKind::Queued => false,
            WaitKind::Unread => true,
            _ => self.counted_to - wait.since >= IDLE_AFTER,
        })
    }

    /// Begins a wait, or says what the present one has turned out to be.
    pub fn set_wait(&mut self, kind: WaitKind) {
        self.wait.get_or_insert(Wait { kind, since: self.counted_to, unreported: 0 }).kind = kind;
        // The delay of each wake-up is counted as part of its wait.
        self.owed_runnable = 0;
    }

    /// Counts the time up to `to` as part of the present wait.
    pub fn count_wait(&mut self, to: Nanos, out: &mut Outbox) {
        if self.wait_kind() == Some(WaitKind::Queued) {
            self.catch_up(self.arrears(out.period), to, out);
        }
        let from = std::mem::replace(&mut self.counted_to, to);
        if let Some(wait) = &mut self.wait {
            wait.unreported += to - from;
            if wait.unreported >= WAIT_PIECE && wait.kind != WaitKind::Unread {
                self.report_wait(out);
            }
        }
    }

    /// On a busy machine the looks miss some turns on a CPU. Their time goes to the last sample.
    fn catch_up(&mut self, arrears: Nanos, to: Nanos, out: &mut Outbox) {
        let arrears = arrears.min(to - self.counted_to);
        let Some(sampled) = self.sampled.filter(|_| arrears > 0) else { return };
        self.report_wait(out);
        self.sampled = Some(sampled + arrears);
        self.owed_running -= arrears.cast_signed();
        self.counted_to += arrears;
        out.push_at(
            self.counted_to,
            self.pid,
            self.tid,
            Fact::Ran { running: arrears, runnable: 0 },
        );
    }

    /// For a thread that has ended, which no later look can stand for.
    pub fn settle(&mut self, out: &mut Outbox) {
        if self.is_contended() {
            let owed = self.owed_running.max(0).cast_unsigned();
            self.catch_up(owed - owed % out.period, out.time, out);
        }
    }

    /// The whole periods by which the samples are further behind than they may be.
    fn arrears(&self, period: Nanos) -> Nanos {
        (self.owed_running / period.cast_signed() - LEEWAY_PERIODS).max(0).cast_unsigned() * period
    }

    /// Whether even a look that is no fair sample has to do as one.
    pub fn is_sample_overdue(&self, may_see_none: bool, period: Nanos) -> bool {
        let arrears = self.arrears(period);
        arrears > MAX_REPEATS * period && self.sampled.is_none()
            || arrears > 0 && may_see_none && self.is_sample_stale(period)
    }

    pub fn is_sample_stale(&self, period: Nanos) -> bool {
        self.sampled.is_none_or(|sampled| sampled >= MAX_REPEATS * period)
    }

    /// Ends a wait that the thread has been found to have left.
    pub fn leave_wait(&mut self, out: &mut Outbox) {
        // An idle thread may have woken at any time since the last look.
        if self.is_idle() {
            let half = (out.time - self.counted_to) / out.period / 2 * out.period;
            self.count_wait(self.counted_to + half, out);
        }
        self.end_wait(out);
    }

    pub fn end_wait(&mut self, out: &mut Outbox) {
        if self.wait_kind() == Some(WaitKind::Unread) {
            let fact = Fact::Waiting { copy: None, reason: WaitReason::Other, is_stopped: false };
            out.push(self.pid, self.tid, fact);
            out.push(self.pid, self.tid, Fact::Lost(Loss::MissingStack));
        }
        self.report_wait(out);
        self.wait = None;
    }

    fn report_wait(&mut self, out: &mut Outbox) {
        if let Some(wait) = self.wait.as_mut().filter(|wait| wait.unreported > 0) {
            let fact = Fact::Waited(std::mem::take(&mut wait.unreported));
            out.push_at(self.counted_to, self.pid, self.tid, fact);
        }
    }

    pub fn has_sample(&self) -> bool {
        self.sampled.is_some()
    }

    /// Says that the `Ran`s from now on are of a new sample.
    pub fn begin_sample(&mut self) {
        self.sampled = Some(0);
    }

    /// After an exec, the last sample is of another program.
    pub fn forget_sample(&mut self) {
        self.sampled = None;
    }

    /// Counts the time up to now as that of a ready thread, and gives how much of it the thread ran.
    ///
    /// One that `had_queued` was seen where it had been preempted. That is no fair sample of where
    /// it runs, so it stands for the queueing first.
    pub fn count_ready(&mut self, had_queued: bool, out: &mut Outbox) -> Nanos {
        let period = out.period;
        let mut left = out.time - std::mem::replace(&mut self.counted_to, out.time);
        let is_contended = self.is_contended();
        let mut take = |owed: &mut i64, least: Nanos| {
            let taken =
                (*owed).max(0).cast_unsigned().next_multiple_of(period).max(least).min(left);
            *owed -= taken.cast_signed();
            left -= taken;
            taken
        };
        let mut runnable = if had_queued { take(&mut self.owed_runnable, 0) } else { 0 };
        let running = if self.schedule.turns == 0 {
            take(&mut 0, Nanos::MAX)
        } else {
            let has_leeway = self.owed_running > -LEEWAY_PERIODS * period.cast_signed();
            take(&mut self.owed_running, if is_contended && has_leeway { period } else { 0 })
        };
        runnable += take(&mut self.owed_runnable, if is_contended { Nanos::MAX } else { 0 });
        self.sampled = self.sampled.map(|sampled| sampled + running);
        if running + runnable > 0 {
            out.push(self.pid, self.tid, Fact::Ran { running, runnable });
        }
        running
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lasting_queueing_is_a_shortage_of_cpus() {
        let mut schedule = Schedule::default();
        let mut account = Account::new(1, 1, 0, schedule);
        let mut is_short_after = |turns: u64, running: Nanos, runnable: Nanos| {
            for _ in 0..turns {
                schedule.running += running * MILLISECOND;
                schedule.runnable += runnable * MILLISECOND;
                schedule.turns += 1;
                account.update(schedule);
            }
            account.is_short_of_cpus()
        };
        assert!(!is_short_after(1, 1, 5), "one stall");
        assert!(!is_short_after(100, 10, 1), "queueing behind the sampler");
        assert!(is_short_after(200, 1, 1));
        assert!(!is_short_after(100, 10, 0), "the load has gone");
    }

    /// The thread runs for 3 ms in every 30, and no look falls into any of its turns but the first.
    #[test]
    fn turns_that_no_look_meets_are_counted_all_the_same() {
        let mut out = Outbox::new(MILLISECOND, MILLISECOND);
        let mut schedule = Schedule { turns: 1, ..Schedule::default() };
        let mut account = Account::new(1, 1, 0, schedule);
        account.begin_sample();
        for _ in 0..100 {
            schedule.running += 3 * MILLISECOND;
            schedule.runnable += 27 * MILLISECOND;
            schedule.turns += 1;
            account.update(schedule);
            account.leave_wait(&mut out);
            account.set_wait(WaitKind::Queued);
            for _ in 0..30 {
                account.count_wait(out.time, &mut out);
                out.time += MILLISECOND;
            }
        }
        account.end_wait(&mut out);

        let (mut ran, mut counted) = (0, 0);
        for dated in out.facts {
            match dated.fact {
                Fact::Ran { running, runnable: 0 } => {
                    ran += running;
                    counted += running;
                }
                Fact::Waited(duration) => counted += duration,
                _ => panic!("neither a run nor a wait"),
            }
            assert_eq!(dated.time, counted, "a gap or an overlap");
        }
        assert_eq!(counted, 3000 * MILLISECOND);
        assert_eq!(ran, (300 - LEEWAY_PERIODS as u64) * MILLISECOND);
    }
}
