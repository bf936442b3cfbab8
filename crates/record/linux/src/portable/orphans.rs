//! Adopts the orphans of a launched command, which so stay in sight, and reaps them as `init` would.

use nix::sys::prctl;
use stackloom_model::Nanos;
use stackloom_sampler::clock::{MILLISECOND, now};

use super::ptrace::wait;
use crate::procfs::{self, Status};

const REAP_INTERVAL: Nanos = 10 * MILLISECOND;

pub struct Orphans {
    /// The children that this process had already, and reaps itself.
    pub unadopted: Vec<u32>,
    reap_at: Nanos,
}

impl Orphans {
    /// `None` unless `launched` is this process's child.
    pub fn adopt(launched: u32) -> Option<Self> {
        let own_pid = std::process::id();
        Status::read(launched).ok().filter(|status| status.parent == own_pid)?;
        prctl::set_child_subreaper(true).ok()?;
        Some(Self { unadopted: procfs::descendants(own_pid), reap_at: 0 })
    }

    pub fn reap(&mut self) {
        if now() < self.reap_at {
            return;
        }
        self.reap_at = now() + REAP_INTERVAL;
        let exits = libc::WEXITED | libc::WNOHANG;
        while let Ok(Some(child)) = wait(None, exits | libc::WNOWAIT)
            && child.has_ended
            && !self.unadopted.contains(&child.tid)
            && wait(Some(child.tid), exits).is_ok()
        {}
    }
}

impl Drop for Orphans {
    fn drop(&mut self) {
        let _ = prctl::set_child_subreaper(false);
    }
}
