//! The code objects that captures have defined, and their interned frames.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_cpython::{Code, CodeKey, PythonFrame};
use stackloom_model::{Frame, FrameId, Function, FunctionKind, Interner};

/// How many definitions may be added before a new epoch lets the unused ones go.
const EPOCH_DEFINITIONS: usize = 1 << 15;
const UNKNOWN_CODE: &str = "[unknown Python code]";

#[derive(Default)]
pub(crate) struct Codes {
    /// Each with the last epoch in which it was defined or used.
    defined: FxHashMap<CodeKey, (Arc<Code>, u32)>,
    /// Every process that runs a function defines it anew, so equal code is kept once.
    distinct: FxHashSet<Arc<Code>>,
    frames: FxHashMap<(CodeKey, i32), FrameId>,
    added: usize,
    has_coroutines: bool,
    pub epoch: u32,
    pub dropped: Vec<CodeKey>,
}

impl Codes {
    pub fn define(&mut self, key: CodeKey, code: Code) {
        self.has_coroutines |= code.is_coroutine();
        let code = self.distinct.get(&code).cloned().unwrap_or_else(|| {
            let code = Arc::new(code);
            self.distinct.insert(code.clone());
            code
        });
        self.added += usize::from(self.defined.insert(key, (code, self.epoch)).is_none());
    }

    pub fn is_crowded(&self) -> bool {
        self.added > EPOCH_DEFINITIONS
    }

    /// Forgets all ids, and the code that was not used in the epoch that ends.
    pub fn start_epoch(&mut self) {
        let unused = self.defined.extract_if(|_, (_, used)| *used != self.epoch);
        self.dropped = unused.map(|(key, _)| key).collect();
        self.distinct.retain(|code| Arc::strong_count(code) > 1);
        self.frames = FxHashMap::default();
        self.added = 0;
        self.epoch += 1;
    }

    pub fn qualname(&mut self, key: CodeKey) -> &str {
        self.get(key).map_or(UNKNOWN_CODE, |code| &code.qualname)
    }

    /// Two captures give the same code different keys.
    pub fn are_same(&self, one: CodeKey, other: CodeKey) -> bool {
        let name = |key| self.defined.get(&key).map(|(code, _)| (&code.qualname, code.first_line));
        one == other || name(one) == name(other)
    }

    pub fn get(&mut self, key: CodeKey) -> Option<&Code> {
        let (code, used) = self.defined.get_mut(&key)?;
        *used = self.epoch;
        Some(code)
    }

    pub fn outermost_coroutine(&self, leaf_first: &[PythonFrame]) -> Option<PythonFrame> {
        let frames = if self.has_coroutines { leaf_first } else { &[] };
        let mut recursions = frames.chunk_by(|callee, caller| callee.code == caller.code).rev();
        let is_coroutine = |key| self.defined.get(key).is_some_and(|(code, _)| code.is_coroutine());
        recursions.find(|frames| is_coroutine(&frames[0].code))?.last().copied()
    }

    #[inline]
    pub fn frame(&mut self, frame: &PythonFrame, minor: u32, names: &mut Interner) -> FrameId {
        match self.frames.get(&(frame.code, frame.offset)) {
            Some(&id) => id,
            None => self.name(frame, minor, names),
        }
    }

    fn name(&mut self, frame: &PythonFrame, minor: u32, names: &mut Interner) -> FrameId {
        let Some(code) = self.get(frame.code) else {
            return names.named_frame(UNKNOWN_CODE, FunctionKind::Python);
        };
        let function = Function {
            name: names.string(&code.qualname),
            kind: FunctionKind::Python,
            file: names.string(&code.filename),
            first_line: code.first_line,
            plumbing: code.is_trampoline(),
            ..Function::default()
        };
        let function = names.intern(function);
        let line = code.line(minor, frame.offset);
        let id = names.intern(Frame { function, line, ..Frame::default() });
        self.frames.insert((frame.code, frame.offset), id);
        id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_code_is_kept_once_until_nothing_uses_it() {
        let named = |name: &str| Code { qualname: name.into(), ..Code::default() };
        let mut codes = Codes::default();
        for key in 0..100 {
            codes.define(CodeKey(key), named(if key < 50 { "early" } else { "late" }));
        }
        assert_eq!(codes.distinct.len(), 2);

        codes.start_epoch();
        assert_eq!(codes.qualname(CodeKey(70)), "late");
        codes.start_epoch();
        assert_eq!(codes.distinct.len(), 1);
        assert_eq!(codes.qualname(CodeKey(70)), "late");
        assert_eq!(codes.qualname(CodeKey(7)), UNKNOWN_CODE);
    }
}
