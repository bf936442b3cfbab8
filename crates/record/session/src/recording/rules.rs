//! The rules of `--snapshot-on`, and the watch that they keep on the events.

use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use stackloom_model::{Batch, Kind, Nanos, Phase, StringId};

/// A range that has not ended this long after passing its limit is taken to hang.
const HANG: Nanos = 5_000_000_000;
/// A program that begins ranges and never ends them must not fill the recorder's memory.
const MAX_OPEN_RANGES: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rule {
    /// `mark:NAME`: any mark of that name.
    Mark(String),
    /// `mark:NAME>200ms`: a range that takes longer.
    SlowRange(String, Nanos),
    /// `frame>50ms`: a longer time between two presents of one swap chain.
    SlowFrame(Nanos),
}

impl std::str::FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (subject, limit) = match text.rsplit_once('>') {
            Some((subject, limit)) => (subject, Some(time_with_unit(limit.trim())?)),
            None => (text, None),
        };
        match (subject.trim(), subject.trim().strip_prefix("mark:"), limit) {
            ("frame", _, Some(limit)) => Ok(Self::SlowFrame(limit)),
            (_, Some(name), Some(limit)) if !name.is_empty() => {
                Ok(Self::SlowRange(name.into(), limit))
            }
            (_, Some(name), None) if !name.is_empty() => Ok(Self::Mark(name.into())),
            _ => Err("a rule is 'mark:NAME>200ms', 'mark:NAME' or 'frame>50ms', in quotes".into()),
        }
    }
}

fn time_with_unit(text: &str) -> Result<Nanos, String> {
    let units = [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0)];
    let seconds = units.iter().find_map(|(unit, scale)| {
        Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale)
    });
    let time = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.and_then(|time| time.as_nanos().try_into().ok())
        .ok_or_else(|| format!("\"{text}\" is not a time with its unit, such as 200ms or 1.5s"))
}

#[derive(Default)]
pub struct Watch {
    rules: Vec<Rule>,
    /// Of this generation: how many strings there are, the limit for each name that a rule has
    /// (`None` for any mark), and each thread's process.
    strings: u32,
    limits: FxHashMap<StringId, Option<Nanos>>,
    pids: Vec<u32>,
    /// When each open range becomes too long, by process and range.
    deadlines: FxHashMap<(u32, u64), Nanos>,
    /// The last present, by process and swap chain.
    presents: FxHashMap<(u32, u64), Nanos>,
}

impl Watch {
    pub fn new(rules: Vec<Rule>) -> Self {
        Self { rules, pids: vec![0], ..Self::default() }
    }

    pub fn start_generation(&mut self) {
        self.strings = 0;
        self.limits.clear();
        self.pids.truncate(1);
    }

    /// How many times the batch meets a rule.
    pub fn matches(&mut self, batch: &Batch) -> u64 {
        self.define(batch);
        let frame_limits = self.rules.iter().filter_map(|rule| match rule {
            Rule::SlowFrame(limit) => Some(*limit),
            _ => None,
        });
        let (frame_limit, mut matches) = (frame_limits.min(), 0);
        for event in &batch.events {
            let (time, pid) = (event.time, self.pids[event.thread.index()]);
            matches += match event.kind {
                Kind::Mark { phase: Phase::End, range, .. } => {
                    self.deadlines.remove(&(pid, range)).is_some_and(|due| time > due).into()
                }
                Kind::Mark { name, phase, range, .. } => match self.limits.get(&name) {
                    Some(limit) if phase == Phase::Begin => {
                        if self.deadlines.len() < MAX_OPEN_RANGES {
                            let due = time.saturating_add(limit.unwrap_or(0));
                            self.deadlines.insert((pid, range), due);
                        }
                        0
                    }
                    limit => (limit == Some(&None)).into(),
                },
                Kind::Present { swapchain } if frame_limit.is_some() => {
                    let previous = self.presents.insert((pid, swapchain), time);
                    (previous.map(|previous| time.saturating_sub(previous)) > frame_limit).into()
                }
                Kind::ProcessEnd { .. } => {
                    self.presents.retain(|key, _| key.0 != pid);
                    let cut = self.deadlines.extract_if(|key, _| key.0 == pid);
                    cut.filter(|&(_, due)| time > due).count() as u64
                }
                _ => 0,
            };
        }
        let hung = self.deadlines.extract_if(|_, due| batch.reached > due.saturating_add(HANG));
        matches + hung.count() as u64
    }

    fn define(&mut self, batch: &Batch) {
        self.pids.extend(batch.definitions.threads.iter().map(|thread| thread.pid));
        for text in &batch.definitions.strings {
            self.strings += 1;
            let limits = self.rules.iter().filter_map(|rule| match rule {
                Rule::Mark(name) if **name == **text => Some(None),
                Rule::SlowRange(name, limit) if **name == **text => Some(Some(*limit)),
                _ => None,
            });
            self.limits.extend(limits.min().map(|limit| (StringId(self.strings), limit)));
        }
    }
}

#[cfg(test)]
mod tests {
    use stackloom_model::{Collector, Event};

    use super::*;

    type Mark = (&'static str, Phase, u64);

    /// Each event is a time in milliseconds, a pid, and a mark or else a present.
    fn matches(rule: &str, events: &[(u64, u32, Option<Mark>)]) -> u64 {
        let (mut out, mut batch) = (Collector::default(), Batch::default());
        let (mut watch, mut total) = (Watch::new(vec![rule.parse().unwrap()]), 0);
        for &(ms, pid, mark) in events {
            let kind = mark.map_or(Kind::Present { swapchain: 1 }, |(name, phase, range)| {
                Kind::Mark { name: out.names.string(name), phase, range, task: Default::default() }
            });
            let thread = out.names.thread(pid, pid, "app", "main");
            out.push(Event { time: ms * 1_000_000, thread, kind, ..Event::default() });
            out.drain(Nanos::MAX, &mut batch);
            total += watch.matches(&batch);
            out.start_generation();
            watch.start_generation();
        }
        total
    }

    #[test]
    fn only_long_ranges_of_the_name_match() {
        let (begin, end) =
            (|name, id| Some((name, Phase::Begin, id)), |id| Some(("", Phase::End, id)));
        let events = [
            (0, 1, begin("request", 1)),
            (0, 1, begin("other", 2)),
            (150, 2, begin("request", 1)),
            (201, 1, end(1)),
            (300, 2, end(1)),
            (900, 1, end(2)),
        ];
        assert_eq!(matches("mark:request>200ms", &events), 1);
        assert_eq!(matches("mark:request > 0.3s", &events), 0);
        assert_eq!(matches("mark:request", &events), 2);
        assert_eq!(matches("mark:request>1s", &[events[0], (7000, 1, None), (9000, 1, end(1))]), 1);
    }

    #[test]
    fn frames_are_timed_within_their_process() {
        let events = [(0, 1, None), (30, 2, None), (60, 1, None), (70, 2, None)];
        assert_eq!(matches("frame>50ms", &events), 1);
    }

    #[test]
    fn wrong_rules_are_refused() {
        for rule in ["frame", "frame>50", "mark:>1s", "mark:a>-1s", "gc>1s", "frame>1e99s", ""] {
            assert!(rule.parse::<Rule>().is_err(), "{rule}");
        }
    }
}
