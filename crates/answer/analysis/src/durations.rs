//! The lengths of any number of ranges, in bounded memory.

use rustc_hash::FxHashMap;
use stackloom_model::Nanos;

/// Up to this many are kept one by one, so that their percentiles are exact.
const MOST_EXACT: usize = 1 << 16;
/// Beyond that they are counted by so many leading bits, which is right to one part in 2,000.
const KEPT_BITS: u32 = 11;

/// The count, the total and the longest are always exact.
#[derive(Clone, Debug, Default)]
pub struct Durations {
    pub count: u64,
    pub total: Nanos,
    pub longest: Nanos,
    exact: Vec<Nanos>,
    /// Takes the place of `exact`.
    rounded: FxHashMap<Nanos, u64>,
}

fn round(duration: Nanos) -> Nanos {
    let dropped = (Nanos::BITS - duration.leading_zeros()).saturating_sub(KEPT_BITS);
    duration >> dropped << dropped | (1 << dropped) >> 1
}

impl Durations {
    #[inline]
    pub fn push(&mut self, duration: Nanos) {
        self.count += 1;
        self.total = self.total.saturating_add(duration);
        self.longest = self.longest.max(duration);
        if self.count <= MOST_EXACT as u64 {
            return self.exact.push(duration);
        }
        for duration in std::mem::take(&mut self.exact).into_iter().chain([duration]) {
            *self.rounded.entry(round(duration)).or_default() += 1;
        }
    }

    /// The duration of nearest rank, or 0 if there are none.
    pub fn percentile(&self, percent: u64) -> Nanos {
        let Some(mut shorter) = (self.count * percent).div_ceil(100).checked_sub(1) else {
            return 0;
        };
        if self.rounded.is_empty() {
            return *self.exact.clone().select_nth_unstable(shorter as usize).1;
        }
        let mut counts: Vec<_> = self.rounded.iter().collect();
        counts.sort_unstable();
        for (&duration, &count) in counts {
            if shorter < count {
                return duration.min(self.longest);
            }
            shorter -= count;
        }
        self.longest
    }
}

impl FromIterator<Nanos> for Durations {
    fn from_iter<I: IntoIterator<Item = Nanos>>(all: I) -> Self {
        let mut durations = Self::default();
        all.into_iter().for_each(|duration| durations.push(duration));
        durations
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_durations_take_little_room_and_keep_their_percentiles() {
        let durations: Durations = (1..=1_000_000).map(|rank| rank * 1237).collect();
        assert!(durations.exact.is_empty() && durations.rounded.len() < 20_000);
        assert_eq!((durations.count, durations.longest), (1_000_000, 1_237_000_000));
        for percent in [1, 50, 99, 100] {
            let exact = percent * 10_000 * 1237;
            assert!(durations.percentile(percent).abs_diff(exact) <= exact / 2000);
        }
    }
}
