//! A file with a maximum size, which keeps the newest events.
//!
//! It is an ordinary trace at every moment. When it is full, a copy without its older part takes
//! its place, so each byte is written about three times.

use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom, Write};

use anyhow::{Result, ensure};
use stackloom_model::{Batch, Header};

use crate::chunk::{Chunk, Splitter, Unpacker, kind};
use crate::encoder::Encoder;
use crate::past::Past;

/// Given the old file, makes a new one, has the function fill it, and puts it in the old one's place.
pub type Replace =
    Box<dyn FnMut(&File, &dyn Fn(&mut File) -> io::Result<()>) -> Result<File> + Send>;

pub struct CircularFile {
    file: File,
    replace: Replace,
    encoder: Encoder,
    len: u64,
    max_len: u64,
    /// Bytes of definitions in the present generation.
    defined: u64,
}

impl CircularFile {
    /// `file` is empty, and open for reading and writing.
    pub fn new(file: File, replace: Replace, header: &Header, max_len: u64) -> io::Result<Self> {
        let mut encoder = Encoder::within(max_len)?;
        encoder.ready.push(Chunk::opening(header)?);
        let mut circular = Self { file, replace, encoder, len: 0, max_len, defined: 0 };
        circular.send()?;
        Ok(circular)
    }

    /// As [`crate::Writer::write`]. Now and then it copies most of the file.
    pub fn write(&mut self, batch: &Batch) -> io::Result<()> {
        self.encoder.push(batch)?;
        self.encoder.seal_if_due()?;
        self.send()
    }

    /// Whether definitions, which cannot be dropped before their generation, crowd out the events.
    pub fn wants_generation(&self) -> bool {
        self.defined > self.max_len / 8
    }

    pub fn start_generation(&mut self) -> io::Result<()> {
        self.encoder.start_generation()?;
        self.send()
    }

    pub fn bytes_written(&self) -> u64 {
        self.len
    }

    pub fn get_ref(&self) -> &File {
        &self.file
    }

    pub fn end(&mut self, complete: bool) -> io::Result<()> {
        self.encoder.seal()?;
        self.encoder.ready.push(Chunk::end(complete));
        self.send()
    }

    fn send(&mut self) -> io::Result<()> {
        for chunk in std::mem::take(&mut self.encoder.ready) {
            let len = chunk.bytes().len() as u64;
            if self.len > 0 && self.len + len > self.max_len {
                self.drop_oldest(len).map_err(io::Error::other)?;
            }
            self.file.write_all(chunk.bytes())?;
            self.len += len;
            match chunk.head.kind {
                kind::DEFINITIONS => self.defined += len,
                kind::GENERATION => self.defined = 0,
                _ => {}
            }
        }
        Ok(())
    }

    /// Leaves about two thirds of the maximum in use once `wanted` more bytes are written.
    fn drop_oldest(&mut self, wanted: u64) -> Result<()> {
        self.file.rewind()?;
        let (mut splitter, header) = Splitter::open(BufReader::new(&self.file))?;
        let (mut past, mut unpacker) = (Past::default(), Unpacker::default());
        let (mut preamble, mut preamble_len) = (Vec::new(), 0);
        // The preamble's size is known only once the cut is, so a second cut makes room for it.
        for _ in 0..2 {
            while preamble_len + (self.len - splitter.position) + wanted > self.max_len / 3 * 2
                && let Some(head) = splitter.next()?
            {
                past.absorb_chunk(head, &splitter.chunk, &mut unpacker)?;
            }
            preamble = past.preamble(&Header { id: header.id, ..past.header_after(&header) })?;
            preamble_len = preamble.iter().map(|chunk| chunk.bytes().len() as u64).sum();
        }
        let cut = splitter.position;
        let len = preamble_len + self.len - cut;
        ensure!(
            len + wanted <= self.max_len,
            "the names alone fill a file of {} bytes; raise the maximum file size",
            self.max_len
        );

        self.file.seek(SeekFrom::Start(cut))?;
        let fill = |copy: &mut File| {
            #[cfg(unix)]
            {
                use std::os::unix::fs::{MetadataExt, fchown};
                let owner = self.file.metadata()?;
                fchown(&*copy, Some(owner.uid()), Some(owner.gid()))?;
            }
            preamble.iter().try_for_each(|chunk| copy.write_all(chunk.bytes()))?;
            io::copy(&mut &self.file, copy).map(drop)
        };
        self.file = (self.replace)(&self.file, &fill)?;
        self.len = len;
        Ok(())
    }
}
