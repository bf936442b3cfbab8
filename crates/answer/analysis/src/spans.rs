//! Single calls, frames and marks as stretches of time, for the consumers that draw or list each one.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use stackloom_model::{Batch, Event, FrameId, Kind, Nanos, Phase, Tables, ThreadId};

use crate::frames::Sequences;
use crate::marks::{MarkRange, OpenRanges};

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

/// A frame as the frames report counts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameSpan {
    pub thread: ThreadId,
    pub swapchain: u64,
    /// Never before the end of the frame before, though a log's rounded `duration` may reach there.
    pub start: Nanos,
    pub end: Nanos,
    pub duration: Nanos,
}

#[derive(Clone, Debug, Default)]
pub struct OpenFrames {
    sequences: Sequences,
    /// Of each sequence's latest frame.
    ends: Vec<Nanos>,
}

impl OpenFrames {
    /// Returns the frame that `event` ends, if any.
    #[inline]
    pub fn step(&mut self, tables: &Tables, batch: &Batch, event: &Event) -> Option<FrameSpan> {
        let presented = self.sequences.step(tables, batch, event)?;
        let (swapchain, duration) = (presented.swapchain, presented.frame_time?);
        self.ends.resize(self.ends.len().max(presented.sequence + 1), 0);
        let last_end = &mut self.ends[presented.sequence];
        let start = event.time.saturating_sub(duration).max(*last_end);
        *last_end = event.time.max(start);
        Some(FrameSpan { thread: event.thread, swapchain, start, end: *last_end, duration })
    }
}

/// Pairs marks, and gives each range the lowest lane of its thread that is free when it begins.
/// The ranges of tasks overlap without nesting, but those of one lane never do.
#[derive(Clone, Debug, Default)]
pub struct MarkLanes {
    ranges: OpenRanges,
    /// By pid and range: the tid and the lane.
    taken: FxHashMap<(u32, u64), (u32, usize)>,
    /// By tid: how many lanes it has, and which of them are free.
    lanes: FxHashMap<u32, (usize, BTreeSet<usize>)>,
}

impl MarkLanes {
    /// Returns the range that `event` ends or the instant that it is, and its lane.
    #[inline]
    pub fn step(&mut self, tables: &Tables, event: &Event) -> Option<(MarkRange, usize)> {
        let Kind::Mark { phase, range, .. } = event.kind else { return None };
        let (thread, mark) = (tables[event.thread], self.ranges.step_any(tables, event));
        if phase == Phase::End {
            let (tid, lane) = self.taken.remove(&(thread.pid, range))?;
            self.lanes.entry(tid).or_default().1.insert(lane);
            return Some((mark?, lane));
        }
        let (count, free) = self.lanes.entry(thread.tid).or_default();
        let lane = free.first().copied().unwrap_or(*count);
        if phase == Phase::Begin {
            free.remove(&lane);
            *count = (*count).max(lane + 1);
            self.taken.insert((thread.pid, range), (thread.tid, lane));
        }
        Some((mark?, lane))
    }

    /// The ranges that are still open, as if they ended at `time`.
    pub fn open(&self, time: Nanos) -> impl Iterator<Item = (MarkRange, usize)> {
        self.taken.iter().filter_map(move |(key, &(_, lane))| {
            let range = self.ranges.get(key)?;
            Some((MarkRange { end: time.max(range.start), ..*range }, lane))
        })
    }
}
