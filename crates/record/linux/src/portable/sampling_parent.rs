//! A sampling process that is also the parent of the launched command.
//!
//! Under Yama's scope 1, only an ancestor may trace a process. So there the recorder's child forks
//! once more before the command's exec, and stays behind to sample. It adopts the command's orphans,
//! tells the recorder how the command ended, and lives as long as the recorder would have been the
//! command's parent.

use std::ffi::CStr;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::panic::catch_unwind;
use std::process::ExitStatus;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{ForkResult, Pid, fork, setpgid};

use super::access;
use super::channel::Channel;
use super::discovery::Scope;
use super::orphans::Orphans;
use super::ptrace;
use super::sampling_process::{leave_recorder, serve};
use crate::Target;
use crate::procfs;

/// How soon the end of the command, or of an orphan, is noticed.
const WATCH_MILLISECONDS: u8 = 5;
/// The command has this name until its exec.
const HELD_NAME: &CStr = c"loom-held";

/// The recorder's ends of the sampling sockets, by the command's pid. A capture is told only that.
static UNUSED_SOCKETS: Mutex<Vec<(u32, UnixStream)>> = Mutex::new(Vec::new());

fn unused_sockets() -> MutexGuard<'static, Vec<(u32, UnixStream)>> {
    UNUSED_SOCKETS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The socket on which the parent of `command` waits to be told to sample, if it has such a parent.
pub fn take_socket(command: u32) -> Option<UnixStream> {
    unused_sockets().extract_if(.., |(pid, _)| *pid == command).next().map(|(_, socket)| socket)
}

/// The sockets to a parent that has yet to be forked.
pub struct ParentSockets {
    sampling: (UnixStream, UnixStream),
    status: (UnixStream, UnixStream),
}

impl ParentSockets {
    /// `None` where any process of this user's may sample the command.
    pub fn if_needed() -> io::Result<Option<Self>> {
        let make = || Ok(Self { sampling: UnixStream::pair()?, status: UnixStream::pair()? });
        access::is_for_ancestors_only().then(make).transpose()
    }

    /// For the recorder's child to call before its exec, with all signals blocked. It returns only
    /// in a new process, which is to become the command.
    pub fn fork_parent(&self) -> impl Fn() -> io::Result<()> + use<> {
        let (sampling, status) = (self.sampling.1.as_raw_fd(), self.status.1.as_raw_fd());
        move || {
            nix::sys::prctl::set_name(HELD_NAME)?;
            // SAFETY: this process is itself a fork, and has one thread.
            if let ForkResult::Parent { child } = unsafe { fork() }? {
                let _ = catch_unwind(|| run(child.as_raw().cast_unsigned(), sampling, status));
                // SAFETY: `_exit` runs nothing that belongs to the recorder.
                unsafe { libc::_exit(0) }
            }
            Ok(())
        }
    }

    /// Call it once the fork has been made.
    pub fn into_parent(self, command: u32) -> SamplingParent {
        unused_sockets().push((command, self.sampling.0));
        SamplingParent { command, socket: self.status.0, status: None }
    }
}

/// The recorder's handle on it. Once that is dropped and the sampling is over, the parent exits.
pub struct SamplingParent {
    command: u32,
    socket: UnixStream,
    status: Option<ExitStatus>,
}

impl SamplingParent {
    pub fn is_command_running(&self) -> bool {
        self.status.is_none() && !is_readable(&self.socket, 0)
    }

    pub fn wait_for_command(&mut self) -> Result<ExitStatus> {
        if let Some(status) = self.status {
            return Ok(status);
        }
        let mut raw = [0; size_of::<i32>()];
        self.socket.read_exact(&mut raw).context(
            "the command's exit status is unknown, because its parent, the sampler, was killed",
        )?;
        Ok(*self.status.insert(ExitStatus::from_raw(i32::from_ne_bytes(raw))))
    }
}

impl Drop for SamplingParent {
    fn drop(&mut self) {
        take_socket(self.command);
    }
}

fn is_readable(socket: &UnixStream, milliseconds: u8) -> bool {
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], milliseconds) == Ok(1)
}

/// The life of the parent.
fn run(command: u32, sampling: RawFd, status: RawFd) -> Result<()> {
    // In a session of its own, it would orphan a process group that the command makes.
    setpgid(Pid::from_raw(0), Pid::from_raw(0))?;
    leave_recorder(&[sampling, status])?;
    // SAFETY: their owners belong to the recorder, and are never used or dropped here.
    let [sampling, mut status] =
        [sampling, status].map(|fd| unsafe { UnixStream::from_raw_fd(fd) });
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).ok();

    let mut orphans = Orphans::adopt(command);
    let mut scope = Scope::new(&[Target::Launched(command)]);
    scope.unadopted = orphans.as_ref().map(|orphans| orphans.unadopted.clone());
    let sampler = std::thread::Builder::new().spawn(move || sample_when_told(sampling, scope))?;

    let mut has_told_status = false;
    let mut has_recorder = true;
    while !sampler.is_finished() || has_recorder && !has_told_status {
        if has_recorder {
            has_recorder = !is_readable(&status, WATCH_MILLISECONDS);
        } else {
            std::thread::sleep(std::time::Duration::from_millis(WATCH_MILLISECONDS.into()));
        }
        orphans.iter_mut().for_each(Orphans::reap);
        // The zombie stays, so that the recorder finds no other process under its pid.
        if !has_told_status && let Some(raw) = ptrace::exit_status(command) {
            let _ = status.write_all(&raw.to_ne_bytes());
            has_told_status = true;
            // After a failed exec, the recorder waits for this process before it stops the sampling.
            if procfs::name(command, command).as_deref() == HELD_NAME.to_str().ok() {
                break;
            }
        }
    }
    if ptrace::exit_status(command).is_some() {
        nix::sys::wait::waitpid(Pid::from_raw(command.cast_signed()), None)?;
    }
    Ok(())
}

fn sample_when_told(socket: UnixStream, scope: Scope) -> Result<()> {
    let mut channel = Channel::new(socket);
    while channel.receive() {
        if let Some(options) = channel.take() {
            return serve(channel, scope, options?);
        }
    }
    Ok(())
}
