//! Finds new threads and processes without being told of them.
//!
//! Ids are given out in order, and the kernel shows the last one. So one read at each tick finds
//! whatever has begun since, however many threads there already are.

use nix::sys::prctl;
use stackloom_model::Nanos;

use super::tracer::wait;
use crate::Target;
use crate::procfs::{self, Gauge, Status};

/// A longer run of new ids costs more to try than a look at every process.
const MAX_NEW_IDS: u64 = 1024;
/// How often every process is looked at, where the kernel does not show the last id.
const SWEEP_INTERVAL: Nanos = 50_000_000;
/// An id is taken a little before its thread appears, and much before if the parent is preempted.
const RETRY_DELAYS: [Nanos; 4] = [0, 2_000_000, 20_000_000, 200_000_000];
const REAP_INTERVAL: Nanos = 10_000_000;

pub struct Family {
    target: Target,
    own_pid: u32,
    /// Orphans of the launched command become this process's children, and so stay in sight.
    adopts: bool,
    /// The children that this process had already, and reaps itself.
    helpers: Vec<u32>,
    last_id_file: Option<Gauge>,
    last_id: u64,
    /// Ids that had no thread, each with its next try and the number of its tries.
    missing: Vec<(u32, Nanos, usize)>,
    sweep_at: Nanos,
    reap_at: Nanos,
}

impl Family {
    pub fn new(target: Target) -> Self {
        let own_pid = std::process::id();
        let is_child = |pid| Status::read(pid).is_ok_and(|status| status.parent == own_pid);
        let adopts = matches!(target, Target::Launched(pid) if is_child(pid))
            && prctl::set_child_subreaper(true).is_ok();
        let last_id_file = Gauge::open("/proc/sys/kernel/ns_last_pid").ok();
        let helpers = if adopts { procfs::descendants(own_pid) } else { Vec::new() };
        let (last_id, missing) = (u64::MAX, Vec::new());
        Self {
            target,
            own_pid,
            adopts,
            helpers,
            last_id_file,
            last_id,
            missing,
            sweep_at: 0,
            reap_at: 0,
        }
    }

    /// Whether a process that is not yet recorded should be.
    pub fn admits(&self, status: &Status, has_recorded_parent: bool) -> bool {
        let is_wanted = match self.target {
            Target::System => true,
            Target::Launched(root) | Target::Running(root) => {
                status.pid == root
                    || has_recorded_parent
                    || self.adopts
                        && status.parent == self.own_pid
                        && !self.helpers.contains(&status.pid)
            }
        };
        is_wanted && status.pid != self.own_pid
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
                ids.extend(self.sweep().map(|id| (id, now, RETRY_DELAYS.len())));
                self.sweep_at = now + SWEEP_INTERVAL.max(20 * (crate::now() - now));
            }
        }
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

    fn sweep(&self) -> impl Iterator<Item = u32> + use<> {
        let processes = match self.target {
            Target::System => procfs::processes(),
            _ if self.adopts => procfs::descendants(self.own_pid),
            Target::Launched(root) | Target::Running(root) => procfs::descendants(root),
        };
        processes.into_iter().flat_map(procfs::threads)
    }

    /// Does for the adopted orphans what `init` would have done.
    pub fn reap_orphans(&mut self, now: Nanos) {
        if !self.adopts || now < self.reap_at {
            return;
        }
        self.reap_at = now + REAP_INTERVAL;
        let exits = libc::WEXITED | libc::WNOHANG;
        while let Ok(Some(child)) = wait(None, exits | libc::WNOWAIT)
            && child.has_ended
            && !self.helpers.contains(&child.tid)
            && wait(Some(child.tid), exits).is_ok()
        {}
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        if self.adopts {
            let _ = prctl::set_child_subreaper(false);
        }
    }
}
