//! A session's raw timestamps, as nanoseconds.

use stackloom_model::Nanos;

const NANOS_PER_SECOND: u64 = 1_000_000_000;
/// Damaged timestamps are held below this, so that times can be added and signed.
const LATEST: i128 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clock {
    origin_ticks: u64,
    origin: Nanos,
    rate: u64,
    /// Nanoseconds a tick where that is whole, as it usually is; otherwise 0.
    whole_tick: u64,
}

impl Clock {
    /// A counter of `rate` Hz that read `ticks` at `time`.
    pub fn new(ticks: u64, time: Nanos, rate: u64) -> Self {
        let rate = rate.max(1);
        let is_whole = NANOS_PER_SECOND.is_multiple_of(rate);
        let whole_tick = if is_whole { NANOS_PER_SECOND / rate } else { 0 };
        Self { origin_ticks: ticks, origin: time, rate, whole_tick }
    }

    #[inline]
    pub fn time(&self, ticks: u64) -> Nanos {
        let elapsed = self.scale(i128::from(ticks) - i128::from(self.origin_ticks));
        (i128::from(self.origin) + elapsed).clamp(0, LATEST) as Nanos
    }

    pub fn duration(&self, ticks: u64) -> Nanos {
        self.scale(ticks.into()).min(LATEST) as Nanos
    }

    #[inline]
    fn scale(&self, ticks: i128) -> i128 {
        match self.whole_tick {
            0 => (ticks * i128::from(NANOS_PER_SECOND)).div_euclid(self.rate.into()),
            tick => ticks * i128::from(tick),
        }
    }

    /// What the counter read at `time`, and its rate.
    pub fn reading(&self, time: Nanos) -> (u64, u64) {
        let elapsed = i128::from(time) - i128::from(self.origin);
        let ticks = elapsed.saturating_mul(self.rate.into()) / i128::from(NANOS_PER_SECOND);
        ((i128::from(self.origin_ticks) + ticks).max(0) as u64, self.rate)
    }
}

/// A FILETIME, in 100 ns since 1601, as nanoseconds since 1970.
pub fn unix_nanos(filetime: u64) -> i128 {
    (i128::from(filetime) - 116_444_736_000_000_000) * 100
}
