//! Profiles as one tree of names under their processes: the shape of a flame graph.

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use stackloom_analysis::{PathId, Profile, ProfileRow};
use stackloom_model::{FunctionKind, Tables};

use crate::process_name;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub text: String,
    /// `None` for the root and for processes.
    pub kind: Option<FunctionKind>,
}

/// Node 0 is the root, and a parent's number is lower than its children's. Nodes are equal where
/// their text is, so the profiles of different traces can share a tree.
pub struct Flame {
    labels: IndexSet<Label, FxBuildHasher>,
    /// The parent and the label.
    nodes: IndexSet<(usize, usize), FxBuildHasher>,
}

impl Default for Flame {
    fn default() -> Self {
        Self {
            labels: [Label { text: "all".into(), kind: None }].into_iter().collect(),
            nodes: [(0, 0)].into_iter().collect(),
        }
    }
}

impl Flame {
    /// Adds a profile's stacks, and gives each node's own share of `weight`.
    pub fn add(
        &mut self,
        profile: &Profile,
        tables: &Tables,
        weight: impl Fn(&ProfileRow) -> u64,
    ) -> Vec<u64> {
        let mut processes = FxHashMap::default();
        let mut labels = vec![None; tables.frames.len()];
        let mut known = FxHashMap::<(usize, PathId), usize>::default();
        let (mut own, mut unvisited) = (vec![0_u64; self.nodes.len()], Vec::new());
        for row in profile.rows.iter().filter(|row| weight(row) > 0) {
            let process = *processes.entry(row.thread).or_insert_with(|| {
                let label = self.intern(process_name(tables, &tables[row.thread]), None);
                self.nodes.insert_full((0, label)).0
            });
            let mut path = row.path;
            let mut node = loop {
                match known.get(&(process, path)) {
                    Some(&node) => break node,
                    None if path == PathId::ROOT => break process,
                    None => unvisited.push(path),
                }
                path = profile.paths.caller(path);
            };
            while let Some(path) = unvisited.pop() {
                let frame = profile.paths.leaf(path);
                let label = *labels[frame.index()].get_or_insert_with(|| {
                    self.intern(tables.frame_text(frame), Some(tables.function_of(frame).kind))
                });
                node = self.nodes.insert_full((node, label)).0;
                known.insert((process, path), node);
            }
            own.resize(self.nodes.len(), 0);
            own[node] = own[node].saturating_add(weight(row));
        }
        own
    }

    fn intern(&mut self, text: String, kind: Option<FunctionKind>) -> usize {
        self.labels.insert_full(Label { text, kind }).0
    }

    pub fn labels(&self) -> impl Iterator<Item = &Label> {
        self.labels.iter()
    }

    /// A node's place among [`Self::labels`].
    pub fn label_index(&self, node: usize) -> usize {
        self.nodes[node].1
    }

    pub fn label(&self, node: usize) -> &Label {
        &self.labels[self.label_index(node)]
    }

    /// Each node's weight with that of all below it.
    pub fn totals(&self, own: &[u64]) -> Vec<u64> {
        let mut totals = own.to_vec();
        totals.resize(self.nodes.len(), 0);
        for node in (1..totals.len()).rev() {
            let parent = self.nodes[node].0;
            totals[parent] = totals[parent].saturating_add(totals[node]);
        }
        totals
    }

    /// Every node and its depth, each before its children, and those in the order of their text.
    pub fn walk(&self) -> impl Iterator<Item = (usize, usize)> + '_ {
        let mut by_parent: Vec<_> = (1..self.nodes.len()).collect();
        by_parent.sort_unstable_by_key(|&node| (self.nodes[node].0, &self.label(node).text));
        let mut pending = vec![(0, 0)];
        std::iter::from_fn(move || {
            let (node, depth) = pending.pop()?;
            let rest = &by_parent[by_parent.partition_point(|&other| self.nodes[other].0 < node)..];
            let count = rest.iter().take_while(|&&other| self.nodes[other].0 == node).count();
            pending.extend(rest[..count].iter().rev().map(|&child| (child, depth + 1)));
            Some((node, depth))
        })
    }
}
