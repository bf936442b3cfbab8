//! Copies of records, which wait until those of the other CPUs have come too.

use std::sync::LazyLock;

use stackloom_etl::{Clock, Cursor, Record};
use stackloom_model::{ByteRange, Nanos};

/// Past this many bytes, records are counted and dropped.
const MOST_BYTES: usize = 256 << 20;

/// Stands in where a record is kept apart from its own clock.
static NO_CLOCK: LazyLock<Clock> = LazyLock::new(|| Clock::new(0, 0, 1));

struct Entry {
    time: Nanos,
    /// Without what it borrowed.
    record: Record<'static>,
    /// The payload, the schema, the provider's traits and the stack.
    parts: [ByteRange; 4],
}

#[derive(Default)]
pub struct Backlog {
    entries: Vec<Entry>,
    bytes: Vec<u8>,
    clock: Option<Clock>,
    pub dropped: u64,
    /// The latest time among the records so far.
    pub newest: Nanos,
}

impl Backlog {
    pub fn push(&mut self, record: &Record) {
        if self.bytes.len() + self.entries.len() * size_of::<Entry>() > MOST_BYTES {
            self.dropped += 1;
            return;
        }
        let Record { items, payload, .. } = *record;
        let stack = items.stack.map_or(&[][..], |stack| stack.rest);
        let parts = [payload, items.schema, items.provider_traits, stack];
        let parts = parts.map(|part| ByteRange::append(&mut self.bytes, part));
        let Record { cpu, pid, tid, level, task, keywords, activity, pointer_size, .. } = *record;
        let mut bare = Record::bare(&NO_CLOCK, record.ticks, record.descriptor, &[]);
        bare = Record { cpu, pid, tid, level, task, keywords, activity, pointer_size, ..bare };
        bare.items.related_activity = items.related_activity;
        bare.items.stack = items.stack.map(|stack| Cursor::with_pointers(&[], stack.pointer_size));
        let time = record.time();
        (self.clock, self.newest) = (Some(*record.clock), self.newest.max(time));
        self.entries.push(Entry { time, record: bare, parts });
    }

    /// Gives `take` the records up to `horizon`, in time order, and forgets them.
    pub fn drain(&mut self, horizon: Nanos, mut take: impl FnMut(&Record)) {
        let Some(clock) = self.clock else { return };
        if self.entries.iter().all(|entry| entry.time > horizon) {
            return;
        }
        self.entries.sort_by_key(|entry| entry.time);
        let ready = self.entries.partition_point(|entry| entry.time <= horizon);
        for entry in self.entries.drain(..ready) {
            let mut record = Record { clock: &clock, ..entry.record };
            let stack;
            [record.payload, record.items.schema, record.items.provider_traits, stack] =
                entry.parts.map(|part| part.of(&self.bytes));
            record.items.stack.iter_mut().for_each(|frames| frames.rest = stack);
            take(&record);
        }
        let old = std::mem::take(&mut self.bytes);
        for part in self.entries.iter_mut().flat_map(|entry| &mut entry.parts) {
            *part = ByteRange::append(&mut self.bytes, part.of(&old));
        }
    }
}
