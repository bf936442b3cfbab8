//! The clocks of a recording.

use stackloom_model::Nanos;

pub const MICROSECOND: Nanos = 1_000;
pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000_000_000;

/// The monotonic clock, which every recording runs on.
#[cfg(unix)]
pub fn now() -> Nanos {
    read(nix::time::ClockId::CLOCK_MONOTONIC)
}

/// The calling thread's. Unlike the wall clock, it leaves out waits for a busy CPU.
#[cfg(unix)]
pub fn cpu_time() -> Nanos {
    read(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID)
}

#[cfg(unix)]
fn read(clock: nix::time::ClockId) -> Nanos {
    clock.now().map_or(0, |time| std::time::Duration::from(time).as_nanos() as Nanos)
}

// A thread's CPU time grows in steps of 16 ms on Windows, too coarse to measure work with.
#[cfg(windows)]
pub use stackloom_win32::{now, now as cpu_time};
