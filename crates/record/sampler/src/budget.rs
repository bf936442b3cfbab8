//! Holds some work to a share of the time, while letting a burst of it through.

use stackloom_model::Nanos;

#[derive(Clone, Copy)]
pub struct Allowance {
    /// The work may take one part in this many of the time.
    pub one_part_in: u64,
    /// How much work may be done ahead of that.
    pub burst: Nanos,
}

pub struct Budget {
    allowance: Allowance,
    /// When the work done so far will have been paid for.
    paid_at: Nanos,
}

impl Budget {
    pub fn new(allowance: Allowance) -> Self {
        Self { allowance, paid_at: 0 }
    }

    pub fn spend(&mut self, cost: Nanos, now: Nanos) {
        self.paid_at = self.paid_at.max(now) + cost * self.allowance.one_part_in;
    }

    /// When there is time for more.
    pub fn open_at(&self) -> Nanos {
        self.paid_at.saturating_sub(self.allowance.burst * self.allowance.one_part_in)
    }
}
