//! The flight recorder: the newest chunks, in memory.

use std::collections::VecDeque;
use std::io::{self, Write};

use stackloom_model::{Batch, Header, Trigger};

use crate::chunk::{Chunk, Unpacker};
use crate::encoder::Encoder;
use crate::past::Past;

/// Holds at most `capacity` bytes of chunks, and beside them the definitions of the oldest
/// generation that they use. Its memory is flat if generations are started from time to time.
pub struct Ring {
    header: Header,
    encoder: Encoder,
    unpacker: Unpacker,
    past: Past,
    chunks: VecDeque<Chunk>,
    used: u64,
    capacity: u64,
}

impl Ring {
    pub fn new(header: &Header, capacity: u64) -> io::Result<Self> {
        Ok(Self {
            header: header.clone(),
            encoder: Encoder::within(capacity)?,
            unpacker: Unpacker::default(),
            past: Past::default(),
            chunks: VecDeque::new(),
            used: 0,
            capacity,
        })
    }

    pub fn write(&mut self, batch: &Batch) -> io::Result<()> {
        self.encoder.push(batch)?;
        self.admit()
    }

    /// The ids of later batches count from 1 again.
    pub fn start_generation(&mut self) -> io::Result<()> {
        self.encoder.start_generation()?;
        self.admit()
    }

    /// Bytes in use, and the capacity.
    pub fn usage(&self) -> (u64, u64) {
        (self.capacity.min(self.used + self.encoder.pending_len() as u64), self.capacity)
    }

    /// Everything that the ring holds. This copies no chunk; write the result on another thread.
    pub fn snapshot(&mut self) -> io::Result<Snapshot> {
        self.encoder.seal()?;
        self.admit()?;
        let header = self.past.header_after(&self.header);
        Ok(Snapshot { header, past: self.past.clone(), chunks: self.chunks.clone() })
    }

    fn admit(&mut self) -> io::Result<()> {
        for chunk in self.encoder.ready.drain(..) {
            self.used += chunk.bytes().len() as u64;
            self.chunks.push_back(chunk);
        }
        while let Some(oldest) = self.chunks.pop_front_if(|_| self.used > self.capacity) {
            self.used -= oldest.bytes().len() as u64;
            let absorbed = self.past.absorb_chunk(oldest.head, oldest.bytes(), &mut self.unpacker);
            absorbed.map_err(io::Error::other)?;
        }
        Ok(())
    }
}

pub struct Snapshot {
    header: Header,
    past: Past,
    chunks: VecDeque<Chunk>,
}

impl Snapshot {
    /// Says in the header what the snapshot was taken for.
    pub fn set_trigger(&mut self, trigger: Trigger) {
        self.header.trigger = Some(trigger);
    }

    /// Writes a whole trace, which starts at the ring's oldest event.
    pub fn write_to(&self, mut out: impl Write) -> io::Result<()> {
        let (preamble, end) = (self.past.preamble(&self.header)?, Chunk::end(true));
        for chunk in preamble.iter().chain(&self.chunks).chain([&end]) {
            out.write_all(chunk.bytes())?;
        }
        out.flush()
    }
}
