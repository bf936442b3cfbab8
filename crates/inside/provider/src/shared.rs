//! The layout of the memory that a process shares with its recorders.
//!
//! It consists of atomics alone, and starts as zeros, so whatever one side writes, the other side's
//! view of it is sound. A [`Header`] comes first, and then for each slot a [`Control`] and the
//! [`Segment`]s of its ring. Each part is mapped only once it is needed.

use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::Events;

/// Changes with the layout and with the records.
pub const MAGIC: u64 = u64::from_le_bytes(*b"loomprv4");
/// How many sessions can listen to one process, as in ETW.
pub const SLOTS: usize = 8;
/// A thread that has sent an event holds one chunk, so this also limits such threads.
pub const CHUNKS: usize = 2048;
pub const CHUNKS_PER_SEGMENT: usize = 32;
pub const CHUNK_WORDS: usize = 1021;
pub const LOG_ENTRIES: usize = 2 * CHUNKS;

/// Parts start at multiples of this, as Windows and the largest pages of aarch64 require.
const ALIGNMENT_BYTES: usize = 64 << 10;
pub const RING_BYTES: usize = CHUNKS * size_of::<Chunk>();
#[cfg(any(target_os = "linux", windows))]
pub const FILE_BYTES: usize = control_offset(SLOTS);
const _: () = assert!(size_of::<Control>() <= ALIGNMENT_BYTES);

pub const fn control_offset(slot: usize) -> usize {
    ALIGNMENT_BYTES + slot * (ALIGNMENT_BYTES + RING_BYTES)
}

pub const fn segment_offset(slot: usize, segment: usize) -> usize {
    control_offset(slot) + ALIGNMENT_BYTES + segment * size_of::<Segment>()
}

/// A part of the memory.
///
/// # Safety
/// The type consists of atomics alone.
pub unsafe trait Part {}
// SAFETY: see the fields of each.
unsafe impl Part for Header {}
// SAFETY: as above.
unsafe impl Part for Control {}
// SAFETY: as above.
unsafe impl Part for Segment {}

/// All that a process maps while nobody listens.
#[repr(C)]
pub struct Header {
    pub magic: AtomicU64,
    /// A byte for each slot: the [`Events`] that its session wants.
    pub gate: AtomicU64,
    /// The same, for the events that are to carry a stack.
    pub stacks: AtomicU64,
    /// Counts each slot's sessions, so that a thread notices a new one.
    pub serials: [AtomicU32; SLOTS],
    /// The process's id for itself.
    pub owner: AtomicU32,
    /// 1 if times are in cycles, and 0 if they are in nanoseconds.
    pub in_cycles: AtomicU32,
    /// 1 once the process has stopped waiting for recorders, and runs on.
    pub settled: AtomicU32,
    /// 1 once the process has stopped sending for good, because an allocation failed.
    pub out_of_memory: AtomicU32,
    /// 1 if the memory is a heap sampler's, which only recorders of the heap attach to.
    pub is_heap: AtomicU32,
    /// 1 once that sampler has stopped for good, because a thread did not let go of its lock.
    pub is_stuck: AtomicU32,
    pub drops: [Drops; SLOTS],
}

/// The events that did not reach one slot. Apart from the gate, which all threads keep reading.
#[repr(C, align(64))]
pub struct Drops {
    pub ring_full: AtomicU64,
    pub too_many_threads: AtomicU64,
    /// When the latest gap began.
    pub since: AtomicU64,
    /// Counts the parts of the ring that the process could not map.
    pub failed_maps: AtomicU32,
    /// Counts the chunks that the recorder has handed back. After one, there may be room again.
    pub returned_chunks: AtomicU32,
}

/// Which of a slot's chunks are in use.
#[repr(C)]
pub struct Control {
    /// How many chunks threads have taken. Each has an entry in `log`: the session's serial, and
    /// below it the chunk's index.
    pub taken: AtomicU32,
    pub log: [AtomicU64; LOG_ENTRIES],
    /// A bit for each chunk, set by the process as it takes it, and cleared by the recorder.
    pub unread: [AtomicU64; CHUNKS / 64],
}

pub type Segment = [Chunk; CHUNKS_PER_SEGMENT];

/// Records of one thread, in time order.
#[repr(C, align(4096))]
pub struct Chunk {
    /// How many words are complete, with [`Chunk::CLOSED`] and [`Chunk::THREAD_ENDED`].
    pub state: AtomicU32,
    /// In the thread's own pid namespace.
    pub tid: AtomicU32,
    /// 1 if this is the thread's first chunk, or its first after a gap.
    pub fresh: AtomicU32,
    /// The time from which the records count.
    pub base: AtomicU64,
    pub words: [AtomicU64; CHUNK_WORDS],
}

impl Chunk {
    pub const USED: u32 = 0xffff;
    pub const CLOSED: u32 = 1 << 16;
    pub const THREAD_ENDED: u32 = 1 << 17;
}

impl Header {
    pub fn gate_of(&self, slot: usize) -> Events {
        Events((self.gate.load(Relaxed) >> (8 * slot)) as u8)
    }

    pub fn set_gate(&self, slot: usize, events: Events) {
        set_byte(&self.gate, slot, events);
    }

    pub fn set_stacks(&self, slot: usize, events: Events) {
        set_byte(&self.stacks, slot, events);
    }
}

/// In two steps and not in a loop, which the other side could keep from ending.
fn set_byte(word: &AtomicU64, slot: usize, events: Events) {
    word.fetch_and(!(u64::from(!events.0) << (8 * slot)), AcqRel);
    word.fetch_or(u64::from(events.0) << (8 * slot), Release);
}
