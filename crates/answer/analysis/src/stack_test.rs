//! Whether a stack holds a certain kind of frame, answered without walking it.

use stackloom_model::{FrameId, Function, StackId, Tables};

use crate::{PathId, Paths};

#[derive(Clone, Debug)]
pub(crate) struct StackTest {
    test: fn(&Tables, &Function) -> bool,
    /// By function id.
    functions: Vec<bool>,
    /// By stack id.
    stacks: Vec<bool>,
    has_any: bool,
}

impl StackTest {
    pub fn new(test: fn(&Tables, &Function) -> bool) -> Self {
        Self { test, functions: Vec::new(), stacks: vec![false], has_any: false }
    }

    /// Call this for each batch, before asking about its stacks.
    pub fn advance(&mut self, tables: &Tables) {
        let stacks = tables.stacks[self.stacks.len()..].iter();
        self.extend(tables, stacks.map(|stack| (stack.caller.index(), stack.frame)));
    }

    /// `nodes` are the next of a prefix tree, each with the index of its caller.
    fn extend(&mut self, tables: &Tables, nodes: impl ExactSizeIterator<Item = (usize, FrameId)>) {
        let new_functions = &tables.functions[self.functions.len()..];
        self.functions.extend(new_functions.iter().map(|function| (self.test)(tables, function)));
        self.has_any = self.has_any
            || self.functions[self.functions.len() - new_functions.len()..].contains(&true);
        if !self.has_any {
            return self.stacks.resize(self.stacks.len() + nodes.len(), false);
        }
        for (caller, frame) in nodes {
            self.stacks.push(self.functions[tables[frame].function.index()] || self.stacks[caller]);
        }
    }

    /// Whether any function so far passes.
    pub fn has_any(&self) -> bool {
        self.has_any
    }

    #[inline]
    pub fn holds(&self, stack: StackId) -> bool {
        self.stacks[stack.index()]
    }
}

impl Paths {
    /// By path: whether any of its frames passes `test`.
    pub(crate) fn holding(
        &self,
        tables: &Tables,
        test: fn(&Tables, &Function) -> bool,
    ) -> Vec<bool> {
        let paths = (1..self.count() as u32).map(PathId);
        let mut holding = StackTest::new(test);
        holding.extend(tables, paths.map(|path| (self.caller(path).index(), self.leaf(path))));
        holding.stacks
    }
}
