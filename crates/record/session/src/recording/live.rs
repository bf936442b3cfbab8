//! Live readers. Each has a queue and a thread of its own, so that none can hold up the recording.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, Weak};

use stackloom_model::{Batch, Header, Nanos};
use stackloom_store::{Chunk, Feed};

use super::shared::locked;
use super::{Latency, ReaderStatus, Status};
use crate::platform::now;

/// With more than this queued, a reader goes without events until it has caught up.
const LAGGING_BYTES: u64 = 4 << 20;
/// Definitions cannot be left out, so a reader that lets this much pile up is let go.
const ABANDONED_BYTES: u64 = 32 << 20;

pub struct LiveReaders {
    feed: Feed,
    queues: Vec<Queue>,
    latencies: Arc<Mutex<Histogram>>,
    missed: u64,
}

struct Queue {
    pid: u32,
    chunks: Sender<Chunk>,
    /// Gone when the reader is.
    bytes: Weak<AtomicU64>,
    /// The events left out since the reader was last told, and their times.
    gap: Option<(u64, Nanos, Nanos)>,
    missed: u64,
}

impl Queue {
    fn queued(&self) -> Option<u64> {
        self.bytes.upgrade().map(|bytes| bytes.load(Relaxed))
    }

    fn push(&self, chunk: Chunk) {
        if let Some(bytes) = self.bytes.upgrade() {
            bytes.fetch_add(weight(&chunk), Relaxed);
            // A reader that has just left is removed at the next batch.
            let _ = self.chunks.send(chunk);
        }
    }

    fn close_gap(&mut self) {
        if let Some((count @ 1.., from, to)) = self.gap.take() {
            self.push(Feed::missed(count, from, to));
        }
    }

    /// Returns how many events were left out.
    fn offer(&mut self, chunk: &Chunk) -> u64 {
        let limit = if self.gap.is_some() { LAGGING_BYTES / 2 } else { LAGGING_BYTES };
        if self.queued().is_none_or(|bytes| bytes < limit) {
            self.close_gap();
        } else if chunk.is_skippable() {
            let (first, last) = chunk.times();
            let (count, from, _) = self.gap.filter(|gap| gap.0 > 0).unwrap_or((0, first, last));
            self.gap = Some((count + chunk.events(), from, last));
            self.missed += chunk.events();
            return chunk.events();
        }
        self.push(chunk.clone());
        0
    }

    fn end(&mut self, complete: bool) {
        self.close_gap();
        self.push(Chunk::end(complete));
    }
}

/// What a queued chunk takes of memory.
fn weight(chunk: &Chunk) -> u64 {
    (chunk.bytes().len() + size_of::<Chunk>()) as u64
}

impl LiveReaders {
    pub fn new(header: &Header) -> io::Result<Self> {
        let feed = Feed::new(header)?;
        Ok(Self { feed, queues: Vec::new(), latencies: Arc::default(), missed: 0 })
    }

    pub fn join(&mut self, pid: u32) -> io::Result<Subscription> {
        let ((sender, chunks), bytes) = (channel(), Arc::default());
        let queue =
            Queue { pid, chunks: sender, bytes: Arc::downgrade(&bytes), gap: None, missed: 0 };
        let preamble = self.feed.join()?;
        self.queues.push(queue);
        Ok(Subscription { preamble, chunks, bytes, latencies: self.latencies.clone() })
    }

    pub fn write(&mut self, batch: &Batch) -> io::Result<()> {
        self.queues.retain_mut(|queue| match queue.queued() {
            Some(ABANDONED_BYTES..) => {
                queue.end(false);
                false
            }
            queued => queued.is_some(),
        });
        if self.queues.is_empty() {
            self.feed.skip(batch);
            return Ok(());
        }
        for chunk in self.feed.send(batch)? {
            self.missed += self.queues.iter_mut().map(|queue| queue.offer(&chunk)).sum::<u64>();
        }
        Ok(())
    }

    pub fn start_generation(&mut self) {
        let chunk = self.feed.start_generation();
        self.queues.iter().for_each(|queue| queue.push(chunk.clone()));
    }

    pub fn end(&mut self, complete: bool) {
        self.queues.drain(..).for_each(|mut queue| queue.end(complete));
    }

    pub fn describe(&self, status: &mut Status) {
        let readers = self.queues.iter().filter_map(|queue| {
            let (pid, missed_events) = (queue.pid, queue.missed);
            Some(ReaderStatus { pid, queued_bytes: queue.queued()?, missed_events })
        });
        status.readers = readers.collect();
        status.missed_by_readers = self.missed;
        status.latency_ns = locked(&self.latencies).summary();
    }
}

/// One reader's end of its queue.
pub struct Subscription {
    preamble: Vec<Chunk>,
    chunks: Receiver<Chunk>,
    bytes: Arc<AtomicU64>,
    latencies: Arc<Mutex<Histogram>>,
}

impl Subscription {
    /// Returns when the recording has ended, or the reader has left.
    pub fn pour(self, mut out: impl Write) -> io::Result<()> {
        let joined = now();
        self.preamble.into_iter().try_for_each(|chunk| out.write_all(chunk.bytes()))?;
        for chunk in self.chunks {
            out.write_all(chunk.bytes())?;
            self.bytes.fetch_sub(weight(&chunk), Relaxed);
            if chunk.events() > 0 {
                // Each event counts as late as the oldest in its chunk.
                let delay = now().saturating_sub(chunk.times().0.max(joined));
                locked(&self.latencies).add(delay, chunk.events());
            }
        }
        Ok(())
    }
}

/// Counts by value, rounded down to six significant bits.
#[derive(Default)]
struct Histogram {
    counts: BTreeMap<Nanos, u64>,
    max: Nanos,
}

impl Histogram {
    fn add(&mut self, value: Nanos, count: u64) {
        let shift = (value | 32).ilog2() - 5;
        *self.counts.entry(value >> shift << shift).or_default() += count;
        self.max = self.max.max(value);
    }

    fn summary(&self) -> Latency {
        let total: u64 = self.counts.values().sum();
        let [p50, p99] = [50, 99].map(|percent| {
            let mut below = 0;
            let found = self.counts.iter().find(|(_, count)| {
                below += **count;
                below * 100 >= total * percent
            });
            found.map_or(0, |(&value, _)| value)
        });
        Latency { p50, p99, max: self.max }
    }
}
