//! Appends a trace to a file or a pipe.

use std::io::{self, Write};

use stackloom_model::{Batch, Header};

use crate::chunk::Chunk;
use crate::encoder::Encoder;

/// It writes whole chunks, so `W` needs no buffer.
pub struct Writer<W> {
    out: W,
    encoder: Encoder,
    written: u64,
}

impl<W: Write> Writer<W> {
    /// Writes the header at once.
    pub fn new(out: W, header: &Header) -> io::Result<Self> {
        let mut writer = Self { out, encoder: Encoder::new()?, written: 0 };
        writer.encoder.ready.push(Chunk::opening(header)?);
        writer.send()?;
        Ok(writer)
    }

    /// Given a batch at least every 100 ms, if only an empty one, it flushes every half second.
    pub fn write(&mut self, batch: &Batch) -> io::Result<()> {
        self.encoder.push(batch)?;
        self.encoder.seal_if_due()?;
        self.send()
    }

    /// The ids of later batches count from 1 again.
    pub fn start_generation(&mut self) -> io::Result<()> {
        self.encoder.start_generation()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.encoder.seal()?;
        self.send()
    }

    pub fn bytes_written(&self) -> u64 {
        self.written
    }

    pub fn get_ref(&self) -> &W {
        &self.out
    }

    /// Writes the last chunk. `complete` is false if the events are known to be cut short.
    pub fn end(&mut self, complete: bool) -> io::Result<()> {
        self.encoder.seal()?;
        self.encoder.ready.push(Chunk::end(complete));
        self.send()
    }

    /// As [`Self::end`], and gives the output back.
    pub fn finish(mut self, complete: bool) -> io::Result<W> {
        self.end(complete)?;
        Ok(self.out)
    }

    fn send(&mut self) -> io::Result<()> {
        for chunk in self.encoder.ready.drain(..) {
            self.out.write_all(chunk.bytes())?;
            self.written += chunk.bytes().len() as u64;
        }
        self.out.flush()
    }
}
