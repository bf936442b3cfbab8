//! The index of a long trace. After each segment of events comes its digest: the few of them that
//! leave a consumer in the same state as all of them do. A reader that has no interest in the
//! segment's time takes the digest instead.

use std::collections::BTreeMap;

use stackloom_model::*;

use crate::digest_ranges::{Kept, Ranges};

/// A reader reads at least one whole segment, and every other one's digest.
pub const SEGMENT_EVENTS: u32 = 256 << 10;
/// A segment with fewer events, as the last can be, is read as fast as its digest.
pub const SMALLEST_SEGMENT_EVENTS: u32 = 8 << 10;
const MAX_EVENTS: usize = 32 << 10;
const MAX_PAYLOAD_BYTES: usize = 4 << 20;
/// An outbound call is told at its end. One this long can reach back past a reader's margin.
const LONG_CALL: Nanos = 100_000_000;
/// A wait takes up to this many events: a switch, its description, a wake and another switch.
const EVENTS_OF_A_WAIT: usize = 4;

#[derive(Clone, Copy, Default)]
struct Numbered {
    /// Its place in the segment.
    number: u32,
    event: Event,
}

/// The events of a thread that end the wait that it was in, and that begin the one that it is in.
#[derive(Clone, Default)]
struct Edges {
    count: usize,
    first: [Numbered; EVENTS_OF_A_WAIT],
    /// A ring.
    last: [Numbered; EVENTS_OF_A_WAIT],
    open_calls: Vec<Numbered>,
}

#[derive(Default)]
pub struct Digest {
    /// How many events the segment has.
    pub segment_events: u32,
    /// By thread id, from 1: its place in `threads`.
    slots: Vec<u32>,
    threads: Vec<Edges>,
    /// Presents, counters, lifetimes, and returns from the calls of earlier segments.
    lasting: Vec<Numbered>,
    /// By block: the segment's allocations that it has not freed whole.
    allocations: BTreeMap<u64, Numbered>,
    bytes: Vec<u8>,
    is_too_large: bool,
    ranges: Ranges,
}

impl Digest {
    /// `pids` are by thread id.
    #[inline]
    pub fn absorb(&mut self, event: &Event, bytes: &[u8], pids: &[u32]) {
        let number = self.segment_events;
        self.segment_events += 1;
        if self.is_too_large {
            return;
        }
        match event.kind {
            Kind::Generic
            | Kind::TaskSample { .. }
            | Kind::WaitTarget { .. }
            | Kind::Fault { .. }
            | Kind::Outbound { duration: ..LONG_CALL, .. } => {}
            Kind::Sample { .. }
            | Kind::WaitSample { .. }
            | Kind::Waiting { .. }
            | Kind::BriefWaits { .. } => {
                self.note(event.thread, number, event);
            }
            Kind::Wake { target, .. } => self.note(target, number, event),
            Kind::Switch { from, to, .. } => {
                self.note(from, number, event);
                self.note(to, number, event);
            }
            Kind::Call { .. } => {
                self.edges(event.thread).open_calls.push(Numbered { number, event: *event })
            }
            Kind::Return if self.edges(event.thread).open_calls.pop().is_some() => {}
            Kind::Allocation { block, .. } => {
                let (payload, attributes) = Default::default();
                let event = Event { payload, attributes, ..*event };
                self.allocations.insert(block, Numbered { number, event });
            }
            Kind::Free { block, bytes } if self.cancel(block, bytes) => {}
            Kind::Mark { phase: Phase::Instant, .. } => {}
            Kind::Mark { .. } => {
                let payload = event.payload.of(bytes);
                self.is_too_large |= self.ranges.size() >= MAX_EVENTS;
                if !self.is_too_large {
                    let pid = pids.get(event.thread.index()).copied().unwrap_or(0);
                    self.ranges
                        .absorb(pid, Kept { number, event: *event, payload: payload.into() });
                }
            }
            Kind::Counter { counter, .. } if counter.is_audit() => {}
            _ => self.keep(number, event, bytes),
        }
    }

    /// Forgets an allocation of this segment, if `freed` is all of it.
    fn cancel(&mut self, block: u64, freed: u64) -> bool {
        let kind = self.allocations.get(&block).map(|kept| kept.event.kind);
        matches!(kind, Some(Kind::Allocation { bytes, .. }) if bytes <= freed)
            && self.allocations.remove(&block).is_some()
    }

    #[inline]
    fn edges(&mut self, thread: ThreadId) -> &mut Edges {
        if self.slots.get(thread.index()).is_none_or(|&slot| slot == 0) {
            self.slots.resize(self.slots.len().max(thread.index() + 1), 0);
            self.threads.push(Edges::default());
            self.slots[thread.index()] = self.threads.len() as u32;
        }
        &mut self.threads[self.slots[thread.index()] as usize - 1]
    }

    #[inline]
    fn note(&mut self, thread: ThreadId, number: u32, event: &Event) {
        if thread.is_none() {
            return;
        }
        let edges = self.edges(thread);
        let place = match edges.count {
            count @ ..EVENTS_OF_A_WAIT => &mut edges.first[count],
            count => &mut edges.last[count % EVENTS_OF_A_WAIT],
        };
        *place = Numbered { number, event: *event };
        edges.count += 1;
    }

    fn keep(&mut self, number: u32, event: &Event, bytes: &[u8]) {
        self.is_too_large |=
            self.lasting.len() >= MAX_EVENTS || self.bytes.len() >= MAX_PAYLOAD_BYTES;
        if !self.is_too_large {
            let payload = ByteRange::append(&mut self.bytes, event.payload.of(bytes));
            let event = Event { payload, attributes: ByteRange::default(), ..*event };
            self.lasting.push(Numbered { number, event });
        }
    }

    /// The digest, unless it would save a reader too little.
    pub fn finish(mut self) -> Option<Batch> {
        if self.is_too_large {
            return None;
        }
        for Kept { number, event, payload } in std::mem::take(&mut self.ranges).finish() {
            let whole = ByteRange { start: 0, len: payload.len() as u32 };
            self.keep(number, &Event { payload: whole, ..event }, &payload);
        }
        let mut kept = self.lasting;
        kept.extend(self.allocations.into_values());
        for Edges { count, first, last, open_calls } in &self.threads {
            let edges = first.iter().chain(last).take(*count).chain(open_calls);
            kept.extend(edges.map(|&Numbered { number, event }| {
                let (payload, attributes) = Default::default();
                Numbered { number, event: Event { payload, attributes, ..event } }
            }));
        }
        kept.sort_by_key(|kept| kept.number);
        kept.dedup_by_key(|kept| kept.number);
        let is_useful = !self.is_too_large && kept.len() <= MAX_EVENTS;
        let events = kept.into_iter().map(|kept| kept.event).collect();
        is_useful.then(|| Batch { events, bytes: self.bytes, ..Batch::default() })
    }
}
