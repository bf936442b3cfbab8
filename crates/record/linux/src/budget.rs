//! Holds some work to a share of the time, while letting a burst of it through.

use std::time::Duration;

use nix::time::ClockId;
use stackloom_model::Nanos;

/// The calling thread's. Unlike the wall clock, it leaves out waits for a busy CPU.
pub fn cpu_time() -> Nanos {
    ClockId::CLOCK_THREAD_CPUTIME_ID
        .now()
        .map_or(0, |time| Duration::from(time).as_nanos() as Nanos)
}

/// Work may take one part in `SHARE` of the time, and may be ahead of that by `BURST`.
#[derive(Default)]
pub struct Budget<const SHARE: u64, const BURST: Nanos> {
    /// When the work done so far will have been paid for.
    paid_at: Nanos,
}

impl<const SHARE: u64, const BURST: Nanos> Budget<SHARE, BURST> {
    pub fn spend(&mut self, cost: Nanos, now: Nanos) {
        self.paid_at = self.paid_at.max(now) + cost * SHARE;
    }

    /// When there is time for more.
    pub fn open_at(&self) -> Nanos {
        self.paid_at.saturating_sub(BURST * SHARE)
    }
}
