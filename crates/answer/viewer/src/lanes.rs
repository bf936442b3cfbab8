//! A lane is a row of spans in time order. However many it has, drawing it reads only a few for
//! each column of pixels.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use stackloom_analysis::LongList;
use stackloom_analysis::states::{Interval, Wait};
use stackloom_analysis::why::{CpuSample, Span, ThreadLog};
use stackloom_model::{FunctionKind, Nanos, WaitReason};

use crate::sums::{Cover, CoverSums, LogSums};
use crate::tree::Tree;

/// In the order in which a track shows them.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum LaneKind {
    Memory,
    Frames,
    Marks,
    /// Calls to other servers.
    Outbound,
    States,
    Gil,
    Samples,
    Calls,
}

/// Marks, outbound calls and calls have a lane for each level.
pub type LaneName = (LaneKind, usize);

pub const RUNNING: u8 = 0;
pub const RUNNABLE: u8 = 1;
const GIL_WAIT: u8 = 2;
const BLOCKED: u8 = 3;

pub fn class_of(kind: FunctionKind) -> u8 {
    match kind {
        FunctionKind::Python => 0,
        FunctionKind::Native => 1,
        FunctionKind::Kernel => 2,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Piece {
    pub start: Nanos,
    pub end: Nanos,
    /// The page has a colour for each.
    pub class: u8,
    /// A mark's name, a call's frame, a sample's stack, a wait's place in its log, or the number
    /// of an outbound call's site.
    pub value: u32,
}

impl Piece {
    fn len(&self) -> Nanos {
        self.end - self.start
    }

    #[inline]
    fn add_to(&self, cover: &mut Cover, until: Nanos) {
        let total = &mut cover[usize::from(self.class)];
        *total = total.wrapping_add(self.end.min(until).saturating_sub(self.start));
    }
}

pub trait Lane {
    /// The first piece that ends after `time`.
    fn after(&self, time: Nanos) -> Option<Piece>;

    /// The time that each class takes up before `time`.
    fn cover(&self, time: Nanos) -> Cover;
}

/// `items` are in the order of their ends, and each is one or more pieces.
fn cover_of<T, const N: usize>(
    items: &[T],
    sums: &CoverSums,
    time: Nanos,
    pieces: impl Fn(&T) -> [Piece; N],
) -> Cover {
    let add = |cover: &mut Cover, item: &T, until| {
        pieces(item).iter().for_each(|piece| piece.add_to(cover, until))
    };
    let (whole, rest) =
        items.split_at(items.partition_point(|item| pieces(item)[N - 1].end <= time));
    let mut cover = sums.of(whole, |cover, item| add(cover, item, Nanos::MAX));
    rest.first().into_iter().for_each(|item| add(&mut cover, item, time));
    cover
}

#[derive(Default)]
pub struct Pieces {
    pieces: LongList<Piece>,
    sums: CoverSums,
}

impl Pieces {
    /// An instant gets one nanosecond. Returns the span as it is kept.
    #[inline]
    pub fn push(&mut self, piece: Piece) -> Span {
        let start = piece.start.max(self.end());
        let end = piece.end.max(start.saturating_add(1));
        self.pieces.push(Piece { start, end, ..piece });
        (start, end)
    }

    /// Lengthens the last piece if the new one follows it, but for a timer's jitter.
    #[inline]
    pub fn join(&mut self, start: Nanos, end: Nanos) {
        match self.pieces.last_mut() {
            Some(last) if start.saturating_sub(last.end) <= ((end - start) / 4).min(250_000) => {
                last.end = last.end.max(end);
            }
            _ => _ = self.push(Piece { start, end, class: 0, value: 0 }),
        }
    }

    /// Gives the pieces at these indexes class 1, and all others class 0.
    pub fn highlight(&mut self, indexes: impl Iterator<Item = usize>) {
        self.pieces.iter_mut().for_each(|piece| piece.class = 0);
        indexes.for_each(|index| self.pieces[index].class = 1);
        self.sums = CoverSums::default();
    }

    pub fn forget(&mut self, until: Nanos) {
        self.pieces.retain(|piece| piece.end >= until);
        self.sums = CoverSums::default();
    }

    pub fn end(&self) -> Nanos {
        self.pieces.last().map_or(0, |last| last.end)
    }

    pub fn len(&self) -> usize {
        self.pieces.len()
    }
}

impl Lane for &Pieces {
    fn after(&self, time: Nanos) -> Option<Piece> {
        self.pieces.get(self.pieces.partition_point(|piece| piece.end <= time)).copied()
    }

    fn cover(&self, time: Nanos) -> Cover {
        // The last piece may still grow, so it stays out of the sums.
        let Some((last, earlier)) = self.pieces.split_last() else { return Cover::default() };
        let mut cover = cover_of(earlier, &self.sums, time, |&piece| [piece]);
        last.add_to(&mut cover, time);
        cover
    }
}

pub struct Samples<'a> {
    pub samples: &'a [CpuSample],
    pub sums: &'a CoverSums,
    pub tree: &'a Tree,
}

impl Samples<'_> {
    fn piece(&self, &CpuSample { time, weight, stack }: &CpuSample) -> Piece {
        let (start, class) =
            (time.saturating_sub(weight.into()), class_of(self.tree.kind_of(stack)));
        Piece { start, end: time, class, value: stack.0 }
    }
}

impl Lane for Samples<'_> {
    fn after(&self, time: Nanos) -> Option<Piece> {
        let index = self.samples.partition_point(|sample| sample.time <= time);
        let piece = self.piece(self.samples.get(index)?);
        let previous = index.checked_sub(1).map_or(0, |previous| self.samples[previous].time);
        Some(Piece { start: piece.start.max(previous), ..piece })
    }

    fn cover(&self, time: Nanos) -> Cover {
        cover_of(self.samples, self.sums, time, |sample| [self.piece(sample)])
    }
}

/// A thread ran whenever its state is known and it did not wait.
pub struct States<'a> {
    pub log: &'a ThreadLog,
    pub sums: &'a LogSums,
    /// These follow the log.
    pub unfinished: &'a [Interval],
}

#[inline]
fn wait_pieces(wait: &Wait, index: usize) -> [Piece; 2] {
    let class = if wait.reason == WaitReason::Gil { GIL_WAIT } else { BLOCKED };
    let piece = |start, end, class| Piece { start, end, class, value: index as u32 };
    [piece(wait.start, wait.ready, class), piece(wait.ready, wait.end, RUNNABLE)]
}

fn running((start, end): Span) -> Piece {
    Piece { start, end, class: RUNNING, value: 0 }
}

impl<'a> States<'a> {
    pub fn wait(&self, piece: Piece) -> Option<&'a Wait> {
        let index = (piece.class != RUNNING).then_some(piece.value as usize)?;
        self.log.waits.get(index).or_else(|| {
            match self.unfinished.get(index - self.log.waits.len())? {
                Interval::Waiting(wait) => Some(wait),
                Interval::Running(_) => None,
            }
        })
    }

    fn unfinished_pieces(&self) -> impl Iterator<Item = Piece> {
        let numbered = self.unfinished.iter().zip(self.log.waits.len()..);
        numbered.flat_map(|(interval, index)| match interval {
            Interval::Waiting(wait) => wait_pieces(wait, index),
            Interval::Running(run) => [running((run.start, run.end)), running((0, 0))],
        })
    }
}

impl Lane for States<'_> {
    fn after(&self, time: Nanos) -> Option<Piece> {
        let is_next = |piece: &Piece| piece.end > time && piece.len() > 0;
        let ThreadLog { known, waits, .. } = self.log;
        let Some(&(start, end)) = known.get(known.partition_point(|span| span.1 <= time)) else {
            return self.unfinished_pieces().find(is_next);
        };
        let index = waits.partition_point(|wait| wait.end <= time);
        match waits.get(index) {
            Some(wait) if wait.start <= time.max(start) => {
                wait_pieces(wait, index).into_iter().find(is_next)
            }
            next => {
                let previous = index.checked_sub(1).map_or(0, |previous| waits[previous].end);
                Some(running((start.max(previous), next.map_or(end, |wait| wait.start.min(end)))))
            }
        }
    }

    fn cover(&self, time: Nanos) -> Cover {
        let mut cover =
            cover_of(&self.log.waits, &self.sums.waits, time, |wait| wait_pieces(wait, 0));
        // The last known span may still grow, so it stays out of the sums.
        if let Some((&last, earlier)) = self.log.known.split_last() {
            let mut known = cover_of(earlier, &self.sums.known, time, |&span| [running(span)]);
            running(last).add_to(&mut known, time);
            cover[0] = cover.iter().fold(known[0], |rest, &waited| rest.wrapping_sub(waited));
        }
        self.unfinished_pieces().for_each(|piece| piece.add_to(&mut cover, time));
        cover
    }
}

#[derive(Debug, PartialEq)]
pub enum Run {
    One(Piece),
    /// Several pieces that are each narrower than a column.
    Many(Span, Cover),
}

/// What to draw of `from..to` in columns that are `column` long.
pub fn runs(lane: &dyn Lane, (from, to): Span, column: Nanos) -> Vec<Run> {
    let (mut runs, mut time, mut next) = (Vec::new(), from, lane.after(from));
    let is_wide = |piece: &Piece| piece.len() >= column;
    while let Some(piece) = next.filter(|piece| piece.start < to) {
        let start = piece.start.max(time);
        // Columns lie on one grid, so that panning does not make them flicker.
        let mut end = (start - start % column).saturating_add(column);
        next = lane.after(piece.end);
        if is_wide(&piece) || next.is_none_or(|next| is_wide(&next) || next.start >= end) {
            runs.push(Run::One(piece));
            time = piece.end;
            continue;
        }
        next = lane.after(end);
        if let Some(wide) = next.filter(is_wide) {
            end = wide.start.clamp(start, end);
        }
        let (before, after) = (lane.cover(start), lane.cover(end));
        runs.push(Run::Many(
            (start, end),
            std::array::from_fn(|class| after[class].wrapping_sub(before[class])),
        ));
        time = end;
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wide_wait_stands_out_from_a_million_short_ones() {
        let wait = |start, end| Wait { start, ready: end - 2, end, ..Wait::default() };
        let short = (0..1_000_000).map(|turn| wait(turn * 10 + 5, turn * 10 + 10));
        let waits = short.chain([wait(10_000_000, 20_000_000)]).collect();
        let log = ThreadLog { known: [(0, 20_000_000)][..].into(), waits, ..ThreadLog::default() };
        let states = States { log: &log, sums: &LogSums::default(), unfinished: &[] };

        let runs = runs(&states, (0, 20_000_000), 100_000);
        assert_eq!(runs.len(), 102);
        assert_eq!(runs[7], Run::Many((700_000, 800_000), [50_000, 20_000, 0, 30_000]));
        let long = Piece { start: 10_000_000, end: 19_999_998, class: BLOCKED, value: 1_000_000 };
        assert_eq!(runs[100], Run::One(long));
        assert_eq!(states.after(11), Some(running((10, 15))));
    }
}
