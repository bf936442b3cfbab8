//! A profile as a weighed call tree, with the frames of one function, line or module made one.

use std::cmp::Reverse;
use std::hash::Hash;

use rustc_hash::FxHashMap;
use stackloom_model::{FrameId, FunctionKind, Tables};

use crate::call_tree::{CallTree, Group, GroupCost, Node, NodeCosts};
use crate::{Cost, FunctionKeys, OrderedMap, PathId, Paths, Profile};

pub struct ProfileTree {
    pub tree: CallTree,
    pub costs: NodeCosts,
    /// By group: the first of its frames.
    frames: Vec<FrameId>,
}

impl ProfileTree {
    pub fn by_function(profile: &Profile, tables: &Tables) -> Self {
        let keys = FunctionKeys::new(tables);
        Self::new(&profile.paths, profile.costs(), |frame| Some(keys.of(tables, frame)))
    }

    /// Frames with equal keys are one. A frame with no key is left out, and its cost falls to its caller.
    pub fn new<K: Hash + Eq>(
        paths: &Paths,
        stacks: impl Iterator<Item = (PathId, Cost)>,
        key_of: impl Fn(FrameId) -> Option<K>,
    ) -> Self {
        let mut groups = OrderedMap::<K, FrameId>::default();
        // By frame: its group or the lack of one, once that is known.
        let mut known = Vec::new();
        let mut tree = CallTree::default();
        let mut node_of_path = Vec::with_capacity(paths.count());
        tree.add_paths(paths, &mut node_of_path, |frame| {
            known.resize(known.len().max(frame.index() + 1), None);
            *known[frame.index()].get_or_insert_with(|| {
                let entry = groups.entry(key_of(frame)?);
                let group = entry.index() as Group;
                entry.or_insert(frame);
                Some(group)
            })
        });
        let costs = tree.weigh(stacks.map(|(path, cost)| (node_of_path[path.index()], cost)));
        Self { tree, costs, frames: groups.into_values().collect() }
    }

    /// One frame that stands for a node's whole group; `NONE` for the root.
    pub fn frame(&self, node: Node) -> FrameId {
        self.frames.get(self.tree.group(node) as usize).copied().unwrap_or(FrameId::NONE)
    }

    /// Each group's frame and cost, by own cost, the greatest first. `NONE` has the stacks that no
    /// group is in.
    pub fn rows(&self) -> Vec<(FrameId, GroupCost)> {
        let rest = self.costs.own[CallTree::ROOT];
        let mut rows = vec![(FrameId::NONE, GroupCost { own: rest, total: rest })];
        let by_group = self.tree.by_group(&self.costs, self.frames.len());
        rows.extend(self.frames.iter().copied().zip(by_group));
        rows.retain(|(_, cost)| !cost.total.is_zero());
        rows.sort_by_key(|&(_, cost)| Reverse(cost));
        rows
    }

    /// By node: the frame of the nearest Python function among itself and its callers, or `NONE`.
    pub fn innermost_python(&self, tables: &Tables) -> Vec<FrameId> {
        let mut innermost = vec![FrameId::NONE; self.tree.count()];
        for node in 1..self.tree.count() {
            let frame = self.frame(node);
            let is_python = tables.function_of(frame).kind == FunctionKind::Python;
            innermost[node] = if is_python { frame } else { innermost[self.tree.caller(node)] };
        }
        innermost
    }

    /// By the frame of a group that is not Python: its greatest own cost under one Python function,
    /// and that function's frame.
    pub(crate) fn python_callers(&self, tables: &Tables) -> FxHashMap<FrameId, (Cost, FrameId)> {
        let is_python = |&frame: &FrameId| tables.function_of(frame).kind == FunctionKind::Python;
        if !self.frames.iter().any(is_python) {
            return FxHashMap::default();
        }
        let mut costs = FxHashMap::<_, Cost>::default();
        for (node, python) in self.innermost_python(tables).into_iter().enumerate() {
            if !python.is_none() && python != self.frame(node) && !self.costs.own[node].is_zero() {
                *costs.entry((self.frame(node), python)).or_default() += self.costs.own[node];
            }
        }
        let mut greatest = FxHashMap::<_, (Cost, FrameId)>::default();
        for ((frame, python), cost) in costs {
            let best = greatest.entry(frame).or_default();
            *best = (cost, python).max(*best);
        }
        greatest
    }
}
