//! The figures that a run of frame times is judged by.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::Nanos;

/// Tools mean at least four different things by a "low", so a report names its own.
pub const LOW_DEFINITION: &str = "the frame rate over the longest 1% (or 0.1%) of the frames";
/// A frame stutters if it takes this many times as long as those before it, as in CapFrameX.
const STUTTER_FACTOR: f64 = 2.5;
/// A frame generator presents up to this many frames for each of the program's, often in a burst.
const LONGEST_BURST: usize = 6;
/// Within a burst, presents are at most this far apart, and this many times closer than bursts are.
const BURST_GAP: Nanos = 3_000_000;
const BURST_CLOSENESS: Nanos = 4;
/// A whole number of bursts, whether they have 2, 3, 4 or 6 presents.
const WHOLE_BURSTS: usize = 12;

/// All are 0 where there is no frame time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Pacing {
    /// Frames divided by their time.
    pub fps: f64,
    pub mean_ns: Nanos,
    pub p50_ns: Nanos,
    pub p95_ns: Nanos,
    pub p99_ns: Nanos,
    pub max_ns: Nanos,
    pub low_1_percent_fps: f64,
    pub low_01_percent_fps: f64,
    pub stutters: u64,
    pub stutter_ns: Nanos,
    pub total_ns: Nanos,
}

fn total(times: &[Nanos]) -> Nanos {
    times.iter().copied().fold(0, Nanos::saturating_add)
}

fn rate(times: &[Nanos]) -> f64 {
    match total(times) {
        0 => 0.0,
        total => 1e9 * times.len() as f64 / total as f64,
    }
}

impl Pacing {
    /// Also gives the indexes of the stutters.
    pub fn of(times: &[Nanos]) -> (Self, Vec<usize>) {
        let count = times.len();
        if count == 0 {
            return Default::default();
        }
        // Each step orders only what lies above the last: the shortest come first.
        let (mut sorted, mut settled) = (times.to_vec(), 0);
        let mut at_rank = |index: usize| {
            let value = *sorted[settled..].select_nth_unstable(index - settled).1;
            settled = index;
            value
        };
        let [p50_ns, p95_ns] = [50, 95].map(|percent| at_rank((count * percent).div_ceil(100) - 1));
        sorted[settled..].sort_unstable();
        let longest = |one_in: usize| &sorted[count - count.div_ceil(one_in)..];
        let total_ns = total(times);
        let mean_ns = total_ns / count as u64;
        let stutters = stutters(times);
        let pacing = Self {
            fps: rate(times),
            mean_ns,
            p50_ns,
            p95_ns,
            p99_ns: sorted[(count * 99).div_ceil(100) - 1],
            max_ns: sorted[count - 1],
            low_1_percent_fps: rate(longest(100)),
            low_01_percent_fps: rate(longest(1000)),
            stutters: stutters.len() as u64,
            stutter_ns: stutters.iter().map(|&index| times[index]).fold(0, Nanos::saturating_add),
            total_ns,
        };
        (pacing, stutters)
    }
}

/// Whether a present came at once after the one before, with much longer frames on both sides.
/// The neighbours of a lone hitch have a long frame on one side only. The longest is in no burst.
fn is_in_burst(times: &[Nanos], index: usize) -> bool {
    let reach = LONGEST_BURST - 1;
    let has_long = |side: &[Nanos]| side.iter().any(|&time| time / BURST_CLOSENESS > times[index]);
    let before = &times[index.saturating_sub(reach)..index];
    let after = &times[index + 1..times.len().min(index + 1 + reach)];
    times[index] <= BURST_GAP && has_long(before) && has_long(after)
}

/// Short frames turn up by chance too, so this gives 0 unless a good part of all are in bursts.
pub fn count_in_bursts(times: &[Nanos]) -> u64 {
    let count = (0..times.len()).filter(|&index| is_in_burst(times, index)).count();
    if count >= WHOLE_BURSTS.max(times.len() / 10) { count as u64 } else { 0 }
}

/// The median of the means of short runs, which neither hitches nor uneven pairs mislead.
fn usual_time(times: &[Nanos]) -> Nanos {
    let run = if times.len() >= 3 * WHOLE_BURSTS { WHOLE_BURSTS } else { 1 };
    let mut means: Vec<_> = times.chunks_exact(run).map(|it| total(it) / run as u64).collect();
    let middle = (means.len() - 1) / 2;
    *means.select_nth_unstable(middle).1
}

/// The average is over the frames before; the usual time stands in for those before the first. A
/// stutter enters it only up to the threshold, so that one long hitch does not hide the next. A
/// burst counts as one frame.
fn stutters(times: &[Nanos]) -> Vec<usize> {
    let counted: Vec<_> = (0..times.len()).filter(|&index| !is_in_burst(times, index)).collect();
    let times: Vec<_> = counted.iter().map(|&index| times[index]).collect();
    let mean_ms = total(&times) as f64 / times.len() as f64 / 1e6;
    let length = ((10.0 * mean_ms.sqrt()) as usize).clamp(10, 1000);
    let mut window = VecDeque::from(vec![usual_time(&times).max(1) as f64; length]);
    let mut sum: f64 = window.iter().sum();
    let mut stutters = Vec::new();
    for (index, time) in counted.into_iter().zip(times) {
        let time = time.max(1) as f64;
        let threshold = STUTTER_FACTOR * sum / length as f64;
        window.push_back(time.min(threshold));
        sum += time.min(threshold) - window.pop_front().unwrap_or(0.0);
        if time > threshold {
            stutters.push(index);
        }
    }
    stutters
}

/// The indexes of the longest, in no order.
pub fn longest(times: &[Nanos], count: usize) -> Vec<usize> {
    let mut kept = BinaryHeap::new();
    for (index, &time) in times.iter().enumerate() {
        if kept.len() < count {
            kept.push((Reverse(time), index));
        } else if let Some(mut shortest) = kept.peek_mut().filter(|shortest| shortest.0.0 < time) {
            *shortest = (Reverse(time), index);
        }
    }
    kept.into_iter().map(|entry| entry.1).collect()
}
