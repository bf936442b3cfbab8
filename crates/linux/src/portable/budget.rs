//! Holds some work to a share of the time, while letting a burst of it through.

use stackloom_model::Nanos;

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
