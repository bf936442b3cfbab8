//! The capture that needs no privilege: it reads `/proc`, and briefly stops running threads.
//!
//! A thread of its own keeps the pace and only copies. The thread that polls names what was copied,
//! so that loading a library's symbols delays no sample and holds no thread stopped.

mod alarm;
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;

mod dump;
mod events;
mod facts;
mod family;
mod look;
mod process;
mod sampler;
mod scheduling;
mod thread;
mod tracer;
mod transfer;
mod undertaker;

use std::os::unix::thread::JoinHandleExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::SigSet;
use stackloom_model::{Capture, Collector, Nanos};
use stackloom_resolve::Resolver;
use stackloom_resolve::linux::Files;

pub use self::dump::dump;
use self::events::Events;
use self::facts::{Dated, MAX_BACKLOG_BYTES, Shared};
use self::sampler::Sampler;
use crate::procfs::{self, Gauge, Status};
use crate::{Options, Target, now};

pub struct PortableCapture {
    shared: Arc<Shared>,
    sampler: Option<JoinHandle<()>>,
    events: Events,
    facts: Vec<Dated>,
}

impl PortableCapture {
    pub fn start(target: Target, options: &Options) -> Result<Self> {
        if let Target::Running(pid) | Target::Launched(pid) = target {
            check_access(pid)?;
        }

        let (shared, files) = (Arc::new(Shared::default()), Files::default());
        shared.samples.store(options.samples.is_some(), Relaxed);
        shared.waits.store(options.switches.is_some(), Relaxed);
        let events = Events::new(Resolver::new(files.clone()), options);

        let (started, outcome) = mpsc::channel();
        let (options, samplers) = (options.clone(), shared.clone());
        let sampler = std::thread::Builder::new().name("sampler".into()).spawn(move || {
            let _ = SigSet::all().thread_block();
            scheduling::be_punctual();
            match Sampler::new(target, &options, files, samplers) {
                Ok(sampler) => {
                    let _ = started.send(Ok(()));
                    sampler.run();
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        outcome.recv()??;
        Ok(Self { shared, sampler: Some(sampler), events, facts: Vec::new() })
    }

    /// Records what the sampler has handed over, and gives its horizon.
    fn record(&mut self, out: &mut Collector) -> Nanos {
        let horizon = {
            let mut queue = self.shared.queue();
            std::mem::swap(&mut queue.facts, &mut self.facts);
            queue.horizon
        };
        self.events.follow_generation(out);
        for dated in self.facts.drain(..) {
            self.shared.backlog_bytes.fetch_sub(dated.fact.bytes(), Relaxed);
            self.events.record(dated, out);
        }
        self.shared.code_epoch.store(self.events.resolver.code_epoch(), Relaxed);
        horizon
    }

    fn stop_sampler(&mut self) -> Result<()> {
        let Some(sampler) = self.sampler.take() else { return Ok(()) };
        self.shared.is_ending.store(true, Relaxed);
        // The signal may come just before the sampler begins a wait, which at a low rate is long.
        while !sampler.is_finished() {
            // SAFETY: a thread's id is valid until it is joined, and the signal has a handler.
            unsafe { libc::pthread_kill(sampler.as_pthread_t() as _, alarm::signal()) };
            std::thread::sleep(Duration::from_micros(500));
        }
        sampler.join().map_err(|_| anyhow!("the sampling thread failed"))
    }
}

impl Capture for PortableCapture {
    fn poll(&mut self, out: &mut Collector, patience: Duration) -> Result<Nanos> {
        std::thread::sleep(patience);
        let horizon = self.record(out);
        ensure!(
            !self.sampler.as_ref().is_some_and(JoinHandle::is_finished),
            "the sampling thread failed"
        );
        if self.events.wanted.waits {
            self.events.sample_tasks(now(), out);
        }
        Ok(horizon)
    }

    fn set_enabled(&mut self, provider: &str, enabled: bool) -> Result<bool> {
        let wanted = &mut self.events.wanted;
        match provider.to_ascii_lowercase().as_str() {
            "sampledprofile" => {
                wanted.samples = enabled;
                self.shared.samples.store(enabled, Relaxed);
            }
            "cswitch" => {
                wanted.waits = enabled;
                self.shared.waits.store(enabled, Relaxed);
            }
            "processthread" => (wanted.processes, wanted.threads) = (enabled, enabled),
            "loader" => wanted.modules = enabled,
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn buffer_use(&self) -> (u64, u64) {
        (self.shared.backlog_bytes.load(Relaxed), MAX_BACKLOG_BYTES)
    }

    fn finish(&mut self, out: &mut Collector) -> Result<()> {
        let outcome = self.stop_sampler();
        self.record(out);
        outcome
    }
}

impl Drop for PortableCapture {
    fn drop(&mut self) {
        let _ = self.stop_sampler();
    }
}

/// Fails, with the remedy, unless this user may read the process.
fn check_access(pid: u32) -> Result<()> {
    let status = Status::read(pid).ok().with_context(|| format!("there is no process {pid}"))?;
    ensure!(status.pid == pid, "{pid} is a thread of process {}; give that id", status.pid);
    ensure!(pid != std::process::id(), "a process cannot stop its own threads");
    let threads = procfs::threads(pid).into_iter();
    let tid = threads.into_iter().find(|&tid| Status::read(tid).is_ok_and(|it| it.has_memory));
    let tid = tid.with_context(|| format!("process {pid} has ended, or is a kernel thread"))?;
    let Err(error) = Gauge::of_thread(pid, tid, "syscall").and_then(|file| file.blocked()) else {
        return Ok(());
    };
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    let is_own = std::fs::read(format!("/proc/{tid}/auxv")).is_ok();
    match scope.as_deref().map(str::trim) {
        Ok(scope @ ("1" | "2")) if is_own => bail!(
            "cannot read process {pid}: kernel.yama.ptrace_scope is {scope}\n\
             Run this as root, or allow it with `sudo sysctl kernel.yama.ptrace_scope=0`."
        ),
        _ => bail!(
            "cannot read process {pid}: {error}\n\
             Run this as that process's user, or as root (`record` takes --sudo). \
             A container also needs --cap-add SYS_PTRACE."
        ),
    }
}
