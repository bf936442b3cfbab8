//! The trace's stacks as a call tree of functions, which grows with the trace and serves every selection.

use rustc_hash::FxHashMap;
use stackloom_analysis::call_tree::{CallTree, Node};
use stackloom_analysis::{FunctionKey, FunctionKeys, PathId, Paths};
use stackloom_model::{FrameId, FunctionId, FunctionKind, StackId, Tables};

pub struct Tree {
    /// These tell lines apart; nodes do not.
    pub paths: Paths,
    /// Its groups are the ids that [`Self::function_of`] gives.
    pub calls: CallTree,
    /// By stack: its path, and the kind of that path's leaf.
    stacks: Vec<(PathId, FunctionKind)>,
    /// By frame: the first function that reports count as the same as its own.
    functions: Vec<FunctionId>,
    keys: FunctionKeys,
    first_functions: FxHashMap<FunctionKey, FunctionId>,
    node_of_path: Vec<Node>,
    /// The empty stack has a box of its own, with the function `NONE`.
    no_stack: Node,
}

impl Tree {
    pub fn new(plumbing: bool) -> Self {
        let mut paths = Paths::new(plumbing);
        paths.native_lines = true;
        let mut calls = CallTree::default();
        Self {
            paths,
            no_stack: calls.child(CallTree::ROOT, FunctionId::NONE.0),
            calls,
            stacks: Vec::new(),
            functions: Vec::new(),
            keys: FunctionKeys::default(),
            first_functions: FxHashMap::default(),
            node_of_path: Vec::new(),
        }
    }

    pub fn grow(&mut self, tables: &Tables) {
        self.keys.learn(tables);
        for frame in (self.functions.len() as u32..tables.frames.len() as u32).map(FrameId) {
            let first = self.first_functions.entry(self.keys.of(tables, frame));
            self.functions.push(*first.or_insert(tables[frame].function));
        }
        for stack in (self.stacks.len() as u32..tables.stacks.len() as u32).map(StackId) {
            let path = self.paths.of(tables, stack);
            self.stacks.push((path, tables.function_of(self.paths.leaf(path)).kind));
        }
        let group_of = |frame: FrameId| Some(self.functions[frame.index()].0);
        self.calls.add_paths(&self.paths, &mut self.node_of_path, group_of);
    }

    #[inline]
    pub fn path_of(&self, stack: StackId) -> PathId {
        self.stacks[stack.index()].0
    }

    #[inline]
    pub fn kind_of(&self, stack: StackId) -> FunctionKind {
        self.stacks[stack.index()].1
    }

    pub fn function_of(&self, frame: FrameId) -> FunctionId {
        self.functions[frame.index()]
    }

    pub fn node_of(&self, path: PathId) -> Node {
        if path == PathId::ROOT { self.no_stack } else { self.node_of_path[path.index()] }
    }
}
