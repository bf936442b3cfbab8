//! Compares the CPU time in a trace's samples with the kernel's own account of its processes.
//!
//! The verdict is worked out from the events as they are read, so it holds for whatever was kept:
//! a whole file, one that was cut short, or a ring that has wrapped.

use crate::{Counter, Event, Header, Kind, Nanos};

/// A gap must exceed this part of the charged time,
const SMALLEST_SHARE: f64 = 0.05;
/// so many standard deviations of a count of samples,
const DEVIATIONS: f64 = 3.0;
/// and what starting and ending a recording can miss.
const SMALLEST_GAP: Nanos = 50_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct CpuAudit {
    sampled: Nanos,
    charged: Nanos,
    stolen: Nanos,
    /// When the first charges were read.
    first_reading: Option<Nanos>,
    /// Their sum. In a trace that was cut from a longer one, it reaches back before the cut.
    first_charge: Nanos,
}

impl CpuAudit {
    pub fn absorb<'a>(&mut self, events: impl IntoIterator<Item = &'a Event>) {
        for event in events {
            match event.kind {
                Kind::Sample { duration, .. } => {
                    self.sampled = self.sampled.saturating_add(duration)
                }
                Kind::Counter { counter: Counter::ChargedCpuTime, value } => {
                    self.charged = self.charged.saturating_add(value);
                    if *self.first_reading.get_or_insert(event.time) == event.time {
                        self.first_charge = self.first_charge.saturating_add(value);
                    }
                }
                Kind::Counter { counter: Counter::StolenTime, value } => {
                    self.stolen = self.stolen.saturating_add(value);
                }
                _ => {}
            }
        }
    }

    /// The CPU time that the samples stand for.
    pub fn sampled(&self) -> Nanos {
        self.sampled
    }

    /// The kernel's figure, if the trace has one.
    pub fn charged(&self) -> Option<Nanos> {
        self.first_reading.map(|_| self.charged)
    }

    /// The count of [`crate::Loss::UnaccountedCpu`], which is 0 unless the gap is significant.
    pub fn missing_milliseconds(&self, header: &Header) -> u64 {
        let gap = self.charged.saturating_sub(self.sampled);
        let unexplained = gap.saturating_sub(self.stolen).saturating_sub(self.first_charge);
        let charged = self.charged as f64;
        let sampling_error = (charged * header.sample_period.unwrap_or(0) as f64).sqrt();
        let allowed = (SMALLEST_SHARE * charged).max(DEVIATIONS * sampling_error);
        if unexplained > SMALLEST_GAP.max(allowed as Nanos) { gap / 1_000_000 } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Nanos = 1_000_000;

    /// All in milliseconds.
    fn missing(period: u64, charges: &[u64], sampled: u64, stolen: u64) -> u64 {
        let counter = |counter, ms| Kind::Counter { counter, value: ms * MS };
        let (task, gil) = Default::default();
        let sample = Kind::Sample { duration: sampled * MS, period: 0, task, step: 0, gil };
        let charges = charges.iter().map(|&ms| counter(Counter::ChargedCpuTime, ms));
        let kinds = charges.chain([sample, counter(Counter::StolenTime, stolen)]);
        let mut audit = CpuAudit::default();
        for (kind, time) in kinds.zip(0..) {
            audit.absorb([&Event { time, kind, ..Event::default() }]);
        }
        audit
            .missing_milliseconds(&Header { sample_period: Some(period * MS), ..Header::default() })
    }

    #[test]
    fn a_gap_must_exceed_both_five_percent_and_the_sampling_error() {
        assert_eq!(missing(1, &[0, 10_000], 9_400, 0), 600);
        assert_eq!(missing(1, &[0, 10_000], 9_600, 0), 0);
        assert_eq!(missing(100, &[0, 10_000], 8_000, 0), 0);
        assert_eq!(missing(100, &[0, 10_000], 6_000, 0), 4_000);
        assert_eq!(missing(1, &[0, 30], 0, 0), 0);
    }

    #[test]
    fn stolen_time_and_a_charge_from_before_the_cut_are_no_gap() {
        assert_eq!(missing(1, &[0, 1_000], 700, 280), 0);
        assert_eq!(missing(1, &[400, 600], 700, 0), 0);
        assert_eq!(missing(1, &[400, 600], 0, 0), 1_000);
    }
}
