//! The one sorter: producers push events in any order, and batches come out in time order.

use rustc_hash::FxHashMap;

use crate::{
    Batch, ByteRange, Event, Interner, LateNames, Loss, Lost, Nanos, Present, Tagged, ThreadId,
    Translator, TypeId,
};

#[derive(Default)]
pub struct Collector {
    pub names: Interner,
    /// Each thread's present names, by tid, so that all producers of a recording agree on them.
    pub threads: FxHashMap<u32, ThreadId>,
    /// A capture leaves these as it finishes.
    pub late_names: Vec<LateNames>,
    pending: Batch,
    spare_bytes: Vec<u8>,
}

impl Collector {
    #[inline]
    pub fn push(&mut self, event: Event) {
        self.pending.events.push(event);
    }

    /// Keeps bytes for an event that is pushed before the next drain.
    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) -> ByteRange {
        ByteRange::append(&mut self.pending.bytes, bytes)
    }

    /// As [`Self::bytes`], for entries written in place.
    pub fn tagged(&mut self, write: impl FnOnce(&mut Tagged)) -> ByteRange {
        let start = self.pending.bytes.len() as u32;
        write(&mut Tagged(&mut self.pending.bytes));
        match self.pending.bytes.len() as u32 - start {
            0 => ByteRange::default(),
            len => ByteRange { start, len },
        }
    }

    /// Adds entries to the tagged payload of the pending event at `index`.
    pub fn extend_payload(&mut self, index: usize, write: impl FnOnce(&mut Tagged)) {
        let ByteRange { start, len } = self.pending.events[index].payload;
        self.pending.events[index].payload = self.tagged(|out| {
            out.0.extend_from_within(start as usize..(start + len) as usize);
            write(out);
        });
    }

    /// As [`Self::bytes`], for the payload of a [`crate::Kind::Present`].
    pub fn present(&mut self, present: &Present) -> ByteRange {
        self.tagged(|out| present.encode(out.0))
    }

    pub fn fold(&mut self, event_type: TypeId, count: u64) {
        self.pending.folded.push((event_type, count));
    }

    /// Counts a loss. Those of one cause within one batch become one span.
    pub fn lose(&mut self, cause: Loss, count: u64, from: Nanos, to: Nanos) {
        match self.pending.losses.iter_mut().find(|lost| lost.cause == cause) {
            Some(lost) => {
                lost.count = lost.count.saturating_add(count);
                (lost.from, lost.to) = (lost.from.min(from), lost.to.max(to));
            }
            None if count > 0 => self.pending.losses.push(Lost { cause, count, from, to }),
            None => {}
        }
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.pending.notes.push(note.into());
    }

    /// How many events wait to be drained.
    pub fn pending(&self) -> usize {
        self.pending.events.len()
    }

    /// The size of the pending events' payloads.
    pub fn pending_bytes(&self) -> usize {
        self.pending.bytes.len()
    }

    /// The events that wait. Until the next drain, new ones follow in the order of their pushes.
    pub fn pending_mut(&mut self) -> &mut [Event] {
        &mut self.pending.events
    }

    /// The events that wait, and what their ids mean.
    pub fn pending_with_names(&self) -> (&[Event], &Interner) {
        (&self.pending.events, &self.names)
    }

    /// Replaces `batch` with the events up to `horizon`, in time order, and with everything else
    /// gathered since the last call. Equal times keep the order in which they were pushed.
    /// `Nanos::MAX` takes all.
    pub fn drain(&mut self, horizon: Nanos, batch: &mut Batch) {
        // The stable sort finds and merges the producers' ordered runs.
        self.pending.events.sort_by_key(|event| event.time);
        let ready = self.pending.events.partition_point(|event| event.time <= horizon);
        batch.clear();
        std::mem::swap(&mut self.pending, batch);
        self.pending.events.extend(batch.events.drain(ready..).map(|mut event| {
            event.payload =
                ByteRange::append(&mut self.spare_bytes, event.payload.of(&batch.bytes));
            event.attributes =
                ByteRange::append(&mut self.spare_bytes, event.attributes.of(&batch.bytes));
            event
        }));
        std::mem::swap(&mut self.pending.bytes, &mut self.spare_bytes);
        self.names.flush(&mut batch.definitions);
        batch.reached = match horizon {
            Nanos::MAX => batch.events.last().map_or(0, |event| event.time),
            horizon => horizon,
        };
    }

    /// Starts the tables afresh, so that an endless recording forgets the names that it no longer
    /// uses. Call it straight after a drain; later batches define their ids from 1 again.
    /// Producers keep their ids in a [`crate::PerGeneration`], which notices.
    pub fn start_generation(&mut self) {
        let old = std::mem::take(&mut self.names).into_tables();
        let mut translator = Translator::default();
        for event in &mut self.pending.events {
            translator.event(event, &old, &mut self.names);
        }
        for thread in self.threads.values_mut() {
            *thread = translator.thread(*thread, &old, &mut self.names);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FunctionKind, Kind, Tables};

    #[test]
    fn events_come_out_in_stable_order_with_their_own_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut collector, mut batch) = (Collector::default(), Batch::default());
        let (mut pushed, mut drained) = (Vec::new(), Vec::new());
        for round in 0..=100 {
            for _ in 0..random.usize(..20) {
                let (time, serial) = (round * 10 + random.u64(1..40), pushed.len().to_le_bytes());
                let payload = collector.bytes(&serial);
                collector.push(Event { time, payload, ..Event::default() });
                pushed.push((time, serial.to_vec()));
            }
            collector.drain(if round == 100 { Nanos::MAX } else { round * 10 + 10 }, &mut batch);
            drained.extend(
                batch.events.iter().map(|event| (event.time, batch.payload(event).to_vec())),
            );
        }
        pushed.sort_by_key(|event| event.0);
        assert_eq!(drained, pushed);
    }

    #[test]
    fn a_new_generation_keeps_only_the_names_in_use() {
        let (mut collector, mut batch) = (Collector::default(), Batch::default());
        for (time, name) in [(1, "old"), (9, "new")] {
            let frame = collector.names.named_frame(name, FunctionKind::Native);
            let stack = collector.names.stack([frame, frame]);
            collector.push(Event { time, stack, kind: Kind::Call { frame }, ..Event::default() });
        }
        collector.drain(5, &mut batch);
        collector.start_generation();
        collector.drain(Nanos::MAX, &mut batch);

        let mut tables = Tables::initial();
        tables.extend(&batch.definitions);
        assert_eq!(tables.strings, ["".into(), "new".into()]);
        let frames: Vec<_> = tables.frames_of(batch.events[0].stack).collect();
        assert_eq!(batch.events[0].kind, Kind::Call { frame: frames[0] });
        assert_eq!(
            frames.iter().map(|&frame| tables.frame_text(frame)).collect::<Vec<_>>(),
            ["new", "new"]
        );
    }
}
