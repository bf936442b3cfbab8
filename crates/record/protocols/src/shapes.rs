//! The names of one recording's exchanges. Their number is bounded, whatever the traffic.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::route::{self, VARIABLE};
use crate::sql::{self, Dialect};

const MAX_SHAPES: usize = 4096;
const MAX_PATH_PREFIXES: usize = 4096;
/// A path that goes on in more ways than this has a variable there, such as a user's name.
const MAX_BRANCHES: u32 = 64;
const MAX_RECENT_STATEMENTS: usize = 1024;
/// Stands for the rest of a shape for which there is no room.
const OTHER: &str = " (other)";

#[derive(Default)]
pub struct Shapes {
    known: FxHashSet<Arc<str>>,
    /// Each start of a path that has been seen, and in how many ways it has gone on.
    branches: FxHashMap<Box<str>, u32>,
    /// The shapes of recent statements, by their text. Reading one takes some microseconds.
    statements: [FxHashMap<Box<[u8]>, Arc<str>>; 2],
    text: String,
}

impl Shapes {
    pub(crate) fn route(&mut self, method: &'static str, target: &str) -> Arc<str> {
        self.text.clear();
        self.text.extend([method, " "]);
        let path_start = self.text.len();
        for segment in route::segments(target) {
            let parent_end = self.text.len();
            self.text.extend(["/", segment]);
            if !self.admit_branch(path_start, parent_end) {
                self.text.truncate(parent_end);
                self.text.extend(["/", VARIABLE]);
            }
        }
        self.text.truncate(self.text.trim_end().len());
        self.finish(method)
    }

    /// Whether the path in `text` is known, or there is room for it.
    fn admit_branch(&mut self, path_start: usize, parent_end: usize) -> bool {
        let path = &self.text[path_start..];
        if self.branches.contains_key(path) {
            return true;
        }
        if self.branches.len() >= MAX_PATH_PREFIXES {
            return false;
        }
        let parent = &self.text[path_start..parent_end];
        if self.branches.get(parent).is_some_and(|&branches| branches >= MAX_BRANCHES) {
            return false;
        }
        *self.branches.entry(parent.into()).or_default() += 1;
        self.branches.insert(path.into(), 0);
        true
    }

    pub(crate) fn statement(&mut self, text: &[u8], dialect: Dialect) -> Arc<str> {
        if let Some(shape) = self.statements[dialect as usize].get(text) {
            return shape.clone();
        }
        self.text.clear();
        let verb = sql::write_shape(text, dialect, &mut self.text);
        let shape = self.finish(verb);
        let recent = &mut self.statements[dialect as usize];
        if recent.len() >= MAX_RECENT_STATEMENTS {
            recent.clear();
        }
        recent.insert(text.into(), shape.clone());
        shape
    }

    /// A task's name is kept if it reads like that of a function.
    pub(crate) fn task(&mut self, name: Option<&str>) -> Arc<str> {
        let is_plain = |it: char| it.is_alphanumeric() || "._-:".contains(it);
        self.text.clear();
        self.text.push_str(name.filter(|name| name.chars().all(is_plain)).unwrap_or("[task]"));
        self.finish("[task]")
    }

    /// The name for preparing the statement of this shape.
    pub(crate) fn preparation(&mut self, shape: &str) -> Arc<str> {
        self.text.clear();
        self.text.extend(["PREPARE ", shape]);
        self.finish("PREPARE")
    }

    /// `word` is one of the protocol's own.
    pub(crate) fn command(&mut self, word: &[u8]) -> Arc<str> {
        self.text.clear();
        self.text.extend(word.iter().map(|letter| char::from(letter.to_ascii_uppercase())));
        self.finish("COMMAND")
    }

    pub(crate) fn fixed(&mut self, name: &'static str) -> Arc<str> {
        self.text.clear();
        self.text.push_str(name);
        self.intern()
    }

    fn finish(&mut self, kind: &'static str) -> Arc<str> {
        if self.known.len() >= MAX_SHAPES && !self.known.contains(self.text.as_str()) {
            self.text.clear();
            self.text.extend([kind, OTHER]);
        }
        self.intern()
    }

    fn intern(&mut self) -> Arc<str> {
        if let Some(known) = self.known.get(self.text.as_str()) {
            return known.clone();
        }
        let shape = Arc::<str>::from(self.text.as_str());
        self.known.insert(shape.clone());
        shape
    }
}

/// The shapes of one connection's prepared statements.
#[derive(Default)]
pub(crate) struct Prepared(FxHashMap<u64, Arc<str>>);

impl Prepared {
    const MAX_STATEMENTS: usize = 4096;

    pub fn insert(&mut self, id: u64, shape: Arc<str>) {
        if self.0.len() >= Self::MAX_STATEMENTS {
            self.0.clear();
        }
        self.0.insert(id, shape);
    }

    pub fn remove(&mut self, id: u64) {
        self.0.remove(&id);
    }

    pub fn shape(&self, id: u64, shapes: &mut Shapes) -> Arc<str> {
        self.0.get(&id).cloned().unwrap_or_else(|| shapes.fixed("EXECUTE (prepared earlier)"))
    }
}
