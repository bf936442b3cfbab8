//! Finds new threads and processes without being told of them.
//!
//! Ids are given out in order, and the kernel shows the last one. So one read at each tick finds
//! whatever has begun since, however many threads there already are.

use stackloom_model::Nanos;
use stackloom_sampler::clock::{self, MILLISECOND};

use crate::Target;
use crate::cgroup::Members;
use crate::procfs::{self, ProcFile, Status};

/// A longer run of new ids costs more to try than a look at every process.
const MAX_NEW_IDS: u64 = 1024;
/// How often every process is looked at, where the kernel does not show the last id.
const SWEEP_INTERVAL: Nanos = 10 * MILLISECOND;
/// Those looks take at most one part in this many of the time.
const SWEEP_SHARE: u64 = 20;
/// An id is taken a little before its thread appears, and much before if the parent is preempted.
const RETRY_DELAYS: [Nanos; 4] = [0, 2 * MILLISECOND, 20 * MILLISECOND, 200 * MILLISECOND];

/// Which processes are recorded.
#[derive(Clone)]
pub struct Scope {
    pub targets: Vec<Target>,
    pub recorder: u32,
    /// If the recorder adopts the orphans of the command that it launched, its other children.
    pub unadopted: Option<Vec<u32>>,
    pub cgroup: Option<Members>,
}

impl Scope {
    /// Call it in the recorder.
    pub fn new(targets: &[Target]) -> Self {
        let cgroup = targets.iter().find_map(Target::members);
        Self { targets: targets.into(), recorder: std::process::id(), unadopted: None, cgroup }
    }

    pub fn roots(&self) -> impl Iterator<Item = u32> {
        self.targets.iter().filter_map(|target| match *target {
            Target::Launched(pid) | Target::Running(pid) => Some(pid),
            Target::System | Target::Cgroup(_) => None,
        })
    }

    pub fn launched(&self) -> Option<u32> {
        self.roots().find(|&pid| self.targets.contains(&Target::Launched(pid)))
    }

    /// Whether a process that is not yet recorded should be.
    pub fn admits(&self, status: &Status, has_recorded_parent: bool) -> bool {
        let is_adopted = status.parent == self.recorder
            && self.unadopted.as_ref().is_some_and(|others| !others.contains(&status.pid));
        let is_wanted = has_recorded_parent
            || is_adopted
            || self.targets.contains(&Target::System)
            || self.cgroup.iter().any(|members| members.contains(status.pid))
            || self.roots().any(|root| root == status.pid);
        is_wanted && status.pid != self.recorder && status.pid != std::process::id()
    }

    fn threads(&self) -> impl Iterator<Item = u32> + use<> {
        let processes = match self.targets.contains(&Target::System) {
            true => procfs::processes(),
            false => {
                let adopter = self.unadopted.as_ref().map(|_| self.recorder);
                let roots =
                    self.roots().filter(|&root| adopter.is_none() || Some(root) != self.launched());
                let members = self.cgroup.iter().flat_map(Members::pids).copied();
                roots.chain(adopter).flat_map(procfs::descendants).chain(members).collect()
            }
        };
        processes.into_iter().flat_map(procfs::threads)
    }
}

pub struct Discovery {
    pub scope: Scope,
    last_id_file: Option<ProcFile>,
    last_id: u64,
    /// Ids that had no thread, each with its next try and the number of its tries.
    missing: Vec<(u32, Nanos, usize)>,
    sweep_at: Nanos,
    /// The processes among the last candidates that have joined the cgroup, and may be old.
    pub newcomers: Vec<u32>,
}

impl Discovery {
    pub fn new(scope: Scope) -> Self {
        let last_id_file = ProcFile::open("/proc/sys/kernel/ns_last_pid").ok();
        Self {
            scope,
            last_id_file,
            last_id: u64::MAX,
            missing: Vec::new(),
            sweep_at: 0,
            newcomers: Vec::new(),
        }
    }

    /// Live threads that may be new, each after its parent.
    pub fn candidates(&mut self, now: Nanos, is_known: impl Fn(u32) -> bool) -> Vec<(u32, Status)> {
        let last_id = self.last_id_file.as_ref().and_then(|file| Some(file.read::<1>().ok()?.0[0]));
        let previous = std::mem::replace(&mut self.last_id, last_id.unwrap_or(u64::MAX));
        let mut ids: Vec<_> = self.missing.extract_if(.., |id| id.1 <= now).collect();
        match last_id {
            Some(last) if last.checked_sub(previous).is_some_and(|new| new <= MAX_NEW_IDS) => {
                ids.extend((previous + 1..=last).map(|id| (id as u32, now, 0)));
            }
            None if now < self.sweep_at => {}
            _ => {
                ids.extend(self.scope.threads().map(|id| (id, now, RETRY_DELAYS.len())));
                self.sweep_at = now + SWEEP_INTERVAL.max(SWEEP_SHARE * (clock::now() - now));
            }
        }
        self.newcomers = self.scope.cgroup.iter_mut().flat_map(Members::newcomers).collect();
        let joined = self.newcomers.iter().flat_map(|&pid| procfs::threads(pid));
        ids.extend(joined.map(|id| (id, now, RETRY_DELAYS.len())));
        let unknown = ids.into_iter().filter(|id| !is_known(id.0));
        let found = unknown.filter_map(|(id, _, tries)| {
            let status = Status::read(id);
            if let (Err(_), Some(delay)) = (&status, RETRY_DELAYS.get(tries)) {
                self.missing.push((id, now + delay, tries + 1));
            }
            Some((id, status.ok().filter(|status| status.has_memory)?))
        });
        found.collect()
    }
}
