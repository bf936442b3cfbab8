//! When each row's present was.
//!
//! A log does not state its counter's rate, versions of PresentMon differ in the unit of one and
//! the same column, and a spreadsheet may round a counter to a few digits. The frame times beside
//! the time column show which is the case.

use rustc_hash::FxHashMap;
use stackloom_model::Nanos;

use crate::columns::{Layout, TimeColumn};
use crate::rows::{Row, Rows};

/// This many steps between rows are enough to tell the unit.
const STEPS: usize = 1000;
const USUAL_COUNTER_RATE: f64 = 1e7;
/// Times are held below this, so that they can be added and signed.
const LATEST: f64 = (1u64 << 61) as f64;

pub struct Timing {
    /// The time, block and row of each frame, in time order.
    pub order: Vec<(Nanos, u32, u32)>,
    /// The performance counter at time 0, and its rate.
    pub counter: Option<(u64, u64)>,
    pub note: Option<String>,
}

/// Each row with its place, and its swap chain's pid and address.
fn all_rows(blocks: &[Rows]) -> impl Iterator<Item = ((u32, u32), (u32, u64), &Row)> {
    (0..).zip(blocks).flat_map(|(block, rows)| {
        (0..).zip(&rows.rows).map(move |(index, row)| {
            let chain = &rows.chains[row.chain as usize];
            ((block, index), (chain.pid, chain.swapchain), row)
        })
    })
}

pub fn timing(blocks: &[Rows], layout: &Layout) -> Timing {
    let measured = layout.time.and_then(|column| measured_rate(blocks, column));
    let Some(column) = layout.time.filter(|_| measured != Some(0.0)) else {
        return Timing { order: by_frame_times(blocks), counter: None, note: None };
    };
    let is_near =
        |rate: &f64, share: f64| measured.is_some_and(|of| (of / rate - 1.0).abs() < share);
    let usual = [column.rate, 1.0, 1e3, 1e6].into_iter().find(|rate| is_near(rate, 0.01));
    let is_ticks = column.rate == USUAL_COUNTER_RATE;
    let rate = usual.or(measured.filter(|_| is_ticks)).unwrap_or(column.rate);
    let note = (layout.is_mangohud() && measured.is_some_and(|of| of > 1.5 * rate)).then(|| {
        "the log's rows are periodic samples, not every frame, so its counts, lows and stutters \
         mislead; log with log_interval=0"
            .into()
    });

    // A counter's log begins where its first frame does.
    let stamps = all_rows(blocks).map(|(_, _, row)| {
        row.stamp - if column.is_cpu_start { 0.0 } else { row.frame_time as f64 * rate / 1e9 }
    });
    let origin =
        if column.is_counter { stamps.fold(f64::INFINITY, f64::min).round().max(0.0) } else { 0.0 };
    let time =
        |row: &Row| ((row.stamp - origin) * (1e9 / rate) + row.until_call as f64 + 0.5).min(LATEST);
    let mut order = Vec::with_capacity(blocks.iter().map(|block| block.rows.len()).sum());
    order.extend(
        all_rows(blocks).map(|((block, index), _, row)| (time(row) as Nanos, block, index)),
    );
    order.sort_by_key(|row| row.0);

    let counter = match column.is_counter {
        true => is_ticks.then_some((origin as u64, rate.round() as u64)),
        false => counter_beside(blocks, rate),
    };
    Timing { order, counter, note }
}

/// The column's units a second, by the median step between the rows of a swap chain.
fn measured_rate(blocks: &[Rows], column: TimeColumn) -> Option<f64> {
    let mut rows: Vec<_> =
        all_rows(blocks).map(|(_, chain, row)| (chain, row)).take(STEPS).collect();
    // Sorted by something else, the first rows of a long log are no neighbours.
    let is_whole = rows.len() < STEPS;
    rows.sort_by(|a, b| {
        a.0.cmp(&b.0).then(if is_whole {
            a.1.stamp.total_cmp(&b.1.stamp)
        } else {
            std::cmp::Ordering::Equal
        })
    });
    // The row of a generated frame can repeat the times of the present that it came from.
    let is_repeat = |a: &Row, b: &Row| a.stamp == b.stamp && (a.is_generated || b.is_generated);
    let pairs = rows.windows(2).filter(|pair| pair[0].0 == pair[1].0);
    let steps = pairs.filter(|pair| !is_repeat(pair[0].1, pair[1].1)).map(|pair| {
        let frame_time = pair[usize::from(!column.is_cpu_start)].1.frame_time;
        (pair[1].1.stamp - pair[0].1.stamp) * 1e9 / frame_time as f64
    });
    let mut rates: Vec<_> = steps.filter(|rate| rate.is_finite()).collect();
    rates.sort_by(f64::total_cmp);
    let (low, middle) = (*rates.get(rates.len() / 4)?, rates[rates.len() / 2]);
    // Rows that were picked or shuffled agree on no rate.
    (low >= 0.0 && (middle == 0.0 || low > middle / 2.0)).then_some(middle)
}

/// Without a usable time column, each frame begins where its swap chain's last one ended.
fn by_frame_times(blocks: &[Rows]) -> Vec<(Nanos, u32, u32)> {
    let mut ends = FxHashMap::<_, Nanos>::default();
    let timed = all_rows(blocks).map(|((block, index), chain, row)| {
        let end = ends.entry(chain).or_default();
        *end = (*end + row.frame_time.max(0) as Nanos).min(LATEST as Nanos);
        (*end, block, index)
    });
    let mut order: Vec<_> = timed.collect();
    order.sort_by_key(|row| row.0);
    order
}

/// PresentMon 1.x writes the counter beside the seconds.
fn counter_beside(blocks: &[Rows], rate: f64) -> Option<(u64, u64)> {
    let [(first_time, first), (last_time, last)] = blocks.first()?.counters?;
    let measured = (last - first) * rate / (last_time - first_time);
    let is_usual = (measured / USUAL_COUNTER_RATE - 1.0).abs() < 0.001;
    let counter_rate = if is_usual { USUAL_COUNTER_RATE } else { measured.round() };
    let at_start = (first - first_time / rate * counter_rate).round();
    (counter_rate.is_finite() && counter_rate > 1e5 && at_start >= 0.0)
        .then_some((at_start as u64, counter_rate as u64))
}
