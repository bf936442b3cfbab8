//! Single calls and marks as stretches of time, for the consumers that draw or list each one.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use stackloom_model::{
    Event, FrameId, Kind, MarkRange, Nanos, OpenRanges, Phase, Tables, ThreadId,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CallSpan {
    pub thread: ThreadId,
    pub frame: FrameId,
    pub start: Nanos,
    pub end: Nanos,
    /// How many calls it lies within.
    pub depth: usize,
    /// The time of its callees.
    pub inner: Nanos,
}

/// Pairs calls with their returns.
#[derive(Clone, Debug, Default)]
pub struct OpenCalls(FxHashMap<u32, Vec<CallSpan>>);

impl OpenCalls {
    /// Returns the call that `event` ends, if any.
    #[inline]
    pub fn step(&mut self, tables: &Tables, event: &Event) -> Option<CallSpan> {
        let (thread, time) = (event.thread, event.time);
        match event.kind {
            Kind::Call { frame } => {
                let open = self.0.entry(tables[thread].tid).or_default();
                let depth = open.len();
                open.push(CallSpan { thread, frame, start: time, end: time, depth, inner: 0 });
                None
            }
            Kind::Return => leave(self.0.get_mut(&tables[thread].tid)?, time),
            _ => None,
        }
    }

    /// Ends the calls that are still open at `time`, the innermost first.
    pub fn finish(self, time: Nanos) -> impl Iterator<Item = CallSpan> {
        self.0
            .into_values()
            .flat_map(move |mut open| std::iter::from_fn(move || leave(&mut open, time)))
    }
}

#[inline]
fn leave(open: &mut Vec<CallSpan>, time: Nanos) -> Option<CallSpan> {
    let mut call = open.pop()?;
    call.end = time.max(call.start);
    if let Some(caller) = open.last_mut() {
        caller.inner = caller.inner.saturating_add(call.end - call.start);
    }
    Some(call)
}

/// Pairs marks, and gives each range the lowest lane of its thread that is free when it begins.
/// The ranges of tasks overlap without nesting, but those of one lane never do.
#[derive(Clone, Debug, Default)]
pub struct MarkLanes {
    /// With the lane of each.
    ranges: OpenRanges<usize>,
    /// By tid: how many lanes it has, and which of them are free.
    lanes: FxHashMap<u32, (usize, BTreeSet<usize>)>,
}

impl MarkLanes {
    /// Returns the range that `event` ends or the instant that it is, and its lane.
    #[inline]
    pub fn step(&mut self, tables: &Tables, event: &Event) -> Option<(MarkRange, usize)> {
        let Kind::Mark { phase, .. } = event.kind else { return None };
        let thread = event.thread;
        if phase == Phase::Instant {
            let lanes = self.lanes.get(&tables[thread].tid);
            let lane = lanes.map_or(0, |(count, free)| *free.first().unwrap_or(count));
            return Some((MarkRange::at(event)?, lane));
        }
        let take_lane = |_: &MarkRange| {
            let (count, free) = self.lanes.entry(tables[thread].tid).or_default();
            let lane = free.pop_first().unwrap_or(*count);
            *count = (*count).max(lane + 1);
            Some(lane)
        };
        let (range, lane) = self.ranges.step_with(tables, event, take_lane)?;
        self.lanes.entry(tables[range.thread].tid).or_default().1.insert(lane);
        Some((range, lane))
    }

    /// The ranges that are still open, as if they ended at `time`.
    pub fn open(&self, time: Nanos) -> impl Iterator<Item = (MarkRange, usize)> {
        self.ranges.entries().map(move |&(range, lane)| (range.until(time), lane))
    }
}
