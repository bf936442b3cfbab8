//! perf's filters.

use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use stackloom_model::{Event, Nanos, Tables};
use stackloom_perfdata::attributes::Location;

/// An empty list admits everything.
#[derive(Default, Serialize, Deserialize)]
pub struct Selection {
    pub times: Vec<RangeInclusive<Nanos>>,
    pub cpus: Vec<RangeInclusive<u32>>,
    pub pids: Vec<u32>,
    pub tids: Vec<u32>,
    pub comms: Vec<String>,
    pub dsos: Vec<String>,
    pub symbols: Vec<String>,
}

fn allows<T>(list: &[T], matches: impl Fn(&T) -> bool) -> bool {
    list.is_empty() || list.iter().any(matches)
}

impl Selection {
    #[inline]
    pub fn admits(&self, event: &Event, tables: &Tables) -> bool {
        let thread = &tables[event.thread];
        self.admits_cpu(event)
            && allows(&self.times, |range| event.time == 0 || range.contains(&event.time))
            && allows(&self.pids, |&pid| pid == thread.pid)
            && allows(&self.tids, |&tid| tid == thread.tid)
            && allows(&self.comms, |comm| **comm == *tables[thread.name])
    }

    pub fn admits_cpu(&self, event: &Event) -> bool {
        allows(&self.cpus, |range| event.cpu.is_none_or(|cpu| range.contains(&cpu.into())))
    }

    pub fn looks_at_location(&self) -> bool {
        !self.dsos.is_empty() || !self.symbols.is_empty()
    }

    pub fn admits_location(&self, location: Option<Location>) -> bool {
        let Location { path, symbol, .. } = location.unwrap_or_default();
        allows(&self.dsos, |dso| dso == path || path.rsplit(['/', '\\']).next() == Some(dso))
            && allows(&self.symbols, |name| symbol.is_some_and(|symbol| symbol.0 == name))
    }
}

/// `3` or `0-7`.
#[derive(Clone)]
pub struct Numbers(pub RangeInclusive<u32>);

impl FromStr for Numbers {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let range = first.parse().ok().zip(last.parse().ok()).map(|(first, last)| first..=last);
        range
            .filter(|range| !range.is_empty())
            .map(Self)
            .ok_or("give numbers or ranges, such as 0,2-3")
    }
}

/// The argument of `--time`.
#[derive(Clone, Debug, PartialEq)]
pub enum TimeRanges {
    /// On the recording's clock.
    Absolute(Vec<RangeInclusive<Nanos>>),
    /// Shares of the time from the first sample to the last.
    Shares(Vec<RangeInclusive<f64>>),
}

impl FromStr for TimeRanges {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let ranges = match text.contains('%') {
            true => text.split(',').map(share).collect::<Option<_>>().map(Self::Shares),
            false => {
                text.split_whitespace().map(absolute).collect::<Option<_>>().map(Self::Absolute)
            }
        };
        ranges.ok_or(
            "give START,STOP in seconds as perf prints them, or a share such as 10%/2 or 0%-10%",
        )
    }
}

impl TimeRanges {
    /// `samples` gives the times of the first sample and the last, and is called only for shares.
    pub fn resolve(
        self,
        samples: impl FnOnce() -> anyhow::Result<(Nanos, Nanos)>,
    ) -> anyhow::Result<Vec<RangeInclusive<Nanos>>> {
        let shares = match self {
            Self::Absolute(ranges) => return Ok(ranges),
            Self::Shares(shares) => shares,
        };
        let (first, last) = samples()?;
        let at = |share: &f64| first + ((last - first) as f64 * share).round() as Nanos;
        // Slices that follow one another share no sample.
        let end = |share: &f64| at(share) - Nanos::from(at(share) != last && at(share) > first);
        Ok(shares.iter().map(|range| at(range.start())..=end(range.end())).collect())
    }
}

/// `START,STOP`, where either may be left out.
fn absolute(text: &str) -> Option<RangeInclusive<Nanos>> {
    let time = |text: &str, default| {
        let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
        let is_exact = fraction.len() <= 9;
        if text.is_empty() {
            Some(default)
        } else {
            format!("{seconds}{fraction:0<9}").parse().ok().filter(|_| is_exact)
        }
    };
    let (start, stop) = text.split_once(',').unwrap_or((text, ""));
    Some(time(start, 0)?..=time(stop, Nanos::MAX)?).filter(|range| !range.is_empty())
}

/// `10%`, `10%/2` for the second tenth, or `10%-30%`.
fn share(text: &str) -> Option<RangeInclusive<f64>> {
    let percent = |text: &str| Some(text.trim().strip_suffix('%')?.parse::<f64>().ok()? / 100.0);
    let range = match text.split_once('-') {
        Some((start, end)) => percent(start)?..=percent(end)?,
        None => {
            let (size, number) = text.split_once('/').unwrap_or((text, "1"));
            let (size, number) = (percent(size)?, f64::from(number.parse::<u32>().ok()?));
            size * (number - 1.0)..=size * number
        }
    };
    (*range.start() >= 0.0 && !range.is_empty() && *range.end() <= 1.0).then_some(range)
}
