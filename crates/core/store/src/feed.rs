//! The stream for live readers, which they can join at any time.

use std::io;

use stackloom_model::{Batch, Header, Loss, Lost, Nanos};

use crate::chunk::{Chunk, Head, kind};
use crate::encoder::Encoder;
use crate::past::Past;
use crate::remarks::RemarkColumns;

/// Give it every batch: through [`Self::send`] while somebody reads, else through [`Self::skip`].
pub struct Feed {
    header: Header,
    encoder: Encoder,
    past: Past,
}

impl Feed {
    pub fn new(header: &Header) -> io::Result<Self> {
        Ok(Self { header: header.clone(), encoder: Encoder::new()?, past: Past::default() })
    }

    /// What a new reader gets first. Its trace starts now, and not when the recording did.
    pub fn join(&self) -> io::Result<Vec<Chunk>> {
        self.past.preamble(&Header { id: self.header.id, ..self.past.header_after(&self.header) })
    }

    /// The batch as chunks for every reader. One that lags may go without the skippable ones.
    pub fn send(&mut self, batch: &Batch) -> io::Result<Vec<Chunk>> {
        self.past.absorb(batch);
        self.encoder.push(batch)?;
        self.encoder.seal()?;
        Ok(std::mem::take(&mut self.encoder.ready))
    }

    pub fn skip(&mut self, batch: &Batch) {
        self.past.absorb(batch);
    }

    /// The ids of later batches count from 1 again. Every reader must get this chunk.
    pub fn start_generation(&mut self) -> Chunk {
        self.past.start_generation();
        Chunk::generation()
    }

    /// Tells a reader of the events that it went without.
    pub fn missed(count: u64, from: Nanos, to: Nanos) -> Chunk {
        let losses = vec![Lost { cause: Loss::SlowReader, count, from, to }];
        let mut remarks = RemarkColumns::default();
        remarks.push(&Batch { losses, ..Batch::default() });
        Chunk::stored(Head::of(kind::REMARKS), &remarks.take())
    }
}
