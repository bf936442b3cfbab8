//! The CPU's counter, which takes half the time of the system's clock to read, and its conversion.

use stackloom_model::Nanos;

use crate::os;

#[inline]
pub fn cycles() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the instruction touches no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(target_arch = "aarch64")]
    {
        let count;
        // SAFETY: user code may read the virtual counter, and that touches no memory.
        unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack)) };
        count
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    os::monotonic()
}

/// Turns ticks into time, by a line through a recent moment.
#[derive(Clone, Copy)]
pub struct Scale {
    ticks: u64,
    time: Nanos,
    /// Nanoseconds a tick, with 32 bits after the point.
    rate: i64,
}

impl Scale {
    pub const NANOSECONDS: Self = Self { ticks: 0, time: 0, rate: 1 << 32 };

    #[inline]
    pub fn time(&self, ticks: u64) -> Nanos {
        let since = i128::from(ticks.wrapping_sub(self.ticks) as i64);
        self.time.saturating_add_signed(((since * i128::from(self.rate)) >> 32) as i64)
    }
}

/// Follows the counter's rate over the last seconds, since the system steers its clock.
pub struct Calibration {
    older: (u64, Nanos),
    newer: (u64, Nanos),
}

impl Calibration {
    const SPAN: Nanos = 2_000_000_000;

    pub fn new() -> Self {
        let now = Self::read_both();
        Self { older: now, newer: now }
    }

    /// The time now, and the scale for cycles up to now.
    pub fn update(&mut self) -> (Nanos, Scale) {
        let (ticks, time) = Self::read_both();
        if time - self.newer.1 > Self::SPAN {
            self.older = std::mem::replace(&mut self.newer, (ticks, time));
        }
        let elapsed = u128::from(time - self.older.1) << 32;
        let rate = elapsed / u128::from(ticks.wrapping_sub(self.older.0).max(1));
        (time, Scale { ticks, time, rate: rate as i64 })
    }

    /// Of three tries, takes the one that was least disturbed.
    fn read_both() -> (u64, Nanos) {
        let attempt = |_| {
            let (before, time, after) = (cycles(), os::monotonic(), cycles());
            let width = after.wrapping_sub(before);
            (width, before.wrapping_add(width / 2), time)
        };
        let [first, second, third] = std::array::from_fn(attempt);
        let (_, ticks, time) = first.min(second).min(third);
        (ticks, time)
    }
}
