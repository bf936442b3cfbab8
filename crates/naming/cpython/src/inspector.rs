//! Answers questions about one running interpreter, and remembers what makes the next one cheap.

use std::ops::Range;
use std::sync::Arc;

use stackloom_model::Gil;

use crate::frames::{Walker, read_code};
use crate::greenlets::Greenlets;
use crate::heap::{Global, Heap, at};
use crate::tasks::Tasks;
use crate::threads::ThreadList;
use crate::trio::Trio;
use crate::{
    ABSENT, Code, CodeKey, GcState, Memory, Offsets, PythonFrame, RawTask, ThreadClues,
    ThreadState, Walk,
};

/// An interpreter as it is loaded in a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interpreter {
    pub offsets: Offsets,
    /// The address of `_PyRuntime`.
    pub runtime: u64,
}

impl Interpreter {
    /// Such as `3.14t`.
    pub fn version(&self) -> String {
        let layout = &self.offsets.layout;
        format!("3.{}{}", layout.minor, "t".repeat(layout.free_threaded as usize))
    }
}

pub struct Inspector {
    interpreter: Interpreter,
    walker: Walker,
    threads: ThreadList,
    /// The main interpreter and its GIL, from 3.12. They never move.
    main_gil: Option<(u64, u64)>,
    active_threads: Global,
    tasks: Tasks,
    trio: Trio,
    greenlets: Greenlets,
}

impl Inspector {
    pub fn new(interpreter: Interpreter) -> Self {
        Self {
            interpreter,
            walker: Walker::default(),
            threads: ThreadList::default(),
            main_gil: None,
            active_threads: Global::default(),
            tasks: Tasks::new(interpreter.runtime),
            trio: Trio::new(interpreter.runtime),
            greenlets: Greenlets::new(interpreter.runtime),
        }
    }

    pub fn interpreter(&self) -> &Interpreter {
        &self.interpreter
    }

    /// `None` for a thread that Python does not know.
    pub fn thread(&mut self, memory: &impl Memory, clues: &ThreadClues) -> Option<ThreadState> {
        let heap = Heap::new(memory, &self.interpreter.offsets);
        self.threads.find(&heap, self.interpreter.runtime, clues)
    }

    /// Replaces `frames` with those of the thread, leaf first.
    pub fn walk(
        &mut self,
        memory: &impl Memory,
        state: ThreadState,
        frames: &mut Vec<PythonFrame>,
    ) -> Walk {
        let offsets = self.interpreter.offsets;
        let heap = Heap::new(memory, &offsets);
        let states = std::iter::once(state.address).chain(self.threads.outer_states(&heap, state));
        let walk = self.walker.walk(&heap, states, frames);
        if let Some(leaf) = frames.first_mut() {
            let holds_gil = || self.gil(memory, state) == Gil::Held;
            leaf.gc = GcState::read(&heap, state.address, holds_gil).unwrap_or_default();
        }
        walk
    }

    /// As [`Self::walk`], for a sampler inside the program whose thread has the state at `address`.
    /// It reads only that thread's frames, since all else may be freed under it.
    pub fn walk_own_thread(
        &mut self,
        memory: &impl Memory,
        address: u64,
        frames: &mut Vec<PythonFrame>,
    ) -> Walk {
        let heap = Heap::new(memory, &self.interpreter.offsets);
        self.walker.walk(&heap, std::iter::once(address), frames)
    }

    /// The code that frames have named for the first time since the last call.
    pub fn take_new_code(&mut self) -> impl Iterator<Item = (CodeKey, Code)> {
        self.walker.new_code.drain(..)
    }

    /// The code object that lies at `address` now.
    pub fn code_at(&self, memory: &impl Memory, address: u64) -> Option<Code> {
        let heap = Heap::new(memory, &self.interpreter.offsets);
        heap.is(address, "code").then(|| read_code(&heap, address))?
    }

    /// Makes all code new again.
    pub fn forget_code(&mut self) {
        self.walker.forget_code();
        self.tasks.forget();
    }

    /// Where the struct of the thread's GIL lies. A wait on an address in it is a wait for the GIL.
    pub fn gil_range(&mut self, memory: &impl Memory, state: ThreadState) -> Option<Range<u64>> {
        let heap = Heap::new(memory, &self.interpreter.offsets);
        let start = match heap.layout.runtime_gil {
            ABSENT => {
                let interpreter = heap.pointer(state.address, heap.layout.thread_interpreter)?;
                if self.main_gil.is_none() {
                    let main = heap.interpreters(self.interpreter.runtime).last()?;
                    self.main_gil = Some((main, heap.pointer(main, heap.layout.interpreter_gil)?));
                }
                let known = self.main_gil.filter(|&(main, _)| main == interpreter);
                known
                    .map(|(_, gil)| gil)
                    .or_else(|| heap.pointer(interpreter, heap.layout.interpreter_gil))?
            }
            offset => at(self.interpreter.runtime, offset),
        };
        let enabled = heap.int(start, heap.layout.gil_enabled) != Some(0);
        enabled.then(|| start..at(start, heap.layout.gil_size))
    }

    pub fn gil(&mut self, memory: &impl Memory, state: ThreadState) -> Gil {
        let range = self.gil_range(memory, state);
        let heap = Heap::new(memory, &self.interpreter.offsets);
        let holder = range.and_then(|gil| {
            let locked = heap.int(gil.start, heap.layout.gil_locked)?;
            Some((locked, heap.word(gil.start, heap.layout.gil_last_holder)?))
        });
        match holder {
            None => Gil::Unknown,
            Some((1, holder)) if holder == state.address => Gil::Held,
            Some(_) => Gil::Released,
        }
    }

    /// Differs between two callbacks of an event loop, and so between two steps of a task. A switch
    /// of greenlets changes it too.
    pub fn step(&self, memory: &impl Memory, state: ThreadState) -> u16 {
        let offset = self.interpreter.offsets.layout.thread_context_version;
        memory.u32(at(state.address, offset)).unwrap_or(0) as u16
    }

    /// The name that `threading` has for the thread whose [`ThreadState::id`] is `id`.
    pub fn thread_name(&mut self, memory: &impl Memory, id: u64) -> Option<String> {
        let Interpreter { offsets, runtime } = &self.interpreter;
        let heap = Heap::new(memory, offsets);
        let active = self.active_threads.get(&heap, *runtime, "threading", &["_active"]);
        // A pointer is small enough to be its own hash.
        let thread =
            active.and_then(|active| heap.dict(active)?.into_iter().find(|entry| entry.hash == id));
        let name = thread.and_then(|thread| heap.str(heap.attribute(thread.value, "_name")?));
        let is_main = || heap.long(*runtime, heap.layout.runtime_main_thread) == Some(id);
        name.or_else(|| is_main().then(|| "MainThread".into()))
    }

    /// The task whose outermost coroutine is, or a moment ago was, at the address of
    /// `coroutine`. If that frame is not fresh, the task may be a later one with other code.
    pub fn task_of(
        &mut self,
        memory: &impl Memory,
        coroutine: &PythonFrame,
    ) -> Option<Arc<RawTask>> {
        let heap = Heap::new(memory, &self.interpreter.offsets);
        let of_asyncio = self.tasks.task_of(&heap, &mut self.walker, coroutine);
        of_asyncio.or_else(|| self.trio.task_of(&heap, &mut self.walker, coroutine.address))
    }

    /// Makes the next [`Self::suspended_tasks`] know every greenlet, however long that takes.
    /// Otherwise it finds the old ones of a large heap only over many calls.
    pub fn find_all_greenlets(&mut self, memory: &impl Memory) {
        self.greenlets.search_whole_heap(&Heap::new(memory, &self.interpreter.offsets));
    }

    /// As [`Self::find_all_greenlets`], as a recording begins: only in a program that uses gevent,
    /// and with a lower limit.
    pub fn find_old_greenlets(&mut self, memory: &impl Memory) {
        self.greenlets.search_at_start(&Heap::new(memory, &self.interpreter.offsets));
    }

    /// Every task that waits and every suspended greenlet, with its frames, leaf first.
    pub fn suspended_tasks(
        &mut self,
        memory: &impl Memory,
    ) -> Vec<(Arc<RawTask>, Vec<PythonFrame>)> {
        let heap = Heap::new(memory, &self.interpreter.offsets);
        let mut tasks = self.tasks.suspended(&heap, &mut self.walker);
        tasks.extend(self.trio.suspended(&heap, &mut self.walker));
        tasks.extend(self.greenlets.suspended(&heap, &mut self.walker));
        tasks
    }
}
