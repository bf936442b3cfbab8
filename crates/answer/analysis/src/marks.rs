//! Marks and their ranges.

use std::cmp::Reverse;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;
use stackloom_model::{Batch, Event, Kind, Nanos, Phase, StringId, Tables, ThreadId, Trace};

use crate::{Analysis, OrderedMap, Scope};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MarkRange {
    pub name: StringId,
    /// The one that opened it.
    pub thread: ThreadId,
    pub start: Nanos,
    pub end: Nanos,
}

/// Pairs the beginnings of ranges with their ends.
#[derive(Clone, Debug, Default)]
pub struct OpenRanges(FxHashMap<(u32, u64), MarkRange>);

impl OpenRanges {
    /// Returns the range that `event` ends, if any.
    #[inline]
    pub fn step(&mut self, tables: &Tables, event: &Event) -> Option<MarkRange> {
        let Kind::Mark { name, phase, range, .. } = event.kind else { return None };
        let (key, thread, time) = ((tables[event.thread].pid, range), event.thread, event.time);
        if phase == Phase::Begin {
            self.0.insert(key, MarkRange { name, thread, start: time, end: time });
        }
        let ended = (phase == Phase::End).then(|| self.0.remove(&key))??;
        Some(MarkRange { end: time.max(ended.start), ..ended })
    }

    /// As [`Self::step`], with an instant as a range of no length.
    #[inline]
    pub fn step_any(&mut self, tables: &Tables, event: &Event) -> Option<MarkRange> {
        match event.kind {
            Kind::Mark { name, phase: Phase::Instant, .. } => {
                Some(MarkRange { name, thread: event.thread, start: event.time, end: event.time })
            }
            _ => self.step(tables, event),
        }
    }

    pub(crate) fn get(&self, pid_and_range: &(u32, u64)) -> Option<&MarkRange> {
        self.0.get(pid_and_range)
    }

    /// Those still open, in no order. Each ends at its start.
    pub fn iter(&self) -> impl Iterator<Item = &MarkRange> {
        self.0.values()
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Marks {
    /// The greatest total first.
    pub marks: Vec<MarkTime>,
}

/// The times are those of the ranges that ended; a percentile is the one of nearest rank.
#[derive(Clone, Debug, Serialize)]
pub struct MarkTime {
    pub name: Arc<str>,
    /// Ranges that ended, and instants.
    pub count: u64,
    pub total_ns: Nanos,
    pub p50_ns: Nanos,
    pub p99_ns: Nanos,
    pub max_ns: Nanos,
    pub instants: u64,
    pub unfinished: u64,
}

/// Makes [`Marks`]. A range counts, whole, if it begins within the scope.
#[derive(Clone, Debug, Default)]
pub struct MarksAnalysis {
    open: OpenRanges,
    tallies: OrderedMap<StringId, Tally>,
}

#[derive(Clone, Debug, Default)]
struct Tally {
    durations: Vec<Nanos>,
    instants: u64,
    unfinished: u64,
}

impl Analysis for MarksAnalysis {
    type Output = Marks;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        for event in &batch.events {
            let Kind::Mark { name, phase, .. } = event.kind else { continue };
            if phase == Phase::Instant && scope.admits(event) {
                self.tallies.entry(name).or_default().instants += 1;
            } else if let Some(range) = self.open.step(&trace.tables, event)
                && scope.contains(range.thread, range.start)
            {
                self.tallies.entry(range.name).or_default().durations.push(range.end - range.start);
            }
        }
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Marks {
        for range in self.open.iter().filter(|range| scope.contains(range.thread, range.start)) {
            self.tallies.entry(range.name).or_default().unfinished += 1;
        }
        let mark_time = |(name, Tally { mut durations, instants, unfinished }): (StringId, _)| {
            let mut percentile = |percent: usize| match (durations.len() * percent).div_ceil(100) {
                0 => 0,
                rank => *durations.select_nth_unstable(rank - 1).1,
            };
            MarkTime {
                name: trace.tables[name].clone(),
                p50_ns: percentile(50),
                p99_ns: percentile(99),
                max_ns: percentile(100),
                count: durations.len() as u64 + instants,
                total_ns: durations.into_iter().fold(0, Nanos::saturating_add),
                instants,
                unfinished,
            }
        };
        let mut marks: Vec<_> = self.tallies.into_iter().map(mark_time).collect();
        marks.sort_by_key(|mark| Reverse((mark.total_ns, mark.count)));
        Marks { marks }
    }
}
