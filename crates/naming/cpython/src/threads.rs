//! Finds the state of a system thread among the interpreter's.

use std::time::{Duration, Instant};

use crate::Memory;
use crate::frames::innermost;
use crate::heap::Heap;

/// How long a list of states stays good, for each state in it, to tell that a thread has none.
const LIST_LIFE: Duration = Duration::from_micros(200);
/// The size of a C library's thread record, at most, up to the kernel's id for the thread.
const THREAD_RECORD_BYTES: usize = 1024;

/// What is known of a system thread. `pointer` alone settles the matter.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadClues {
    /// Its `pthread_self()`, which on x86-64 is the thread pointer. On Windows, its id.
    pub pointer: Option<u64>,
    /// The kernel's id for it, in its own pid namespace.
    pub native_id: u32,
    pub is_first: bool,
    pub sp: u64,
}

/// A `PyThreadState`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ThreadState {
    pub address: u64,
    /// `threading.get_ident()`.
    pub id: u64,
}

#[derive(Default)]
pub(crate) struct ThreadList {
    /// Each with its native id, or 0.
    states: Vec<(ThreadState, u64)>,
    read_at: Option<Instant>,
}

impl ThreadList {
    pub fn find<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        runtime: u64,
        clues: &ThreadClues,
    ) -> Option<ThreadState> {
        let found = self.search(heap, runtime, clues);
        // A thread that runs code may since have entered another interpreter.
        let is_settled =
            found.is_some_and(|state| runs_code(heap, state)) && !heap.has_subinterpreters(runtime);
        if is_settled || self.is_fresh(heap, runtime) {
            return found;
        }
        self.read_at = Some(Instant::now());
        self.states.clear();
        self.states
            .extend(heap.thread_states(runtime).filter_map(|address| describe(heap, address)));
        self.search(heap, runtime, clues)
    }

    /// The states from which the thread has entered the interpreter of `inner`, innermost first.
    /// An interpreter is taken to be entered from those that are older.
    pub fn outer_states<M: Memory>(
        &self,
        heap: &Heap<M>,
        inner: ThreadState,
    ) -> impl Iterator<Item = u64> {
        let interpreter =
            |state: ThreadState| heap.pointer(state.address, heap.layout.thread_interpreter);
        let own = self.states.iter().map(|&(state, _)| state).filter(move |it| it.id == inner.id);
        let outer = own.skip_while(move |&state| state != inner).skip(1).filter(move |&state| {
            describe(heap, state.address).is_some_and(|(now, _)| now == state)
                && interpreter(state) != interpreter(inner)
                && runs_code(heap, state)
        });
        outer.map(|state| state.address)
    }

    /// A new state goes to the head of the list, and its thread then fills in its ids.
    fn is_fresh<M: Memory>(&self, heap: &Heap<M>, runtime: u64) -> bool {
        let head = heap.thread_states(runtime).next().and_then(|address| describe(heap, address));
        let life = LIST_LIFE * self.states.len() as u32;
        head.as_ref() == self.states.first() && self.read_at.is_some_and(|at| at.elapsed() < life)
    }

    fn search<M: Memory>(
        &self,
        heap: &Heap<M>,
        runtime: u64,
        clues: &ThreadClues,
    ) -> Option<ThreadState> {
        let id = clues.pointer.or_else(|| self.deduce_id(heap, runtime, clues))?;
        // A thread has a state in each interpreter that it has entered, and the newest comes first.
        let mut own = self.states.iter().map(|&(state, _)| state).filter(|state| {
            state.id == id && heap.long(state.address, heap.layout.thread_id) == Some(id)
        });
        let first = own.next()?;
        let mut all = std::iter::once(first).chain(own);
        Some(all.find(|&state| runs_code(heap, state)).unwrap_or(first))
    }

    fn deduce_id<M: Memory>(
        &self,
        heap: &Heap<M>,
        runtime: u64,
        clues: &ThreadClues,
    ) -> Option<u64> {
        let native_id = u64::from(clues.native_id);
        if let Some((state, _)) = self.states.iter().find(|&&(_, id)| id == native_id && id != 0) {
            return Some(state.id);
        }
        // glibc and musl keep a thread's record just above its stack, but for the first thread's.
        let id = match clues.is_first {
            true => heap.long(runtime, heap.layout.runtime_main_thread)?,
            false => {
                self.states.iter().map(|state| state.0.id).filter(|&id| id > clues.sp).min()?
            }
        };
        let holds_native_id = (0..THREAD_RECORD_BYTES as u32)
            .step_by(4)
            .map_while(|offset| heap.int(id, offset))
            .any(|field| field == clues.native_id);
        holds_native_id.then_some(id)
    }
}

fn describe<M: Memory>(heap: &Heap<M>, address: u64) -> Option<(ThreadState, u64)> {
    let state = ThreadState { address, id: heap.long(address, heap.layout.thread_id)? };
    Some((state, heap.long(address, heap.layout.thread_native_id).unwrap_or(0)))
}

fn runs_code<M: Memory>(heap: &Heap<M>, state: ThreadState) -> bool {
    // From 3.15 an idle state points to a placeholder, which lies within it and has no caller.
    innermost(heap, state.address).is_some_and(|frame| {
        frame != 0
            && (heap.layout.minor < 15 || heap.pointer(frame, heap.layout.frame_previous).is_some())
    })
}
