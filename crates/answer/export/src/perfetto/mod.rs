//! Perfetto's protobuf trace. Slices are written when they end; Perfetto sorts them on loading.

mod packets;
mod proto;

use std::io::Write;

use anyhow::Result;
use packets::{Ids, Packets, Track};
use proto::{COUNTER, INSTANT, PerfSample, SLICE_BEGIN, SLICE_END, TrackEvent};
use rustc_hash::FxHashMap;
use stackloom_analysis::Scope;
use stackloom_analysis::events::Word;
use stackloom_analysis::spans::MarkLanes;
use stackloom_analysis::states::{Interval, Tracker, Wait};
use stackloom_model::MarkRange;
use stackloom_model::*;

use crate::Exporter;

pub struct Perfetto<W> {
    out: W,
    tracker: Tracker,
    marks: MarkLanes,
    frames: OpenFrames,
    slices: Slices,
}

struct Slices {
    packets: Packets,
    /// By tid: whether each open call was selected.
    calls: FxHashMap<u32, Vec<bool>>,
    flows: u64,
    /// Whether any memory has been swapped. Until then, that counter is left out.
    swaps: bool,
}

impl<W: Write> Perfetto<W> {
    pub fn new(out: W, plumbing: bool) -> Self {
        let packets = Packets::new(plumbing);
        Self {
            out,
            tracker: Tracker::default(),
            marks: MarkLanes::default(),
            frames: OpenFrames::default(),
            slices: Slices { packets, calls: Default::default(), flows: 0, swaps: false },
        }
    }
}

impl<W: Write> Exporter for Perfetto<W> {
    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) -> Result<()> {
        let (tables, slices) = (&trace.tables, &mut self.slices);
        for event in &batch.events {
            self.tracker
                .step(trace, event, &mut |interval| slices.interval(interval, trace, scope));
            match event.kind {
                Kind::Sample { .. } if scope.admits(event) => slices.sample(event, trace),
                Kind::Counter { counter, value } => {
                    slices.memory(event, counter, value, trace, scope)
                }
                Kind::Call { .. } | Kind::Return => slices.call(event, trace, scope),
                _ => {}
            }
            if let Some(mark) = self.marks.step(tables, event) {
                slices.mark(mark, trace, scope);
            }
            if let Some(frame) = self.frames.step(tables, batch, event)
                && scope.admits(event)
            {
                let track =
                    Track::Frames { pid: tables[frame.thread].pid, swapchain: frame.swapchain };
                slices.packets.describe(frame.thread, tables);
                slices.slice(track, "frame", (frame.start, frame.end), Default::default(), trace);
            }
        }
        for lost in batch.losses.iter().filter(|lost| lost.cause.is_event()) {
            let name = format!("{} {}", lost.count, lost.cause.describe(lost.count));
            slices.slice(Track::Losses, &name, (lost.from, lost.from), Default::default(), trace);
        }
        self.out.write_all(&slices.packets.bytes)?;
        slices.packets.bytes.clear();
        Ok(())
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Result<()> {
        self.tracker.finish(trace, |interval| self.slices.interval(interval, trace, scope));
        for open in self.marks.open(trace.end) {
            self.slices.mark(open, trace, scope);
        }
        Ok(self.out.write_all(&self.slices.packets.bytes)?)
    }
}

impl Slices {
    /// `details` has all but the type, the name and the track. No length makes an instant.
    fn slice(
        &mut self,
        track: Track,
        name: &str,
        (start, end): (Nanos, Nanos),
        details: TrackEvent,
        trace: &Trace,
    ) {
        let (track_uuid, name_iid) = (self.packets.track(track), self.packets.name(name));
        let r#type = if start < end { SLICE_BEGIN } else { INSTANT };
        let begin = TrackEvent { r#type, track_uuid, name_iid, ..details };
        self.packets.push(Some(trace.since_start(start)), &begin);
        if start < end {
            let finish = TrackEvent { r#type: SLICE_END, track_uuid, ..Default::default() };
            self.packets.push(Some(trace.since_start(end)), &finish);
        }
    }

    fn sample(&mut self, event: &Event, trace: &Trace) {
        self.packets.describe(event.thread, &trace.tables);
        let Thread { pid, tid, .. } = trace.tables[event.thread];
        let callstack_iid = self.packets.callstack(event.stack, &trace.tables);
        let sample = PerfSample { cpu: event.cpu.unwrap_or(0).into(), pid, tid, callstack_iid };
        self.packets.push(Some(trace.since_start(event.time)), &sample);
    }

    /// A reading from before the selection holds at its start.
    fn memory(
        &mut self,
        event: &Event,
        counter: Counter,
        value: u64,
        trace: &Trace,
        scope: &Scope,
    ) {
        let name = match counter {
            Counter::ResidentAnonymous => "resident anonymous memory",
            Counter::ResidentFile => "resident file memory",
            Counter::ResidentShared => "resident shared memory",
            Counter::Swapped if value > 0 || self.swaps => "swapped memory",
            Counter::MemoryLimit if value > 0 => "memory limit",
            _ => return,
        };
        let (from, to) = scope.bounds();
        if event.time > to || event.thread.is_none() || !scope.admits_thread(event.thread) {
            return;
        }
        self.swaps |= counter == Counter::Swapped;
        self.packets.describe(event.thread, &trace.tables);
        let track_uuid =
            self.packets.track(Track::Memory { pid: trace.tables[event.thread].pid, name });
        let counter_value = Some(value.try_into().unwrap_or(i64::MAX));
        let reading =
            TrackEvent { r#type: COUNTER, track_uuid, counter_value, ..Default::default() };
        self.packets.push(Some(trace.since_start(event.time.max(from))), &reading);
    }

    /// Calls begin and end in order, so a caller's slice opens before its callees'.
    fn call(&mut self, event: &Event, trace: &Trace, scope: &Scope) {
        let (tables, tid) = (&trace.tables, trace.tables[event.thread].tid);
        let open = self.calls.entry(tid).or_default();
        let (r#type, name_iid) = if let Kind::Call { frame } = event.kind {
            open.push(scope.admits(event));
            if !scope.admits(event) {
                return;
            }
            self.packets.describe(event.thread, tables);
            (SLICE_BEGIN, self.packets.name(&tables[tables.function_of(frame).name]))
        } else if open.pop() == Some(true) {
            (SLICE_END, 0)
        } else {
            return;
        };
        let track_uuid = self.packets.track(Track::Thread(Ids::of(event.thread, tables)));
        let edge = TrackEvent { r#type, name_iid, track_uuid, ..Default::default() };
        self.packets.push(Some(trace.since_start(event.time)), &edge);
    }

    fn mark(&mut self, (mark, lane): (MarkRange, usize), trace: &Trace, scope: &Scope) {
        if !scope.contains(mark.thread, mark.start) {
            return;
        }
        let track = Track::Marks(Ids::of(mark.thread, &trace.tables), lane);
        self.packets.describe(mark.thread, &trace.tables);
        let (name, span) = (&trace.tables[mark.name], (mark.start, mark.end));
        self.slice(track, name, span, Default::default(), trace);
    }

    fn interval(&mut self, interval: &Interval, trace: &Trace, scope: &Scope) {
        let (thread, (start, end)) = (interval.thread(), interval.span());
        if scope.overlap(thread, start, end) == 0 {
            return;
        }
        let (start, end) = (start.max(scope.bounds().0), end.min(scope.bounds().1));
        let track = Track::States(Ids::of(thread, &trace.tables));
        self.packets.describe(thread, &trace.tables);
        let Interval::Waiting(wait) = interval else {
            return self.slice(track, "Running", (start, end), Default::default(), trace);
        };
        let ready = wait.ready.clamp(start, end);
        let summed = if wait.is_summed() { " (summed)" } else { "" };
        let mut stack = self.packets.stack_argument(wait.stack, &trace.tables);
        if start < ready {
            let debug_annotations = std::mem::take(&mut stack);
            let details = TrackEvent { debug_annotations, ..Default::default() };
            let name = ["Blocked: ", wait.reason.word(), summed].concat();
            self.slice(track, &name, (start, ready), details, trace);
        }
        let has_waker = !wait.waker.is_none() && !wait.is_summed();
        let is_shown = ready == wait.ready && has_waker && scope.admits_thread(wait.waker);
        let terminating_flow_ids = is_shown.then(|| self.wake(wait, trace));
        if ready < end || is_shown {
            let details =
                TrackEvent { terminating_flow_ids, debug_annotations: stack, ..Default::default() };
            let name = if wait.is_summed() { "Runnable (summed)" } else { "Runnable" };
            self.slice(track, name, (ready, end), details, trace);
        }
    }

    /// Starts a flow at the waker.
    fn wake(&mut self, wait: &Wait, trace: &Trace) -> u64 {
        self.flows += 1;
        self.packets.describe(wait.waker, &trace.tables);
        let debug_annotations = self.packets.stack_argument(wait.waker_stack, &trace.tables);
        let details =
            TrackEvent { flow_ids: Some(self.flows), debug_annotations, ..Default::default() };
        let track = Track::States(Ids::of(wait.waker, &trace.tables));
        self.slice(track, "wake", (wait.ready, wait.ready), details, trace);
        self.flows
    }
}
