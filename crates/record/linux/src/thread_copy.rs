//! Copies one thread's stack out of its process.

use stackloom_cpython::{Inspector, ThreadClues};
pub use stackloom_model::Position;
use stackloom_resolve::Registers;
use stackloom_sampler::ThreadCopy;

use crate::procfs::Stat;
use crate::remote::{Footprint, Remote};

/// Copies one thread again and again, and keeps what makes the next copy cheap.
#[derive(Default)]
pub struct Copier {
    pub clues: ThreadClues,
    /// For a first thread, an address just above its outermost frame.
    stack_end: Option<u64>,
    footprint: Footprint,
    frames: usize,
}

impl Copier {
    pub fn new(pid: u32, tid: u32, own_tid: u32) -> Self {
        let clues = ThreadClues { native_id: own_tid, is_first: pid == tid, ..Default::default() };
        let stat = clues.is_first.then(|| Stat::read(pid, tid)).flatten();
        let stack_end = stat.map(|stat| stat.stack_start.wrapping_add(16));
        Self { clues, stack_end, ..Self::default() }
    }

    /// Does only what needs the thread to hold still. Without `registers` it reads no native stack.
    pub fn copy(
        &mut self,
        memory: &mut Remote,
        tid: u32,
        inspector: Option<&mut Inspector>,
        registers: Option<Registers>,
    ) -> ThreadCopy {
        let sp = registers.map_or(self.clues.sp, |registers| registers.sp);
        self.clues.sp = sp;
        // Any other thread has its record at the end of its stack.
        let ends = [self.stack_end, self.clues.pointer].into_iter().flatten();
        let used = ends.filter_map(|end| end.checked_sub(sp)).min().unwrap_or(u64::MAX);
        let length = registers.map_or(0, |_| used.min(ThreadCopy::MAX_STACK_BYTES));
        let stack = memory.begin_with(tid, &self.footprint, sp, length as usize);
        let mut copy = ThreadCopy { registers, stack, ..ThreadCopy::default() };

        let Some(inspector) = inspector else { return copy };
        copy.python.reserve(self.frames + 8);
        copy.read_python(memory, inspector, &self.clues);
        self.clues.pointer = copy.state.map(|state| state.id).or(self.clues.pointer);
        self.frames = copy.python.len();
        memory.note_footprint(&mut self.footprint);
        copy
    }
}
