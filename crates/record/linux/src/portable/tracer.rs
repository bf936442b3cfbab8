//! Stops a thread for a moment, and lets it go as if nothing had happened.
//!
//! A thread is attached to only from the request to stop it until it is let go, or until the call
//! that the stop met has been made good. The rest of the time no signal, exec or job control
//! passes through the sampler, and a debugger can attach.

use std::io;
use std::sync::Arc;

use nix::errno::Errno;
use rustc_hash::FxHashMap;
use stackloom_model::{Nanos, WaitReason};
use stackloom_sampler::clock::{MICROSECOND, MILLISECOND, now};

use super::alarm::Alarm;
use super::arch::Context;
use super::call::{Call, INTERRUPTED, RESTART, RESTART_UNLESS_HANDLED, RESUME, is_restarting};
use super::descriptor::Descriptor;
use super::ptrace::{self, Change, OWN_TRACEES};
use super::reaper::Reaper;
use super::transfer::{self, Part, Transfer};
use super::{exec, scheduling};
use crate::procfs::Status;
use crate::waits::Wait;

/// How long the end of a recording waits for held threads.
pub const PARTING_PATIENCE: Nanos = 80 * MILLISECOND;
/// A thread on another CPU stops within this. Waking a sleeping tracer would take as long again,
/// with the thread standing still. One that shares the tracer's CPU cannot stop during a spin.
const SPIN: Nanos = 40 * MICROSECOND;
const MAX_SPIN_BACKOFF: u32 = 6;
const BROKEN_PIPE: i64 = -(libc::EPIPE as i64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Interrupt,
    /// A signal came first, and is passed on. It is 0 if job control has stopped the process.
    Signal(i32),
    /// It ran another program before it could stop.
    Exec,
    /// A call that an earlier stop had met is done.
    Return,
}

pub struct Stop {
    pub tid: u32,
    pub cause: Cause,
    pub context: Context,
}

/// What a stop has done to the program, or could do at the same place another time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Harm {
    None,
    /// The thread depends on the tracer until a transfer is complete.
    OpenTransfer,
    /// It met a call that cannot be made good.
    FragileCall,
    LostPrivileges,
}

/// Why a thread is attached to.
enum Hold {
    Interrupted,
    /// It makes a call again that loses its work at each interruption, as `fallocate` may.
    Restarted {
        has_entered: bool,
    },
    /// It makes a call for more of a transfer. `first` is the end of the program's own call, with
    /// the count so far.
    Transferring {
        first: Box<Context>,
        part: Part,
        has_entered: bool,
    },
    /// A later part of a transfer has raised a `SIGPIPE`, which the whole would not have.
    BrokenPipe,
}

/// Belongs to the thread that made it, as the kernel's attachments do.
pub struct Tracer {
    pub alarm: Alarm,
    held: FxHashMap<u32, Hold>,
    /// A child of this process, whose exit status is not this tracer's to take.
    own_child: Option<u32>,
    own_filters: u32,
    reaper: Arc<Reaper>,
    spin_until: Nanos,
    /// How many spins in a row have seen no stop, and how many stops to go without one for that.
    vain_spins: u32,
    spinless: u32,
    may_share_cpu: bool,
    /// The tracer is about to end, and waits for no more calls.
    is_parting: bool,
}

impl Tracer {
    pub fn new(own_child: Option<u32>) -> io::Result<Self> {
        Ok(Self {
            alarm: Alarm::new()?,
            held: FxHashMap::default(),
            own_child,
            own_filters: Status::read(std::process::id())?.seccomp_filters,
            reaper: Reaper::start(own_child)?,
            spin_until: 0,
            vain_spins: 0,
            spinless: 0,
            may_share_cpu: false,
            is_parting: false,
        })
    }

    pub fn holds(&self, tid: u32) -> bool {
        self.held.contains_key(&tid)
    }

    pub fn holds_any(&self) -> bool {
        !self.held.is_empty()
    }

    /// Whether the thread is still in the call that its last stop met.
    pub fn repairs(&self, tid: u32) -> bool {
        self.held.get(&tid).is_some_and(|hold| !matches!(hold, Hold::Interrupted))
    }

    /// Asks the thread to stop, which it does when it next leaves the kernel.
    pub fn interrupt(&mut self, tid: u32) -> nix::Result<()> {
        let attached = self.reaper.during(self.held.keys().copied(), || ptrace::attach(tid));
        // This works without that for a held thread that has taken over the id by an exec.
        let asked = ptrace::interrupt(tid);
        attached.or(asked)?;
        self.held.insert(tid, Hold::Interrupted);
        asked?;
        match self.spinless {
            0 => self.spin_until = now() + SPIN,
            _ => self.spinless -= 1,
        }
        Ok(())
    }

    /// `None` once the alarm has rung or another signal has come. Each stop must be released.
    pub fn next_stop(&mut self) -> Option<Stop> {
        loop {
            match self.next_change() {
                Ok(Some(change)) => match self.take(change) {
                    Some(stop) => return Some(stop),
                    None => continue,
                },
                Err(Errno::ECHILD) => {
                    if std::mem::take(&mut self.may_share_cpu) {
                        scheduling::move_to_another_cpu();
                    }
                    self.alarm.sleep();
                }
                _ => {}
            }
            return None;
        }
    }

    fn next_change(&mut self) -> nix::Result<Option<Change>> {
        // Even if none seems held: an exec gives a held thread another id, and the old one is reaped.
        let spin_until = std::mem::take(&mut self.spin_until);
        loop {
            if let Some(change) = ptrace::next_stop(libc::WNOHANG)? {
                self.vain_spins = if spin_until == 0 { self.vain_spins } else { 0 };
                return Ok(Some(change));
            }
            if now() >= spin_until {
                break;
            }
        }
        if spin_until != 0 {
            self.vain_spins = (self.vain_spins + 1).min(MAX_SPIN_BACKOFF);
            self.spinless = (1 << self.vain_spins) - 2;
            self.may_share_cpu = self.vain_spins > 1;
        }
        if self.alarm.has_rung() {
            return Ok(None);
        }
        self.alarm.arm();
        ptrace::next_stop(0)
    }

    /// `None` for a stop that is only a step of a repair.
    fn take(&mut self, Change { tid, status, .. }: Change) -> Option<Stop> {
        let cause = match status >> 8 {
            0 if status == libc::SIGTRAP | 0x80 => Cause::Return,
            0 => Cause::Signal(status),
            libc::PTRACE_EVENT_EXEC => Cause::Exec,
            _ if status & 0xff != libc::SIGTRAP => Cause::Signal(0),
            _ => Cause::Interrupt,
        };
        // An exec gives a thread the id of its process.
        let hold = self.held.entry(tid).or_insert(Hold::Interrupted);
        if let Hold::Restarted { has_entered } | Hold::Transferring { has_entered, .. } = hold
            && cause == Cause::Return
            && !std::mem::replace(has_entered, true)
        {
            ptrace::run_to_call(tid);
            // Any stop uses up a request to stop.
            if self.is_parting {
                let _ = ptrace::interrupt(tid);
            }
            return None;
        }
        let stop = Stop { tid, cause, context: ptrace::context(tid)? };
        match std::mem::replace(hold, Hold::Interrupted) {
            _ if cause == Cause::Exec => Some(stop),
            Hold::Transferring { first, part, .. } => self.end_part(stop, *first, part),
            Hold::Restarted { .. } if cause == Cause::Return && has_pending_signal(tid) => {
                Some(Stop { cause: Cause::Interrupt, ..stop })
            }
            Hold::BrokenPipe => {
                self.detach(tid, signal_of(cause).filter(|&signal| signal != libc::SIGPIPE));
                None
            }
            _ => Some(stop),
        }
    }

    /// Adds what a part has transferred to the result of the program's call, and goes on if it must.
    fn end_part(&mut self, stop: Stop, first: Context, part: Part) -> Option<Stop> {
        let Stop { tid, cause, .. } = stop;
        let result = |context: Context| context.call().map_or(0, |(_, result)| result);
        let more = if cause == Cause::Return { result(stop.context) } else { 0 };
        let context = first.with_result(result(first) + part.size.map_or(0, |_| more.max(0)));
        // A signal that the program ignores still interrupts it while it is traced. If it does not
        // ignore this one, that shows in a stop of its own, before the next part has begun.
        let goes_on = match cause {
            Cause::Return if more == RESTART || part.size == Some(more.cast_unsigned()) => true,
            Cause::Return => {
                let may_be_cut = more == INTERRUPTED || is_restarting(more) || more > 0;
                (may_be_cut || part.size.is_none()) && has_pending_signal(tid)
            }
            _ => false,
        };
        if goes_on && self.go_on(tid, context) {
            return None;
        }
        ptrace::set_context(tid, context);
        let file = Descriptor { tid, fd: part.call.arguments[0] as u32 };
        if more == BROKEN_PIPE && file.is_socket() && has_pending_signal(tid) {
            self.held.insert(tid, Hold::BrokenPipe);
            ptrace::run(tid);
            return None;
        }
        Some(Stop { tid, cause, context })
    }

    /// Has the thread begin the next part of a transfer, if its call has one.
    fn go_on(&mut self, tid: u32, context: Context) -> bool {
        let Some((call, done @ 0..)) = context.call().filter(|_| !self.is_parting) else {
            return false;
        };
        let transfer =
            Transfer { tid, sp: context.registers().sp, call, done: done.cast_unsigned() };
        let Some(part) = transfer.next_part() else { return false };
        self.held
            .insert(tid, Hold::Transferring { first: context.into(), part, has_entered: false });
        ptrace::set_context(tid, context.making(part.call));
        ptrace::run_to_call(tid);
        true
    }

    pub fn release(&mut self, stop: Stop) -> Harm {
        let Stop { tid, cause, context } = stop;
        let is_unseen = || match cause {
            Cause::Signal(signal) => Status::read(tid).is_ok_and(|status| status.ignores(signal)),
            _ => true,
        };
        let mut harm = Harm::None;
        match context.call() {
            _ if cause == Cause::Return => {}
            _ if cause == Cause::Exec => {
                let is_lost = exec::lacks_privileges(tid) && exec::repeat(tid, context).is_none();
                harm = if is_lost { Harm::LostPrivileges } else { Harm::None };
            }
            Some((call, result)) => {
                if self.restart(&stop, call, result) && is_long_work(call) && is_unseen() {
                    self.held.insert(tid, Hold::Restarted { has_entered: false });
                    ptrace::run_to_call(tid);
                    return Harm::None;
                }
                if result >= 0 && is_unseen() && self.go_on(tid, context) {
                    return Harm::OpenTransfer;
                }
                self.detach(tid, signal_of(cause));
                return if transfer::is_fragile(tid, call) {
                    Harm::FragileCall
                } else {
                    Harm::None
                };
            }
            None if context.hidden_call(tid).is_some_and(transfer::may_end_early) => {
                harm = Harm::FragileCall;
            }
            None => {}
        }
        self.detach(tid, signal_of(cause));
        harm
    }

    /// Sees to it that an interrupted call is made again, and says whether it is one.
    fn restart(&self, stop: &Stop, call: Call, result: i64) -> bool {
        let has_own_filter = || {
            Status::read(stop.tid).is_ok_and(|status| status.seccomp_filters != self.own_filters)
        };
        let needs_help = match result {
            // `epoll_wait` and a few others fail where most calls would start again. `close` has
            // done its work even so.
            INTERRUPTED => call.number != libc::SYS_close,
            // The program's filter may forbid `restart_syscall`, which it never calls itself.
            RESUME => has_own_filter(),
            _ => false,
        };
        if needs_help {
            ptrace::set_context(stop.tid, stop.context.with_result(RESTART_UNLESS_HANDLED));
        }
        !self.is_parting && (needs_help || is_restarting(result))
    }

    fn detach(&mut self, tid: u32, signal: Option<i32>) {
        // This fails only for a thread that has been killed, which is then reaped.
        if ptrace::detach(tid, signal.unwrap_or(0)).is_ok() {
            self.held.remove(&tid);
        }
    }

    /// A thread that dies while it is held is hidden from its parent until its tracer has waited.
    pub fn reap_ended(&mut self) {
        self.held.retain(|&tid, _| !ptrace::reap(tid, self.own_child, OWN_TRACEES));
    }

    /// Takes no more samples, but completes the repairs.
    pub fn release_until(&mut self, deadline: Nanos) {
        while self.holds_any() && now() < deadline {
            self.alarm.set(deadline.min(now() + 5 * MILLISECOND));
            while self.holds_any()
                && let Some(stop) = self.next_stop()
            {
                self.release(stop);
            }
            self.reap_ended();
        }
    }
}

impl Drop for Tracer {
    /// What still has not stopped is let go by the kernel, when this thread ends.
    fn drop(&mut self) {
        self.is_parting = true;
        for &tid in self.held.keys() {
            let _ = ptrace::interrupt(tid);
        }
        self.release_until(now() + PARTING_PATIENCE);
    }
}

fn signal_of(cause: Cause) -> Option<i32> {
    if let Cause::Signal(signal) = cause { Some(signal) } else { None }
}

fn has_pending_signal(tid: u32) -> bool {
    Status::read(tid).is_ok_and(|status| status.pending & !status.blocked != 0)
}

/// Whether the call may have work to lose by an interruption, as a mere wait has not. An exec must
/// not be traced.
fn is_long_work(call: Call) -> bool {
    let wait = Wait::of(call.number, &call.arguments);
    matches!(wait, Wait::Reason(WaitReason::Io | WaitReason::Other))
        && ![libc::SYS_execve, libc::SYS_execveat, libc::SYS_restart_syscall].contains(&call.number)
}
