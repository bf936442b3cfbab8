//! Turns a process's counts of dropped events into the losses of the trace.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use stackloom_model::Loss;

use super::output::Output;
use super::stream::ProcessState;
use crate::clock::Scale;
use crate::os;
use crate::shared::Drops;

/// The counts as they were last reported.
pub struct DropCounts {
    ring_full: u64,
    too_many_threads: u64,
    failed_maps: u32,
}

impl DropCounts {
    pub fn of(drops: &Drops) -> Self {
        Self {
            ring_full: drops.ring_full.load(Acquire),
            too_many_threads: drops.too_many_threads.load(Acquire),
            failed_maps: drops.failed_maps.load(Relaxed),
        }
    }

    pub fn report(
        &mut self,
        drops: &Drops,
        scale: Scale,
        process: &mut ProcessState,
        output: &mut Output,
    ) {
        let latest = Self::of(drops);
        if latest.ring_full > self.ring_full && latest.failed_maps != self.failed_maps {
            process.note("its ring could not grow, for lack of address space (ulimit -v)", output);
        }
        for (cause, reported, count) in [
            (Loss::ProviderRingFull, &mut self.ring_full, latest.ring_full),
            (Loss::TooManyThreads, &mut self.too_many_threads, latest.too_many_threads),
        ] {
            if count > *reported {
                let now = os::monotonic();
                let since = scale.time(drops.since.load(Relaxed)).max(output.floor).min(now);
                output.collector.lose(cause, count - *reported, since, now);
                output.filters.may_have_missed_a_match();
                *reported = count;
            }
        }
    }
}
