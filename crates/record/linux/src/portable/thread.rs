//! One thread's account: what the time since the last look at it is counted as.
//!
//! A look stands for all the periods since the last, in the state that it finds. That is unbiased
//! however seldom the looks are. The scheduler's totals then split the time of a thread that was
//! found ready into running and runnable, and keep either from exceeding the truth.

use std::io;

use stackloom_model::Nanos;

use super::facts::{Dated, Fact, Outbox};
use crate::budget::Budget;
use crate::procfs::{Blocked, Gauge, Schedule};
use crate::thread_copy::Trail;

/// A long wait is reported in pieces of this length.
const WAIT_PIECE: Nanos = 250_000_000;
/// A thread that has been in one wait for this long is looked at less often.
const IDLE_AFTER: Nanos = 100_000_000;
const MAX_NAME_TRIES: u32 = 32;
const MAX_NAME_LIFE: Nanos = 500_000_000;

pub struct Thread {
    pub pid: u32,
    pub tid: u32,
    syscall: Option<Gauge>,
    schedstat: Option<Gauge>,
    pub trail: Trail,
    /// The end of the last period that has been counted.
    pub counted_to: Nanos,
    schedule: Schedule,
    /// Time that the scheduler has counted and no sample has yet. A sample may overdraw it.
    owed_running: i64,
    owed_runnable: i64,
    wait: Option<Wait>,
    pub stop_budget: Budget<14, 5_000_000>,
    /// When it was last asked to stop.
    pub interrupted_at: Nanos,
    pub refusals: u32,
    /// The call that a stop last interrupted, which may go on as `restart_syscall`.
    pub interrupted_call: i64,
    pub name: String,
    pub has_python_name: bool,
    found_at: Nanos,
    name_due: Nanos,
    name_tries: u32,
}

struct Wait {
    since: Nanos,
    unreported: Nanos,
}

impl Thread {
    /// `is_new` says that all of its life lies within the recording.
    pub fn open(pid: u32, tid: u32, own_tid: u32, from: Nanos, is_new: bool) -> io::Result<Self> {
        let schedstat = Gauge::of_thread(pid, tid, "schedstat").ok();
        let schedule = schedstat.as_ref().filter(|_| !is_new).and_then(|file| file.schedule().ok());
        let syscall = match Gauge::of_thread(pid, tid, "syscall") {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
            opened => Some(opened?),
        };
        Ok(Self {
            pid,
            tid,
            syscall,
            schedstat,
            trail: Trail::new(pid, tid, own_tid),
            counted_to: from,
            schedule: schedule.unwrap_or_default(),
            owed_running: 0,
            owed_runnable: 0,
            wait: None,
            stop_budget: Budget::default(),
            interrupted_at: 0,
            refusals: 0,
            interrupted_call: -1,
            name: String::new(),
            has_python_name: false,
            found_at: from,
            name_due: 0,
            name_tries: 0,
        })
    }

    /// As [`Gauge::blocked`]. `None` if the thread has ended or may not be read.
    pub fn blocked(&self) -> Option<Option<Blocked>> {
        self.syscall.as_ref()?.blocked().ok()
    }

    pub fn is_idle(&self) -> bool {
        self.wait.as_ref().is_some_and(|wait| self.counted_to - wait.since >= IDLE_AFTER)
    }

    /// Takes in the scheduler's totals, and gives how much they have grown. `None` without them.
    pub fn read_schedule(&mut self) -> Option<Schedule> {
        let new = self.schedstat.as_ref()?.schedule().ok().filter(|new| new.turns != 0)?;
        let old = std::mem::replace(&mut self.schedule, new);
        let growth = Schedule {
            running: new.running.saturating_sub(old.running),
            runnable: new.runnable.saturating_sub(old.runnable),
            turns: new.turns.wrapping_sub(old.turns),
        };
        self.owed_running += growth.running.cast_signed();
        self.owed_runnable += growth.runnable.cast_signed();
        Some(growth)
    }

    /// Whether it has not run since it was last found blocked. If it has, that wait is over.
    pub fn still_waits(&mut self, out: &mut Outbox) -> bool {
        if self.wait.is_none() {
            return false;
        }
        if self.read_schedule().is_some_and(|growth| growth.turns == 0) {
            return true;
        }
        // An idle thread may have woken at any time since the last look.
        if self.is_idle() {
            let period = out.period;
            self.count_wait(
                self.counted_to + (out.time - self.counted_to) / period / 2 * period,
                out,
            );
        }
        self.end_wait(out);
        false
    }

    pub fn begin_wait(&mut self) {
        self.wait = Some(Wait { since: self.counted_to, unreported: 0 });
        // The delay of each wake-up is counted as part of its wait.
        self.owed_runnable = 0;
    }

    /// Counts the time up to `to` as part of the present wait.
    pub fn count_wait(&mut self, to: Nanos, out: &mut Outbox) {
        let from = std::mem::replace(&mut self.counted_to, to);
        if let Some(wait) = &mut self.wait {
            wait.unreported += to - from;
            if wait.unreported >= WAIT_PIECE {
                self.report_wait(out);
            }
        }
    }

    pub fn end_wait(&mut self, out: &mut Outbox) {
        self.report_wait(out);
        self.wait = None;
    }

    fn report_wait(&mut self, out: &mut Outbox) {
        if let Some(wait) = self.wait.as_mut().filter(|wait| wait.unreported > 0) {
            let fact = Fact::Waited { duration: std::mem::take(&mut wait.unreported) };
            out.facts.push(Dated { time: self.counted_to, pid: self.pid, tid: self.tid, fact });
        }
    }

    /// Counts the time up to `to` as that of a ready thread: how much it ran, and how much not.
    ///
    /// A thread that has `queued` for a CPU stops where it was preempted. That is no fair sample of
    /// where it runs, so it stands for the queueing first.
    pub fn count_ready(&mut self, to: Nanos, period: Nanos, queued: Nanos) -> (Nanos, Nanos) {
        let mut left = to - std::mem::replace(&mut self.counted_to, to);
        if self.schedule.turns == 0 {
            return (left, 0);
        }
        let mut take = |owed: &mut i64| {
            let taken = (*owed).max(0).cast_unsigned().next_multiple_of(period).min(left);
            *owed -= taken.cast_signed();
            left -= taken;
            taken
        };
        let runnable = if queued > period / 4 { take(&mut self.owed_runnable) } else { 0 };
        (take(&mut self.owed_running), runnable + take(&mut self.owed_runnable))
    }

    /// A thread mostly gets its name as it starts, so the looks at it grow rarer.
    pub fn is_name_due(&mut self, now: Nanos) -> bool {
        let is_due = now >= self.name_due;
        if is_due {
            self.name_due = now + (now.saturating_sub(self.found_at) / 4).min(MAX_NAME_LIFE);
        }
        is_due
    }

    /// A new thread may get its Python name and then block for good between two regular looks.
    pub fn awaits_name(&mut self) -> bool {
        self.name_tries += u32::from(!self.has_python_name && self.name_tries < MAX_NAME_TRIES);
        !self.has_python_name && self.name_tries < MAX_NAME_TRIES
    }

    pub fn begin_program(&mut self, now: Nanos) {
        self.trail = Trail::new(self.pid, self.tid, self.trail.clues.native_id);
        (self.has_python_name, self.found_at, self.name_due) = (false, now, 0);
        self.name.clear();
        // A setuid program may run one that can be read again.
        if self.syscall.is_none() {
            self.syscall = Gauge::of_thread(self.pid, self.tid, "syscall").ok();
        }
    }
}
