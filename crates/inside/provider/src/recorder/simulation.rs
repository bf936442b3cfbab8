//! A recorder whose one process and whose clock are played by its caller, as a fuzzer needs it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use stackloom_model::{Collector, Nanos};

use super::{Options, Recorder};
use crate::clock::Scale;
use crate::os;
pub use crate::record::{Body, Head, tag};
use crate::ring::Ring;
pub use crate::shared::{Chunk, Control, Drops, LOG_ENTRIES};

pub struct Simulation {
    recorder: Recorder,
    memory: Arc<os::Memory>,
    ring: Ring,
}

impl Simulation {
    /// The clock starts at 0.
    pub fn start(options: Options) -> std::io::Result<Self> {
        let (pid, memory) = (std::process::id(), Arc::new(os::Memory::create()?));
        let (recorder, mut attacher) = Recorder::unconnected(options, 0);
        attacher.attach(pid, os::Identity::of(pid), memory.clone(), false);
        Ok(Self { recorder, memory, ring: Ring::new(0) })
    }

    /// That of the recorder's session.
    pub fn serial(&self) -> u32 {
        self.memory.serials[0].load(Relaxed)
    }

    pub fn control(&self) -> Option<&Control> {
        self.ring.control(&self.memory)
    }

    pub fn chunk(&self, index: usize) -> Option<&Chunk> {
        self.ring.chunk(&self.memory, index)
    }

    pub fn drops(&self) -> &Drops {
        &self.memory.drops[0]
    }

    /// As [`Recorder::poll_until`].
    pub fn poll(&mut self, out: &mut Collector, now: Nanos) -> Nanos {
        self.recorder.poll_at(out, Nanos::MAX, now, Scale::NANOSECONDS)
    }

    /// As if the recording ended.
    pub fn finish(mut self, out: &mut Collector, now: Nanos) {
        self.poll(out, now);
        self.recorder.read(out, now, Scale::NANOSECONDS, true);
    }
}
