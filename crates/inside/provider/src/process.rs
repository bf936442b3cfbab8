//! A traced process's shared memory, and how its threads take chunks from it.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::ring::Ring;
use crate::shared::{CHUNKS, Chunk, Header, LOG_ENTRIES, MAGIC, SLOTS};
use crate::{Events, clock, os};

/// With this many chunks in use, it is worth asking whether the recorder is still there.
const SUSPICIOUS_BACKLOG: usize = 32;
/// If threads hold this many chunks, it is they that have filled the ring, and not a backlog.
const MOST_CHUNKS: usize = CHUNKS / 8 * 7;

static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
/// Whether this library is the heap sampler.
pub static SENDS_HEAP: AtomicBool = AtomicBool::new(false);
/// A plain flag and not a lock, because a fork has to be able to reset it.
static PROGRESS: AtomicU8 = AtomicU8::new(UNTRIED);
const UNTRIED: u8 = 0;
const CONNECTING: u8 = 1;
const DONE: u8 = 2;

pub struct Process {
    pub memory: os::Memory,
    in_cycles: bool,
    rings: [Ring; SLOTS],
    pools: Mutex<[Pool; SLOTS]>,
}

#[derive(Default)]
struct Pool {
    serial: u32,
    /// The chunks that threads write to, which may be left from an earlier session.
    held: [u64; CHUNKS / 64],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Refusal {
    /// The recorder has yet to hand chunks back.
    Full,
    TooManyThreads,
    SessionEnded,
}

impl Process {
    /// `None` if the memory could not be made.
    #[inline]
    pub fn get() -> Option<&'static Self> {
        Self::current().or_else(Self::connect)
    }

    #[inline]
    pub fn current() -> Option<&'static Self> {
        // SAFETY: the pointer is null or comes from a leaked box.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    #[cold]
    fn connect() -> Option<&'static Self> {
        static WATCHES_FORKS: AtomicBool = AtomicBool::new(false);
        if PROGRESS.load(Acquire) == DONE {
            return Self::current();
        }
        if !WATCHES_FORKS.swap(true, Relaxed) {
            os::in_forked_child(Self::forget);
        }
        if PROGRESS.compare_exchange(UNTRIED, CONNECTING, Acquire, Acquire).is_err() {
            while PROGRESS.load(Acquire) == CONNECTING {
                std::thread::sleep(Duration::from_micros(100));
            }
            return Self::current();
        }
        let (memory, in_cycles) = (os::Memory::create(), os::cycles_are_reliable());
        if let Ok(memory) = &memory {
            memory.owner.store(std::process::id(), Relaxed);
            memory.in_cycles.store(in_cycles.into(), Relaxed);
            memory.is_heap.store(SENDS_HEAP.load(Relaxed).into(), Relaxed);
            memory.magic.store(MAGIC, Release);
        }
        os::announce(memory.as_ref());
        if let Ok(memory) = memory {
            memory.settled.store(1, Release);
            let rings = std::array::from_fn(Ring::new);
            let process = Self { memory, in_cycles, rings, pools: Mutex::default() };
            CURRENT.store(Box::into_raw(Box::new(process)), Release);
        }
        PROGRESS.store(DONE, Release);
        Self::current()
    }

    /// From now on, nobody listens to this process. It allocates nothing.
    pub fn disconnect() {
        PROGRESS.store(DONE, Release);
        CURRENT.store(ptr::null_mut(), Release);
    }

    /// A forked child makes memory of its own at its first event.
    extern "C" fn forget() {
        if let Some(parent) = Self::current() {
            CURRENT.store(ptr::null_mut(), Release);
            // SAFETY: this is the child's only thread, and it touches its writers only after it has
            // checked that they belong to the current process.
            unsafe {
                parent.rings.iter().for_each(|ring| ring.abandon());
                parent.memory.abandon();
            }
        }
        PROGRESS.store(UNTRIED, Release);
    }

    #[inline]
    pub fn now(&self) -> u64 {
        if self.in_cycles { clock::cycles() } else { os::monotonic() }
    }

    /// Takes the lowest free chunk, so that little is ever mapped. `prepare` sets it up before the
    /// recorder hears of it. Returns it with its index.
    pub fn take_chunk(
        &self,
        slot: usize,
        serial: u32,
        prepare: impl FnOnce(&Chunk),
    ) -> Result<(&Chunk, usize), Refusal> {
        let header: &Header = &self.memory;
        let mut pools = self.pools.lock().unwrap_or_else(PoisonError::into_inner);
        let (pool, ring) = (&mut pools[slot], &self.rings[slot]);
        if header.serials[slot].load(Acquire) != serial {
            return Err(Refusal::SessionEnded);
        }
        let cannot_map = || {
            header.drops[slot].failed_maps.fetch_add(1, Relaxed);
            Refusal::Full
        };
        let control = ring.control(&self.memory).ok_or_else(cannot_map)?;
        if std::mem::replace(&mut pool.serial, serial) != serial {
            control.unread.iter().for_each(|bits| bits.store(0, Relaxed));
        }
        let busy =
            pool.held.iter().zip(&control.unread).map(|(held, unread)| held | unread.load(Acquire));
        let free = busy.enumerate().find(|&(_, bits)| bits != u64::MAX);
        let index = free.map_or(CHUNKS, |(word, bits)| 64 * word + bits.trailing_ones() as usize);
        if index >= SUSPICIOUS_BACKLOG && self.memory.claim(slot) {
            header.set_gate(slot, Events::NONE);
            header.serials[slot].fetch_add(1, Release);
            self.memory.release(slot);
            return Err(Refusal::SessionEnded);
        }
        if index == CHUNKS {
            let held: usize = pool.held.iter().map(|bits| bits.count_ones() as usize).sum();
            return Err(if held < MOST_CHUNKS { Refusal::Full } else { Refusal::TooManyThreads });
        }
        let chunk = ring.chunk(&self.memory, index).ok_or_else(cannot_map)?;
        pool.held[index / 64] |= 1 << (index % 64);
        control.unread[index / 64].fetch_or(1 << (index % 64), Relaxed);
        prepare(chunk);
        let taken = control.taken.load(Relaxed);
        control.log[taken as usize % LOG_ENTRIES]
            .store(u64::from(serial) << 32 | index as u64, Relaxed);
        control.taken.store(taken.wrapping_add(1), Release);
        Ok((chunk, index))
    }

    pub fn let_go(&self, slot: usize, index: usize) {
        let mut pools = self.pools.lock().unwrap_or_else(PoisonError::into_inner);
        pools[slot].held[index / 64] &= !(1 << (index % 64));
    }
}
