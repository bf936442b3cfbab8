//! Gathers batches into chunks.

use std::io;
use std::time::{Duration, Instant};

use stackloom_model::{Batch, Nanos, Tables};

use crate::chunk::{Chunk, Head, Packer, kind};
use crate::definitions::DefinitionColumns;
use crate::events::{EventColumns, MAX_EVENTS};
use crate::remarks::RemarkColumns;

/// With a batch at least every 100 ms, a file is never more than half a second behind.
const FLUSH_PERIOD: Duration = Duration::from_millis(400);

pub struct Encoder {
    packer: Packer,
    definitions: DefinitionColumns,
    remarks: RemarkColumns,
    events: EventColumns,
    max_events: u32,
    sealed_time: Nanos,
    sealed_at: Instant,
    /// Whether what is sealed now repeats the previous file of a series.
    pub is_restating: bool,
    /// Finished chunks, for the owner to take.
    pub ready: Vec<Chunk>,
}

impl Encoder {
    pub fn new() -> io::Result<Self> {
        Self::within(u64::MAX)
    }

    /// Makes chunks that are each a small part of `capacity` bytes.
    pub fn within(capacity: u64) -> io::Result<Self> {
        Ok(Self {
            packer: Packer::new()?,
            definitions: DefinitionColumns::default(),
            remarks: RemarkColumns::default(),
            events: EventColumns::default(),
            max_events: (capacity / 512).clamp(16, u64::from(MAX_EVENTS) / 4) as u32,
            sealed_time: 0,
            sealed_at: Instant::now(),
            is_restating: false,
            ready: Vec::new(),
        })
    }

    /// Adds the rows of each table after the first `skip`.
    pub fn define(&mut self, tables: &Tables, skip: usize) -> io::Result<()> {
        self.definitions.push(tables, skip, |body| {
            self.ready.push(self.packer.pack(Head::of(kind::DEFINITIONS), &body)?);
            Ok(())
        })
    }

    pub fn push(&mut self, batch: &Batch) -> io::Result<()> {
        self.define(&batch.definitions, 0)?;
        let max_bytes = self.max_events as usize * 32;
        self.remarks.push(batch);
        for event in &batch.events {
            self.events.push(event, &batch.bytes);
            if self.events.head.events >= self.max_events || self.events.payload_len() >= max_bytes
            {
                self.seal()?;
            }
        }
        self.events.head.reached = self.events.head.reached.max(batch.reached);
        if self.remarks.len() >= max_bytes { self.seal() } else { Ok(()) }
    }

    /// The size, before compression, of the events that are in no chunk yet.
    pub fn pending_len(&self) -> usize {
        self.events.len()
    }

    /// Makes chunks of all that has been pushed.
    pub fn seal(&mut self) -> io::Result<()> {
        if !self.definitions.is_empty() {
            let body = self.definitions.take();
            self.ready.push(self.packer.pack(Head::of(kind::DEFINITIONS), &body)?);
        }
        if self.remarks.len() > 0 {
            let head = Head { restated: self.is_restating, ..Head::of(kind::REMARKS) };
            self.ready.push(self.packer.pack(head, &self.remarks.take())?);
        }
        if self.events.head.events > 0 || self.events.head.reached > self.sealed_time {
            let (head, body) = self.events.take();
            self.ready.push(self.packer.pack(Head { restated: self.is_restating, ..head }, &body)?);
            self.sealed_time = head.reached;
        }
        self.sealed_at = Instant::now();
        Ok(())
    }

    /// The chunk that stands in for a segment with these times.
    pub fn digest(
        &mut self,
        digest: &Batch,
        (first, reached): (Nanos, Nanos),
    ) -> io::Result<Chunk> {
        let mut columns = EventColumns::default();
        digest.events.iter().for_each(|event| columns.push(event, &digest.bytes));
        let (Head { events, .. }, body) = columns.take();
        self.packer.pack(Head { events, first, reached, ..Head::of(kind::DIGEST) }, &body)
    }

    pub fn seal_if_due(&mut self) -> io::Result<()> {
        if self.sealed_at.elapsed() >= FLUSH_PERIOD { self.seal() } else { Ok(()) }
    }

    pub fn start_generation(&mut self) -> io::Result<()> {
        self.seal()?;
        self.ready.push(Chunk::generation());
        Ok(())
    }
}
