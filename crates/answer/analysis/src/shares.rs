//! Splits a whole in proportion, so that the parts add up to it exactly.

pub(crate) struct Shares {
    whole: u64,
    weights: u64,
}

impl Shares {
    /// `weights` is the sum of all that [`Self::next`] will be given.
    pub fn new(whole: u64, weights: u64) -> Self {
        Self { whole, weights }
    }

    pub fn next(&mut self, weight: u64) -> u64 {
        let share = if weight >= self.weights {
            self.whole
        } else {
            (u128::from(self.whole) * u128::from(weight) / u128::from(self.weights)) as u64
        };
        self.whole -= share;
        self.weights = self.weights.saturating_sub(weight);
        share
    }
}
