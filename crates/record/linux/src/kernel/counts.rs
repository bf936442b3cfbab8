//! What the hooks count (`enum count` in `bpf/state.h`).

use anyhow::Result;
use aya::maps::{MapData, PerCpuArray};

type Totals = [u64; 4];

pub struct Counts {
    by_cpu: PerCpuArray<MapData, Totals>,
    taken: Totals,
}

pub struct NewCounts {
    /// Records that did not fit.
    pub ring_was_full: u64,
    /// Events of threads that the hooks' table had no room for.
    pub no_room_for_thread: u64,
    /// Forks whose child is not traced.
    pub no_room_for_process: u64,
    /// A CPU takes many to go offline or to come online.
    pub hotplug_steps: u64,
}

impl Counts {
    pub fn new(by_cpu: PerCpuArray<MapData, Totals>) -> Self {
        Self { by_cpu, taken: Totals::default() }
    }

    /// What has been counted since the last call.
    pub fn take(&mut self) -> Result<NewCounts> {
        let cpus = self.by_cpu.get(&0, 0)?;
        let [ring_was_full, no_room_for_thread, no_room_for_process, hotplug_steps] =
            std::array::from_fn(|index| {
                let total: u64 = cpus.iter().map(|totals| totals[index]).sum();
                total - std::mem::replace(&mut self.taken[index], total)
            });
        Ok(NewCounts { ring_was_full, no_room_for_thread, no_room_for_process, hotplug_steps })
    }
}
