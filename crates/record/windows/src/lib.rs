//! The capture that needs no privilege on Windows: it suspends a thread, copies it and resumes it.
//!
//! A thread of its own keeps the pace and only copies. The thread that polls names what was copied,
//! so that loading a PDB delays no sample and holds no thread suspended.
#![cfg(all(windows, target_arch = "x86_64"))]

mod censuses;
mod dump;
mod events;
mod facts;
mod guardian;
mod memory;
mod process;
mod sampler;
mod suspension;
mod thread;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use stackloom_model::{Capture, Collector, Nanos};
use stackloom_resolve::windows::Files;

pub use self::dump::dump;
use self::events::Events;
use self::facts::{Dated, Shared};
pub use self::guardian::guard;
use self::sampler::Sampler;
pub use self::suspension::resume_new_process;

/// With this many facts waiting to be named, the sampler pauses.
const BACKLOG: usize = 2048;

/// Which events are recorded.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Samples a second, for each running thread.
    pub rate: u32,
    pub samples: bool,
    pub sample_stacks: bool,
    pub waits: bool,
    pub wait_stacks: bool,
    /// The starts and ends of processes and threads.
    pub lifetimes: bool,
    pub modules: bool,
}

pub struct PortableCapture {
    shared: Arc<Shared>,
    sampler: Option<JoinHandle<()>>,
    facts: Receiver<Dated>,
    events: Events,
}

impl PortableCapture {
    /// Records the process `pid`, which may be one that has yet to be resumed, and its descendants.
    pub fn start(pid: u32, options: &Options) -> Result<Self> {
        let (shared, files) = (Arc::new(Shared::default()), Files::default());
        shared.is_sampling.store(options.samples || options.waits, Relaxed);
        let events = Events::new(files.clone(), *options);
        let (outbox, facts) = sync_channel(BACKLOG);
        let sampler = Sampler::new(pid, options.rate, files, shared.clone(), outbox)?;
        let sampler = std::thread::Builder::new().name("sampler".into()).spawn(|| sampler.run())?;
        Ok(Self { shared, sampler: Some(sampler), facts, events })
    }

    fn end_sampling(&self) {
        self.shared.is_ending.store(true, Relaxed);
    }
}

impl Capture for PortableCapture {
    fn poll(&mut self, out: &mut Collector, patience: Duration) -> Result<Nanos> {
        std::thread::sleep(patience);
        ensure!(!self.sampler.as_ref().is_some_and(JoinHandle::is_finished), FAILED);
        // All that is older than this is in the queue by now.
        let horizon = self.shared.horizon.load(Acquire);
        self.facts.try_iter().take(BACKLOG).for_each(|dated| self.events.record(dated, out));
        self.shared.code_epoch.store(self.events.resolver.code_epoch(), Relaxed);
        Ok(horizon)
    }

    fn set_enabled(&mut self, provider: &str, enabled: bool) -> Result<bool> {
        let wanted = &mut self.events.wanted;
        match provider.to_ascii_lowercase().as_str() {
            "sampledprofile" => wanted.samples = enabled,
            "cswitch" => wanted.waits = enabled,
            "processthread" => wanted.lifetimes = enabled,
            "loader" => wanted.modules = enabled,
            _ => return Ok(false),
        }
        self.shared.is_sampling.store(wanted.samples || wanted.waits, Relaxed);
        Ok(true)
    }

    fn buffer_use(&self) -> (u64, u64) {
        (0, 0)
    }

    fn finish(&mut self, out: &mut Collector) -> Result<()> {
        self.end_sampling();
        self.facts.iter().for_each(|dated| self.events.record(dated, out));
        self.sampler.take().map_or(Ok(()), JoinHandle::join).map_err(|_| anyhow!(FAILED))
    }
}

impl Drop for PortableCapture {
    /// If this process ended in the middle of a look, a thread would stay suspended.
    fn drop(&mut self) {
        self.end_sampling();
        self.facts.iter().for_each(drop);
    }
}

const FAILED: &str = "the sampling thread failed";
