//! Stands between a launched command and its signals, so that it gets each exactly once.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, getpgid, getpgrp};
use stackloom_session::HeldCommand;

const RELAYED: [Signal; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];

/// An idle child in this process group. A signal does not say whether it was sent to the whole
/// group, and so to the command too; but then the probe has it as well.
struct GroupProbe(UnixStream);

/// Ends and reaps the probe when dropped.
struct ProbeGuard(Pid);

impl Drop for ProbeGuard {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL).and_then(|()| waitpid(self.0, None));
    }
}

impl GroupProbe {
    fn spawn() -> Result<(Self, ProbeGuard)> {
        let (outer, mut inner) = UnixStream::pair()?;
        outer.set_read_timeout(Some(Duration::from_secs(1)))?;
        let mask = SigSet::from_iter(RELAYED).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // SAFETY: the child makes only async-signal-safe calls, and leaves by `_exit`.
        let ForkResult::Parent { child } = (unsafe { fork() })? else {
            drop(outer);
            let mut number = [0];
            while inner.read_exact(&mut number).is_ok() {
                let has_it = Signal::try_from(i32::from(number[0])).is_ok_and(take_pending);
                let _ = inner.write_all(&[has_it.into()]);
            }
            // SAFETY: as above.
            unsafe { libc::_exit(0) }
        };
        mask.thread_set_mask()?;
        Ok((Self(outer), ProbeGuard(child)))
    }

    fn also_got(&mut self, signal: Signal) -> bool {
        let mut answer = [0];
        let asked = self.0.write_all(&[signal as u8]).and_then(|()| self.0.read_exact(&mut answer));
        asked.is_ok() && answer == [1]
    }
}

fn take_pending(signal: Signal) -> bool {
    // `timeout` signals its child, and just afterwards the group.
    let patience = libc::timespec { tv_sec: 0, tv_nsec: 10_000_000 };
    // SAFETY: the set and the time are valid, and no details are asked for.
    unsafe {
        libc::sigtimedwait(SigSet::from(signal).as_ref(), std::ptr::null_mut(), &patience) > 0
    }
}

pub struct Signals {
    watched: SigSet,
    probe: Option<GroupProbe>,
    _guard: Option<ProbeGuard>,
}

impl Signals {
    /// Call it before a command is held, so that the probe inherits none of that one's descriptors.
    pub fn prepare(has_command: bool) -> Result<Self> {
        let (probe, _guard) = has_command.then(GroupProbe::spawn).transpose()?.unzip();
        let mut watched = SigSet::from_iter(RELAYED);
        // As under nohup.
        if is_ignored(SIGHUP) {
            watched.remove(SIGHUP);
        }
        Ok(Self { watched, probe, _guard })
    }

    /// Call it before any thread that could take them is started, and after all children are.
    pub fn hold_back(&self) -> Result<()> {
        // A file that grows past its limit must give an error, not end the recorder.
        Ok((self.watched | SIGXFSZ).thread_block()?)
    }

    /// One that was held back is passed on once the command runs.
    pub fn forbid_start(&self) -> bool {
        false
    }

    /// With a command, only SIGINT and SIGTERM call `stop`: the rest are its own business.
    pub fn relay(&mut self, command: Option<u32>, stop: impl Fn() + Send + Sync + 'static) {
        let (watched, mut command) = (self.watched, command.zip(self.probe.take()));
        std::thread::spawn(move || {
            while let Ok(signal) = watched.wait() {
                if let Some((pid, probe)) = &mut command {
                    let pid = Pid::from_raw(*pid as i32);
                    if !(probe.also_got(signal) && getpgid(Some(pid)) == Ok(getpgrp())) {
                        // It may have ended by now.
                        let _ = kill(pid, signal);
                    }
                }
                if command.is_none() || matches!(signal, SIGINT | SIGTERM) {
                    stop();
                }
            }
        });
    }
}

pub fn interrupt(command: &mut HeldCommand) {
    // It may have taken another user's identity.
    let _ = kill(Pid::from_raw(command.pid() as i32), SIGINT);
}

/// As a shell gives it.
pub fn status_number(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
