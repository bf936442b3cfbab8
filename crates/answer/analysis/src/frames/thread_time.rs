//! What a presenting thread did between its presents.

use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Nanos, Tables, Trace, WaitReason};

use crate::Scope;
use crate::states::{Evidence, Follower, Interval};

/// The four are apart: a wait for the GIL is not also blocked time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[schemars(rename = "FrameCosts")]
pub struct ThreadTime {
    pub cpu_ns: Nanos,
    pub runnable_ns: Nanos,
    pub blocked_ns: Nanos,
    pub gil_wait_ns: Nanos,
}

impl ThreadTime {
    fn combine(self, other: Self, operation: impl Fn(Nanos, Nanos) -> Nanos) -> Self {
        Self {
            cpu_ns: operation(self.cpu_ns, other.cpu_ns),
            runnable_ns: operation(self.runnable_ns, other.runnable_ns),
            blocked_ns: operation(self.blocked_ns, other.blocked_ns),
            gil_wait_ns: operation(self.gil_wait_ns, other.gil_wait_ns),
        }
    }

    pub(super) fn mean(times: impl Iterator<Item = Self>) -> Option<Self> {
        let add =
            |(sum, count): (Self, u64), time| (sum.combine(time, Nanos::saturating_add), count + 1);
        let (sum, count) = times.fold((Self::default(), 0), add);
        (count > 0).then(|| sum.combine(sum, |total, _| total / count))
    }

    /// With the part of `interval` that lies before `time`.
    fn with(self, interval: &Interval, time: Nanos) -> Self {
        let part = |start, end: Nanos| end.min(time).saturating_sub(start);
        let mut more = Self::default();
        match interval {
            Interval::Running(run) => more.cpu_ns = part(run.start, run.end),
            Interval::Waiting(wait) => {
                more.runnable_ns = part(wait.ready, wait.end);
                match wait.reason {
                    WaitReason::Gil => more.gil_wait_ns = part(wait.start, wait.ready),
                    _ => more.blocked_ns = part(wait.start, wait.ready),
                }
            }
        }
        self.combine(more, Nanos::saturating_add)
    }
}

/// A thread's running totals at some moment, by tid and number. They are known only once the
/// interval around that moment has ended.
#[derive(Clone, Copy, Debug)]
pub struct Reading(u32, usize);

#[derive(Clone, Debug, Default)]
pub struct ThreadTimes {
    /// By tid, for the threads that present.
    meters: FxHashMap<u32, Meter>,
    pub evidence: Evidence,
}

#[derive(Clone, Debug, Default)]
struct Meter {
    total: ThreadTime,
    moments: Vec<Nanos>,
    /// At as many of the moments as have passed.
    readings: Vec<ThreadTime>,
}

impl ThreadTimes {
    pub fn read_at(&mut self, tid: u32, time: Nanos) -> Reading {
        let moments = &mut self.meters.entry(tid).or_default().moments;
        moments.push(time);
        Reading(tid, moments.len() - 1)
    }

    /// Nothing if two threads presented, or if the trace is silent on that time.
    pub fn between(&self, start: Reading, end: Reading) -> Option<ThreadTime> {
        let meter = self.meters.get(&end.0).filter(|_| start.0 == end.0)?;
        let at = |reading: Reading| meter.readings.get(reading.1).copied().unwrap_or(meter.total);
        Some(at(end).combine(at(start), Nanos::saturating_sub))
            .filter(|time| *time != ThreadTime::default())
    }
}

impl Follower for ThreadTimes {
    type Output = Self;

    fn interval(&mut self, tables: &Tables, interval: &Interval, _: &Scope) {
        let Some(meter) = self.meters.get_mut(&tables[interval.thread()].tid) else { return };
        let end = interval.span().1;
        while let Some(&moment) = meter.moments.get(meter.readings.len()).filter(|&&at| at <= end) {
            meter.readings.push(meter.total.with(interval, moment));
        }
        meter.total = meter.total.with(interval, end);
        if let Interval::Waiting(wait) = interval {
            self.evidence = self.evidence.max(wait.evidence);
        }
    }

    fn finish(self, _: &Trace, _: &Scope) -> Self {
        self
    }
}
