//! Which line of own code is which, after an edit has moved them.
//!
//! A trace holds no source text. So the lines of each function are aligned in their order, as a
//! text diff would do it, and two lines are alike if they spend their time in the same calls.

use rustc_hash::FxHashMap;
use stackloom_model::FrameId;

use super::Side;
use crate::OrderedMap;
use crate::call_tree::Group;

/// Longer functions are matched by their lines' distances from their first.
const MOST_PAIRS: usize = 1 << 18;
/// What it counts for that two lines lie equally far from their function's first, or that they
/// spend most in the same call. Either is enough for a match.
const HINT: f64 = 0.3;

/// A function's group, and a line's number on one side.
pub(super) type LineKey = (Group, u32);

#[derive(Default)]
struct Line {
    offset: i64,
    /// Time by what it called; `None` is its own work.
    callees: FxHashMap<Option<Group>, f64>,
}

impl Line {
    fn likeness(&self, other: &Self) -> f64 {
        let total = |line: &Self| line.callees.values().sum::<f64>();
        let shared = self.callees.iter();
        let shared =
            shared.filter_map(|(callee, time)| Some(time.min(*other.callees.get(callee)?)));
        let heaviest = |line: &Self| {
            let heaviest = line.callees.iter().max_by(|a, b| a.1.total_cmp(b.1));
            heaviest.map(|(&callee, _)| callee)
        };
        let hints = [self.offset == other.offset, heaviest(self) == heaviest(other)];
        shared.sum::<f64>() / total(self).max(total(other)).max(1.0)
            + HINT * hints.iter().filter(|&&hint| hint).count() as f64
    }
}

/// The own lines of one side's runs, by function and then by number.
#[derive(Default)]
pub(super) struct Lines(OrderedMap<Group, std::collections::BTreeMap<u32, Line>>);

impl Lines {
    pub fn add(&mut self, run: Side, group_of: impl Fn(FrameId) -> Group) {
        let (tables, paths) = (&run.trace.tables, &run.profile.paths);
        let mut totals = vec![0.0; paths.count()];
        let mut own = vec![0.0; paths.count()];
        for (path, cost) in run.profile.costs_by_asker() {
            own[path.index()] += cost.amount as f64;
        }
        let mut add = |frame: FrameId, callee, time: f64| {
            let function = tables.function_of(frame);
            if function.is_own() && time > 0.0 {
                let number = tables[frame].line;
                let line = self.0.entry(group_of(frame)).or_default().entry(number).or_default();
                line.offset = i64::from(number) - i64::from(function.first_line);
                *line.callees.entry(callee).or_default() += time;
            }
        };
        for path in (1..paths.count() as u32).rev().map(crate::PathId) {
            let (frame, caller) = (paths.leaf(path), paths.caller(path));
            let total = totals[path.index()] + own[path.index()];
            totals[caller.index()] += total;
            add(frame, None, own[path.index()]);
            add(paths.leaf(caller), Some(group_of(frame)), total);
        }
    }

    /// For each line that is still there in `after`: its number there.
    pub fn successors(&self, after: &Self) -> FxHashMap<LineKey, u32> {
        let mut successors = FxHashMap::default();
        for (group, before) in &self.0 {
            let Some(after) = after.0.get(group) else { continue };
            let (before, after) = (Vec::from_iter(before), Vec::from_iter(after));
            let lines = |side: &[(&u32, &'_ Line)]| side.iter().map(|line| line.1.offset).collect();
            let pairs = match before.len() * after.len() {
                ..=MOST_PAIRS => {
                    align(before.len(), after.len(), |a, b| before[a].1.likeness(after[b].1))
                }
                _ => same_offsets(lines(&before), lines(&after)),
            };
            successors
                .extend(pairs.into_iter().map(|(a, b)| ((*group, *before[a].0), *after[b].0)));
        }
        successors
    }
}

fn same_offsets(before: Vec<i64>, after: Vec<i64>) -> Vec<(usize, usize)> {
    let found = before.iter().map(|offset| after.binary_search(offset).ok());
    found.enumerate().filter_map(|(a, b)| Some((a, b?))).collect()
}

/// The pairs, in order on both sides, whose likeness adds up to most.
fn align(
    before: usize,
    after: usize,
    likeness: impl Fn(usize, usize) -> f64,
) -> Vec<(usize, usize)> {
    // `best[a][b]` is the most that the lines from `a` and from `b` on can give.
    let mut best = vec![vec![0.0f64; after + 1]; before + 1];
    for a in (0..before).rev() {
        for b in (0..after).rev() {
            let likeness = likeness(a, b);
            let paired = if likeness >= HINT { likeness + best[a + 1][b + 1] } else { 0.0 };
            best[a][b] = paired.max(best[a + 1][b]).max(best[a][b + 1]);
        }
    }
    let (mut a, mut b, mut pairs) = (0, 0, Vec::new());
    while a < before && b < after {
        if best[a][b] == best[a + 1][b] {
            a += 1;
        } else if best[a][b] == best[a][b + 1] {
            b += 1;
        } else {
            pairs.push((a, b));
            (a, b) = (a + 1, b + 1);
        }
    }
    pairs
}
