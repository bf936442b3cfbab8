//! Tells which greenlet a thread runs, by its outermost Python frame.

use rustc_hash::FxHashMap;
use stackloom_cpython::Code;

const MAX_KNOWN: usize = 1 << 16;

/// The greenlets of one process.
#[derive(Default)]
pub(crate) struct Greenlets {
    /// The qualified name of the function in each outermost frame, by the frame's address. The main
    /// greenlet looks like any thread, and so is here only once it has been seen suspended.
    roots: FxHashMap<u64, String>,
    has_hub: bool,
    has_coroutines: bool,
}

impl Greenlets {
    pub fn add(&mut self, root: u64, code: &Code) {
        if code.is_greenlet_hub() {
            self.has_hub = true;
        } else if !self.has(root, code) {
            if self.roots.len() >= MAX_KNOWN {
                self.roots.clear();
            }
            self.roots.insert(root, code.qualname.clone());
        }
    }

    pub fn saw_coroutine(&mut self) {
        self.has_coroutines = true;
    }

    /// Greenlets beside asyncio, with no loop of their own, run parts of its tasks.
    pub fn are_tasks(&self) -> bool {
        !self.roots.is_empty() && (self.has_hub || !self.has_coroutines)
    }

    pub fn has(&self, root: u64, code: &Code) -> bool {
        self.roots.get(&root) == Some(&code.qualname)
    }
}
