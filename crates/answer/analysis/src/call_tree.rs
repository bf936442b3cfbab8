//! The one call tree, behind the reports, `diff`, the flame graphs, `top` and the viewer.
//!
//! A [`CallTree`] is only a shape. Its nodes hold a *group*: a number that the caller gives to all
//! the frames that it counts as one, such as those of a function, a line or a module. [`NodeCosts`]
//! weigh that shape, so one tree can grow with a trace and serve any number of selections.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::Hash;
use std::sync::OnceLock;

use rustc_hash::FxHashMap;
use stackloom_model::{Branch, FrameId, PrefixTree};

use crate::{Cost, PathId, Paths};

/// Nodes are dense, and a caller's number is lower than its callees'.
pub type Node = usize;
pub type Group = u32;

/// Where a picture has room for only some nodes, one this deep must be twice as wide to get in.
/// Otherwise a single deep recursion would push out all that is narrower.
const HALVING_DEPTH: u64 = 8;

#[derive(Clone, Debug)]
pub struct CallTree {
    edges: PrefixTree<Edge>,
    depths: Vec<u32>,
    /// By node: whether one of its callers is in its group.
    recursions: OnceLock<Vec<bool>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Edge {
    caller: u32,
    group: Group,
}

/// The root's, which no other node may equal.
impl Default for Edge {
    fn default() -> Self {
        Self { caller: 0, group: CallTree::NO_GROUP }
    }
}

impl Branch for Edge {
    #[inline]
    fn parent(&self) -> usize {
        self.caller as usize
    }
}

/// By node. `total` includes callees, and `own` does not.
#[derive(Clone, Debug, Default)]
pub struct NodeCosts {
    pub own: Vec<Cost>,
    pub total: Vec<Cost>,
}

/// `total` includes callees, and counts a recursive stack once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupCost {
    pub own: Cost,
    pub total: Cost,
}

impl Default for CallTree {
    fn default() -> Self {
        Self { edges: PrefixTree::default(), depths: vec![0], recursions: OnceLock::new() }
    }
}

impl CallTree {
    pub const ROOT: Node = 0;
    /// The root's group.
    pub const NO_GROUP: Group = Group::MAX;

    #[inline]
    pub fn child(&mut self, caller: Node, group: Group) -> Node {
        let (node, is_new) = self.edges.insert_full(Edge { caller: caller as u32, group });
        if is_new {
            self.depths.push(self.depths[caller] + 1);
            self.recursions.take();
        }
        node
    }

    /// Extends `node_of_path` to all of `paths`. A frame that has no group is left out, and its
    /// cost falls to its caller.
    pub fn add_paths(
        &mut self,
        paths: &Paths,
        node_of_path: &mut Vec<Node>,
        mut group_of: impl FnMut(FrameId) -> Option<Group>,
    ) {
        node_of_path.resize(node_of_path.len().max(1), Self::ROOT);
        for path in (node_of_path.len() as u32..paths.count() as u32).map(PathId) {
            let caller = node_of_path[paths.caller(path).index()];
            let group = group_of(paths.leaf(path));
            node_of_path.push(group.map_or(caller, |group| self.child(caller, group)));
        }
    }

    /// How many nodes there are, the root included.
    pub fn count(&self) -> usize {
        self.edges.len()
    }

    pub fn caller(&self, node: Node) -> Node {
        self.edges[node].parent()
    }

    pub fn group(&self, node: Node) -> Group {
        self.edges[node].group
    }

    /// The root's is 0.
    pub fn depth(&self, node: Node) -> usize {
        self.depths[node] as usize
    }

    /// `stacks` gives the cost of each stack, by its leaf.
    pub fn weigh(&self, stacks: impl IntoIterator<Item = (Node, Cost)>) -> NodeCosts {
        let mut own = vec![Cost::default(); self.count()];
        for (node, cost) in stacks {
            own[node] += cost;
        }
        let mut total = own.clone();
        for node in (1..self.count()).rev() {
            let cost = total[node];
            total[self.caller(node)] += cost;
        }
        NodeCosts { own, total }
    }

    /// The kept nodes below the root, each before its callees, and those by their `rank`.
    pub fn walk<K: Ord>(
        &self,
        keep: impl Fn(Node) -> bool,
        rank: impl Fn(Node) -> K,
    ) -> impl Iterator<Item = Node> {
        // Each node's callees are a list, which the root's number ends.
        let mut first_callee = vec![0_u32; self.count()];
        let mut next_sibling = vec![0_u32; self.count()];
        for node in (1..self.count()).filter(|&node| keep(node)) {
            next_sibling[node] =
                std::mem::replace(&mut first_callee[self.caller(node)], node as u32);
        }
        let mut ahead = vec![Self::ROOT];
        let nodes = std::iter::from_fn(move || {
            let node = ahead.pop()?;
            let first = ahead.len();
            let mut callee = first_callee[node] as Node;
            while callee != Self::ROOT {
                ahead.push(callee);
                callee = next_sibling[callee] as Node;
            }
            ahead[first..].sort_by_key(|&callee| Reverse(rank(callee)));
            Some(node)
        });
        nodes.skip(1)
    }

    /// Every node that has a cost, depth first and the greatest callee first.
    pub fn greatest_first(&self, costs: &NodeCosts) -> impl Iterator<Item = Node> {
        self.walk(|node| !costs.total[node].is_zero(), |node| Reverse(costs.total[node]))
    }

    /// By group, for groups below `groups`.
    pub fn by_group(&self, costs: &NodeCosts, groups: usize) -> Vec<GroupCost> {
        let recursions = self.recursions.get_or_init(|| self.find_recursions(groups));
        let mut by_group = vec![GroupCost::default(); groups];
        for node in (1..self.count()).filter(|&node| !costs.total[node].is_zero()) {
            let cost = &mut by_group[self.group(node) as usize];
            cost.own += costs.own[node];
            if !recursions[node] {
                cost.total += costs.total[node];
            }
        }
        by_group
    }

    fn find_recursions(&self, groups: usize) -> Vec<bool> {
        let mut recursions = vec![false; self.count()];
        let mut callers = Vec::<usize>::new();
        let mut active = vec![0_u32; groups];
        for node in self.walk(|_| true, |_| ()) {
            for left in callers.drain(self.depth(node) - 1..) {
                active[left] -= 1;
            }
            let group = self.group(node) as usize;
            recursions[node] = active[group] > 0;
            active[group] += 1;
            callers.push(group);
        }
        recursions
    }

    /// For each key, the cost of the stacks that pass through a node with that key. With the groups
    /// of a node and its caller for a key, this gives callers and callees.
    pub fn totals_by<K: Copy + Eq + Hash>(
        &self,
        costs: &NodeCosts,
        key_of: impl Fn(Node) -> Option<K>,
    ) -> FxHashMap<K, Cost> {
        let mut totals = FxHashMap::<K, Cost>::default();
        // The keys of the callers, each with the depth at which it came first.
        let mut active = indexmap::IndexMap::<K, usize, rustc_hash::FxBuildHasher>::default();
        for node in self.walk(|node| !costs.total[node].is_zero(), |_| ()) {
            while active.last().is_some_and(|(_, &depth)| depth >= self.depth(node)) {
                active.pop();
            }
            if let Some(key) = key_of(node).filter(|key| !active.contains_key(key)) {
                active.insert(key, self.depth(node));
                *totals.entry(key).or_default() += costs.total[node];
            }
        }
        totals
    }

    /// The cost of the stacks that pass through any of some groups.
    pub fn total_of(&self, costs: &NodeCosts, is_wanted: impl Fn(Group) -> bool) -> Cost {
        let mut is_within = vec![false; self.count()];
        let mut total = Cost::default();
        for node in (1..self.count()).filter(|&node| !costs.total[node].is_zero()) {
            is_within[node] = is_within[self.caller(node)] || is_wanted(self.group(node));
            if is_within[node] {
                total += costs.own[node];
            }
        }
        total
    }

    /// At most `most` nodes for a flame graph, in the order of [`Self::greatest_first`].
    pub fn widest(&self, costs: &NodeCosts, most: usize) -> Vec<Node> {
        let mut kept: Vec<_> =
            (1..self.count()).filter(|&node| !costs.total[node].is_zero()).collect();
        if kept.len() > most {
            // A caller ranks before its callees, so none lacks it.
            let rank =
                |&node: &Node| (Reverse(prominence(costs.total[node], self.depth(node))), node);
            kept.select_nth_unstable_by_key(most, rank);
            kept.truncate(most);
        }
        let mut is_kept = vec![false; self.count()];
        kept.into_iter().for_each(|node| is_kept[node] = true);
        self.walk(|node| is_kept[node], |node| Reverse(costs.total[node])).collect()
    }

    /// The stacks grouped by their leaves, each group by the callers of those, and so on. A whole
    /// inverted tree can be far larger than this one, so only its `most` widest nodes are made.
    pub fn inverted(&self, costs: &NodeCosts, most: usize) -> (Self, NodeCosts) {
        // For each stack: the node that it has been followed up to, and its cost.
        let leaves = (1..self.count()).filter(|&node| !costs.own[node].is_zero());
        let mut stacks: Vec<_> = leaves.map(|node| (node, costs.own[node])).collect();
        let mut inverted = Self::default();
        // By inverted node: where its stacks are in `stacks`.
        let mut members = vec![(0, stacks.len())];
        let mut candidates = BinaryHeap::new();
        let mut parent = Self::ROOT;
        while inverted.count() <= most {
            let (mut start, end) = members[parent];
            let group_of = |stack: &(Node, Cost)| self.group(stack.0);
            stacks[start..end].sort_unstable_by_key(group_of);
            for equal in stacks[start..end].chunk_by(|a, b| group_of(a) == group_of(b)) {
                if equal[0].0 != Self::ROOT {
                    let total = equal.iter().map(|stack| stack.1).sum();
                    let rank = prominence(total, inverted.depth(parent) + 1);
                    candidates.push((rank, parent, start, start + equal.len()));
                }
                start += equal.len();
            }
            let Some((_, above, start, end)) = candidates.pop() else { break };
            parent = inverted.child(above, group_of(&stacks[start]));
            members.push((start, end));
            stacks[start..end].iter_mut().for_each(|stack| stack.0 = self.caller(stack.0));
        }
        // A later node's stacks lie within an earlier one's, so the last to claim a stack is its end.
        let mut ends = vec![Self::ROOT; stacks.len()];
        for (node, &(start, end)) in members.iter().enumerate() {
            ends[start..end].fill(node);
        }
        let costs = inverted.weigh(ends.into_iter().zip(stacks).map(|(end, stack)| (end, stack.1)));
        (inverted, costs)
    }
}

fn prominence(total: Cost, depth: usize) -> u128 {
    (u128::from(total.amount) << 32) / u128::from(HALVING_DEPTH + depth as u64)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    type Stacks = Vec<(Vec<Group>, u64)>;

    fn weighed(stacks: &Stacks) -> (CallTree, NodeCosts) {
        let mut tree = CallTree::default();
        let mut leaves = Vec::new();
        for (stack, amount) in stacks {
            let leaf = stack.iter().fold(CallTree::ROOT, |node, &group| tree.child(node, group));
            leaves.push((leaf, Cost { amount: *amount, samples: 1 }));
        }
        let costs = tree.weigh(leaves);
        (tree, costs)
    }

    fn totals_by_stack(tree: &CallTree, costs: &NodeCosts) -> BTreeMap<Vec<Group>, Cost> {
        let mut stack = Vec::new();
        let entries = tree.greatest_first(costs).map(|node| {
            stack.truncate(tree.depth(node) - 1);
            stack.push(tree.group(node));
            (stack.clone(), costs.total[node])
        });
        entries.collect()
    }

    #[test]
    fn every_figure_equals_a_count_over_the_plain_stacks() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let mut draw = || {
                let stack = (0..random.usize(1..7)).map(|_| random.u32(..4)).collect();
                (stack, random.u64(1..100))
            };
            let stacks: Stacks = (0..30).map(|_| draw()).collect();
            let sum = |is_wanted: &dyn Fn(&[Group]) -> bool| -> u64 {
                stacks.iter().filter(|stack| is_wanted(&stack.0)).map(|stack| stack.1).sum()
            };
            let (tree, costs) = weighed(&stacks);

            for (group, cost) in (0..).zip(tree.by_group(&costs, 4)) {
                assert_eq!(cost.own.amount, sum(&|stack| stack.last() == Some(&group)));
                assert_eq!(cost.total.amount, sum(&|stack| stack.contains(&group)));
            }
            let calls = tree
                .totals_by(&costs, |node| Some([tree.group(tree.caller(node)), tree.group(node)]));
            for call in (0..16).map(|pair| [pair / 4, pair % 4]) {
                let expected = sum(&|stack| stack.windows(2).any(|pair| pair == call));
                assert_eq!(calls.get(&call).map_or(0, |cost| cost.amount), expected);
            }
            let found = tree.total_of(&costs, |group| group < 2);
            assert_eq!(found.amount, sum(&|stack| stack.iter().any(|&group| group < 2)));

            let mut reversed = stacks.clone();
            reversed.iter_mut().for_each(|stack| stack.0.reverse());
            let (expected, inverted) = (weighed(&reversed), tree.inverted(&costs, 1000));
            assert_eq!(
                totals_by_stack(&inverted.0, &inverted.1),
                totals_by_stack(&expected.0, &expected.1)
            );
        }
    }

    #[test]
    fn a_deep_recursion_does_not_push_a_wide_function_out_of_a_picture() {
        let (tree, costs) = weighed(&vec![(vec![0; 5000], 77), (vec![1], 23)]);
        let (inverted, inverted_costs) = tree.inverted(&costs, 100);
        for (tree, costs) in [(tree, costs), (inverted, inverted_costs)] {
            let nodes = tree.widest(&costs, 100);
            let outermost = nodes.iter().filter(|&&node| tree.depth(node) == 1);
            let widths: Vec<_> = outermost.map(|&node| costs.total[node].amount).collect();
            assert_eq!((nodes.len(), widths), (100, vec![77, 23]));
        }
    }
}
