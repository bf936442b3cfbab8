//! One look at one thread: whether it runs or waits, and where.

mod running;
mod waiting;

use std::sync::Arc;

use stackloom_model::{Nanos, WaitReason};
use stackloom_resolve::Registers;
use stackloom_resolve::linux::Files;
use stackloom_sampler::clock::{MILLISECOND, now};
use stackloom_sampler::{Controls, Fact, Options, Outbox, ThreadCopy};

pub use self::running::Readiness;
use super::account::WaitKind;
use super::notes::Notes;
use super::process::Process;
use super::recent_stops::RecentStops;
use super::thread::{State, Thread};
use super::tracer::Tracer;
use super::wait_target::WaitTargets;
use crate::observer::is_better_name;
use crate::procfs::{self, Stat, Status};
use crate::remote::Remote;

/// A thread that was at a fragile site this recently is likely to be there again at any moment.
const FRAGILE_LIFE: Nanos = 250 * MILLISECOND;
const MOST_READINGS: u32 = 4;

/// What all looks share.
pub struct Tools {
    pub tracer: Tracer,
    pub options: Options,
    pub controls: Controls,
    pub notes: Notes,
    pub files: Files,
    pub memory: Remote,
    pub targets: WaitTargets,
    pub recent_stops: RecentStops,
    /// The tracer ends with the recorder, and so perhaps in the middle of a repair.
    pub is_in_recorder: bool,
    /// When the sampler took its CPU for this tick, on that CPU's clock, if it did so at once.
    pub woke_at: Option<Nanos>,
    /// How many ticks have passed since a thread was last found on a CPU.
    pub ticks_without_sample: u32,
    /// How much longer this tick may spend on reading blocked threads.
    pub reading_time: Nanos,
}

pub enum Outcome {
    Counted,
    /// It is to be sampled, once all other threads have been looked at.
    Ready(Readiness),
    Ended,
}

pub struct Look<'a> {
    pub thread: &'a mut Thread,
    pub process: &'a mut Process,
    pub tools: &'a mut Tools,
    pub out: &'a mut Outbox,
}

impl Look<'_> {
    pub fn begin(&mut self) -> Outcome {
        let is_done = self.tools.options.is_dump && self.thread.has_been_seen;
        if is_done || self.thread.account.counted_to >= self.out.time {
            return Outcome::Counted;
        }
        self.process.check_name(self.thread.tid, self.out);
        if self.goes_on_waiting() {
            return Outcome::Counted;
        }
        let state = self.thread.state();
        if !matches!(state, State::Blocked(_)) {
            self.thread.account.leave_wait(self.out);
        }
        if state == State::Ended {
            return self.see_end();
        }
        // A stop that has come but is yet to be taken is no wait of the program's.
        if state != State::Ready
            && self.tools.tracer.holds(self.thread.tid)
            && self.thread.is_stopped()
        {
            return Outcome::Counted;
        }
        self.refresh();
        match state {
            _ if self.process.is_held_back => self.skip(),
            State::Ready => return self.see_ready(),
            State::Blocked(blocked) => self.see_blocked(blocked),
            State::Unreadable { is_ready } => self.see_unreadable(is_ready),
            State::InKernel | State::Ended => self.skip(),
        }
        Outcome::Counted
    }

    /// Leaves out the time since the last look.
    fn skip(&mut self) {
        self.thread.account.end_wait(self.out);
        self.thread.account.counted_to = self.out.time;
    }

    fn push(&mut self, fact: Fact) {
        self.out.push(self.thread.pid, self.thread.tid, fact);
    }

    /// A main thread is not over while others live, since one that runs `exec` takes its place.
    fn see_end(&mut self) -> Outcome {
        let Thread { pid, tid, .. } = *self.thread;
        let is_back = || Stat::read(pid, tid).is_some_and(|it| !matches!(it.state, b'Z' | b'X'));
        if pid != tid || procfs::threads(pid).len() <= 1 && !is_back() {
            return Outcome::Ended;
        }
        self.skip();
        Outcome::Counted
    }

    fn see_unreadable(&mut self, is_ready: bool) {
        if self.thread.name_checks.is_due(self.out.time)
            && Status::read(self.thread.tid).is_ok_and(|status| status.has_memory)
        {
            self.tools.notes.unreadable(self.process.name(), self.out);
        }
        if is_ready {
            self.thread.read_schedule();
            self.count_sample(None, false);
        } else {
            self.count_wait(None, WaitReason::Other, WaitKind::Blocked);
        }
    }

    /// Says whether the process has run a new program.
    fn refresh(&mut self) -> bool {
        let was_held_back = self.process.is_held_back;
        let is_new_program = self.process.refresh(self.thread.tid, &self.tools.files, self.out);
        if is_new_program {
            self.thread.begin_program(now());
            if was_held_back {
                self.push(Fact::ThreadStart(None));
            }
        }
        is_new_program
    }

    /// Without registers the thread may be running, and a frame that it leaves meanwhile seems to
    /// have no caller. So a new outermost frame counts only once two readings in a row agree on it.
    fn copy(&mut self, registers: Option<Registers>) -> ThreadCopy {
        let Thread { copier, root, tid, .. } = &mut *self.thread;
        let mut readings = 0;
        loop {
            let inspector = self.process.inspector.as_mut();
            let mut copy = copier.copy(&mut self.tools.memory, *tid, inspector, registers);
            let last_root = std::mem::replace(root, copy.python.last().map(|frame| frame.code));
            readings += 1;
            if registers.is_some() || last_root == *root {
                return copy;
            }
            if readings == MOST_READINGS {
                copy.walk.cut = true;
                return copy;
            }
        }
    }

    /// Does the part of a copy that can wait until the thread runs again. `None` if the copy is of
    /// another program than it was taken for.
    fn complete(&mut self, mut copy: ThreadCopy) -> Option<Arc<ThreadCopy>> {
        if let Some(inspector) = &mut self.process.inspector {
            copy.find_task(&self.tools.memory, inspector);
        }
        if self.thread.name_checks.is_due(self.out.time)
            || copy.state.is_some() && self.thread.awaits_name()
        {
            self.check_name(&copy);
        }
        self.process.send_new_code(self.out);
        let is_doubtful = copy.registers.is_some_and(|registers| self.process.doubts(registers.ip));
        (!(is_doubtful && self.refresh())).then(|| Arc::new(copy))
    }

    fn check_name(&mut self, copy: &ThreadCopy) {
        let Thread { pid, tid, .. } = *self.thread;
        let known = self.process.inspector.as_mut().zip(copy.state);
        let pythons = known
            .and_then(|(inspector, state)| inspector.thread_name(&self.tools.memory, state.id))
            .filter(|name| is_better_name(name, pid, tid));
        self.thread.has_python_name |= pythons.is_some();
        // Python forgets a thread's name a little before the thread ends. The system's name for a
        // first thread is that of its process.
        let systems =
            || (!self.thread.has_python_name && pid != tid).then(|| procfs::name(pid, tid))?;
        if let Some(name) =
            pythons.or_else(systems).filter(|it| Some(it) != self.thread.name.as_ref())
        {
            self.thread.name = Some(name.clone());
            self.push(Fact::ThreadRenamed(name));
        }
    }

    /// The thread makes a call that a stop could spoil. Without Python frames, nothing tells when
    /// it will do so again.
    fn avoid_stops(&mut self, copy: &ThreadCopy) {
        self.thread.fragile_until = match copy.python.first() {
            Some(leaf) => {
                self.process.fragile_sites.insert((leaf.code, leaf.offset));
                self.thread.fragile_until.max(self.out.time + FRAGILE_LIFE)
            }
            None => Nanos::MAX,
        };
    }
}
