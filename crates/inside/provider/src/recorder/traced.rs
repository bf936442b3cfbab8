//! One process's slot: which chunks it has taken, and how far they have been read.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use rustc_hash::FxHashMap;
use stackloom_model::{Loss, Nanos};

use super::drops::DropCounts;
use super::heap::HeapStream;
use super::output::Output;
use super::stream::{ProcessState, Stream};
use crate::clock::Scale;
use crate::record::Head;
use crate::ring::Ring;
use crate::shared::{CHUNK_WORDS, CHUNKS, Chunk, LOG_ENTRIES};
use crate::{Events, os};

/// How often to ask whether a process is still there. Calls that its death left open end then.
const LIVENESS_PERIOD: Nanos = 2_000_000;
const IDLE_LIVENESS_PERIOD: Nanos = 100_000_000;

pub struct Traced {
    process: ProcessState,
    memory: Arc<os::Memory>,
    slot: usize,
    ring: Ring,
    serial: u32,
    in_cycles: bool,
    /// How far the slot's log has been followed.
    taken: u32,
    drops: DropCounts,
    /// Chunks that this side could not map, since the last read.
    unmapped: u64,
    /// In the order in which they were taken, which is each thread's order.
    open: Vec<OpenChunk>,
    /// By the id that each thread has for itself.
    streams: FxHashMap<u32, Stream>,
    /// In their place, for a heap sampler, whose threads write one stream.
    heap: Option<HeapStream>,
    /// The process could change a chunk while it is being decoded.
    copy: Vec<u64>,
    checked_at: Nanos,
    died_by: Option<Nanos>,
}

struct OpenChunk {
    index: usize,
    tid: u32,
    base: u64,
    fresh: bool,
    /// How many words have been read.
    read: usize,
    /// As of the last survey, so that a thread's later chunk is never read before an earlier one.
    state: u32,
}

impl OpenChunk {
    fn used(&self) -> usize {
        ((self.state & Chunk::USED) as usize).clamp(self.read, CHUNK_WORDS)
    }
}

impl Traced {
    /// `slot` has been claimed. `None` if its ring cannot be mapped.
    pub fn new(
        pid: u32,
        identity: os::Identity,
        memory: Arc<os::Memory>,
        slot: usize,
        stacks: Events,
        heap: Option<HeapStream>,
    ) -> Option<Self> {
        // A recorder that was killed has left its gate open.
        memory.set_gate(slot, Events::NONE);
        memory.set_stacks(slot, stacks);
        let ring = Ring::new(slot);
        Some(Self {
            taken: ring.control(&memory)?.taken.load(Acquire),
            drops: DropCounts::of(&memory.drops[slot]),
            unmapped: 0,
            process: ProcessState::new(pid, identity),
            serial: memory.serials[slot].fetch_add(1, AcqRel).wrapping_add(1),
            in_cycles: memory.in_cycles.load(Relaxed) != 0,
            memory,
            slot,
            ring,
            open: Vec::new(),
            streams: FxHashMap::default(),
            heap,
            copy: Vec::new(),
            checked_at: 0,
            died_by: None,
        })
    }

    pub fn set_gate(&self, events: Events) {
        self.memory.set_gate(self.slot, events);
    }

    pub fn chunks_in_use(&self) -> usize {
        self.open.len()
    }

    fn scale(&self, cycles: Scale) -> Scale {
        if self.in_cycles { cycles } else { Scale::NANOSECONDS }
    }

    /// Takes note of what there is to read. Returns its size in words, and its earliest time.
    pub fn survey(&mut self, now: Nanos, cycles: Scale) -> (u64, Nanos) {
        let has_calls = || self.streams.values().any(Stream::has_open_calls);
        let unchecked = now - self.checked_at;
        if self.died_by.is_none()
            && (unchecked > IDLE_LIVENESS_PERIOD || unchecked > LIVENESS_PERIOD && has_calls())
        {
            self.checked_at = now;
            self.died_by = (!self.memory.owner_lives()).then(os::monotonic);
        }

        let Some(control) = self.ring.control(&self.memory) else { return (0, now) };
        let taken = control.taken.load(Acquire);
        for number in 0..(taken.wrapping_sub(self.taken) as usize).min(LOG_ENTRIES) {
            let entry = control.log[(self.taken as usize + number) % LOG_ENTRIES].load(Relaxed);
            if (entry >> 32) as u32 == self.serial && self.open.len() < CHUNKS {
                let index = entry as usize % CHUNKS;
                let Some(chunk) = self.ring.chunk(&self.memory, index) else {
                    self.unmapped += 1;
                    continue;
                };
                let tid = if self.heap.is_some() { 0 } else { chunk.tid.load(Relaxed) };
                let base = chunk.base.load(Relaxed);
                let fresh = chunk.fresh.load(Relaxed) != 0;
                self.open.push(OpenChunk { index, tid, base, fresh, read: 0, state: 0 });
            }
        }
        self.taken = taken;

        let (mut words, mut earliest) = (0, u64::MAX);
        for open in &mut self.open {
            let Some(chunk) = self.ring.chunk(&self.memory, open.index) else { continue };
            if open.state & Chunk::CLOSED == 0 {
                open.state = chunk.state.load(Acquire);
            }
            if open.read < open.used() {
                words += (open.used() - open.read) as u64;
                let elapsed = match open.read {
                    0 => 0,
                    read => Head(chunk.words[read].load(Relaxed)).elapsed(),
                };
                earliest = earliest.min(open.base.wrapping_add(elapsed));
            }
        }
        (words, if words == 0 { now } else { self.scale(cycles).time(earliest) })
    }

    /// Decodes what was surveyed, up to the output's limit. Returns whether that was the last. A
    /// burst of more than `most_words` lowers the limit.
    pub fn read(&mut self, output: &mut Output, cycles: Scale, most_words: usize) -> bool {
        let Some(control) = self.ring.control(&self.memory) else { return true };
        let (drops, scale) = (&self.memory.drops[self.slot], self.scale(cycles));
        let mut unfinished = Vec::new();
        self.open.retain_mut(|open| {
            if output.words > most_words && open.read == 0 {
                output.limit = scale.time(open.base).clamp(output.floor, output.limit);
            }
            let is_closed = open.state & Chunk::CLOSED != 0;
            if open.read == open.used() && !is_closed
                || scale.time(open.base) > output.limit
                || unfinished.contains(&open.tid)
            {
                return true;
            }
            if self.streams.len() >= 2 * CHUNKS && !self.streams.contains_key(&open.tid) {
                self.streams.drain().for_each(|(_, mut stream)| stream.end(output));
            }
            let Some(chunk) = self.ring.chunk(&self.memory, open.index) else { return false };
            let words = &chunk.words[open.read..open.used()];
            self.copy.clear();
            self.copy.extend(words.iter().map(|word| word.load(Relaxed)));
            open.read += if let Some(heap) = &mut self.heap {
                heap.decode(&self.copy, open.base, scale, &mut self.process, output)
            } else {
                let stream = self.streams.entry(open.tid);
                let stream = stream.or_insert_with(|| Stream::new(&self.process, open.tid));
                stream.prepare(&self.process, output);
                if std::mem::take(&mut open.fresh) {
                    stream.resume_after_gap(output);
                }
                stream.decode(&self.copy, open.base, scale, &mut self.process, output)
            };
            if open.read < open.used() {
                unfinished.push(open.tid);
                return true;
            }
            if open.state & Chunk::THREAD_ENDED != 0
                && let Some(mut stream) = self.streams.remove(&open.tid)
            {
                stream.end(output);
            }
            if is_closed {
                control.unread[open.index / 64].fetch_and(!(1 << (open.index % 64)), Release);
                drops.returned_chunks.fetch_add(1, Release);
            }
            !is_closed
        });

        if self.unmapped > 0 {
            let count = std::mem::take(&mut self.unmapped);
            output.collector.lose(Loss::BuffersLost, count, output.floor, output.limit);
        }
        self.drops.report(drops, scale, &mut self.process, output);
        let what = super::what_is_sent(self.heap.is_some());
        if self.memory.out_of_memory.load(Relaxed) != 0 {
            let note = format!("its later {what} are missing, because it ran out of memory");
            self.process.note(&note, output);
        }
        if self.memory.is_stuck.load(Relaxed) != 0 {
            let note =
                format!("its later {what} are missing, because a thread stopped in a sample");
            self.process.note(&note, output);
        }
        self.died_by.is_some_and(|time| time <= output.limit)
    }

    pub fn earliest_open_present(&self) -> Option<Nanos> {
        self.process.presents.earliest()
    }

    pub fn expire_presents(&mut self, output: &mut Output, all: bool) {
        self.process.presents.expire(all, output);
    }

    /// Ends the open calls now, and with `threads_too` the threads.
    pub fn end_calls(&mut self, output: &mut Output, threads_too: bool) {
        if let Some(heap) = self.heap.as_mut().filter(|_| threads_too) {
            heap.end(&self.process, output);
        }
        for stream in self.streams.values_mut() {
            stream.prepare(&self.process, output);
            stream.last = stream.last.max(output.limit);
            match threads_too {
                true => stream.end(output),
                false => stream.end_calls(output),
            }
        }
    }
}

impl Drop for Traced {
    fn drop(&mut self) {
        self.set_gate(Events::NONE);
        // A thread that waits for room gives up at this.
        self.memory.serials[self.slot].fetch_add(1, Release);
        self.memory.release(self.slot);
    }
}
