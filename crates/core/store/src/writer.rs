//! Appends a trace to a file or a pipe.

use std::io::{self, Write};

use stackloom_model::{Batch, Header, Nanos};

use crate::chunk::{Chunk, Head, kind};
use crate::digest::{Digest, SEGMENT_EVENTS, SMALLEST_SEGMENT_EVENTS};
use crate::encoder::Encoder;

/// A digest may add this part to the size of its segment.
const DIGEST_SIZE_DIVISOR: u64 = 8;

/// The events since the last digest.
#[derive(Default)]
struct Segment {
    digest: Digest,
    bytes: u64,
    times: Option<(Nanos, Nanos)>,
}

/// It writes whole chunks, so `W` needs no buffer.
pub struct Writer<W> {
    out: W,
    encoder: Encoder,
    written: u64,
    segment: Segment,
    /// By thread id, in the present generation.
    pids: Vec<u32>,
}

impl<W: Write> Writer<W> {
    /// Writes the header at once.
    pub fn new(out: W, header: &Header) -> io::Result<Self> {
        let mut writer = Self {
            out,
            encoder: Encoder::new()?,
            written: 0,
            segment: Segment::default(),
            pids: vec![0],
        };
        writer.encoder.ready.push(Chunk::opening(header)?);
        writer.send()?;
        Ok(writer)
    }

    /// Given a batch at least every 100 ms, if only an empty one, it flushes every half second.
    pub fn write(&mut self, batch: &Batch) -> io::Result<()> {
        self.encoder.push(batch)?;
        self.meet_threads(batch);
        for event in &batch.events {
            self.segment.digest.absorb(event, &batch.bytes, &self.pids);
        }
        if self.segment.digest.segment_events >= SEGMENT_EVENTS {
            self.end_segment()?;
        }
        self.encoder.seal_if_due()?;
        self.send()
    }

    fn meet_threads(&mut self, batch: &Batch) {
        self.pids.extend(batch.definitions.threads.iter().map(|thread| thread.pid));
    }

    /// Comes first in a file of a series: its place there, and what was open as it began.
    pub(crate) fn write_preamble(&mut self, part: Chunk, restated: &Batch) -> io::Result<()> {
        self.encoder.ready.push(part);
        self.encoder.is_restating = true;
        self.encoder.push(restated)?;
        self.meet_threads(restated);
        self.flush()?;
        self.encoder.is_restating = false;
        Ok(())
    }

    fn end_segment(&mut self) -> io::Result<()> {
        self.flush()?;
        let Segment { digest, bytes, times } = std::mem::take(&mut self.segment);
        if digest.segment_events < SMALLEST_SEGMENT_EVENTS {
            return Ok(());
        }
        let chunk =
            digest.finish().map(|batch| self.encoder.digest(&batch, times.unwrap_or_default()));
        let chunk = chunk
            .transpose()?
            .filter(|chunk| chunk.bytes().len() as u64 <= bytes / DIGEST_SIZE_DIVISOR);
        let no_digest = || Chunk::stored(Head { lasting: true, ..Head::of(kind::DIGEST) }, &[]);
        self.encoder.ready.push(chunk.unwrap_or_else(no_digest));
        Ok(())
    }

    /// The ids of later batches count from 1 again.
    pub fn start_generation(&mut self) -> io::Result<()> {
        self.end_segment()?;
        self.pids.truncate(1);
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
        self.end_segment()?;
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
            if chunk.head.is_of_segment() {
                let (first, reached) = chunk.times();
                let earliest = self.segment.times.map_or(first, |times| times.0.min(first));
                self.segment.times = Some((earliest, reached));
                self.segment.bytes += chunk.bytes().len() as u64;
            }
        }
        self.out.flush()
    }
}
