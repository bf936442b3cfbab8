//! Stacks as people see them: without plumbing, and equal where their text is.

use std::sync::OnceLock;

use stackloom_model::{Branch, FrameId, FunctionId, FunctionKind, PrefixTree, StackId, Tables};

/// A node of [`Paths`]. Ids are dense, and a caller's is lower than its callees'.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathId(pub u32);

impl PathId {
    /// The empty stack.
    pub const ROOT: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Node {
    caller: PathId,
    function: FunctionId,
    line: u32,
}

impl Branch for Node {
    #[inline]
    fn parent(&self) -> usize {
        self.caller.index()
    }
}

/// The most telling frame of a path, and the frame that it called.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gist {
    pub frame: FrameId,
    pub callee: FrameId,
}

/// A prefix tree of shown stacks. Each node of the trace's tree is looked at once.
#[derive(Clone, Debug)]
pub struct Paths {
    plumbing: bool,
    /// Tell native frames apart by line, as Python's always are.
    pub native_lines: bool,
    nodes: PrefixTree<Node>,
    /// By node: the first frame that was seen there.
    frames: Vec<FrameId>,
    /// By stack id: its path without plumbing, if known.
    known: Vec<Option<PathId>>,
    unvisited: Vec<StackId>,
    /// By node, once they have been needed.
    pub(crate) gists: OnceLock<Vec<Gist>>,
}

impl Paths {
    pub fn new(plumbing: bool) -> Self {
        Self {
            plumbing,
            native_lines: false,
            nodes: PrefixTree::default(),
            frames: vec![FrameId::NONE],
            known: vec![Some(PathId::ROOT)],
            unvisited: Vec::new(),
            gists: OnceLock::new(),
        }
    }

    /// The time of hidden frames falls to their caller. A stack of nothing but plumbing keeps its
    /// leaf, so that its time still has a name.
    #[inline]
    pub fn of(&mut self, tables: &Tables, stack: StackId) -> PathId {
        match self.known.get(stack.index()) {
            Some(&Some(path)) if path != PathId::ROOT => path,
            _ => self.visit(tables, stack),
        }
    }

    fn visit(&mut self, tables: &Tables, stack: StackId) -> PathId {
        self.known.resize(self.known.len().max(tables.stacks.len()), None);
        let mut outer = stack;
        let mut path = loop {
            match self.known[outer.index()] {
                Some(path) => break path,
                None => self.unvisited.push(outer),
            }
            outer = tables[outer].caller;
        };
        while let Some(inner) = self.unvisited.pop() {
            let frame = tables[inner].frame;
            if self.plumbing || !tables.function_of(frame).plumbing {
                path = self.child(tables, path, frame);
            }
            self.known[inner.index()] = Some(path);
        }
        if path == PathId::ROOT && !stack.is_none() {
            return self.child(tables, path, tables[stack].frame);
        }
        path
    }

    pub fn child(&mut self, tables: &Tables, caller: PathId, frame: FrameId) -> PathId {
        let is_python = tables.function_of(frame).kind == FunctionKind::Python;
        let line = if is_python || self.native_lines { tables[frame].line } else { 0 };
        let (index, is_new) =
            self.nodes.insert_full(Node { caller, function: tables[frame].function, line });
        if is_new {
            self.frames.push(frame);
            self.gists.take();
        }
        PathId(index as u32)
    }

    pub fn shows_plumbing(&self) -> bool {
        self.plumbing
    }

    /// How many nodes there are, the root included.
    pub fn count(&self) -> usize {
        self.frames.len()
    }

    pub fn caller(&self, path: PathId) -> PathId {
        self.nodes[path.index()].caller
    }

    pub fn leaf(&self, path: PathId) -> FrameId {
        self.frames[path.index()]
    }

    /// The path itself, its caller and so on, without the root.
    pub fn ancestors(&self, path: PathId) -> impl Iterator<Item = PathId> + '_ {
        std::iter::successors(Some(path), |&path| Some(self.caller(path)))
            .take_while(|&path| path != PathId::ROOT)
    }

    /// Leaf first.
    pub fn frames(&self, path: PathId) -> impl Iterator<Item = FrameId> + '_ {
        self.ancestors(path).map(|path| self.leaf(path))
    }

    /// Root first, as JSON has it.
    pub fn text(&self, tables: &Tables, path: PathId) -> Vec<String> {
        let mut text: Vec<_> = self.frames(path).map(|frame| tables.frame_text(frame)).collect();
        text.reverse();
        text
    }
}
