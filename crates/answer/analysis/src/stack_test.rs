//! Whether a stack holds a certain kind of frame, answered without walking it.

use stackloom_model::{Function, StackId, Tables};

#[derive(Clone, Debug)]
pub(crate) struct StackTest {
    test: fn(&Tables, &Function) -> bool,
    /// By function id.
    functions: Vec<bool>,
    /// By stack id.
    stacks: Vec<bool>,
}

impl StackTest {
    pub fn new(test: fn(&Tables, &Function) -> bool) -> Self {
        Self { test, functions: Vec::new(), stacks: vec![false] }
    }

    /// Call this for each batch, before asking about its stacks.
    pub fn advance(&mut self, tables: &Tables) {
        let new_functions = &tables.functions[self.functions.len()..];
        self.functions.extend(new_functions.iter().map(|function| (self.test)(tables, function)));
        for stack in &tables.stacks[self.stacks.len()..] {
            let function = tables[stack.frame].function;
            self.stacks.push(self.functions[function.index()] || self.stacks[stack.caller.index()]);
        }
    }

    #[inline]
    pub fn holds(&self, stack: StackId) -> bool {
        self.stacks[stack.index()]
    }
}
