//! A recorder whose one process and whose clock are played by its caller, as a fuzzer needs it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use stackloom_model::{Collector, Nanos};

use super::{Options, Recorder};
use crate::clock::Scale;
use crate::os;
pub use crate::record::{Body, Head, tag};
pub use crate::shared::{Chunk, LOG_ENTRIES, Slot};

pub struct Rehearsal {
    recorder: Recorder,
    memory: Arc<os::Memory>,
}

impl Rehearsal {
    /// The clock starts at 0.
    pub fn start(options: Options) -> std::io::Result<Self> {
        let (pid, memory) = (std::process::id(), Arc::new(os::Memory::create()?));
        let (recorder, mut reception) = Recorder::unconnected(options, 0);
        reception.admit(pid, os::Identity::of(pid), memory.clone(), false);
        Ok(Self { recorder, memory })
    }

    /// The recorder's slot, and the serial of its session.
    pub fn slot(&self) -> (&Slot, u32) {
        (&self.memory.slots[0], self.memory.serials[0].load(Relaxed))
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
