//! The rules of `--snapshot-on`, as they are written.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stackloom_model::Nanos;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rule {
    /// `mark:NAME`: any mark of that name.
    Mark(String),
    /// `mark:NAME>200ms`: a range that takes longer.
    SlowRange(String, Nanos),
    /// `request>200ms` or `request:NAME>200ms`: a request that takes longer.
    SlowRequest(Option<String>, Nanos),
    /// `frame>50ms`: a longer frame.
    SlowFrame(Nanos),
    /// `wait>1s`: a longer wait in the user's own code.
    LongWait(Nanos),
    /// `stall>100ms`: a task that keeps its event loop for longer.
    Stall(Nanos),
    /// `memory>500MB`: a process with more bytes resident.
    Memory(u64),
    /// `memory>90%`: the same, in percent of its cgroup's limit.
    MemoryShare(u8),
    /// `killed`: a process that a signal ends.
    Killed,
    /// `oom`: a process that the kernel's OOM killer ends.
    OomKill,
}

const KINDS: &str = "a rule is 'request>200ms', 'wait>1s', 'stall>100ms', 'killed', 'oom', 'memory>500MB', \
                     'memory>90%', 'mark:NAME>200ms', 'mark:NAME' or 'frame>50ms', in quotes";
const MEGABYTE: f64 = (1 << 20) as f64;

impl std::str::FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (subject, limit) = match text.rsplit_once('>') {
            Some((subject, limit)) => (subject.trim(), Some(limit.trim())),
            None => (text.trim(), None),
        };
        let mark = subject.strip_prefix("mark:").filter(|name| !name.is_empty());
        let request = subject.strip_prefix("request:").filter(|name| !name.is_empty());
        Ok(match (subject, mark, limit) {
            (_, Some(name), Some(limit)) => Self::SlowRange(name.into(), time(limit)?),
            (_, Some(name), None) => Self::Mark(name.into()),
            ("request", _, Some(limit)) => Self::SlowRequest(None, time(limit)?),
            (_, _, Some(limit)) if request.is_some() => {
                Self::SlowRequest(request.map(String::from), time(limit)?)
            }
            ("frame", _, Some(limit)) => Self::SlowFrame(time(limit)?),
            ("wait", _, Some(limit)) => Self::LongWait(time(limit)?),
            ("stall", _, Some(limit)) => Self::Stall(time(limit)?),
            ("memory", _, Some(limit)) => memory(limit)?,
            ("killed", _, None) => Self::Killed,
            ("oom", _, None) => Self::OomKill,
            _ => return Err(KINDS.into()),
        })
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let time = |&limit: &Nanos| Duration::from_nanos(limit);
        match self {
            Self::Mark(name) => write!(out, "mark:{name}"),
            Self::SlowRange(name, limit) => write!(out, "mark:{name}>{:?}", time(limit)),
            Self::SlowRequest(None, limit) => write!(out, "request>{:?}", time(limit)),
            Self::SlowRequest(Some(name), limit) => write!(out, "request:{name}>{:?}", time(limit)),
            Self::SlowFrame(limit) => write!(out, "frame>{:?}", time(limit)),
            Self::LongWait(limit) => write!(out, "wait>{:?}", time(limit)),
            Self::Stall(limit) => write!(out, "stall>{:?}", time(limit)),
            Self::Memory(bytes) => write!(out, "memory>{}MB", (*bytes as f64 / MEGABYTE).round()),
            Self::MemoryShare(percent) => write!(out, "memory>{percent}%"),
            Self::Killed => write!(out, "killed"),
            Self::OomKill => write!(out, "oom"),
        }
    }
}

/// The number before one of the `units`, times that unit's scale.
fn scaled(text: &str, units: &[(&str, f64)]) -> Option<u64> {
    let number = units.iter().find_map(|(unit, scale)| {
        Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale)
    });
    number
        .filter(|number| (0.0..u64::MAX as f64).contains(number))
        .map(|number| number.round() as u64)
}

fn time(text: &str) -> Result<Nanos, String> {
    scaled(text, &[("ns", 1.0), ("us", 1e3), ("µs", 1e3), ("ms", 1e6), ("s", 1e9)])
        .ok_or_else(|| format!("\"{text}\" is not a time with its unit, such as 200ms or 1.5s"))
}

fn memory(text: &str) -> Result<Rule, String> {
    let units = [("MB", MEGABYTE), ("GB", 1024.0 * MEGABYTE)];
    match (scaled(&text.to_uppercase(), &units), scaled(text, &[("%", 1.0)])) {
        (Some(bytes @ 1..), _) => Ok(Rule::Memory(bytes)),
        (_, Some(percent @ 1..=100)) => Ok(Rule::MemoryShare(percent as u8)),
        _ => Err(format!("\"{text}\" is not an amount of memory, such as 500MB, 1.5GB or 90%")),
    }
}
