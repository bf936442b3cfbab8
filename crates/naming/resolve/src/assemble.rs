//! Puts a thread's native and Python frames into one stack.

use stackloom_cpython::{GcState, PythonFrame};
use stackloom_model::{FrameId, FunctionKind, GC_FRAME, Interner};
use stackloom_symbols::{Arch, NativeFrame, Symbols};

use crate::classify::{Classified, Classifier, FrameClass, plumbing};
use crate::codes::Codes;
use crate::gc::{Collection, find_collection};
use crate::join::{greenlet_depth, join};
use crate::{Mapped, RawStack, nuitka};

/// What names a stack's frames.
pub(crate) struct Namers<'a> {
    pub symbols: &'a mut Symbols,
    pub codes: &'a mut Codes,
    pub names: &'a mut Interner,
    /// The interpreter's code, if the process has one.
    pub interpreter: Option<&'a Mapped>,
    /// 13 for Python 3.13.
    pub minor: u32,
}

/// What was learned of a stack, besides its frames.
pub(crate) struct Assembled {
    /// The native frames reach the root, which for a greenlet is its own.
    pub is_whole: bool,
    pub is_greenlet: bool,
    pub has_unnamed_generated_code: bool,
}

/// Its lists are working space that is kept from one stack to the next. All are leaf first.
#[derive(Default)]
pub(crate) struct Assembler {
    pub classifier: Classifier,
    /// The stack that was assembled last.
    pub frames: Vec<FrameId>,
    native: Vec<NativeFrame>,
    functions: Vec<(FrameId, Classified)>,
    classes: Vec<FrameClass>,
    inner: Vec<usize>,
    located: Vec<PythonFrame>,
}

impl Assembler {
    pub fn assemble(&mut self, raw: &RawStack, namers: &mut Namers) -> Assembled {
        self.native.clear();
        let unwound = raw.registers.is_none_or(|registers| {
            namers.symbols.unwind(Arch::HOST, raw.pid, registers, raw.stack, &mut self.native)
        });
        let gc_state = raw.python.first().map(|leaf| leaf.gc);
        self.classify(raw.pid, gc_state == Some(GcState::Idle), namers);
        let greenlet = greenlet_depth(&self.classes);
        self.classes.truncate(greenlet.unwrap_or(usize::MAX));
        let is_whole = unwound || greenlet.is_some() || self.is_unstarted_thread(namers.names);
        let is_complete = is_whole && !raw.python_cut;
        let mut python = raw.python;
        if is_complete && greenlet.is_none() && nuitka::is_compiled(python, &self.classes) {
            nuitka::locate(raw, &self.native, &self.classes, &mut self.located);
            python = &self.located;
            // Its `main` starts a Python program, and does not embed one.
            let mains = self.classes.iter_mut().filter(|class| **class == FrameClass::Main);
            mains.for_each(|class| *class = FrameClass::Launcher);
        }
        join(&self.native, &self.classes, python, is_complete, &mut self.inner);
        if namers.minor >= 13 {
            self.find_python_jit(namers.names);
        }
        let collection = gc_state.and_then(|state| self.collection(state, raw.python.len()));
        self.add_frames(raw, collection, namers);
        Assembled {
            is_whole,
            is_greenlet: greenlet.is_some(),
            has_unnamed_generated_code: self.classes.contains(&FrameClass::Generated),
        }
    }

    fn classify(&mut self, pid: u32, is_outside_gc: bool, namers: &mut Namers) {
        self.functions.clear();
        for &NativeFrame { ip, .. } in &self.native {
            let interpreter = namers.interpreter.filter(|code| code.contains(ip));
            let frame = namers.symbols.frames(pid, ip, false, namers.names)[0];
            let classified = self.classifier.classify(
                frame,
                (pid, ip),
                interpreter,
                namers.symbols,
                namers.names,
            );
            if is_outside_gc {
                classified.gc.count(false);
            }
            self.functions.push((frame, *classified));
        }
        self.classes.clear();
        self.classes.extend(self.functions.iter().map(|(_, function)| function.class));
    }

    /// Generated code that the evaluator itself enters is that of CPython's JIT, from 3.13.
    fn find_python_jit(&mut self, names: &Interner) {
        for index in (1..self.classes.len()).rev() {
            if self.classes[index - 1] != FrameClass::Generated {
                continue;
            }
            let caller = self.functions[index].1;
            let is_evaluator = match self.classes[index] {
                FrameClass::Evaluator => true,
                // A stripped evaluator's cold part has no name, but it runs Python frames.
                FrameClass::Unnamed => self.inner[index] > self.inner[index - 1],
                FrameClass::Trampoline => caller.class == FrameClass::Generated,
                FrameClass::Api => name_of(caller.shown, names).starts_with("_PyJIT"),
                _ => false,
            };
            if is_evaluator {
                self.classes[index - 1] = FrameClass::Trampoline;
            }
        }
    }

    /// A thread that has yet to run is at the end of `clone`, where glibc has no unwind entry.
    fn is_unstarted_thread(&self, names: &Interner) -> bool {
        let [(_, only)] = self.functions[..] else { return false };
        only.class == FrameClass::CLibrary && name_of(only.shown, names).contains("clone")
    }

    fn collection(&mut self, state: GcState, python_frames: usize) -> Option<Collection> {
        let collection = find_collection(state, |index| self.functions[index].1.gc, &self.inner)?;
        if state == GcState::Collecting && collection.python == 0 {
            for &(frame, _) in &self.functions[collection.native.clone()] {
                self.classifier.gc_evidence(frame)?.count(true);
            }
        }
        (collection.python < python_frames).then_some(collection)
    }

    fn add_frames(&mut self, raw: &RawStack, collection: Option<Collection>, namers: &mut Namers) {
        self.frames.clear();
        let collecting = collection.as_ref().map_or(0..0, |it| it.native.clone());
        let mut python = PythonFrames {
            frames: raw.python,
            added: 0,
            collection_below: collection.map(|it| it.python),
        };
        let leaves = self.inner.partition_point(|&count| count == 0);
        for (index, is_plumbing) in plumbing(&self.classes, leaves).enumerate() {
            python.add_until(self.inner[index], &mut self.frames, namers);
            let function = self.functions[index].1;
            // With no Python frame, as while it starts, the interpreter is all there is to see.
            if collecting.contains(&index) || is_plumbing && !raw.python.is_empty() {
                self.frames.push(function.hidden);
                continue;
            }
            match function.class {
                // The debug information of the interpreter and the C library is slow to load.
                FrameClass::Foreign => {
                    let ip = self.native[index].ip;
                    let inlined = namers.symbols.frames(raw.pid, ip, true, namers.names);
                    self.frames.extend(inlined.iter().rev());
                }
                FrameClass::Generated if self.frames.last() == Some(&function.shown) => {}
                _ => self.frames.push(function.shown),
            }
        }
        python.add_until(raw.python.len(), &mut self.frames, namers);
    }
}

fn name_of(frame: FrameId, names: &Interner) -> &str {
    &names[names[names[frame].function].name]
}

/// The Python frames of a stack, as they are put among the native ones.
struct PythonFrames<'a> {
    frames: &'a [PythonFrame],
    added: usize,
    collection_below: Option<usize>,
}

impl PythonFrames<'_> {
    #[inline]
    fn add_until(&mut self, end: usize, stack: &mut Vec<FrameId>, namers: &mut Namers) {
        let run = &self.frames[self.added..end];
        if !run.is_empty() && self.collection_below == Some(self.added) {
            stack.push(namers.names.named_frame(GC_FRAME, FunctionKind::Native));
        }
        for recursion in
            run.chunk_by(|one, next| (one.code, one.offset) == (next.code, next.offset))
        {
            let frame = namers.codes.frame(&recursion[0], namers.minor, namers.names);
            stack.extend(std::iter::repeat_n(frame, recursion.len()));
        }
        self.added = end;
    }
}
