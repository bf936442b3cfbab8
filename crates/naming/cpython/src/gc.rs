//! The garbage collector's state, and its lists of objects.

use crate::heap::{Heap, at};
use crate::{ABSENT, Memory};

/// What an interpreter's garbage collector means to one thread. The BPF walker has the same enum.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum GcState {
    #[default]
    Idle,
    /// Some thread is in a collection. It runs a finalizer, or has let other threads run.
    Active,
    /// As far as the interpreter's data can tell, this thread is collecting.
    Collecting,
    /// Another thread has stopped the world for a collection.
    WorldStopped,
}

impl GcState {
    pub fn from_number(number: u32) -> Self {
        match number {
            1 => Self::Active,
            2 => Self::Collecting,
            3 => Self::WorldStopped,
            _ => Self::Idle,
        }
    }

    /// `holds_gil` is asked only during a collection.
    pub(crate) fn read<M: Memory>(
        heap: &Heap<M>,
        state: u64,
        holds_gil: impl FnOnce() -> bool,
    ) -> Option<Self> {
        let layout = heap.layout;
        let interpreter = heap.pointer(state, layout.thread_interpreter)?;
        if heap.int(interpreter, layout.interpreter_collecting)? == 0 {
            return Some(Self::Idle);
        }
        if layout.free_threaded == 1 {
            return Some(match heap.pointer(interpreter, layout.interpreter_stopped_by) {
                Some(collector) if collector == state => Self::Collecting,
                Some(_) => Self::WorldStopped,
                None => Self::Active,
            });
        }
        let new_objects = heap.int(interpreter, layout.interpreter_young_count).unwrap_or(0);
        Some(if new_objects == 0 && holds_gil() { Self::Collecting } else { Self::Active })
    }
}

/// The size of `PyGC_Head`, which lies before its object and links to the next and the previous.
const LINK_BYTES: u32 = 16;
const LINK_FLAGS: u64 = 3;

/// The collector's circular lists, which hold every container, the newest last.
pub(crate) struct Generations {
    /// Youngest first, and then the frozen objects.
    pub heads: [u64; Self::COUNT],
}

impl Generations {
    pub const COUNT: usize = 4;

    /// `None` during a collection, which takes the lists apart, and in a free-threaded build.
    pub fn of<M: Memory>(heap: &Heap<M>, interpreter: u64) -> Option<Self> {
        let objects = heap.objects;
        let is_collecting = heap.int(interpreter, heap.layout.interpreter_collecting)? != 0;
        if is_collecting || objects.interpreter_generations == ABSENT {
            return None;
        }
        let head = |age: u32| objects.interpreter_generations + age * objects.generation_size;
        let offsets = [head(0), head(1), head(2), objects.interpreter_permanent_generation];
        Some(Self { heads: offsets.map(|offset| at(interpreter, offset)) })
    }

    /// The links before `start`, newest first. It ends early where the list changes meanwhile.
    pub fn links_before<M: Memory>(&self, heap: &Heap<M>, start: u64) -> impl Iterator<Item = u64> {
        let previous = move |&link: &u64| {
            let previous = heap.pointer(link, 8)? & !LINK_FLAGS;
            let is_linked = heap.word(previous, 0)? & !LINK_FLAGS == link;
            (is_linked && !self.heads.contains(&previous)).then_some(previous)
        };
        std::iter::successors(Some(start), previous).skip(1)
    }

    pub fn object(link: u64) -> u64 {
        at(link, LINK_BYTES)
    }
}
