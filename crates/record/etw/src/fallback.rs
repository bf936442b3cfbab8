//! Notices that ETW has failed a recording, and lets the sampler's own events take its place.
//!
//! ETW can fail without an error: a virtual machine may have no sampling interrupt, for one. So the
//! sampler's events are held back until a sample of ETW's shows that they are not needed.

use stackloom_model::{Event, Kind, Nanos};

/// ETW has failed if it has no sample for this much CPU time, and for this many sampling periods.
const SILENT_CPU_TIME: Nanos = 500_000_000;
const SILENT_PERIODS: u64 = 50;
/// The periods that are enough at the end of a recording that has no sample at all.
const SILENT_PERIODS_AT_END: u64 = 10;
/// A thread that ran for a moment and now waits must not stall the recording.
const LONGEST_HOLD: Nanos = 2_000_000_000;

#[derive(Default)]
pub struct Fallback {
    period: Nanos,
    pub start: Nanos,
    /// Since when the session takes samples, if it does.
    pub sampling_since: Option<Nanos>,
    has_events: bool,
    /// The time of ETW's last sample.
    confirmed: Option<Nanos>,
    /// The CPU time since then whose samples could be held no longer.
    pub missed: Nanos,
    /// The sampler's events count from here on.
    takeover: Option<Nanos>,
}

impl Fallback {
    pub fn new(period: Nanos, start: Nanos) -> Self {
        Self { period, start, ..Self::default() }
    }

    /// Takes each of ETW's events about the target, as soon as it is decoded.
    pub fn observe(&mut self, event: &Event) {
        self.has_events = true;
        if matches!(event.kind, Kind::Sample { .. }) && Some(event.time) > self.confirmed {
            (self.confirmed, self.missed) = (Some(event.time), 0);
        }
    }

    /// How far events may be delivered, given the sampler's that wait. The error says how ETW has
    /// failed. `Nanos::MAX` is the end of the recording.
    pub fn review<'a>(
        &mut self,
        sampled: impl Iterator<Item = &'a Event>,
        horizon: Nanos,
    ) -> Result<Nanos, &'static str> {
        let overdue = horizon.saturating_sub(LONGEST_HOLD);
        match (self.takeover, self.has_events) {
            (Some(_), _) => return Ok(horizon),
            (None, false) if horizon < self.start + LONGEST_HOLD => return Ok(0),
            (None, false) => return Err("ETW delivered no event of the target"),
            (None, true) => {}
        }
        let Some(since) = self.sampling_since else { return Ok(horizon) };
        let since = since.max(self.confirmed.unwrap_or(0));
        let (mut held, mut let_go, mut first) = (0, 0, Nanos::MAX);
        for event in sampled.filter(|event| since < event.time && event.time <= horizon) {
            match event.kind {
                Kind::Sample { duration, .. } if event.time <= overdue => let_go += duration,
                Kind::Sample { duration, .. } => {
                    (held, first) = (held + duration, first.min(event.time));
                }
                _ => {}
            }
        }
        let silence = match (horizon, self.confirmed) {
            (Nanos::MAX, None) => SILENT_PERIODS_AT_END * self.period,
            _ => SILENT_CPU_TIME.max(SILENT_PERIODS * self.period),
        };
        if self.missed + let_go + held >= silence {
            return Err("ETW delivered no samples while the target ran");
        }
        self.missed += let_go;
        Ok(if held > 0 { first - 1 } else { horizon })
    }

    /// The events up to `delivered` have left. Returns when the sampler takes over, unless it has.
    pub fn take_over(&mut self, delivered: Nanos) -> Option<Nanos> {
        let time = self.confirmed.unwrap_or(0).max(delivered);
        self.takeover.is_none().then(|| *self.takeover.insert(time))
    }

    /// Whether such an event is now to come from the sampler, not from ETW.
    pub fn replaces(&self, event: &Event) -> bool {
        use Kind::*;
        let is_etws_alone =
            matches!(event.kind, Generic | Mark { .. } | Present { .. } | Call { .. } | Return);
        self.takeover.is_some_and(|time| event.time > time) && !is_etws_alone
    }
}
