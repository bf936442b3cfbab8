//! One thread's stream of records to one session.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::{Function, PROGRAM_TRACES_CALLS};
use crate::process::{Process, Refusal};
use crate::record::{Body, FUNCTION_ENTRIES, Head, MAX_ELAPSED, tag};
use crate::shared::{CHUNK_WORDS, Chunk};
use crate::{Events, os};

/// How long a program that traces its calls waits for room. Whoever asks for calls wants all of
/// them. Any other program never waits: it may be in production, where a stall is worse than a gap.
const WAIT_FOR_ROOM: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_micros(500);
/// In a gap, a thread tries again after this many records even if no chunk was handed back, since
/// the recorder may have died. Each try costs system calls.
const DROPS_BETWEEN_TRIES: u32 = 1024;

pub struct Writer {
    process: &'static Process,
    slot: usize,
    pub serial: u32,
    chunk: Option<&'static Chunk>,
    index: usize,
    used: usize,
    base: u64,
    /// Nothing has been written since the start, or since a gap.
    fresh: bool,
    gap: Option<Gap>,
    /// The key of the function that the recorder has in each entry of this thread's table.
    entries: Vec<u32>,
}

/// A stretch in which records are dropped.
struct Gap {
    cause: Refusal,
    /// How many chunks the recorder had handed back by the last try, and the drops since then.
    returned_chunks: u32,
    drops: u32,
}

impl Writer {
    pub fn new(process: &'static Process, slot: usize, serial: u32) -> Self {
        Self {
            process,
            slot,
            serial,
            chunk: None,
            index: 0,
            used: 0,
            base: 0,
            fresh: true,
            gap: None,
            entries: Vec::new(),
        }
    }

    #[inline]
    pub fn call(&mut self, now: u64, function: &Function) {
        let entry = function.key as usize % FUNCTION_ENTRIES;
        if self.entries.get(entry) == Some(&function.key) || self.define(now, entry, function) {
            self.put(now, tag::CALL, entry);
        }
    }

    #[cold]
    fn define(&mut self, now: u64, entry: usize, function: &Function) -> bool {
        let defined = self.put_body(now, tag::FUNCTION, function.body(function.key));
        if defined {
            self.entries.resize(self.entries.len().max(entry + 1), 0);
            self.entries[entry] = function.key;
        }
        defined
    }

    #[inline]
    pub fn put(&mut self, now: u64, tag: u8, argument: usize) {
        if let Some(chunk) = self.reserve(now, tag, 1) {
            chunk.words[self.used].store(Head::new(tag, argument, now - self.base).0, Relaxed);
            self.used += 1;
            chunk.state.store(self.used as u32, Release);
        }
    }

    #[inline]
    pub fn put_body(&mut self, now: u64, tag: u8, body: Body) -> bool {
        let Some(chunk) = self.reserve(now, tag, 1 + body.len().div_ceil(8)) else {
            return false;
        };
        let mut used = self.used;
        let mut put = |word| {
            chunk.words[used].store(word, Relaxed);
            used += 1;
        };
        put(Head::new(tag, body.len(), now - self.base).0);
        body.for_each_word(put);
        self.used = used;
        chunk.state.store(used as u32, Release);
        true
    }

    #[inline]
    fn reserve(&mut self, now: u64, tag: u8, words: usize) -> Option<&'static Chunk> {
        let fits = self.used + words <= CHUNK_WORDS && now.wrapping_sub(self.base) <= MAX_ELAPSED;
        match self.chunk {
            Some(chunk) if fits => Some(chunk),
            _ => self.next_chunk(now, tag),
        }
    }

    #[cold]
    fn next_chunk(&mut self, now: u64, tag: u8) -> Option<&'static Chunk> {
        self.close(0);
        let drops = &self.process.memory.drops[self.slot];
        let returned_chunks = drops.returned_chunks.load(Acquire);
        let is_hopeless =
            |gap: &Gap| gap.returned_chunks == returned_chunks && gap.drops < DROPS_BETWEEN_TRIES;
        if !self.gap.as_ref().is_some_and(is_hopeless) {
            match self.take_chunk(now) {
                Ok((chunk, index)) => {
                    (self.chunk, self.index) = (Some(chunk), index);
                    (self.used, self.base) = (0, now);
                    (self.fresh, self.gap) = (false, None);
                    return self.chunk;
                }
                Err(Refusal::SessionEnded) => return None,
                Err(cause) => {
                    if self.gap.is_none() {
                        drops.since.store(now, Relaxed);
                    }
                    self.fresh = true;
                    self.gap = Some(Gap { cause, returned_chunks, drops: 0 });
                }
            }
        }
        let events = self.events_in(tag);
        let gap = self.gap.as_mut()?;
        gap.drops += 1;
        match gap.cause {
            Refusal::TooManyThreads => drops.too_many_threads.fetch_add(events, Release),
            _ => drops.ring_full.fetch_add(events, Release),
        };
        None
    }

    fn take_chunk(&self, now: u64) -> Result<(&'static Chunk, usize), Refusal> {
        let prepare = |chunk: &Chunk| {
            chunk.state.store(0, Relaxed);
            chunk.tid.store(os::thread_id(), Relaxed);
            chunk.fresh.store(self.fresh.into(), Relaxed);
            chunk.base.store(now, Relaxed);
        };
        let mut began = None;
        loop {
            match self.process.take_chunk(self.slot, self.serial, prepare) {
                Err(Refusal::Full)
                    if self.may_wait()
                        && began.get_or_insert_with(Instant::now).elapsed() < WAIT_FOR_ROOM =>
                {
                    std::thread::sleep(RETRY_PAUSE);
                }
                taken => return taken,
            }
        }
    }

    fn may_wait(&self) -> bool {
        let wanted = self.process.memory.gate_of(self.slot);
        let gets_calls = wanted.any_of(Events::INSTRUMENT)
            || wanted.any_of(Events::CALLS) && PROGRAM_TRACES_CALLS.load(Relaxed);
        gets_calls && self.gap.is_none()
    }

    /// How many events the trace lacks for a dropped record. A call takes its return with it, and a
    /// definition its call. The recorder makes up for a dropped return.
    fn events_in(&self, tag: u8) -> u64 {
        let wanted = self.process.memory.gate_of(self.slot);
        match tag {
            tag::CALL | tag::FUNCTION => {
                u64::from(wanted.any_of(Events::PUSH)) + u64::from(wanted.any_of(Events::POP))
            }
            tag::RETURN
            | tag::FRAME
            | tag::TASK
            | tag::FILTER
            | tag::PRESENT_NEWS
            | tag::HEAP_AGAIN => 0,
            _ => 1,
        }
    }

    pub fn close(&mut self, flags: u32) {
        if let Some(chunk) = self.chunk.take() {
            chunk.state.store(self.used as u32 | Chunk::CLOSED | flags, Release);
            self.process.let_go(self.slot, self.index);
        }
    }
}
