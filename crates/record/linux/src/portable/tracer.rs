//! Stops a thread for a moment, and lets it go as if nothing had happened.
//!
//! A thread is attached to only from the request to stop it until it is let go. The rest of the
//! time no signal, exec or job control passes through the recorder, and a debugger can attach. If
//! the recorder dies, the kernel lets go for it.

use std::io;
use std::mem::zeroed;
use std::sync::Arc;

use nix::errno::Errno;
use rustc_hash::FxHashMap;
use stackloom_model::Nanos;

use super::alarm::Alarm;
use super::arch::Context;
use super::scheduling;
use super::transfer::{Part, next_part};
use super::undertaker::Undertaker;
use crate::now;
use crate::procfs::Status;

/// How long the end of a recording waits for a transfer, and then for a thread to stop.
const PARTING_PATIENCE: Nanos = 80_000_000;
/// A thread on another CPU stops within this. Waking a sleeping tracer would take as long again,
/// with the thread standing still. One that shares the tracer's CPU cannot stop during a spin.
const SPIN: Nanos = 40_000;
const MAX_SPIN_BACKOFF: u32 = 6;
const INTERRUPTED: i64 = -(libc::EINTR as i64);
/// The kernel's `ERESTARTSYS`: a call was interrupted before it had done anything.
const TO_RESTART: i64 = -512;
/// Only the stops of this thread's tracees, and not the children of the recorder's other threads.
const OWN_TRACEES: i32 = libc::__WALL | libc::__WNOTHREAD;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    Interrupt,
    /// A signal came first, and is passed on. It is 0 if job control has stopped the process.
    Signal(i32),
    /// It ran another program before it could stop.
    Exec,
    /// A transfer that an earlier stop had cut short is done.
    Transfer,
}

pub struct Stop {
    pub tid: u32,
    pub cause: Cause,
    pub context: Context,
}

enum Hold {
    Interrupted,
    /// The thread makes a call for `size` more of a transfer. `first` is the end of the program's
    /// own call, with the count so far.
    Transferring {
        first: Box<Context>,
        size: u64,
        entered: bool,
    },
}

/// Belongs to the thread that made it, as the kernel's attachments do.
pub struct Tracer {
    pub alarm: Alarm,
    held: FxHashMap<u32, Hold>,
    /// A child of the recorder, whose exit status is not this tracer's to take.
    launched: Option<u32>,
    undertaker: Arc<Undertaker>,
    spin_until: Nanos,
    /// How many spins in a row have seen no stop, and how many stops to go without one for that.
    vain_spins: u32,
    spinless: u32,
    may_share_cpu: bool,
    /// The recording has ended, and waits for no more transfers.
    is_parting: bool,
}

impl Tracer {
    pub fn new(launched: Option<u32>) -> io::Result<Self> {
        let (alarm, held) = (Alarm::new()?, FxHashMap::default());
        Ok(Self {
            alarm,
            held,
            launched,
            undertaker: Undertaker::start(launched)?,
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

    /// Asks the thread to stop, which it does when it next leaves the kernel.
    pub fn interrupt(&mut self, tid: u32) -> nix::Result<()> {
        let options = libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACESYSGOOD;
        let attach = || request(libc::PTRACE_SEIZE as _, tid, options as usize);
        let attached = self.undertaker.during(self.held.keys().copied(), attach);
        // This works without that for a held thread that has taken over the id by an exec.
        let asked = request(libc::PTRACE_INTERRUPT as _, tid, 0);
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
                Ok(Some(change)) => match self.take(change.tid, change.status) {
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
        // Even if none seems held: an exec gives a held thread another id, which `bury` has dropped.
        let stops = libc::WSTOPPED | OWN_TRACEES;
        let spin_until = std::mem::take(&mut self.spin_until);
        loop {
            if let Some(change) = wait(None, stops | libc::WNOHANG)? {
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
        wait(None, stops)
    }

    fn take(&mut self, tid: u32, status: i32) -> Option<Stop> {
        // An exec gives a thread the id of its process.
        let hold = self.held.entry(tid).or_insert(Hold::Interrupted);
        let is_call = status == libc::SIGTRAP | 0x80;
        let cause = match status >> 8 {
            0 if is_call => Cause::Transfer,
            0 => Cause::Signal(status),
            libc::PTRACE_EVENT_EXEC => Cause::Exec,
            _ if status & 0xff != libc::SIGTRAP => Cause::Signal(0),
            _ => Cause::Interrupt,
        };
        let Hold::Transferring { first, size, entered } = hold else {
            return Some(Stop { tid, cause, context: context_of(tid)? });
        };
        if is_call && !std::mem::replace(entered, true) {
            let _ = request(libc::PTRACE_SYSCALL as _, tid, 0);
            // Any stop uses up a request to stop.
            if self.is_parting {
                let _ = request(libc::PTRACE_INTERRUPT as _, tid, 0);
            }
            return None;
        }
        let result = |context: &Context| context.call().map_or(0, |(_, result)| result);
        let more = if is_call { result(&context_of(tid)?) } else { 0 };
        let context = first.with_result(result(first) + more.max(0));
        // A signal that the program ignores still interrupts it while it is traced. If it does not
        // ignore this one, that shows in a stop of its own, before the next part has begun.
        let goes_on = match more {
            _ if more.cast_unsigned() == *size => true,
            TO_RESTART => true,
            INTERRUPTED | 1.. => Status::read(tid).is_ok_and(|status| status.pending != 0),
            _ => false,
        };
        if goes_on && self.go_on(tid, context) {
            return None;
        }
        set_context(tid, context);
        Some(Stop { tid, cause, context })
    }

    /// Has the thread begin the next part of a transfer, if its call has one.
    fn go_on(&mut self, tid: u32, context: Context) -> bool {
        let Some((call, done @ 1..)) = context.call().filter(|_| !self.is_parting) else {
            return false;
        };
        let Some(Part { call, size }) = next_part(tid, call, done.cast_unsigned()) else {
            return false;
        };
        self.held.insert(tid, Hold::Transferring { first: context.into(), size, entered: false });
        set_context(tid, context.making(call));
        let _ = request(libc::PTRACE_SYSCALL as _, tid, 0);
        true
    }

    pub fn release(&mut self, Stop { tid, cause, context }: Stop) {
        let is_unseen = || match cause {
            Cause::Interrupt => true,
            Cause::Signal(signal) => Status::read(tid).is_ok_and(|status| status.ignores(signal)),
            Cause::Exec | Cause::Transfer => false,
        };
        match context.call().filter(|_| cause != Cause::Exec) {
            // `epoll_wait` and a few others fail where most calls would start again. `close` has
            // done its work even so.
            Some((call, INTERRUPTED)) if call.number != libc::SYS_close => {
                set_context(tid, context.repeating())
            }
            Some((_, 1..)) if is_unseen() && self.go_on(tid, context) => return,
            _ => {}
        }
        let signal = if let Cause::Signal(signal) = cause { signal as usize } else { 0 };
        // This fails only for a thread that has been killed, which `bury` then sees to.
        if request(libc::PTRACE_DETACH as _, tid, signal).is_ok() {
            self.held.remove(&tid);
        }
    }

    /// A thread that dies while it is held is hidden from its parent until its tracer has waited.
    pub fn bury(&mut self) {
        self.held.retain(|&tid, _| !reap(tid, self.launched, OWN_TRACEES));
    }

    fn release_until(&mut self, deadline: Nanos) {
        while !self.held.is_empty() && now() < deadline {
            self.alarm.set(now() + 1_000_000);
            while let Some(stop) = self.next_stop() {
                self.release(stop);
            }
            self.bury();
        }
    }
}

impl Drop for Tracer {
    /// What still has not stopped is let go by the kernel, when this thread ends.
    fn drop(&mut self) {
        self.release_until(now() + PARTING_PATIENCE);
        self.is_parting = true;
        for &tid in self.held.keys() {
            let _ = request(libc::PTRACE_INTERRUPT as _, tid, 0);
        }
        self.release_until(now() + PARTING_PATIENCE);
    }
}

/// Says whether a held thread is gone. The status of the `launched` command is left to its parent.
pub fn reap(tid: u32, launched: Option<u32>, whose: i32) -> bool {
    let exits = libc::WEXITED | libc::WNOHANG | whose;
    match wait(Some(tid), exits | libc::WNOWAIT) {
        Ok(Some(change)) if change.has_ended => {
            if launched != Some(tid) {
                let _ = wait(Some(tid), exits);
            }
            true
        }
        outcome => outcome.is_err(),
    }
}

/// For requests whose `data` is a number.
fn request(request: u32, tid: u32, data: usize) -> nix::Result<()> {
    // SAFETY: such a request touches no memory of this process.
    Errno::result(unsafe { libc::ptrace(request as _, tid, 0_usize, data) }).map(drop)
}

fn move_context(request: u32, tid: u32, context: &mut Context) -> bool {
    let mut place =
        libc::iovec { iov_base: (&raw mut context.0).cast(), iov_len: size_of::<Context>() };
    // SAFETY: the kernel reads or writes at most `iov_len` bytes, and any bytes are registers.
    unsafe { libc::ptrace(request as _, tid, libc::NT_PRSTATUS as usize, &raw mut place) == 0 }
}

fn context_of(tid: u32) -> Option<Context> {
    // SAFETY: the struct is all integers.
    let mut context = Context(unsafe { zeroed() });
    move_context(libc::PTRACE_GETREGSET as _, tid, &mut context).then_some(context)
}

fn set_context(tid: u32, mut context: Context) {
    move_context(libc::PTRACE_SETREGSET as _, tid, &mut context);
}

pub struct Change {
    pub tid: u32,
    pub has_ended: bool,
    /// For a tracee's stop, the signal and above it the ptrace event.
    status: i32,
}

/// `waitid`, for one thread or for any.
pub fn wait(tid: Option<u32>, options: i32) -> nix::Result<Option<Change>> {
    let (kind, id) = tid.map_or((libc::P_ALL, 0), |tid| (libc::P_PID, tid));
    // SAFETY: all zeros are a valid `siginfo_t`, and `waitid` fills the fields of a child's change.
    unsafe {
        let mut info: libc::siginfo_t = zeroed();
        Errno::result(libc::waitid(kind, id, &mut info, options))?;
        let has_ended =
            matches!(info.si_code, libc::CLD_EXITED | libc::CLD_KILLED | libc::CLD_DUMPED);
        let change = Change { tid: info.si_pid() as u32, has_ended, status: info.si_status() };
        Ok((change.tid != 0).then_some(change))
    }
}
