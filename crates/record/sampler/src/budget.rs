//! Holds some work to a share of the time, while letting a burst of it through.

use stackloom_model::Nanos;

#[derive(Clone, Copy)]
pub struct Allowance {
    /// The work may take one part in this many of the time.
    pub one_part_in: u64,
    /// How much work may be done ahead of that.
    pub burst: Nanos,
    /// Debt beyond this is forgiven, so that one slow piece of work does not end all others.
    pub longest_pause: Nanos,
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
        let Allowance { one_part_in, burst, longest_pause } = self.allowance;
        let latest = (now + burst * one_part_in).saturating_add(longest_pause);
        self.paid_at = (self.paid_at.max(now) + cost * one_part_in).min(latest);
    }

    /// When there is time for more.
    pub fn open_at(&self) -> Nanos {
        self.paid_at.saturating_sub(self.allowance.burst * self.allowance.one_part_in)
    }
}
