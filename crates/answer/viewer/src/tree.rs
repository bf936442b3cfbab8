//! The trace's stacks as a tree of functions, which grows with the trace and serves every selection.

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use stackloom_analysis::cpu::{FunctionKey, function_key};
use stackloom_analysis::{PathId, Paths};
use stackloom_model::{FrameId, FunctionId, FunctionKind, StackId, Tables};

pub const ROOT: usize = 0;

pub struct Tree {
    /// These tell lines apart; nodes do not.
    pub paths: Paths,
    /// By stack: its path, and the kind of that path's leaf.
    stacks: Vec<(PathId, FunctionKind)>,
    /// By frame: the first function that reports count as the same as its own.
    functions: Vec<FunctionId>,
    first_functions: FxHashMap<FunctionKey, FunctionId>,
    /// By path. The empty stack has a node of its own, with the function `NONE`.
    node_of_path: Vec<usize>,
    /// The caller and the function. A caller comes before its callees.
    nodes: IndexSet<(usize, FunctionId), FxBuildHasher>,
    /// By node: the nearest caller that has the same function, or the root.
    recursions: Vec<usize>,
}

impl Tree {
    pub fn new(plumbing: bool) -> Self {
        let mut paths = Paths::new(plumbing);
        paths.native_lines = true;
        Self {
            paths,
            stacks: Vec::new(),
            functions: Vec::new(),
            first_functions: FxHashMap::default(),
            node_of_path: vec![1],
            nodes: [(usize::MAX, FunctionId::NONE), (ROOT, FunctionId::NONE)].into_iter().collect(),
            recursions: vec![ROOT; 2],
        }
    }

    pub fn grow(&mut self, tables: &Tables) {
        for frame in (self.functions.len() as u32..tables.frames.len() as u32).map(FrameId) {
            let first = self.first_functions.entry(function_key(tables, frame));
            self.functions.push(*first.or_insert(tables[frame].function));
        }
        for stack in (self.stacks.len() as u32..tables.stacks.len() as u32).map(StackId) {
            let path = self.paths.of(tables, stack);
            self.stacks.push((path, tables.function_of(self.paths.leaf(path)).kind));
        }
        for path in (self.node_of_path.len() as u32..self.paths.count() as u32).map(PathId) {
            let caller = match self.paths.caller(path) {
                PathId::ROOT => ROOT,
                caller => self.node_of(caller),
            };
            let function = self.function_of(self.paths.leaf(path));
            let (node, is_new) = self.nodes.insert_full((caller, function));
            if is_new {
                let callers =
                    std::iter::successors(Some(caller), |&outer| Some(self.caller(outer)));
                let same = callers
                    .take_while(|&outer| outer != ROOT)
                    .find(|&outer| self.function(outer) == function);
                self.recursions.push(same.unwrap_or(ROOT));
            }
            self.node_of_path.push(node);
        }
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

    pub fn node_of(&self, path: PathId) -> usize {
        self.node_of_path[path.index()]
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn caller(&self, node: usize) -> usize {
        self.nodes[node].0
    }

    pub fn function(&self, node: usize) -> FunctionId {
        self.nodes[node].1
    }

    /// The callers of a node that have its function, the nearest first.
    pub fn recursions(&self, node: usize) -> impl Iterator<Item = usize> {
        let outer = |&node: &usize| Some(self.recursions[node]).filter(|&outer| outer != ROOT);
        std::iter::successors(outer(&node), outer)
    }
}
