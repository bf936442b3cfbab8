//! One thread's stream of records to one session.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use super::Function;
use crate::os;
use crate::process::{Process, Refusal};
use crate::record::{Body, Head, MAX_ELAPSED, PLACES, tag};
use crate::shared::{CHUNK_WORDS, Chunk};

/// How long a thread waits for room, before it drops events until there is some. Whoever traces
/// calls wants all of them; marks are sent in production, where a stall is worse than a gap.
const PATIENCE_FOR_CALLS: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_millis(100);

pub struct Lane {
    process: &'static Process,
    slot: usize,
    pub serial: u32,
    chunk: Option<&'static Chunk>,
    index: usize,
    used: usize,
    base: u64,
    /// Nothing has been written since the start, or since a gap.
    fresh: bool,
    dropping: bool,
    /// The key of the function that the recorder has at each place.
    places: Vec<u32>,
}

impl Lane {
    pub fn new(process: &'static Process, slot: usize, serial: u32) -> Self {
        let (chunk, places) = (None, Vec::new());
        let (fresh, dropping) = (true, false);
        Self { process, slot, serial, chunk, index: 0, used: 0, base: 0, fresh, dropping, places }
    }

    #[inline]
    pub fn call(&mut self, now: u64, function: &Function) {
        let place = function.key as usize % PLACES;
        if self.places.get(place) == Some(&function.key) || self.define(now, place, function) {
            self.put(now, tag::CALL, place);
        }
    }

    #[cold]
    fn define(&mut self, now: u64, place: usize, function: &Function) -> bool {
        let defined = self.put_body(now, tag::FUNCTION, function.body(function.key));
        if defined {
            self.places.resize(self.places.len().max(place + 1), 0);
            self.places[place] = function.key;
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
        let ring = &self.process.memory.slots[self.slot];
        let prepare = |index: usize| {
            let chunk = &ring.chunks[index];
            chunk.state.store(0, Relaxed);
            chunk.tid.store(os::thread_id(), Relaxed);
            chunk.fresh.store(self.fresh.into(), Relaxed);
            chunk.base.store(now, Relaxed);
        };
        let patience = if self.places.is_empty() { PATIENCE } else { PATIENCE_FOR_CALLS };
        let mut began = None;
        loop {
            // Taking costs system calls while the ring is full, so look first.
            let worth_trying = !self.dropping
                || ring.lost.load(Relaxed).is_multiple_of(1024)
                || ring.unread.iter().any(|bits| bits.load(Relaxed) != u64::MAX);
            let taken = match worth_trying {
                true => self.process.take_chunk(self.slot, self.serial, prepare),
                false => Err(Refusal::Full),
            };
            match taken {
                Ok(index) => {
                    (self.index, self.used, self.base) = (index, 0, now);
                    (self.fresh, self.dropping) = (false, false);
                    self.chunk = Some(&ring.chunks[index]);
                    return self.chunk;
                }
                Err(Refusal::SessionEnded) => return None,
                Err(Refusal::Full) if self.dropping => break,
                Err(Refusal::Full)
                    if began.get_or_insert_with(Instant::now).elapsed() > patience =>
                {
                    ring.lost_since.store(now, Relaxed);
                    break;
                }
                Err(Refusal::Full) => std::thread::sleep(Duration::from_micros(500)),
            }
        }
        (self.fresh, self.dropping) = (true, true);
        // A call and its return count as one, and a stack or news is part of its event.
        if !matches!(tag, tag::RETURN | tag::FRAME | tag::TASK | tag::PRESENT_NEWS) {
            ring.lost.fetch_add(1, Release);
        }
        None
    }

    pub fn close(&mut self, flags: u32) {
        if let Some(chunk) = self.chunk.take() {
            chunk.state.store(self.used as u32 | Chunk::CLOSED | flags, Release);
            self.process.let_go(self.slot, self.index);
        }
    }
}
