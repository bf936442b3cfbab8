//! The flame graph and the function table of a selection.

use std::cmp::Reverse;
use std::sync::Arc;

use indexmap::IndexSet;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_analysis::call_tree::{CallTree, GroupCost, NodeCosts};
use stackloom_analysis::states::{Interval, Wait};
use stackloom_analysis::why::{CpuSample, Span};
use stackloom_analysis::{Cost, PathId, Unit, Weight};
use stackloom_model::{FunctionId, StackId, Thread, ThreadId};

use super::{NamedFunction, Selected};
use crate::index::Index;
use crate::tracks::{TrackId, memory_track};

/// A table lists one function for this many boxes of its flame graph, and those that have a box.
const BOXES_PER_ROW: usize = 8;
const MOST_FOUND: usize = 300;
const SEPARATORS: [char; 2] = ['/', '\\'];

#[derive(Serialize, JsonSchema)]
pub struct ProfileAnswer<'a> {
    total: u64,
    unit: Unit,
    pub functions: Vec<FunctionCost<'a>>,
    /// How many functions have a cost, listed or not.
    function_count: usize,
    /// The depth, the index among the functions, and the total; each before its children.
    boxes: Vec<(usize, usize, u64)>,
    /// Whether no box was left out.
    is_whole: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct SearchAnswer<'a> {
    /// The cost of the stacks that pass through a match.
    found: u64,
    /// The heaviest matches.
    functions: Vec<FunctionCost<'a>>,
    function_count: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct FunctionCost<'a> {
    #[serde(flatten)]
    named: NamedFunction<'a>,
    own: u64,
    total: u64,
}

impl FunctionCost<'_> {
    pub fn id(&self) -> FunctionId {
        self.named.id
    }
}

/// The costs of a selection.
pub(crate) struct Costs {
    own_by_path: Vec<u64>,
    pub(super) by_node: NodeCosts,
    pub(super) by_function: Vec<GroupCost>,
}

/// A selection, the index's revision, and their costs.
pub(crate) type KeptCosts = ((Selected, u64), Arc<Costs>);

fn path_costs(own_by_path: &[u64]) -> impl Iterator<Item = (PathId, Cost)> {
    let used = (0..).map(PathId).zip(own_by_path).filter(|(_, amount)| **amount > 0);
    used.map(|(path, &amount)| (path, Cost { amount, samples: 0 }))
}

impl Costs {
    pub fn whole(&self) -> u64 {
        self.by_node.total[CallTree::ROOT].amount
    }

    pub fn by_path(&self) -> impl Iterator<Item = (PathId, Cost)> {
        path_costs(&self.own_by_path)
    }

    fn used_functions(&self) -> impl Iterator<Item = FunctionId> {
        let all = (0..self.by_function.len() as u32).map(FunctionId);
        all.filter(|id| !self.by_function[id.index()].total.is_zero())
    }

    /// The most by their totals, and the most by their own cost.
    fn heaviest(&self, mut functions: Vec<FunctionId>, most: usize) -> IndexSet<FunctionId> {
        let cost = |id: &FunctionId| self.by_function[id.index()];
        functions.sort_unstable_by_key(|id| Reverse(cost(id).total));
        let mut heaviest: IndexSet<_> = functions.iter().copied().take(most).collect();
        functions.sort_unstable_by_key(|id| Reverse(cost(id)));
        heaviest.extend(functions.into_iter().take(most));
        heaviest
    }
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
        let mut own_by_path = vec![0_u64; tree.paths.count()];
        let mut add = |(stack, cost): (StackId, u64)| {
            let own = &mut own_by_path[tree.path_of(stack).index()];
            *own = own.saturating_add(cost);
        };
        let is_selected = |id| selected.tracks.is_empty() || selected.tracks.contains(&id);
        if selected.weight.is_memory() {
            let tables = &self.trace.tables;
            let has_thread = |thread: ThreadId| {
                let Thread { pid, tid, .. } = tables[thread];
                is_selected(tid.into()) || is_selected(memory_track(pid))
            };
            self.memory_log.charge(&selected.weight, range, has_thread, tables, add);
        } else {
            for &id in self.tracks.all.keys().filter(|&&id| is_selected(id)) {
                self.charge(id, range, &selected.weight, &mut add);
            }
        }
        let stacks = path_costs(&own_by_path).map(|(path, cost)| (tree.node_of(path), cost));
        let by_node = tree.calls.weigh(stacks);
        let by_function = tree.calls.by_group(&by_node, self.trace.tables.functions.len());
        Costs { own_by_path, by_node, by_function }
    }

    pub(super) fn charge(
        &self,
        id: TrackId,
        (from, to): Span,
        weight: &Weight,
        mut charge: impl FnMut((StackId, u64)),
    ) {
        let Some(states) = self.states(id) else { return };
        let (log, scope) = (states.log, &self.scope);
        if let Weight::Cpu | Weight::Wall = weight {
            let [first, last] =
                [from, to].map(|time| log.samples.partition_point(|sample| sample.time <= time));
            let cost = |sample: &CpuSample| {
                (
                    sample.stack,
                    if scope.contains(log.thread, sample.time) { sample.weight.into() } else { 0 },
                )
            };
            states.sums.sample_stacks.charge(&log.samples, first..last, cost, &mut charge);
        }
        if let Weight::OffCpu | Weight::Wall = weight {
            let cost = |wait: &Wait, from: u64, to: u64| {
                (wait.stack, scope.overlap(wait.thread, wait.start.max(from), wait.end.min(to)))
            };
            let first = log.waits.partition_point(|wait| wait.start < from);
            let last = log.waits.partition_point(|wait| wait.end <= to).max(first);
            states.sums.wait_stacks.charge(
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

    pub(super) fn unit(&self, selected: &Selected) -> Unit {
        if selected.weight.is_memory() {
            Unit::Bytes
        } else if self.is_timed || selected.weight != Weight::Cpu {
            Unit::Nanoseconds
        } else {
            Unit::Samples
        }
    }

    pub(super) fn function_cost(&self, id: FunctionId, cost: GroupCost) -> FunctionCost<'_> {
        let named = self.named(id, self.trace.tables[id].first_line);
        FunctionCost { named, own: cost.own.amount, total: cost.total.amount }
    }

    fn function_costs(&self, costs: &Costs, ids: IndexSet<FunctionId>) -> Vec<FunctionCost<'_>> {
        ids.into_iter().map(|id| self.function_cost(id, costs.by_function[id.index()])).collect()
    }

    pub(crate) fn profile(
        &self,
        selected: &Selected,
        inverted: bool,
        detail: usize,
    ) -> ProfileAnswer<'_> {
        let costs = self.costs(selected);
        let inversion = inverted.then(|| self.tree.calls.inverted(&costs.by_node, detail));
        let (tree, by_node) = match &inversion {
            Some((tree, by_node)) => (tree, by_node),
            None => (&self.tree.calls, &costs.by_node),
        };
        let mut functions =
            costs.heaviest(costs.used_functions().collect(), detail / BOXES_PER_ROW);
        let boxes = Vec::from_iter(tree.widest(by_node, detail).into_iter().map(|node| {
            let (function, _) = functions.insert_full(FunctionId(tree.group(node)));
            (tree.depth(node) - 1, function, by_node.total[node].amount)
        }));
        ProfileAnswer {
            total: costs.whole(),
            unit: self.unit(selected),
            functions: self.function_costs(&costs, functions),
            function_count: costs.used_functions().count(),
            is_whole: boxes.len() < detail,
            boxes,
        }
    }

    /// Matches as the page does, but over all stacks and not only the boxes that it was given.
    pub(super) fn search(&self, selected: &Selected, text: &str) -> SearchAnswer<'_> {
        let costs = self.costs(selected);
        let wanted = text.to_lowercase();
        let matches = Vec::from_iter(costs.used_functions().filter(|&id| {
            let NamedFunction { name, place, file, .. } =
                self.named(id, self.trace.tables[id].first_line);
            let path = if wanted.contains(SEPARATORS) {
                Some(file)
            } else {
                file.rsplit(SEPARATORS).next()
            };
            format!("{name} {place} {}", path.unwrap_or_default()).to_lowercase().contains(&wanted)
        }));
        let mut is_match = vec![false; costs.by_function.len()];
        matches.iter().for_each(|id| is_match[id.index()] = true);
        SearchAnswer {
            found: self
                .tree
                .calls
                .total_of(&costs.by_node, |group| is_match[group as usize])
                .amount,
            function_count: matches.len(),
            functions: self.function_costs(&costs, costs.heaviest(matches, MOST_FOUND)),
        }
    }
}
