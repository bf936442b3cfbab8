//! Frame timing, by swap chain.
//!
//! A frame lasts from one present to the next of its swap chain. Presents are numbered from 1,
//! whatever the scope, and a frame has the number of the present that ends it.

mod change;
mod statistics;
#[cfg(test)]
mod tests;
mod thread_time;

use std::cmp::Reverse;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Batch, Fate, Kind, Nanos, PresentMode, Presented, Runtime, ThreadId, Trace};

pub use self::change::{ChainFigures, FramesChange};
pub use self::statistics::{LOW_DEFINITION, Pacing};
pub use self::thread_time::ThreadTime;
use self::thread_time::{Reading, ThreadTimes};
use crate::states::{Evidence, Tracked};
use crate::{Analysis, OrderedMap, Scope, thread_name};
use stackloom_model::Sequences;

/// So many of the longest frames are listed, and every stutter.
const LONGEST: usize = 25;
const PLOT_COLUMNS: usize = 72;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Frames {
    /// The one with the most frames first.
    pub swapchains: Vec<Swapchain>,
    pub low_definition: &'static str,
    /// How well the threads' waits are known.
    pub evidence: Evidence,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Swapchain {
    pub process: Arc<str>,
    pub pid: u32,
    /// In hex.
    pub swapchain: String,
    pub runtime: &'static str,
    /// How many presents took each way to the screen, where Windows says.
    pub present_modes: Vec<(&'static str, u64)>,
    /// The program's own.
    pub frames: u64,
    /// Those that a driver or a library says it made between the program's. Only `display` has them.
    pub generated: u64,
    /// Those of `frames` that came at once after another, as from a generator that does not say so.
    pub in_bursts: u64,
    #[serde(flatten)]
    pub pacing: Pacing,
    pub dropped: u64,
    /// With `dropped`, this falls short of `frames` by those whose fate is unknown.
    pub displayed: u64,
    /// The same as for presents, between the changes of the screen.
    pub display: Option<Pacing>,
    /// The mean and the greatest size of the difference between a frame's step and its display's.
    pub animation_error: Option<AnimationError>,
    pub mean_display_latency_ns: Option<Nanos>,
    /// From a key or the mouse to the display of the first frame that reflects it.
    pub input_latency: Option<Latency>,
    /// The same for clicks alone.
    pub click_latency: Option<Latency>,
    pub mean_gpu_busy_ns: Option<Nanos>,
    /// What the presenting thread did in a frame, on average.
    pub mean_thread_time: Option<ThreadTime>,
    /// The longest first.
    pub longest: Vec<Frame>,
    /// Every frame, if the trace says what its thread did.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub per_frame: Vec<Frame>,
    /// The longest frame in each of some equal stretches of time.
    #[serde(skip)]
    pub plot: Vec<Nanos>,
    /// What the plot spans, from the trace's start.
    #[serde(skip)]
    pub span: (Nanos, Nanos),
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct AnimationError {
    pub mean_ns: Nanos,
    pub max_ns: Nanos,
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct Latency {
    /// How many frames it was measured on.
    pub count: u64,
    pub mean_ns: Nanos,
    pub max_ns: Nanos,
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct Frame {
    pub frame: u64,
    /// When it began, from the trace's start.
    pub time_ns: Nanos,
    pub duration_ns: Nanos,
    pub stutter: bool,
    #[serde(flatten)]
    pub thread_time: Option<ThreadTime>,
}

/// Makes [`Frames`]. A frame counts, whole, if the present that ends it is within the scope.
#[derive(Clone, Debug, Default)]
pub struct FramesAnalysis {
    sequences: Sequences,
    /// By the sequences' numbers.
    tallies: Vec<Tally>,
    threads: Tracked<ThreadTimes>,
    has_thread_events: bool,
}

#[derive(Clone, Debug, Default)]
struct Tally {
    thread: ThreadId,
    address: u64,
    runtime: Runtime,
    modes: OrderedMap<PresentMode, u64>,
    presents: u64,
    generated: u64,
    dropped: u64,
    displayed: u64,
    /// Of each frame whose length is known, with its number and its end beside it.
    durations: Vec<Nanos>,
    ends: Vec<(u64, Nanos)>,
    /// By a frame's index: its thread's times at its start and at its end.
    readings: FxHashMap<usize, (Reading, Reading)>,
    last_reading: Option<Reading>,
    display_intervals: Vec<Nanos>,
    animation_error: Mean,
    display_latency: Mean,
    input_latency: Mean,
    click_latency: Mean,
    gpu_busy: Mean,
}

#[derive(Clone, Copy, Debug, Default)]
struct Mean {
    sum: u128,
    count: u64,
    max: Nanos,
}

impl Mean {
    fn add(&mut self, value: Option<i64>) {
        if let Some(size) = value.map(i64::unsigned_abs) {
            self.sum += u128::from(size);
            self.count += 1;
            self.max = self.max.max(size);
        }
    }

    fn get(&self) -> Option<Nanos> {
        self.sum.checked_div(self.count.into()).map(|mean| mean as Nanos)
    }

    fn as_latency(&self) -> Option<Latency> {
        Some(Latency { count: self.count, mean_ns: self.get()?, max_ns: self.max })
    }
}

impl Analysis for FramesAnalysis {
    type Output = Frames;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        let tells_of_threads = |kind| {
            matches!(
                kind,
                Kind::Sample { .. }
                    | Kind::WaitSample { .. }
                    | Kind::Switch { .. }
                    | Kind::BriefWaits { .. }
            )
        };
        self.has_thread_events |=
            !self.has_thread_events && batch.events.iter().any(|of| tells_of_threads(of.kind));
        for event in &batch.events {
            let Some(presented) = self.sequences.step(&trace.tables, batch, event) else {
                continue;
            };
            if presented.sequence == self.tallies.len() {
                self.tallies.push(Tally { address: presented.swapchain, ..Tally::default() });
            }
            let tally = &mut self.tallies[presented.sequence];
            let tid = trace.tables[event.thread].tid;
            let reading =
                self.has_thread_events.then(|| self.threads.follower.read_at(tid, event.time));
            let readings = std::mem::replace(&mut tally.last_reading, reading).zip(reading);
            if scope.admits(event) {
                tally.thread = event.thread;
                tally.add(&presented, event.time, readings);
            }
        }
        // Most traces have no frames, and need not pay for following their threads.
        if self.has_thread_events && !self.tallies.is_empty() {
            self.threads.feed(trace, batch, scope);
        }
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Frames {
        let threads = self.threads.finish(trace, scope);
        let tallies = self.tallies.into_iter().filter(|tally| tally.presents > 0);
        let mut swapchains: Vec<_> = tallies.map(|tally| tally.finish(trace, &threads)).collect();
        swapchains.sort_by_key(|chain| Reverse(chain.frames));
        Frames { swapchains, low_definition: LOW_DEFINITION, evidence: threads.evidence }
    }
}

impl Tally {
    fn add(&mut self, presented: &Presented, time: Nanos, readings: Option<(Reading, Reading)>) {
        let present = &presented.present;
        self.display_intervals
            .extend(present.since_previous_display.map(|time| time.max(0) as Nanos));
        let until_seen = |since: Option<i64>| since?.checked_add(present.until_displayed?);
        self.input_latency.add(until_seen(present.since_input));
        self.click_latency.add(until_seen(present.since_click));
        if !presented.is_programs() {
            self.generated += 1;
            return;
        }
        self.presents += 1;
        self.runtime = present.runtime;
        self.dropped += u64::from(present.fate == Fate::Dropped);
        self.displayed += u64::from(present.fate == Fate::Displayed);
        if present.mode != PresentMode::Other {
            *self.modes.entry(present.mode).or_default() += 1;
        }
        self.animation_error.add(present.animation_error);
        self.display_latency.add(present.until_displayed);
        self.gpu_busy.add(present.gpu_busy);
        if let Some(duration) = presented.frame_time {
            self.readings.extend(readings.map(|readings| (self.durations.len(), readings)));
            self.durations.push(duration);
            self.ends.push((presented.number, time));
        }
    }

    fn finish(mut self, trace: &Trace, threads: &ThreadTimes) -> Swapchain {
        let (pacing, stutters) = Pacing::of(&self.durations);
        let frame = |index: usize| {
            let ((frame, end), duration_ns) = (self.ends[index], self.durations[index]);
            Frame {
                frame,
                time_ns: trace.since_start(end.saturating_sub(duration_ns)),
                duration_ns,
                stutter: stutters.binary_search(&index).is_ok(),
                thread_time: self
                    .readings
                    .get(&index)
                    .and_then(|&(start, end)| threads.between(start, end)),
            }
        };
        let all = 0..self.durations.len();
        let mut longest = statistics::longest(&self.durations, LONGEST);
        longest.extend(&stutters);
        longest.sort_by_key(|&index| (Reverse(self.durations[index]), index));
        longest.dedup();
        let mut per_frame: Vec<_> =
            all.clone().filter(|_| !self.readings.is_empty()).map(frame).collect();
        let mean_thread_time =
            ThreadTime::mean(per_frame.iter().filter_map(|frame| frame.thread_time));
        per_frame.retain(|_| mean_thread_time.is_some());

        let start = all.clone().next().map_or(0, |first| frame(first).time_ns);
        let end = self.ends.last().map_or(0, |last| trace.since_start(last.1)).max(start);
        let mut plot = vec![0; PLOT_COLUMNS];
        let scale = PLOT_COLUMNS as f64 / (end - start + 1) as f64;
        let column = |time: Nanos| {
            ((time.saturating_sub(start) as f64 * scale) as usize).min(PLOT_COLUMNS - 1)
        };
        for (&(_, ended), &duration) in self.ends.iter().zip(&self.durations) {
            let ended = trace.since_start(ended);
            let columns = column(ended.saturating_sub(duration))..=column(ended);
            plot[columns].iter_mut().for_each(|longest| *longest = duration.max(*longest));
        }

        self.modes.sort_by(|_, a, _, b| b.cmp(a));
        let (name, error) = (thread_name(&trace.tables, self.thread), self.animation_error);
        Swapchain {
            process: name.process,
            pid: name.pid,
            swapchain: format!("{:#x}", self.address),
            runtime: self.runtime.name(),
            present_modes: self.modes.iter().map(|(mode, &count)| (mode.name(), count)).collect(),
            frames: self.presents,
            generated: self.generated,
            in_bursts: statistics::count_in_bursts(&self.durations),
            pacing,
            dropped: self.dropped,
            displayed: self.displayed,
            display: (!self.display_intervals.is_empty())
                .then(|| Pacing::of(&self.display_intervals).0),
            animation_error: error
                .get()
                .map(|mean_ns| AnimationError { mean_ns, max_ns: error.max }),
            mean_display_latency_ns: self.display_latency.get(),
            input_latency: self.input_latency.as_latency(),
            click_latency: self.click_latency.as_latency(),
            mean_gpu_busy_ns: self.gpu_busy.get(),
            mean_thread_time,
            longest: longest.into_iter().map(frame).collect(),
            per_frame,
            plot,
            span: (start, end),
        }
    }
}
