//! The process that samples, and so the only one that ever stops a thread.
//!
//! It has a session of its own and never waits for the recorder. So Ctrl-Z, a stalled disk or the
//! recorder's death cannot reach a stopped thread. When the recording ends in any way, the process
//! completes the calls that it is repairing, however long they take, and exits.
//!
//! It is a fork with no exec, since a program that records through the library has no command to
//! run. It uses nothing of its parent's but the allocator, which the C library keeps usable.

use std::ffi::CString;
use std::os::fd::{AsRawFd, RawFd};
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

use super::channel::{Channel, MappedFile, RecorderLink, Report};
use super::discovery::Scope;
use super::threads::{Host, LinuxThreads};
use super::{access, sampling_parent};
use crate::procfs;

/// How soon a change of the controls is passed on while no facts come.
const CONTROL_INTERVAL: Duration = Duration::from_millis(5);
const LAST_WRITES_INTERVAL: Nanos = MILLISECOND;

/// The recorder's handle on it.
pub struct SamplingProcess {
    /// `None` for a [`super::sampling_parent`], which is not this handle's to reap.
    child: Option<Pid>,
    channel: Channel,
}

impl SamplingProcess {
    /// `None` if there can be none: under Yama's scope 1, for a child that the caller has started
    /// by other means than a [`super::sampling_parent`].
    ///
    /// Call it on a thread that blocks all signals.
    pub fn start(scope: &Scope, options: Options) -> Option<Self> {
        if let Some(socket) = scope.launched().and_then(sampling_parent::take_socket) {
            let mut channel = Channel::new(socket);
            channel.push(&options);
            channel.flush();
            return Self { child: None, channel }.once_started();
        }
        let (own_end, other_end) = UnixStream::pair().ok()?;
        // SAFETY: see the top of this file. The child never returns, and so drops nothing.
        let pid = match unsafe { fork() }.ok()? {
            ForkResult::Parent { child } => child,
            ForkResult::Child => {
                let _ = catch_unwind(AssertUnwindSafe(|| {
                    setsid()?;
                    leave_recorder(&[other_end.as_raw_fd()])?;
                    serve(Channel::new(other_end), scope.clone(), options)
                }));
                // SAFETY: `_exit` runs nothing that belongs to the parent.
                unsafe { libc::_exit(0) }
            }
        };
        drop(other_end);
        Self { child: Some(pid), channel: Channel::new(own_end) }.once_started()
    }

    fn once_started(mut self) -> Option<Self> {
        self.channel.socket.set_read_timeout(Some(CONTROL_INTERVAL)).ok()?;
        while self.channel.receive() {
            if let Some(report) = self.channel.take() {
                return matches!(report, Ok(Report::Started)).then_some(self);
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
                ensure!(self.channel.receive(), "the sampling process was killed");
            }
        }
    }
}

impl Drop for SamplingProcess {
    /// It may outlive the recording, for as long as a program's transfer takes.
    fn drop(&mut self) {
        if let Some(child) = self.child {
            let _ = std::thread::Builder::new().spawn(move || waitpid(child, None));
        }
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

pub fn serve(channel: Channel, scope: Scope, options: Options) -> Result<()> {
    channel.socket.set_nonblocking(true)?;
    scope.roots().try_for_each(access::check)?;
    let (mut threads, out) = LinuxThreads::open(scope, options, Files::default(), Host::Sampler)?;
    let mut link = RecorderLink::new(channel, Controls::at_start(&options));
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

/// Keeps none of the recorder's folder or other files, so that nobody waits for this process.
pub fn leave_recorder(sockets: &[RawFd]) -> Result<()> {
    nix::sys::prctl::set_name(&CString::new(SamplingThread::NAME)?)?;
    std::env::set_current_dir("/")?;
    for fd in procfs::own_descriptors().into_iter().map(u32::cast_signed) {
        if !sockets.contains(&fd) {
            // SAFETY: whatever owns it belongs to the parent, and is never used or dropped here.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}
