//! A look at a thread that is ready to run. Only a stop gives its native frames, and only a stop
//! can harm it, so this is where it is decided whether to ask for one.

use std::sync::Arc;

use stackloom_model::{Gil, Nanos};
use stackloom_sampler::clock::{MICROSECOND, MILLISECOND, now};
use stackloom_sampler::{Fact, ThreadCopy};

use super::{Look, Outcome};
use crate::portable::account::LONG_QUEUEING;
use crate::portable::thread::StopRequest;
use crate::portable::tracer::{Cause, Harm, Stop};

/// Another recorder holds a thread only for a moment, so a refusal must repeat to count.
const PATIENT_REFUSALS: u32 = 3;
/// Where no CPU is idle, a thread waits behind the sampler too. A longer wait than this is the
/// doing of other programs.
const MAX_QUEUEING_COST: Nanos = 200 * MICROSECOND;
/// A usual wait for a CPU up to this long may come from one stall, and is not charged to stops.
const SHORT_QUEUE: Nanos = 5 * MILLISECOND;
/// Through a pause in the stops that is no longer than this, the last sample stands.
const BRIEF_PAUSE: Nanos = 5 * MILLISECOND;
/// On a single CPU that the sampler gets only when a thread gives it up, no sample is ever fair.
/// After this many ticks without one, others have to do.
const PATIENT_TICKS: u32 = 100;
/// A thread that left its CPU within this time of the sampler's waking has made way for it.
const HANDOVER: Nanos = 40 * MICROSECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    /// Nothing competes with it, so it most likely has a CPU.
    Unchecked,
    OnCpu,
    /// It ran until the sampler took its CPU, and holds still.
    Displaced,
}

impl Look<'_> {
    /// A thread that waits for a CPU stands where it was preempted, mostly at a system call that
    /// woke another or counted its time. Only one that had a CPU at the tick is a fair sample.
    pub fn see_ready(&mut self) -> Outcome {
        let tid = self.thread.tid;
        if !self.tools.controls.samples {
            self.skip();
            return Outcome::Counted;
        }
        if self.tools.tracer.holds(tid) {
            if self.tools.tracer.repairs(tid) {
                self.thread.read_schedule();
                self.repeat_sample();
            }
            return Outcome::Counted;
        }
        if !self.thread.account.is_contended() || self.tools.options.is_dump {
            return Outcome::Ready(Readiness::Unchecked);
        }
        self.thread.read_schedule();
        let Some(switches) = self.thread.switches() else {
            return Outcome::Ready(Readiness::Unchecked);
        };
        let is_on_cpu = switches.count < self.thread.account.schedule.turns;
        let is_displaced =
            self.tools.woke_at.is_some_and(|at| at.abs_diff(switches.counted_at) < HANDOVER);
        if is_on_cpu || is_displaced {
            self.tools.ticks_without_sample = 0;
            return Outcome::Ready(if is_on_cpu { Readiness::OnCpu } else { Readiness::Displaced });
        }
        let may_see_none = self.tools.ticks_without_sample > PATIENT_TICKS;
        if self.thread.account.is_sample_overdue(may_see_none, self.out.period) {
            return Outcome::Ready(Readiness::Displaced);
        }
        self.see_queued();
        Outcome::Counted
    }

    pub fn sample(&mut self, readiness: Readiness) {
        let start = now();
        if !self.tools.options.sample_stacks {
            self.thread.read_schedule();
            return self.count_sample(None, false);
        }
        if self.thread.is_kernel_worker {
            return self.count_unstopped(ThreadCopy::default());
        }
        if let Some(copy) = self.copy_if_fragile() {
            return self.count_unstopped(copy);
        }
        let pause =
            self.thread.stops.open_at().max(self.process.gil_stops.open_at()).saturating_sub(start);
        if pause > 0 && self.spare_stop(readiness, pause) {
            return;
        }
        if start < self.process.stoppable_from.max(self.thread.watched_until) {
            return;
        }
        self.thread.request = StopRequest { at: start, is_fair: readiness != Readiness::Unchecked };
        if self.tools.tracer.interrupt(self.thread.tid).is_ok() {
            self.thread.refusals = 0;
            self.tools.notes.has_attached = true;
            return;
        }
        self.thread.refusals = self.thread.refusals.saturating_add(1);
        if self.thread.refusals == PATIENT_REFUSALS {
            self.tools.notes.refusal(self.process.name(), self.thread.tid, self.out);
        }
        if self.thread.refusals >= PATIENT_REFUSALS {
            self.sample_unstopped();
        }
    }

    /// Its Python frames, if a stop is likely to meet a call that cannot be made good.
    fn copy_if_fragile(&mut self) -> Option<ThreadCopy> {
        if self.process.fragile_sites.is_empty() && self.thread.fragile_until == 0 {
            return None;
        }
        let copy = self.copy(None);
        let site = copy.python.first().map(|leaf| (leaf.code, leaf.offset));
        if site.is_some_and(|site| self.process.fragile_sites.contains(&site)) {
            self.avoid_stops(&copy);
        }
        (self.out.time < self.thread.fragile_until).then_some(copy)
    }

    /// Stops have cost the thread all that they may, for the length of `pause`. Says whether the
    /// look can do without one. A long pause follows a stop during which the sampler had no CPU.
    fn spare_stop(&mut self, readiness: Readiness, pause: Nanos) -> bool {
        if readiness == Readiness::Displaced || pause > BRIEF_PAUSE {
            let mut copy = self.copy(None);
            if !copy.python.is_empty() && !copy.walk.cut {
                self.tools.recent_stops.complete(self.thread.tid, self.out.time, &mut copy);
                self.count_unstopped(copy);
                return true;
            }
        }
        if self.thread.account.is_sample_stale(self.out.period) {
            return false;
        }
        self.thread.read_schedule();
        self.repeat_sample();
        true
    }

    pub fn sample_unstopped(&mut self) {
        let copy = self.copy(None);
        self.count_unstopped(copy);
    }

    pub fn see_stop(&mut self, stop: Stop) {
        let Stop { cause, context, .. } = stop;
        let clues = &mut self.thread.copier.clues;
        clues.pointer = context.thread_pointer().or(clues.pointer);
        let copy = (cause != Cause::Exec).then(|| self.copy(Some(context.registers())));
        let harm = self.tools.tracer.release(stop);

        let end = now();
        let queued = self.thread.read_schedule().map_or(0, |growth| growth.runnable);
        let request = self.thread.request;
        if cause == Cause::Interrupt {
            let stopped = (end - request.at).saturating_sub(queued);
            let is_in_call = context.call().is_some();
            self.charge(
                stopped,
                queued,
                is_in_call,
                copy.as_ref().is_some_and(|it| it.gil == Gil::Held),
            );
        }
        if let Some((call, _)) = context.call()
            && call.number != libc::SYS_restart_syscall
        {
            self.thread.interrupted_call = call.number;
        }
        if harm == Harm::LostPrivileges {
            self.tools.notes.lost_privileges(self.thread.pid, self.out);
        }
        let Some(copy) = copy else { return };
        if harm == Harm::FragileCall || harm == Harm::OpenTransfer && self.tools.is_in_recorder {
            self.avoid_stops(&copy);
        }
        if self.thread.account.counted_to < self.out.time
            && let Some(copy) = self.complete(copy)
        {
            self.tools.recent_stops.add(self.thread.tid, self.out.time, &copy);
            self.count_sample(Some(copy), !request.is_fair && queued > LONG_QUEUEING);
        }
    }

    /// `stopped` includes the rest of a system call that the thread was in.
    fn charge(&mut self, stopped: Nanos, queued: Nanos, is_in_call: bool, holds_gil: bool) {
        let stopped = if is_in_call { stopped.min(MAX_QUEUEING_COST) } else { stopped };
        // A stop sends the thread to the end of the queue. That has measured at about twice its usual
        // wait, which includes the brief ones behind the sampler.
        let lost_turn = 2 * self.thread.account.usual_queueing.saturating_sub(SHORT_QUEUE);
        let cost = stopped + queued.min(MAX_QUEUEING_COST) + lost_turn;
        let time = now();
        self.thread.stops.spend(cost, time);
        if holds_gil {
            self.process.gil_stops.spend(cost, time);
        }
    }

    fn count_unstopped(&mut self, copy: ThreadCopy) {
        self.thread.read_schedule();
        if let Some(copy) = self.complete(copy) {
            self.count_sample(Some(copy), false);
        }
    }

    pub fn count_sample(&mut self, copy: Option<Arc<ThreadCopy>>, had_queued: bool) {
        self.thread.account.end_wait(self.out);
        self.thread.has_been_seen = true;
        self.push(Fact::Running(copy));
        self.thread.account.begin_sample();
        let running = self.thread.account.count_ready(had_queued, self.out);
        self.tools.notes.samples += u64::from(running > 0);
        self.tools.notes.sampled += running;
    }

    /// Has the last sample stand for this look too.
    fn repeat_sample(&mut self) {
        if self.thread.account.has_sample() {
            self.tools.notes.sampled += self.thread.account.count_ready(false, self.out);
        }
    }
}
