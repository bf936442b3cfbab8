//! Profiles as a call tree of labels: the shape of a flame graph.

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use stackloom_analysis::call_tree::{CallTree, Group, Node};
use stackloom_analysis::{Cost, FileLabels, PathId, Profile, ProfileRow};
use stackloom_model::{FrameId, FunctionKind, Tables};

use crate::process_name;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Label {
    pub text: String,
    /// `None` for a process.
    pub kind: Option<FunctionKind>,
}

/// Nodes are equal where their labels are, so the profiles of different traces can share a tree.
#[derive(Default)]
pub struct Flame {
    pub tree: CallTree,
    /// By group.
    pub labels: IndexSet<Label, FxBuildHasher>,
}

impl Flame {
    /// Adds a profile's stacks under their processes, and gives the leaf and the cost of each.
    pub fn add_by_line(
        &mut self,
        profile: &Profile,
        tables: &Tables,
        amount: impl Fn(&ProfileRow) -> u64,
    ) -> Vec<(Node, Cost)> {
        let files = FileLabels::new(tables);
        let text = |frame: FrameId| match tables.function_of(frame) {
            // Two of the user's files of one name must not become one box.
            function if function.is_own() && function.kind == FunctionKind::Python => {
                let label = files.of(tables, function);
                match label == stackloom_analysis::module_name(tables, function) {
                    true => tables.frame_text(frame),
                    false => format!("{} ({label}:{})", tables[function.name], tables[frame].line),
                }
            }
            _ => tables.frame_text(frame),
        };
        let mut processes = FxHashMap::default();
        let mut stacks = Vec::new();
        for row in profile.rows.iter().filter(|row| amount(row) > 0) {
            let process = *processes.entry(row.thread).or_insert_with(|| {
                let label = self.intern(process_name(tables, &tables[row.thread]), None);
                self.tree.child(CallTree::ROOT, label)
            });
            stacks.push((process, row.path, Cost { amount: amount(row), samples: 0 }));
        }
        self.add(profile, tables, stacks, text)
    }

    /// Adds stacks, each below the node that comes with it.
    pub fn add(
        &mut self,
        profile: &Profile,
        tables: &Tables,
        stacks: impl IntoIterator<Item = (Node, PathId, Cost)>,
        text: impl Fn(FrameId) -> String,
    ) -> Vec<(Node, Cost)> {
        let mut labels = vec![None; tables.frames.len()];
        let mut known = FxHashMap::<(Node, PathId), Node>::default();
        let mut unvisited = Vec::new();
        let leaves = stacks.into_iter().map(|(base, mut path, cost)| {
            let mut node = loop {
                match known.get(&(base, path)) {
                    Some(&node) => break node,
                    None if path == PathId::ROOT => break base,
                    None => unvisited.push(path),
                }
                path = profile.paths.caller(path);
            };
            while let Some(path) = unvisited.pop() {
                let frame = profile.paths.leaf(path);
                let kind = tables.function_of(frame).kind;
                let label = *labels[frame.index()]
                    .get_or_insert_with(|| self.intern(text(frame), Some(kind)));
                node = self.tree.child(node, label);
                known.insert((base, path), node);
            }
            (node, cost)
        });
        leaves.collect()
    }

    fn intern(&mut self, text: String, kind: Option<FunctionKind>) -> Group {
        self.labels.insert_full(Label { text, kind }).0 as Group
    }

    /// `node` is not the root.
    pub fn label(&self, node: Node) -> &Label {
        &self.labels[self.tree.group(node) as usize]
    }

    /// The kept nodes, each before its callees, and those in the order of their text.
    pub fn walk(&self, keep: impl Fn(Node) -> bool) -> impl Iterator<Item = Node> {
        self.tree.walk(keep, |node| &self.label(node).text)
    }
}
