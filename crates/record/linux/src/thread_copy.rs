//! Copies one thread's stack out of its process, to be named later.

use std::ops::Range;
use std::sync::Arc;

use stackloom_cpython::{Inspector, PythonFrame, RawTask, ThreadClues, ThreadState, Walk};
pub use stackloom_model::Position;
use stackloom_model::{Collector, Gil, Nanos};
use stackloom_resolve::{RawStack, Registers, Resolver};

use crate::procfs::Stat;
use crate::remote::{Footprint, Remote};

/// Native frames further than this from the innermost are cut, and counted.
const MAX_STACK_BYTES: u64 = 256 << 10;

/// What is kept of a thread from one copy to the next.
#[derive(Default)]
pub struct Trail {
    pub clues: ThreadClues,
    /// For a first thread, an address just above its outermost frame.
    stack_end: Option<u64>,
    footprint: Footprint,
    frames: usize,
}

impl Trail {
    pub fn new(pid: u32, tid: u32, own_tid: u32) -> Self {
        let clues = ThreadClues { native_id: own_tid, is_first: pid == tid, ..Default::default() };
        let stat = clues.is_first.then(|| Stat::read(pid, tid)).flatten();
        let stack_end = stat.map(|stat| stat.stack_start.wrapping_add(16));
        Self { clues, stack_end, ..Self::default() }
    }
}

#[derive(Default)]
pub struct ThreadCopy {
    /// `None` for a running thread that could not be stopped.
    pub registers: Option<Registers>,
    pub stack: Vec<u8>,
    pub python: Vec<PythonFrame>,
    pub walk: Walk,
    pub state: Option<ThreadState>,
    pub gil: Gil,
    pub gil_range: Option<Range<u64>>,
    pub task: Option<Arc<RawTask>>,
    pub step: u16,
}

impl ThreadCopy {
    /// Does only what needs the thread to hold still.
    pub fn take(
        memory: &mut Remote,
        pid: u32,
        inspector: Option<&mut Inspector>,
        trail: &mut Trail,
        registers: Option<Registers>,
    ) -> Self {
        let sp = registers.map_or(0, |registers| registers.sp);
        // Any other thread has its record at the end of its stack.
        let ends = [trail.stack_end, trail.clues.pointer].into_iter().flatten();
        let used = ends.filter_map(|end| end.checked_sub(sp)).min();
        let length = registers.map_or(0, |_| used.unwrap_or(u64::MAX).min(MAX_STACK_BYTES));
        let stack = memory.begin_with(pid, &trail.footprint, sp, length as usize);
        let mut copy = Self { registers, stack, ..Self::default() };

        let Some(inspector) = inspector else { return copy };
        trail.clues.sp = sp;
        copy.state = inspector.thread(memory, &trail.clues);
        if let Some(state) = copy.state {
            trail.clues.pointer = Some(state.id);
            copy.python.reserve(trail.frames + 8);
            copy.walk = inspector.walk(memory, state, &mut copy.python);
            copy.gil = inspector.gil(memory, state);
            copy.gil_range = inspector.gil_range(memory, state);
            copy.step = copy.walk.coroutine.map_or(0, |_| inspector.step(memory, state));
            trail.frames = copy.python.len();
        }
        memory.note_footprint(&mut trail.footprint);
        copy
    }

    /// Call it straight after [`Self::take`]. The thread may be running again.
    pub fn find_task(&mut self, memory: &Remote, inspector: &mut Inspector) {
        self.task = self.walk.coroutine.and_then(|frame| inspector.task_of(memory, &frame));
    }

    pub fn resolve(
        &self,
        pid: u32,
        time: Nanos,
        resolver: &mut Resolver,
        out: &mut Collector,
    ) -> Position {
        let raw = RawStack {
            pid,
            registers: self.registers,
            stack: &self.stack,

            python: &self.python,
            python_cut: self.walk.cut,
        };
        let stack = resolver.resolve(&raw, time, out);
        let task = resolver.task(pid, self.task.as_deref(), self.walk.coroutine, out);
        Position { stack, task, step: if task.is_none() { 0 } else { self.step }, gil: self.gil }
    }
}
