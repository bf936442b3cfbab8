//! One look at one thread: whether it runs or waits, and where.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;
use stackloom_model::{Nanos, WaitReason};
use stackloom_resolve::Registers;
use stackloom_resolve::linux::Files;

use super::facts::{Fact, Outbox, Shared};
use super::process::Process;
use super::thread::Thread;
use super::tracer::{Cause, Stop, Tracer};
use crate::procfs::{self, Blocked, Stat, Status};
use crate::remote::Remote;
use crate::thread_copy::ThreadCopy;
use crate::{Options, Stacks, now};

/// Another recorder holds a thread only for a moment, so a refusal must repeat to count.
const PATIENT_REFUSALS: u32 = 3;
/// A sample costs a thread its stop and, where no CPU is idle, its wait behind the sampler. More
/// than this of either is the doing of other programs.
const MAX_STOP_COST: Nanos = 200_000;
const MAX_NOTES: usize = 32;

pub enum Outcome {
    Counted,
    /// It runs or is about to, so its stack can be read only if it stops.
    Ready,
    Ended,
}

pub struct Looker {
    pub tracer: Tracer,
    pub out: Outbox,
    /// Until then, sampling has cost some thread more than its budget.
    pub rest_until: Nanos,
    files: Files,
    shared: Arc<Shared>,
    sample_stacks: bool,
    wait_stacks: bool,
    memory: Remote,
    told: FxHashSet<String>,
    /// How many samples there were, and how much CPU time they stand for.
    samples: u64,
    sampled: Nanos,
}

impl Looker {
    pub fn new(
        tracer: Tracer,
        out: Outbox,
        files: Files,
        shared: Arc<Shared>,
        options: &Options,
    ) -> Self {
        Self {
            tracer,
            out,
            rest_until: 0,
            files,
            shared,
            sample_stacks: options.samples != Some(Stacks::Without),
            wait_stacks: options.switches != Some(Stacks::Without),
            memory: Remote::default(),
            told: FxHashSet::default(),
            samples: 0,
            sampled: 0,
        }
    }

    pub fn look(&mut self, thread: &mut Thread, process: &mut Process) -> Outcome {
        if thread.counted_to >= self.out.time {
            return Outcome::Counted;
        }
        if thread.still_waits(&mut self.out) {
            thread.count_wait(self.out.time, &mut self.out);
            return Outcome::Counted;
        }
        let blocked = thread.blocked();
        let is_ready = match blocked {
            Some(Some(Blocked { sp: 0, .. })) | None => {
                match Stat::read(thread.pid, thread.tid).map(|stat| stat.state) {
                    None | Some(b'Z' | b'X') => return self.see_dead(thread),
                    state => state == Some(b'R'),
                }
            }
            Some(blocked) => blocked.is_none(),
        };
        // A stop that has come but is yet to be taken is no wait of the program's.
        let is_stopped = || Stat::read(thread.pid, thread.tid).is_some_and(|it| it.state == b't');
        if !is_ready && self.tracer.holds(thread.tid) && is_stopped() {
            return Outcome::Counted;
        }
        self.refresh(thread, process);
        if process.is_held_back {
            thread.counted_to = self.out.time;
            return Outcome::Counted;
        }
        if blocked.is_none() {
            self.tell_unreadable(thread);
            if is_ready {
                self.count_unstopped(thread, None);
            } else {
                self.count_blocked(thread, None, WaitReason::Other);
            }
        } else if is_ready {
            return Outcome::Ready;
        } else if let Some(blocked) = blocked.flatten().filter(|blocked| blocked.sp != 0) {
            self.read_blocked(thread, process, blocked);
        }
        Outcome::Counted
    }

    /// A main thread is not over while others live, since one that runs `exec` takes its place.
    fn see_dead(&mut self, thread: &mut Thread) -> Outcome {
        let (pid, tid) = (thread.pid, thread.tid);
        let is_back = || Stat::read(pid, tid).is_some_and(|it| !matches!(it.state, b'Z' | b'X'));
        if pid != tid || procfs::threads(pid).len() <= 1 && !is_back() {
            return Outcome::Ended;
        }
        thread.end_wait(&mut self.out);
        thread.counted_to = self.out.time;
        Outcome::Counted
    }

    /// Says whether the process has run a new program.
    fn refresh(&mut self, thread: &mut Thread, process: &mut Process) -> bool {
        let was_held_back = process.is_held_back;
        let is_new_program = process.refresh(thread.tid, &self.files, &mut self.out);
        if is_new_program {
            thread.begin_program(now());
            if was_held_back {
                let name = procfs::name(thread.pid, thread.tid).unwrap_or_default();
                self.out.push(thread.pid, thread.tid, Fact::ThreadStart { name });
            }
        }
        is_new_program
    }

    fn read_blocked(&mut self, thread: &mut Thread, process: &mut Process, mut blocked: Blocked) {
        if !self.shared.waits.load(Relaxed) {
            thread.counted_to = self.out.time;
            return;
        }
        thread.read_schedule();
        let mut copy = self.copy(thread, process, Some(blocked.registers()));
        // If it woke meanwhile, the copy may be torn. The next look then stands for this one too.
        if thread.blocked() != Some(Some(blocked)) {
            return;
        }
        if let Some((number @ libc::SYS_restart_syscall, _)) = &mut blocked.call {
            *number = thread.interrupted_call;
        }
        let reason = blocked.reason(thread.pid, thread.tid, &copy, &self.memory);
        if self.complete(thread, process, &mut copy) {
            self.count_blocked(thread, self.wait_stacks.then_some(copy), reason);
        }
    }

    pub fn interrupt(&mut self, thread: &mut Thread, process: &mut Process) {
        if !self.shared.samples.load(Relaxed) {
            thread.counted_to = self.out.time;
            return;
        }
        if !self.sample_stacks {
            return self.count_unstopped(thread, None);
        }
        let start = now();
        if self.tracer.holds(thread.tid) || start < process.stoppable_from {
            return;
        }
        thread.interrupted_at = start;
        if self.tracer.interrupt(thread.tid).is_ok() {
            thread.refusals = 0;
            return;
        }
        thread.refusals = thread.refusals.saturating_add(1);
        if thread.refusals == PATIENT_REFUSALS {
            self.tell_refusal(thread);
        }
        if thread.refusals >= PATIENT_REFUSALS {
            let mut copy = self.copy(thread, process, None);
            if self.complete(thread, process, &mut copy) {
                self.count_unstopped(thread, Some(copy));
            }
        }
    }

    pub fn sample(&mut self, stop: Stop, thread: &mut Thread, process: &mut Process) {
        let (cause, context) = (stop.cause, stop.context);
        let is_wanted = cause != Cause::Exec && thread.counted_to < self.out.time;
        thread.trail.clues.pointer = context.thread_pointer().or(thread.trail.clues.pointer);
        let copy = is_wanted.then(|| self.copy(thread, process, Some(context.registers())));
        if cause == Cause::Exec {
            self.tell_of_lost_privileges(thread.pid);
        }
        self.tracer.release(stop);

        let end = now();
        let queued = thread.read_schedule().map_or(0, |growth| growth.runnable);
        if cause == Cause::Interrupt {
            let stopped = (end - thread.interrupted_at).saturating_sub(queued);
            thread.stop_budget.spend(stopped.min(MAX_STOP_COST) + queued.min(MAX_STOP_COST), end);
            self.rest_until = self.rest_until.max(thread.stop_budget.open_at());
        }
        if let Some((call, _)) = context.call()
            && call.number != libc::SYS_restart_syscall
        {
            thread.interrupted_call = call.number;
        }
        if let Some(mut copy) = copy
            && self.complete(thread, process, &mut copy)
        {
            self.count_ready(thread, Some(copy), queued);
        }
    }

    fn copy(
        &mut self,
        thread: &mut Thread,
        process: &mut Process,
        registers: Option<Registers>,
    ) -> Box<ThreadCopy> {
        let (memory, inspector) = (&mut self.memory, process.inspector.as_mut());
        Box::new(ThreadCopy::take(memory, thread.tid, inspector, &mut thread.trail, registers))
    }

    /// Does the part of a copy that can wait until the thread runs again. Says whether the copy is
    /// of the program that it was taken for.
    fn complete(
        &mut self,
        thread: &mut Thread,
        process: &mut Process,
        copy: &mut ThreadCopy,
    ) -> bool {
        if let Some(inspector) = &mut process.inspector {
            copy.find_task(&self.memory, inspector);
        }
        if thread.is_name_due(self.out.time) || copy.state.is_some() && thread.awaits_name() {
            self.rename(thread, process, copy);
        }
        process.send_new_code(&mut self.out);
        let is_doubtful = copy.registers.is_some_and(|registers| process.doubts(registers.ip));
        !(is_doubtful && self.refresh(thread, process))
    }

    fn rename(&mut self, thread: &mut Thread, process: &mut Process, copy: &ThreadCopy) {
        let known = process.inspector.as_mut().zip(copy.state);
        let pythons =
            known.and_then(|(inspector, state)| inspector.thread_name(&self.memory, state.id));
        let is_pythons = pythons.is_some();
        // Python forgets a thread's name a little before the thread ends.
        let systems = || procfs::name(thread.pid, thread.tid).filter(|_| !thread.has_python_name);
        if let Some(name) = pythons.or_else(systems).filter(|name| *name != thread.name) {
            thread.name.clone_from(&name);
            self.out.push(thread.pid, thread.tid, Fact::Renamed { name, is_pythons });
        }
        thread.has_python_name |= is_pythons;
    }

    fn count_blocked(
        &mut self,
        thread: &mut Thread,
        copy: Option<Box<ThreadCopy>>,
        reason: WaitReason,
    ) {
        self.out.push(thread.pid, thread.tid, Fact::Blocked { copy, reason });
        thread.begin_wait();
        thread.count_wait(self.out.time, &mut self.out);
    }

    fn count_unstopped(&mut self, thread: &mut Thread, copy: Option<Box<ThreadCopy>>) {
        thread.read_schedule();
        self.count_ready(thread, copy, 0);
    }

    fn count_ready(&mut self, thread: &mut Thread, copy: Option<Box<ThreadCopy>>, queued: Nanos) {
        thread.end_wait(&mut self.out);
        let (running, runnable) = thread.count_ready(self.out.time, self.out.period, queued);
        self.samples += u64::from(running > 0);
        self.sampled += running;
        if running + runnable > 0 {
            self.out.push(thread.pid, thread.tid, Fact::Ran { copy, running, runnable });
        }
    }

    pub fn tell(&mut self, note: String) {
        if self.told.len() < MAX_NOTES && self.told.insert(note.clone()) {
            self.out.push(0, 0, Fact::Note(note));
        }
    }

    fn tell_unreadable(&mut self, thread: &mut Thread) {
        if !thread.is_name_due(self.out.time)
            || !Status::read(thread.tid).is_ok_and(|it| it.has_memory)
        {
            return;
        }
        self.tell(format!(
            "`{}` has samples without stacks, because this user may not read its memory, as with \
             a setuid program or another user's; record it with --sudo.",
            procfs::name(thread.pid, thread.pid).unwrap_or_default()
        ));
    }

    fn tell_refusal(&mut self, thread: &Thread) {
        let Some(status) = Status::read(thread.tid).ok().filter(|it| it.has_memory) else { return };
        let name = |pid| procfs::name(pid, pid).unwrap_or_default();
        let cause = match status.tracer {
            0 => "ptrace is not allowed here".into(),
            tracer => format!("a debugger (`{}`, pid {tracer}) is attached to it", name(tracer)),
        };
        self.tell(format!(
            "`{}` cannot be stopped, because {cause}. Its CPU samples have Python frames alone, \
             read as it runs; the kernel capture has no such limit.",
            name(thread.pid)
        ));
    }

    /// The kernel grants none to a program that starts while an ordinary user traces it.
    fn tell_of_lost_privileges(&mut self, pid: u32) {
        let program = std::fs::metadata(format!("/proc/{pid}/exe"));
        let is_setuid =
            program.is_ok_and(|file| file.mode() & (libc::S_ISUID | libc::S_ISGID) != 0);
        if is_setuid && !nix::unistd::geteuid().is_root() {
            self.tell(format!(
                "The setuid program `{}` started just as it was being sampled, and may run without \
                 its privileges; run it again, or record with --sudo.",
                procfs::name(pid, pid).unwrap_or_default()
            ));
        }
    }

    pub fn tell_rate(&mut self) {
        let periods = self.sampled / self.out.period;
        if periods >= 100 && self.samples * 10 < periods * 9 {
            let rate = |samples| samples * 1_000_000_000 / self.sampled;
            self.tell(format!(
                "The machine was too busy to sample at {} Hz, so the rate was {} Hz; each sample \
                 is weighted by the time that it stands for.",
                rate(periods),
                rate(self.samples),
            ));
        }
    }
}
