//! The figures that a run of frame times is judged by.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use serde::Serialize;
use stackloom_model::Nanos;

/// Tools mean at least four different things by a "low", so a report names its own.
pub const LOW_DEFINITION: &str = "the frame rate over the longest 1% (or 0.1%) of the frames";
/// A frame stutters if it takes this many times as long as those before it, as in CapFrameX.
const STUTTER_FACTOR: f64 = 2.5;

/// All are 0 where there is no frame time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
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
        let stutters = stutters(times, mean_ns, p50_ns);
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

/// The average is over the frames before; the median stands in for those before the first. A
/// stutter enters it only up to the threshold, so that one long hitch does not hide the next.
fn stutters(times: &[Nanos], mean: Nanos, median: Nanos) -> Vec<usize> {
    let length = ((10.0 * (mean as f64 / 1e6).sqrt()) as usize).clamp(10, 1000);
    let mut window = VecDeque::from(vec![median.max(1) as f64; length]);
    let (mut sum, share) = (window.iter().sum::<f64>(), STUTTER_FACTOR / length as f64);
    let is_stutter = |&index: &usize| {
        let (time, threshold) = (times[index].max(1) as f64, share * sum);
        window.push_back(time.min(threshold));
        sum += time.min(threshold) - window.pop_front().unwrap_or(0.0);
        time > threshold
    };
    (0..times.len()).filter(is_stutter).collect()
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
