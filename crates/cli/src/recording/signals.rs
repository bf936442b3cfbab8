//! Stands between a launched command and its signals, so that it gets each exactly once.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, getpgid, getpgrp};

const RELAYED: [Signal; 6] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2];

/// An idle child in this process group. A signal does not say whether it was sent to the whole
/// group, and so to the command too; but then the witness has it as well.
pub struct Witness(UnixStream);

/// Ends and reaps the witness when dropped.
pub struct Dismissal(Pid);

impl Drop for Dismissal {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL).and_then(|()| waitpid(self.0, None));
    }
}

impl Witness {
    /// Call it before the command is held, so that it inherits none of that one's descriptors.
    pub fn spawn() -> Result<(Self, Dismissal)> {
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
        Ok((Self(outer), Dismissal(child)))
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

pub struct Signals(SigSet);

impl Signals {
    /// Call it before any thread that could take them is started, and after all children are.
    pub fn block() -> Result<Self> {
        let mut watched = SigSet::from_iter(RELAYED);
        // As under nohup.
        if is_ignored(SIGHUP) {
            watched.remove(SIGHUP);
        }
        // A file that grows past its limit must give an error, not end the recorder.
        (watched | SIGXFSZ).thread_block()?;
        Ok(Self(watched))
    }

    /// With a command, only SIGINT and SIGTERM call `stop`: the rest are its own business.
    pub fn relay(self, mut command: Option<(u32, Witness)>, stop: impl Fn() + Send + 'static) {
        std::thread::spawn(move || {
            while let Ok(signal) = self.0.wait() {
                if let Some((pid, witness)) = &mut command {
                    let pid = Pid::from_raw(*pid as i32);
                    if !(witness.also_got(signal) && getpgid(Some(pid)) == Ok(getpgrp())) {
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

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}
