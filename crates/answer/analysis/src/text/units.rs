//! Numbers for people.

use stackloom_model::Nanos;

use crate::Unit;

/// A cost, without a noun unless it is time or memory.
pub fn amount(value: u64, unit: Unit) -> String {
    match unit {
        Unit::Nanoseconds => duration(value),
        Unit::Bytes => bytes(value),
        Unit::Samples | Unit::Events => count(value),
    }
}

/// Three significant digits, or whole seconds.
pub fn duration(nanos: Nanos) -> String {
    let (value, unit) = match nanos {
        0 => return "0".into(),
        1..1_000 => return format!("{nanos} ns"),
        1_000..999_500 => (nanos as f64 / 1e3, "µs"),
        999_500..999_500_000 => (nanos as f64 / 1e6, "ms"),
        _ => (nanos as f64 / 1e9, "s"),
    };
    let decimals = usize::from(value < 9.995) + usize::from(value < 99.95);
    format!("{value:.decimals$} {unit}")
}

/// In powers of 1024, as limits on memory are given.
pub fn bytes(bytes: u64) -> String {
    let (value, unit) = match bytes {
        0 => return "0".into(),
        1..0x400 => return format!("{bytes} B"),
        0x400..0x10_0000 => (bytes as f64 / 1024.0, "KB"),
        0x10_0000..0x4000_0000 => (bytes as f64 / f64::from(1 << 20), "MB"),
        _ => (bytes as f64 / f64::from(1 << 30), "GB"),
    };
    let decimals = usize::from(value < 9.995) + usize::from(value < 99.95);
    format!("{value:.decimals$} {unit}")
}

/// A moment, in the form that `--from` and `--to` take.
pub fn seconds(nanos: Nanos) -> String {
    format!("{:.3} s", nanos as f64 / 1e9)
}

/// A count with its noun.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// A share as a bar of ten cells.
pub fn bar(part: u64, whole: u64) -> String {
    let eighths = (80.0 * part.min(whole) as f64 / whole.max(1) as f64).round() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

pub fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// With commas between the thousands.
pub fn count(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_carries_into_the_next_unit() {
        let shown = [999, 1_000, 9_996, 999_499, 999_500, 99_960_000, 1_234_000_000_000];
        let expected = ["999 ns", "1.00 µs", "10.0 µs", "999 µs", "1.00 ms", "100 ms", "1234 s"];
        assert_eq!(shown.map(duration), expected);
        assert_eq!([999, 1_000, 1_002_003].map(count), ["999", "1,000", "1,002,003"]);
    }
}
