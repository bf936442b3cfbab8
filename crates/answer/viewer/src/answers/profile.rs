//! The flame graph and the function table of a selection.

use std::cmp::Reverse;
use std::sync::Arc;

use indexmap::IndexSet;
use serde::Serialize;
use stackloom_analysis::states::{Interval, Wait};
use stackloom_analysis::why::{CpuSample, Span};
use stackloom_analysis::{PathId, Weight};
use stackloom_model::{FunctionId, StackId};

use super::{Named, Selected};
use crate::index::{Index, Track, TrackId};
use crate::tree::{ROOT, Tree};

#[derive(Serialize)]
pub struct Profile<'a> {
    total: u64,
    unit: &'static str,
    functions: Vec<FunctionCost<'a>>,
    /// The depth, the place among the functions, and the total; each before its children.
    boxes: Vec<(usize, usize, u64)>,
}

#[derive(Serialize)]
pub(super) struct FunctionCost<'a> {
    #[serde(flatten)]
    named: Named<'a>,
    own: u64,
    total: u64,
}

/// The costs of a selection. Each `own` leaves callees out.
pub(crate) struct Costs {
    pub(super) own_by_path: Vec<u64>,
    own_by_node: Vec<u64>,
    pub(super) total_by_node: Vec<u64>,
    /// By function: its own, and its total, in which a recursive stack counts once.
    pub(super) by_function: Vec<(u64, u64)>,
}

/// A selection, the index's revision, and their costs.
pub(crate) type KeptCosts = ((Selected, u64), Arc<Costs>);

impl Costs {
    /// The most by their own cost, and the most by their totals.
    pub fn heaviest_functions(&self, most: usize) -> IndexSet<FunctionId> {
        let cost = |id: &FunctionId| self.by_function[id.index()];
        let all = (0..self.by_function.len() as u32).map(FunctionId);
        let mut used: Vec<_> = all.filter(|id| cost(id).1 > 0).collect();
        used.sort_unstable_by_key(|id| Reverse(cost(id).1));
        let mut heaviest: IndexSet<_> = used.iter().copied().take(most).collect();
        used.sort_unstable_by_key(|id| Reverse(cost(id)));
        heaviest.extend(used.into_iter().take(most));
        heaviest
    }
}

#[inline]
pub(super) fn add(total: &mut u64, more: u64) {
    *total = total.saturating_add(more);
}

impl Index {
    /// The page asks several things of one selection in a row, so the last one's costs are kept.
    pub(crate) fn costs(&self, selected: &Selected) -> Arc<Costs> {
        let (mut last, key) = (self.last_costs.borrow_mut(), (selected.clone(), self.revision));
        last.take_if(|last| last.0 != key);
        last.get_or_insert_with(|| (key, Arc::new(self.add_up(selected)))).1.clone()
    }

    fn add_up(&self, selected: &Selected) -> Costs {
        let tree = &self.tree;
        let range =
            selected.range.map_or((self.forgotten_until, u64::MAX), |range| self.on_clock(range));
        let mut own_by_path = vec![0; tree.paths.count()];
        for (&id, track) in &self.tracks.all {
            if selected.tracks.is_empty() || selected.tracks.contains(&id) {
                let charge =
                    |(stack, cost)| add(&mut own_by_path[tree.path_of(stack).index()], cost);
                self.charge(id, track, range, selected.weight, charge);
            }
        }
        let mut own_by_node = vec![0; tree.len()];
        for (path, &cost) in (0..).map(PathId).zip(&own_by_path).filter(|(_, cost)| **cost > 0) {
            add(&mut own_by_node[tree.node_of(path)], cost);
        }
        let mut total_by_node = own_by_node.clone();
        let mut by_function = vec![(0, 0); self.trace.tables.functions.len()];
        for node in (1..tree.len()).rev() {
            let total @ 1.. = total_by_node[node] else { continue };
            add(&mut total_by_node[tree.caller(node)], total);
            let function = &mut by_function[tree.function(node).index()];
            add(&mut function.0, own_by_node[node]);
            if tree.recursions(node).next().is_none() {
                add(&mut function.1, total);
            }
        }
        Costs { own_by_path, own_by_node, total_by_node, by_function }
    }

    fn charge(
        &self,
        id: TrackId,
        track: &Track,
        (from, to): Span,
        weight: Weight,
        mut charge: impl FnMut((StackId, u64)),
    ) {
        let Some(states) = self.states(id) else { return };
        let (log, scope) = (states.log, &self.scope);
        if weight != Weight::OffCpu {
            let [first, last] =
                [from, to].map(|time| log.samples.partition_point(|sample| sample.time <= time));
            let cost = |sample: &CpuSample| {
                (
                    sample.stack,
                    if scope.contains(log.thread, sample.time) { sample.weight.into() } else { 0 },
                )
            };
            track.sums.sample_stacks.charge(&log.samples, first..last, cost, &mut charge);
        }
        if weight != Weight::Cpu {
            let cost = |wait: &Wait, from: u64, to: u64| {
                (wait.stack, scope.overlap(wait.thread, wait.start.max(from), wait.end.min(to)))
            };
            let first = log.waits.partition_point(|wait| wait.start < from);
            let last = log.waits.partition_point(|wait| wait.end <= to).max(first);
            track.sums.wait_stacks.charge(
                &log.waits,
                first..last,
                |wait| cost(wait, 0, u64::MAX),
                &mut charge,
            );
            let unfinished = states.unfinished.iter().filter_map(|interval| match interval {
                Interval::Waiting(wait) => Some(wait),
                Interval::Running(_) => None,
            });
            let cut =
                log.waits[..first].last().into_iter().chain(log.waits.get(last)).chain(unfinished);
            cut.for_each(|wait| charge(cost(wait, from, to)));
        }
    }

    pub(super) fn unit(&self, selected: &Selected) -> &'static str {
        if self.is_timed || selected.weight != Weight::Cpu { "ns" } else { "samples" }
    }

    pub(super) fn function_cost(
        &self,
        id: FunctionId,
        (own, total): (u64, u64),
    ) -> FunctionCost<'_> {
        FunctionCost { named: self.named(id, self.trace.tables[id].first_line), own, total }
    }

    pub(super) fn profile(
        &self,
        selected: &Selected,
        inverted: bool,
        detail: usize,
    ) -> Profile<'_> {
        let costs = self.costs(selected);
        let boxes = if inverted { from_leaves } else { from_roots }(&self.tree, &costs, detail);
        let mut functions = costs.heaviest_functions(detail / 8);
        let boxes =
            boxes.into_iter().map(|(depth, id, total)| (depth, functions.insert_full(id).0, total));
        Profile {
            total: costs.total_by_node[ROOT],
            unit: self.unit(selected),
            boxes: boxes.collect(),
            functions: Vec::from_iter(
                functions
                    .into_iter()
                    .map(|id| self.function_cost(id, costs.by_function[id.index()])),
            ),
        }
    }
}

/// The widest `most` nodes. A caller is as wide as its callees and comes first, so none lacks it.
fn from_roots(tree: &Tree, costs: &Costs, most: usize) -> Vec<(usize, FunctionId, u64)> {
    let totals = &costs.total_by_node;
    let mut kept: Vec<_> = (1..tree.len()).filter(|&node| totals[node] > 0).collect();
    if kept.len() > most {
        kept.select_nth_unstable_by_key(most, |&node| (Reverse(totals[node]), node));
        kept.truncate(most);
    }
    kept.sort_unstable_by_key(|&node| (tree.caller(node), totals[node], node));
    let (mut boxes, mut ahead) = (Vec::new(), vec![(0, ROOT)]);
    while let Some((depth, node)) = ahead.pop() {
        if node != ROOT {
            boxes.push((depth - 1, tree.function(node), totals[node]));
        }
        let callees = &kept[kept.partition_point(|&other| tree.caller(other) < node)..];
        ahead.extend(
            callees
                .iter()
                .take_while(|&&other| tree.caller(other) == node)
                .map(|&callee| (depth + 1, callee)),
        );
    }
    boxes
}

/// Groups the stacks by their leaves, each group by the callers of those, and so on.
fn from_leaves(tree: &Tree, costs: &Costs, most: usize) -> Vec<(usize, FunctionId, u64)> {
    let least = costs.total_by_node[ROOT] / (most as u64 / 8);
    // For each stack: how far up it has been followed, the function there, and the stack's cost.
    let used = costs.own_by_node.iter().enumerate().filter(|(_, cost)| **cost > 0);
    let mut stacks: Vec<_> = used.map(|(node, &cost)| (node, FunctionId::NONE, cost)).collect();
    let (mut boxes, mut ahead) = (Vec::new(), vec![(0, FunctionId::NONE, 0, 0..stacks.len())]);
    while let Some((depth, function, total, group)) = ahead.pop().filter(|_| boxes.len() < 2 * most)
    {
        let (mut start, first_new) = (group.start, ahead.len());
        let group = &mut stacks[group];
        if depth > 0 {
            boxes.push((depth - 1, function, total));
        }
        for (node, function, _) in group.iter_mut() {
            *node = if depth > 0 { tree.caller(*node) } else { *node };
            *function = if *node == ROOT { FunctionId(u32::MAX) } else { tree.function(*node) };
        }
        group.sort_unstable_by_key(|stack| stack.1);
        for equal in group.chunk_by(|a, b| a.1 == b.1) {
            let total = equal.iter().fold(0, |total, stack| stack.2.saturating_add(total));
            if equal[0].0 != ROOT && total >= least {
                ahead.push((depth + 1, equal[0].1, total, start..start + equal.len()));
            }
            start += equal.len();
        }
        ahead[first_new..].sort_unstable_by_key(|group| group.2);
    }
    boxes
}
