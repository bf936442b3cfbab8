//! The process that samples, and so the only one that ever stops a thread.
//!
//! It has a session of its own and never waits for the recorder. So Ctrl-Z, a stalled disk or the
//! recorder's death cannot reach a stopped thread. When the recording ends in any way, the process
//! completes the calls that it is repairing, however long they take, and exits.
//!
//! It is a fork with no exec, since a program that records through the library has no command to
//! run. It uses nothing of its parent's but the allocator, which the C library keeps usable.

use std::ffi::CString;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, setsid};
use stackloom_model::Nanos;
use stackloom_resolve::Mapped;
use stackloom_resolve::linux::Files;
use stackloom_sampler::clock::{MILLISECOND, now};
use stackloom_sampler::{Controls, Dated, Fact, Link, Options, Queue, SamplingThread, sample};

use super::access;
use super::channel::{Channel, MappedFile, RecorderLink, Report};
use super::discovery::Scope;
use super::threads::LinuxThreads;
use crate::procfs;

/// How soon a change of the controls is passed on while no facts come.
const CONTROL_INTERVAL: Duration = Duration::from_millis(5);
const LAST_WRITES_INTERVAL: Nanos = MILLISECOND;

/// The recorder's handle on it.
pub struct SamplingProcess {
    pid: Pid,
    channel: Channel,
}

impl SamplingProcess {
    /// `None` if there can be none. Under Yama's scope 1, only an ancestor may trace a command.
    ///
    /// Call it on a thread that blocks all signals.
    pub fn start(scope: &Scope, options: Options) -> Option<Self> {
        let (own_end, other_end) = UnixStream::pair().ok()?;
        // SAFETY: see the top of this file. The child never returns, and so drops nothing.
        let pid = match unsafe { fork() }.ok()? {
            ForkResult::Parent { child } => child,
            ForkResult::Child => {
                let _ = catch_unwind(AssertUnwindSafe(|| serve(other_end, scope.clone(), options)));
                // SAFETY: `_exit` runs nothing that belongs to the parent.
                unsafe { libc::_exit(0) }
            }
        };
        drop(other_end);
        let has_timeout = own_end.set_read_timeout(Some(CONTROL_INTERVAL)).is_ok();
        let mut process = Self { pid, channel: Channel::new(own_end) };
        while has_timeout && process.channel.receive() {
            if let Some(report) = process.channel.take() {
                return matches!(report, Ok(Report::Started)).then_some(process);
            }
        }
        None
    }

    /// Passes facts one way and controls the other, until the sampling is over.
    pub fn relay(mut self, mut queue: Queue, files: &Files, mut controls: Controls) -> Result<()> {
        let mut facts = Vec::new();
        loop {
            while let Some(report) = self.channel.take() {
                match report? {
                    Report::Fact(dated) => facts.push(dated),
                    Report::Mapped(file) => {
                        let fact = Fact::Mapped(open(&file, files));
                        facts.push(Dated { time: file.time, pid: file.pid, tid: file.tid, fact });
                    }
                    Report::Horizon(horizon) => queue.send(&mut facts, horizon),
                    Report::Started => {}
                    Report::Finished => {
                        queue.send(&mut facts, now());
                        return Ok(());
                    }
                }
            }
            let wanted = queue.controls();
            if wanted != std::mem::replace(&mut controls, wanted) {
                self.channel.push(&controls);
                self.channel.flush();
            }
            if queue.is_full() && !controls.is_ending {
                std::thread::sleep(CONTROL_INTERVAL);
            } else {
                ensure!(self.channel.receive(), "the sampling process, {}, was killed", self.pid);
            }
        }
    }
}

impl Drop for SamplingProcess {
    /// It may outlive the recording, for as long as a program's transfer takes.
    fn drop(&mut self) {
        let pid = self.pid;
        let _ = std::thread::Builder::new().spawn(move || waitpid(pid, None));
    }
}

fn open(file: &MappedFile, files: &Files) -> Mapped {
    let mapping = file.mapping();
    // A path that is not UTF-8 has not come through as it is.
    let is_garbled = mapping.path.to_string_lossy().contains(char::REPLACEMENT_CHARACTER);
    let listed = is_garbled.then(|| files.read_maps(file.tid).unwrap_or_default());
    let found = listed.into_iter().flatten().find(|it| it.mapping.start == mapping.start);
    found.unwrap_or_else(|| files.open(file.tid, &mapping))
}

fn serve(socket: UnixStream, scope: Scope, options: Options) -> Result<()> {
    leave_recorder(&socket)?;
    socket.set_nonblocking(true)?;
    scope.roots().try_for_each(access::check)?;
    let (mut threads, out) = LinuxThreads::open(scope, options, Files::default())?;
    let mut link = RecorderLink::new(Channel::new(socket), Controls::at_start(&options));
    link.channel.push(&Report::Started);
    link.channel.flush();
    sample(&mut threads, &mut link, out);

    link.channel.push(&Report::Finished);
    while !link.channel.flush() {
        if threads.complete_repairs(now() + LAST_WRITES_INTERVAL) {
            std::thread::sleep(Duration::from_nanos(LAST_WRITES_INTERVAL));
        }
    }
    threads.complete_repairs(Nanos::MAX);
    Ok(())
}

/// Keeps none of the recorder's terminal, folder or files, so that nobody waits for this process.
fn leave_recorder(socket: &UnixStream) -> Result<()> {
    setsid()?;
    nix::sys::prctl::set_name(&CString::new(SamplingThread::NAME)?)?;
    std::env::set_current_dir("/")?;
    for fd in procfs::own_descriptors().into_iter().map(u32::cast_signed) {
        if fd != socket.as_raw_fd() {
            // SAFETY: whatever owns it belongs to the parent, and is never used or dropped here.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}
