//! What the portable capture is asked to record.

use stackloom_model::Nanos;

use crate::clock::SECOND;

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Options {
    /// Samples a second, for each running thread.
    pub rate: u32,
    /// While threads are short of CPUs, the sampler of Linux takes no more than one part in this
    /// many of them all.
    pub contended_share: u64,
    pub samples: bool,
    pub sample_stacks: bool,
    pub waits: bool,
    pub wait_stacks: bool,
    /// The starts and ends of processes.
    pub processes: bool,
    /// The starts and ends of threads.
    pub threads: bool,
    pub modules: bool,
    /// One stack of each thread is all that is wanted.
    pub is_dump: bool,
}

impl Options {
    pub const DUMP: Self = Self {
        rate: 1000,
        contended_share: 1,
        samples: true,
        sample_stacks: true,
        waits: true,
        wait_stacks: true,
        processes: true,
        threads: true,
        modules: true,
        is_dump: true,
    };

    pub fn period(&self) -> Nanos {
        SECOND / Nanos::from(self.rate.max(1))
    }
}
