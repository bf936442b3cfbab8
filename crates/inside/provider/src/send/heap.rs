//! The heap sampler's side. Unlike the other senders it keeps nothing for each thread, and once it
//! is connected it never calls `malloc`.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::Listeners;
use super::writer::Writer;
use crate::Events;
use crate::heap::{ALLOCATIONS, Allocation, FIRST_PART, FREES, Free, LAST_PART, Message};
pub use crate::os::monotonic;
use crate::process::{Process, SENDS_HEAP};
use crate::record::{Body, tag};
use crate::shared::SLOTS;

/// Small enough to waste little at the end of a chunk.
const PART_BYTES: usize = 1000;

/// Who listens, as of one moment.
#[derive(Clone, Copy)]
pub struct Audience(u64);

impl Audience {
    #[inline]
    pub fn now() -> Self {
        Self(Process::current().map_or(0, |process| process.memory.gate.load(Acquire)))
    }

    /// They differ whenever the audience does.
    pub fn bits(self) -> u64 {
        self.0
    }

    pub fn wants_allocations(self) -> bool {
        self.0 & u64::from_le_bytes([ALLOCATIONS.0; SLOTS]) != 0
    }

    pub fn wants_frees(self) -> bool {
        self.0 & u64::from_le_bytes([FREES.0; SLOTS]) != 0
    }
}

/// The stream to one session.
struct Channel {
    writer: Writer,
    /// It has had every allocation since the last fresh one.
    is_in_step: bool,
    /// The frees for which there was no room. Without them, their blocks would seem to leak.
    owed: Vec<Free>,
}

pub struct Sender {
    process: &'static Process,
    channels: [Option<Channel>; SLOTS],
    encoded: Vec<u8>,
}

impl Sender {
    /// Makes the process known to its recorders. The library must send nothing else.
    pub fn connect() -> Option<Self> {
        SENDS_HEAP.store(true, Relaxed);
        Some(Self { process: Process::get()?, channels: Default::default(), encoded: Vec::new() })
    }

    /// Ends the sampling for good, and has the trace say so.
    pub fn give_up() {
        Process::current().inspect(|process| process.memory.is_stuck.store(1, Release));
        Process::disconnect();
    }

    /// Whether some session has missed what the next allocation would rely on.
    pub fn needs_fresh_start(&mut self) -> bool {
        let mut needs = false;
        self.each(ALLOCATIONS, |channel, _| needs |= !channel.is_in_step);
        needs
    }

    pub fn allocation(&mut self, tid: u32, allocation: Allocation) {
        let is_fresh = allocation.is_fresh;
        self.encode(&Message::Allocation(allocation));
        let process = self.process;
        let listeners = Listeners::within(&process.memory.gate, ALLOCATIONS);
        for (slot, channel) in self.channels.iter_mut().enumerate() {
            let Some(channel) = channel else { continue };
            let now = process.now();
            channel.pay(now, tid);
            channel.is_in_step = listeners.has_slot(slot)
                && (channel.is_in_step || is_fresh)
                && channel.put(now, tag::HEAP, tid, &self.encoded);
        }
    }

    pub fn free(&mut self, tid: u32, free: Free) {
        self.encode(&Message::Free(free));
        let now = self.process.now();
        self.each(FREES, |channel, encoded| {
            channel.pay(now, tid);
            if !channel.put(now, tag::HEAP, tid, encoded) && channel.owed.len() < MOST_OWED {
                channel.owed.push(free);
            }
        });
    }

    fn encode(&mut self, message: &Message) {
        self.encoded.clear();
        let encoded = postcard::to_extend(message, std::mem::take(&mut self.encoded));
        self.encoded = encoded.unwrap_or_default();
    }

    /// Visits the sessions that want `events`, with the message that was encoded last.
    fn each(&mut self, events: Events, mut visit: impl FnMut(&mut Channel, &[u8])) {
        let memory = &self.process.memory;
        let listeners = Listeners::within(&memory.gate, events);
        for (slot, channel) in self.channels.iter_mut().enumerate() {
            let serial = memory.serials[slot].load(Acquire);
            if let Some(mut ended) = channel.take_if(|channel| channel.writer.serial != serial) {
                ended.writer.close(0);
            }
            if listeners.has_slot(slot) {
                let new = || {
                    let writer = Writer::new(self.process, slot, serial);
                    Channel { writer, is_in_step: false, owed: Vec::new() }
                };
                visit(channel.get_or_insert_with(new), &self.encoded);
            }
        }
    }
}

/// A recorder that stays stopped must not fill the program's memory.
const MOST_OWED: usize = 1 << 18;

impl Channel {
    fn put(&mut self, now: u64, tag: u8, tid: u32, message: &[u8]) -> bool {
        let last = message.len().div_ceil(PART_BYTES).saturating_sub(1);
        message.chunks(PART_BYTES).enumerate().all(|(index, first)| {
            let small = u32::from(index == 0) * FIRST_PART + u32::from(index == last) * LAST_PART;
            self.writer.put_body(now, tag, Body { small, large: tid.into(), first, second: &[] })
        })
    }

    fn pay(&mut self, now: u64, tid: u32) {
        while let Some(&free) = self.owed.last() {
            let mut buffer = [0; 32];
            let encoded = postcard::to_slice(&Message::Free(free), &mut buffer);
            if !encoded.is_ok_and(|encoded| self.put(now, tag::HEAP_AGAIN, tid, encoded)) {
                return;
            }
            self.owed.pop();
        }
    }
}
