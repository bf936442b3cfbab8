//! The first pass: all cores count the records, fill the catalog and note when each buffer starts.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use stackloom_model::{Nanos, Needs};

use super::log::{Buffer, Log, Room};
use crate::providers::RecordKind;
use crate::record::TypeKey;
use crate::{Catalog, Record, kernel};

/// Another thread is worth starting for this many bytes of records.
const BYTES_PER_THREAD: usize = 1 << 20;
const MOST_THREADS: usize = 8;
/// The merge makes 56 bytes of each two in a compact batch. Real batches hardly compress at all.
const LARGEST_SWITCH_EXPANSION: usize = 16;

#[derive(Default)]
pub struct Survey {
    pub types: IndexMap<TypeKey, Tally, FxBuildHasher>,
    /// The buffers that hold records for the decoder.
    pub visits: Vec<Visit>,
    /// The times of the first and the last record.
    pub span: Option<(Nanos, Nanos)>,
    /// Where the records of a buffer stop early: the log, the buffer's offset and the cause.
    pub damage: Vec<(usize, u64, &'static str)>,
    pub undecodable: u64,
}

pub struct Tally {
    kind: RecordKind,
    pub count: u64,
    /// The pointers that would fit into the payloads, which gives the frames of stack records.
    pub pointers: u64,
    /// A TraceLogging event's own description.
    pub schema: Box<[u8]>,
    pub provider_traits: Box<[u8]>,
}

#[derive(Clone, Copy)]
pub struct Visit {
    /// Of the buffer's earliest wanted record.
    pub time: Nanos,
    pub log: usize,
    pub buffer: Buffer,
}

pub fn survey(logs: &[Log], needs: Needs) -> Result<(Survey, Catalog)> {
    let buffers = logs.iter().enumerate();
    let buffers: Vec<_> =
        buffers.flat_map(|(index, log)| log.buffers.iter().map(move |b| (index, b))).collect();
    let (next, catalog) = (AtomicUsize::new(0), Mutex::default());
    let work = || -> Result<Survey> {
        let (mut survey, mut room) = (Survey::default(), Room::default());
        while let Some(&(index, buffer)) = buffers.get(next.fetch_add(1, Ordering::Relaxed)) {
            let len = logs[index].load(buffer, &mut room)?;
            survey.walk(logs, index, buffer, &room.bytes[..len], &needs, &catalog);
        }
        Ok(survey)
    };
    let worthwhile = buffers.iter().map(|(_, b)| b.filled()).sum::<usize>() / BYTES_PER_THREAD;
    let threads = match worthwhile.min(MOST_THREADS) {
        0 | 1 => 1,
        most => std::thread::available_parallelism().map_or(1, usize::from).min(most),
    };
    let mut survey = std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(work)).collect();
        others.into_iter().fold(work(), |whole, other| {
            Ok(whole?
                .merged(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?))
        })
    })?;
    // Neither may depend on which thread took which buffer.
    survey.types.sort_keys();
    survey.damage.sort();
    // The sequence numbers put a wrapped circular file right where times are equal.
    survey.visits.sort_by_key(|v| (v.time, v.log, v.buffer.sequence, v.buffer.offset));
    Ok((survey, catalog.into_inner().expect("no thread panicked")))
}

impl Survey {
    fn walk(
        &mut self,
        logs: &[Log],
        index: usize,
        buffer: &Buffer,
        bytes: &[u8],
        needs: &Needs,
        catalog: &Mutex<Catalog>,
    ) {
        let (log, mut lessons) = (&logs[index], Vec::new());
        let (mut first, mut last, mut first_wanted) = (u64::MAX, 0, None::<u64>);
        let (mut records, mut switch_bytes) = (log.records(buffer, bytes), 0);
        // Keys and their slots, by six bits of a hash. No key has these words.
        let mut recent = [([u64::MAX; 4], 0); 64];
        while let Some((record, own_bytes)) = records.advance() {
            let words @ [a, b, c, d] = record.type_key().words();
            let (known, slot) =
                &mut recent[((a ^ c ^ d).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize];
            if (known[0] ^ a) | (known[1] ^ b) | (known[2] ^ c) | (known[3] ^ d) != 0 {
                (*known, *slot) = (words, self.slot_of(record));
            }
            let tally = &mut self.types[*slot];
            tally.count += 1;
            tally.pointers += (record.payload.len() >> record.pointer_size.ilog2()) as u64;
            let earliest = match tally.kind {
                RecordKind::SwitchBatch => {
                    switch_bytes += record.payload.len();
                    kernel::compact_switches(record).next().map(|s| s.0)
                }
                _ => None,
            };
            let earliest = earliest.map_or(record.ticks, |ticks| ticks.min(record.ticks));
            (first, last) = (first.min(earliest), last.max(record.ticks));
            if tally.kind.teaches(record, needs) {
                lessons.push(own_bytes);
            }
            if first_wanted.is_none_or(|ticks| earliest < ticks)
                && tally.kind.is_wanted(record, needs)
            {
                first_wanted = Some(earliest);
            }
        }

        if switch_bytes > LARGEST_SWITCH_EXPANSION * buffer.stored() {
            return self.damage.push((index, buffer.offset, "expands to too many switches"));
        } else if bytes.len() < buffer.filled() {
            self.damage.push((index, buffer.offset, "is cut short or does not expand"));
        } else if records.is_damaged() {
            self.damage.push((index, buffer.offset, "has a damaged record"));
        }
        if first <= last {
            self.cover((log.clock.time(first), log.clock.time(last)));
        }
        if let Some(ticks) = first_wanted {
            self.visits.push(Visit { time: log.clock.time(ticks), log: index, buffer: *buffer });
        }
        if !lessons.is_empty() {
            let mut catalog = catalog.lock().expect("no thread panicked");
            for bytes in lessons {
                let is_learned = |(record, _)| catalog.learn(record);
                self.undecodable +=
                    u64::from(!log.records(buffer, bytes).advance().is_some_and(is_learned));
            }
        }
    }

    #[cold]
    fn slot_of(&mut self, record: &Record) -> usize {
        let key = record.type_key();
        if let Some(slot) = self.types.get_index_of(&key) {
            return slot;
        }
        let tally = Tally {
            kind: RecordKind::of(&key.descriptor),
            count: 0,
            pointers: 0,
            schema: record.items.schema.into(),
            provider_traits: record.items.provider_traits.into(),
        };
        self.types.insert_full(key, tally).0
    }

    fn cover(&mut self, (first, last): (Nanos, Nanos)) {
        let span = self.span.get_or_insert((first, last));
        *span = (span.0.min(first), span.1.max(last));
    }

    fn merged(mut self, other: Self) -> Self {
        for (key, tally) in other.types {
            let (count, pointers) = (tally.count, tally.pointers);
            let sum = self.types.entry(key).or_insert(Tally { count: 0, pointers: 0, ..tally });
            (sum.count, sum.pointers) = (sum.count + count, sum.pointers + pointers);
        }
        if let Some(span) = other.span {
            self.cover(span);
        }
        self.visits.extend(other.visits);
        self.damage.extend(other.damage);
        self.undecodable += other.undecodable;
        self
    }
}
