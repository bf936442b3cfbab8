//! What a reader needs of the part of a stream that it does not get: the definitions, the notes,
//! and a checkpoint of what is still open.

use std::io;

use anyhow::Result;
use stackloom_model::*;
use uuid::Uuid;

use crate::chunk::{Chunk, Head, Unpacker, kind};
use crate::encoder::Encoder;
use crate::{definitions, events, remarks};

/// The first notes say how the recording was made, so those are the ones to keep.
const MAX_NOTES: usize = 64;

#[derive(Clone)]
pub struct Past {
    tables: Tables,
    open: Checkpoint,
    notes: Vec<String>,
    reached: Nanos,
}

/// The header of a trace's part from `start` on, with the other clocks moved on to then.
pub fn starting_at(header: &Header, start: Nanos) -> Header {
    let later = start.saturating_sub(header.start);
    let advance = |(count, rate): (u64, u64)| {
        let ticks = u128::from(later) * u128::from(rate) / 1_000_000_000;
        (count.wrapping_add(ticks as u64), rate)
    };
    let Clock { wall, cycles, raw } = header.clock;
    let wall = wall.map(|wall| wall.saturating_add(later));
    let clock = Clock { wall, cycles: cycles.map(advance), raw: raw.map(advance) };
    Header { start: header.start + later, clock, ..header.clone() }
}

impl Default for Past {
    fn default() -> Self {
        Self {
            tables: Tables::initial(),
            open: Checkpoint::default(),
            notes: Vec::new(),
            reached: 0,
        }
    }
}

impl Past {
    pub fn absorb(&mut self, batch: &Batch) {
        self.define(batch);
        self.keep_notes(batch);
        self.advance(batch, &batch.events);
        self.reached = self.reached.max(batch.reached);
    }

    pub fn define(&mut self, batch: &Batch) {
        self.tables.extend(&batch.definitions);
    }

    pub fn keep_notes(&mut self, batch: &Batch) {
        self.notes.extend(batch.notes.iter().take(MAX_NOTES - self.notes.len()).cloned());
    }

    /// `events` are some of `batch`, whose definitions it has.
    pub fn advance(&mut self, batch: &Batch, events: &[Event]) {
        for event in events {
            self.open.absorb(&self.tables, batch, event);
        }
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    pub fn absorb_chunk(
        &mut self,
        head: Head,
        chunk: &[u8],
        unpacker: &mut Unpacker,
    ) -> Result<()> {
        let mut batch = Batch { reached: head.reached, ..Batch::default() };
        match head.kind {
            kind::DEFINITIONS => {
                definitions::decode(unpacker.unpack(head, chunk)?, &mut self.tables)?;
            }
            kind::REMARKS => {
                remarks::decode(unpacker.unpack(head, chunk)?, &self.tables, &mut batch)?;
            }
            kind::EVENTS => {
                events::decode(unpacker.unpack(head, chunk)?, &self.tables, &mut batch)?;
            }
            kind::GENERATION => self.start_generation(),
            _ => {}
        }
        self.absorb(&batch);
        Ok(())
    }

    pub fn start_generation(&mut self) {
        self.open.end_generation(&self.tables);
        self.tables = Tables::initial();
    }

    /// The header of the trace that begins where the absorbed chunks end.
    pub fn header_after(&self, header: &Header) -> Header {
        Header { id: Uuid::new_v4(), ..starting_at(header, self.reached) }
    }

    /// The start of a stream that goes on with the chunks that follow the past.
    pub fn preamble(&self, header: &Header) -> io::Result<Vec<Chunk>> {
        let mut encoder = Encoder::new()?;
        encoder.ready.push(Chunk::opening(header)?);
        let restated = self.restated(header.start, &mut Interner::default());
        encoder.push(&restated)?;
        if !restated.events.is_empty() {
            encoder.start_generation()?;
        }
        encoder.define(&self.tables, 1)?;
        encoder.seal()?;
        Ok(encoder.ready)
    }

    /// The notes and what is open, with the ids of `names`.
    pub fn restated(&self, start: Nanos, names: &mut Interner) -> Batch {
        let mut batch = Batch { notes: self.notes.clone(), ..Batch::default() };
        self.open.clone().restate(&self.tables, start, names, &mut batch);
        names.flush(&mut batch.definitions);
        batch
    }
}
