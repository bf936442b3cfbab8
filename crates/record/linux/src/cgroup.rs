//! Lists the processes of a cgroup. The kernel tells nobody when one is moved in, so this polls.

use std::fs;
use std::path::{Path, PathBuf};

use stackloom_model::Nanos;
use stackloom_sampler::clock::{MILLISECOND, cpu_time, now};

const SHORTEST_INTERVAL: Nanos = 40 * MILLISECOND;
/// In a large tree the listings become rarer, to take at most one part in this many of a CPU.
const CPU_SHARE: u64 = 500;

/// Those of the group at `folder` and of all below it, in order. Both versions list them alike.
pub fn cgroup_processes(folder: &Path) -> Vec<u32> {
    let mut pids = Vec::new();
    let mut unvisited = vec![folder.to_path_buf()];
    while let Some(group) = unvisited.pop() {
        let listing = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
        // A process of another pid namespace is listed as 0.
        pids.extend(
            listing.lines().filter_map(|line| line.parse::<u32>().ok()).filter(|&it| it > 0),
        );
        let entries = fs::read_dir(&group).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        unvisited.extend(folders.map(|entry| entry.path()));
    }
    pids.sort_unstable();
    pids.dedup();
    pids
}

#[derive(Clone)]
pub struct Members {
    folder: PathBuf,
    pids: Vec<u32>,
    due: Nanos,
}

impl Members {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), pids: cgroup_processes(folder), due: 0 }
    }

    /// As of the last listing.
    pub fn pids(&self) -> &[u32] {
        &self.pids
    }

    pub fn contains(&self, pid: u32) -> bool {
        self.pids.binary_search(&pid).is_ok()
    }

    /// Those that the last listing lacked, if it is time for another.
    pub fn newcomers(&mut self) -> Vec<u32> {
        if now() < self.due {
            return Vec::new();
        }
        let before = cpu_time();
        let pids = cgroup_processes(&self.folder);
        self.due = now() + SHORTEST_INTERVAL.max((cpu_time() - before) * CPU_SHARE);
        let newcomers = pids.iter().copied().filter(|&pid| !self.contains(pid)).collect();
        self.pids = pids;
        newcomers
    }
}
