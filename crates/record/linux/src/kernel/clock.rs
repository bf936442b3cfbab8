//! The kernel stamps its records on the machine's monotonic clock. In a time namespace, as in a
//! container that was restored from a checkpoint, this process's own clock differs from that.

use std::os::unix::fs::MetadataExt;

use stackloom_model::Nanos;

/// A hook stamps its record before it copies the stack, so records reach the ring this late.
pub const LATENESS: Nanos = 500_000;

/// The kernel's `PROC_TIME_INIT_INO`.
const INITIAL_TIME_NAMESPACE: u64 = 0xEFFF_FFFA;

/// The nanoseconds by which [`crate::now`] is ahead of the machine's clock.
pub fn namespace_offset() -> i64 {
    // The file of offsets describes the namespace of future children, which can be another.
    let own = std::fs::metadata("/proc/self/ns/time");
    if own.is_ok_and(|namespace| namespace.ino() == INITIAL_TIME_NAMESPACE) {
        return 0;
    }
    let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    monotonic_offset(&offsets).unwrap_or(0)
}

fn monotonic_offset(offsets: &str) -> Option<i64> {
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic"))?;
    let mut numbers = line.split_whitespace().map(str::parse::<i64>);
    let seconds = numbers.next()?.ok()?;
    let nanoseconds = numbers.next()?.ok()?;
    seconds.checked_mul(1_000_000_000)?.checked_add(nanoseconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nanoseconds_of_a_negative_offset_count_upwards() {
        let offsets = "monotonic          -2 250000000\nboottime            7         0\n";
        assert_eq!(monotonic_offset(offsets), Some(-1_750_000_000));
    }
}
