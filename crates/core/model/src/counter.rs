//! What the operating system counts for a process, read from time to time while recording.

use serde::{Deserialize, Serialize};

/// The meaning of a [`crate::Kind::Counter`]'s value. Levels are stored only when they change.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Counter {
    /// One from a later release.
    #[default]
    Unknown,
    /// The CPU that the process's cgroup may use, in thousandths of a CPU. 0 is no limit.
    CpuQuota,
    /// Nanoseconds for which its cgroup was throttled since the process's previous value.
    ThrottledTime,
    /// Bytes of anonymous memory that are resident.
    ResidentAnonymous,
    /// Bytes of mapped files that are resident.
    ResidentFile,
    /// Bytes of shared memory that are resident.
    ResidentShared,
    /// Bytes that are swapped out.
    Swapped,
    /// The most bytes that were ever resident, by the kernel's own high-water mark.
    ResidentPeak,
    /// The bytes that its cgroup may use. 0 is no limit.
    MemoryLimit,
    /// 1 if the kernel's OOM killer ended this process.
    OomKilled,
    /// Nanoseconds of CPU that the kernel charged it while sampling was on, since its previous value.
    /// That includes what no reading saw of the children that it has reaped.
    ChargedCpuTime,
    /// Nanoseconds of the charged time in which the hypervisor may have run another machine, since
    /// the previous value. It is an estimate for all recorded processes, and has no thread.
    StolenTime,
}

impl Counter {
    /// Whether a value holds until the next, and is not an amount to be added up.
    pub fn is_level(self) -> bool {
        use Counter::*;
        !matches!(self, Unknown | ThrottledTime | OomKilled | ChargedCpuTime | StolenTime)
    }

    /// Whether it is compared with the samples, and so is of no use beside only some of them.
    pub fn is_audit(self) -> bool {
        matches!(self, Self::ChargedCpuTime | Self::StolenTime)
    }
}
