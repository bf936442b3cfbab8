//! One process's resident memory over time, and whether it grows steadily.

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Counter, Nanos};

/// A longer history keeps every other reading.
const MOST_READINGS: usize = 512;
/// Growth is steady if each of this many equal parts of the time has a fair share of it. A warm-up
/// lacks the last part, and one large allocation has only one.
const PARTS: u64 = 4;
const SHORTEST_GROWTH: Nanos = 1_000_000_000;
const LEAST_GROWTH_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Growth {
    /// Anonymous memory, resident or swapped, at the first reading and at the last.
    pub from_bytes: u64,
    pub to_bytes: u64,
    pub duration_ns: Nanos,
    pub bytes_per_second: u64,
}

/// In bytes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Resident {
    pub anonymous: u64,
    pub file: u64,
    pub shared: u64,
    pub swapped: u64,
    pub peak: u64,
    pub limit: u64,
    /// Of anonymous and swapped memory together.
    history: Vec<(Nanos, u64)>,
    /// The least time between two entries of `history`, but for its last.
    spacing: Nanos,
}

impl Resident {
    pub fn read(&mut self, time: Nanos, counter: Counter, value: u64) {
        match counter {
            Counter::ResidentAnonymous => self.anonymous = value,
            Counter::ResidentFile => self.file = value,
            Counter::ResidentShared => self.shared = value,
            Counter::Swapped => self.swapped = value,
            Counter::ResidentPeak => self.peak = self.peak.max(value),
            Counter::MemoryLimit => self.limit = value,
            _ => {}
        }
        if matches!(counter, Counter::ResidentAnonymous | Counter::Swapped) {
            self.remember(time, self.anonymous.saturating_add(self.swapped));
        }
    }

    fn remember(&mut self, time: Nanos, bytes: u64) {
        let is_crowded = match self.history[..] {
            [.., (last, _)] if last == time => true,
            [.., (before, _), (last, _)] => last.saturating_sub(before) < self.spacing,
            _ => false,
        };
        if is_crowded {
            self.history.pop();
        }
        if self.history.len() == MOST_READINGS {
            self.history = self.history.iter().copied().step_by(2).collect();
            self.spacing = time.saturating_sub(self.history[0].0) / (MOST_READINGS as u64 / 2);
        }
        self.history.push((time, bytes));
    }

    pub fn steady_growth(&self, until: Nanos) -> Option<Growth> {
        let (start, from_bytes) = *self.history.first()?;
        let duration_ns = until.checked_sub(start).filter(|&time| time >= SHORTEST_GROWTH)?;
        let bytes_after = |parts: u64| {
            let time = start + duration_ns / PARTS * parts + duration_ns % PARTS;
            let known = self.history.iter().take_while(|reading| reading.0 <= time);
            known.last().map_or(from_bytes, |reading| reading.1)
        };
        let to_bytes = bytes_after(PARTS);
        let grown =
            to_bytes.checked_sub(from_bytes).filter(|&grown| grown >= LEAST_GROWTH_BYTES)?;
        let has_its_share =
            |part| bytes_after(part + 1).saturating_sub(bytes_after(part)) >= grown / PARTS / 3;
        let bytes_per_second = (grown as f64 * 1e9 / duration_ns as f64) as u64;
        (0..PARTS).all(has_its_share).then_some(Growth {
            from_bytes,
            to_bytes,
            duration_ns,
            bytes_per_second,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MB: u64 = 1 << 20;
    const SECOND: Nanos = 1_000_000_000;

    /// From a reading every 10 ms, for a minute.
    fn growth(megabytes_at: impl Fn(f64) -> f64) -> Option<Growth> {
        let mut resident = Resident::default();
        for time in (0..=60 * SECOND).step_by(10_000_000) {
            let bytes = megabytes_at(time as f64 / 1e9) * MB as f64;
            resident.read(time, Counter::ResidentAnonymous, bytes as u64);
        }
        assert!(resident.history.len() <= MOST_READINGS);
        resident.steady_growth(60 * SECOND)
    }

    #[test]
    fn only_growth_that_goes_on_is_steady() {
        assert_eq!(growth(|second| 50.0 + 2.0 * second).unwrap().bytes_per_second, 2 * MB);
        assert_eq!(growth(|second| 50.0 + 10.0 * second.min(20.0)), None);
        assert_eq!(growth(|second| if second < 50.0 { 50.0 } else { 900.0 }), None);
        assert_eq!(growth(|second| 50.0 + second / 10.0), None);
    }
}
