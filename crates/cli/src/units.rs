//! Parses the values of flags.

use std::time::Duration;

pub fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let duration = number.and_then(|number| Duration::try_from_secs_f64(number).ok());
    duration.ok_or_else(|| "give a number of seconds, such as 10 or 0.5".into())
}

#[cfg(target_os = "linux")]
pub fn megabytes(text: &str) -> Result<u64, String> {
    let number = text.parse::<f64>().ok().filter(|number| (0.0625..=1e9).contains(number));
    let bytes = number.map(|number| (number * f64::from(1 << 20)) as u64);
    bytes.ok_or_else(|| "give a number of megabytes, such as 64 or 0.5".into())
}
