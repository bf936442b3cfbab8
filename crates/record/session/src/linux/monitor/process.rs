//! The counters of one process.

use std::collections::BTreeMap;

use nix::time::ClockId;
use stackloom_model::{Counter, Nanos};

use super::cgroups::{Cgroups, Membership};
use super::readings::{self, Stat, TICK};

/// A smaller change of memory is not worth an event.
const MEMORY_STEP_BYTES: u64 = 64 << 10;
/// How often a process is asked for its cgroups. A young one is asked at every reading, since that
/// is when most are moved.
const CGROUP_PERIOD: Nanos = 400_000_000;
const YOUTH: Nanos = 1_000_000_000;
/// The memory of a process that does not run changes only when the kernel takes some away.
const IDLE_PERIOD: Nanos = 5_000_000_000;
/// A process that has not run for this long is not held back by its cgroup's throttling.
const LONGEST_THROTTLING: Nanos = 1_000_000_000;

pub struct Process {
    pid: u32,
    clock: Option<ClockId>,
    cpu: Nanos,
    stat: Stat,
    pub cgroups: Membership,
    /// The values last stored.
    levels: BTreeMap<Counter, u64>,
    met_at: Nanos,
    ran_at: Nanos,
    memory_read_at: Nanos,
    cgroups_read_at: Nanos,
    /// Whether the capture should have its samples.
    pub is_recorded: bool,
    pub has_ended: bool,
    /// When it was found to have been reaped.
    pub gone_at: Option<Nanos>,
}

/// CPU time since the previous reading.
#[derive(Default)]
pub struct Usage {
    pub own: Nanos,
    /// All that the children had used which it has reaped since.
    pub reaped: Nanos,
}

impl Process {
    pub fn new(pid: u32, time: Nanos, cgroups: Membership) -> Self {
        Self {
            pid,
            clock: None,
            cpu: 0,
            stat: Stat::default(),
            cgroups,
            levels: BTreeMap::new(),
            met_at: time,
            ran_at: 0,
            memory_read_at: 0,
            cgroups_read_at: 0,
            is_recorded: true,
            has_ended: false,
            gone_at: None,
        }
    }

    /// What its parent will be told that it used, as far as that has been seen.
    pub fn total_cpu(&self) -> Nanos {
        self.cpu + self.stat.reaped_cpu
    }

    pub fn resident_bytes(&self) -> u64 {
        self.levels.get(&Counter::ResidentAnonymous).copied().unwrap_or(0)
    }

    /// `None` once it has been reaped. The first reading gives all the time of a process that
    /// started after `since`, on `CLOCK_BOOTTIME`, and none of an older one's.
    pub fn read_usage(&mut self, time: Nanos, since: Nanos) -> Option<Usage> {
        let is_first = self.clock.is_none();
        let clock = self.clock.or_else(|| readings::cpu_clock(self.pid))?;
        let cpu = readings::clock(clock)?;
        if cpu == self.cpu && !is_first {
            return Some(Usage::default());
        }
        let stat = Stat::of(self.pid)?;
        if !is_first && stat.started != self.stat.started {
            return None;
        }
        let usage = Usage {
            own: cpu.saturating_sub(self.cpu),
            reaped: stat.reaped_cpu.saturating_sub(self.stat.reaped_cpu),
        };
        (self.clock, self.cpu, self.stat) = (Some(clock), cpu, stat);
        self.ran_at = time;
        let is_old = is_first && stat.started + TICK <= since;
        Some(if is_old { Usage::default() } else { usage })
    }

    pub fn read_cgroups(&mut self, time: Nanos, cgroups: &mut Cgroups) {
        self.cgroups_read_at = time;
        let listing = readings::read(format!("/proc/{}/cgroup", self.pid));
        // One that is ending is shown in the root group, and by then has let go of its memory.
        let is_alive = || {
            readings::read(format!("/proc/{}/statm", self.pid))
                .is_some_and(|sizes| !sizes.starts_with("0 "))
        };
        if let Some(listing) =
            listing.filter(|listing| !self.cgroups.is_listed_as(listing) && is_alive())
        {
            cgroups.update(&mut self.cgroups, listing);
        }
    }

    /// Gives `store` the counters that have changed. Call it after [`Self::read_usage`].
    pub fn read_counters(
        &mut self,
        time: Nanos,
        cgroups: &mut Cgroups,
        mut store: impl FnMut(Counter, u64),
    ) {
        let mut levels = Vec::new();
        let has_run = self.ran_at > self.memory_read_at;
        if has_run || time - self.memory_read_at >= IDLE_PERIOD {
            self.memory_read_at = time;
            levels = readings::memory(self.pid);
            let is_due = time - self.cgroups_read_at >= CGROUP_PERIOD || time - self.met_at < YOUTH;
            if is_due && !levels.is_empty() {
                self.read_cgroups(time, cgroups);
            }
        }
        let limits = [
            (Counter::CpuQuota, self.cgroups.cpu_quota()),
            (Counter::MemoryLimit, self.cgroups.memory_limit()),
        ];
        let levels = levels.into_iter().map(|level| (level, MEMORY_STEP_BYTES));
        for ((counter, value), step) in limits.map(|limit| (limit, 1)).into_iter().chain(levels) {
            let stored = self.levels.entry(counter).or_default();
            if stored.abs_diff(value) >= step {
                *stored = value;
                store(counter, value);
            }
        }
        let throttled = self.cgroups.throttled_time();
        if throttled > 0 && time - self.ran_at < LONGEST_THROTTLING + throttled {
            store(Counter::ThrottledTime, throttled);
        }
    }
}
