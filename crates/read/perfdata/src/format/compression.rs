//! All compressed records of an input are one zstd stream, cut anywhere.

use anyhow::{Context, Result, ensure};
use stackloom_model::Cursor;
use stackloom_perfevent::{Record, kind};
use zstd::stream::raw::{Decoder, InBuffer, Operation, OutBuffer};

const MAX_DECOMPRESSED: usize = 256 << 20;
/// A record that holds more than this is unpacked in several parts.
const PART_BYTES: usize = 1 << 20;

pub(super) struct Decompressor {
    decoder: Decoder<'static>,
    /// The start of a record whose end has not come yet. The next part begins with it.
    pub partial: Vec<u8>,
    /// How much of the present compressed record has been read, and how much came of that.
    read: usize,
    written: usize,
}

impl Decompressor {
    pub fn new() -> Result<Self> {
        Ok(Self { decoder: Decoder::new()?, partial: Vec::new(), read: 0, written: 0 })
    }

    /// Also says whether it is the record's last. If not, the same record must come again.
    pub fn next_part(&mut self, record: Record) -> Result<(Vec<u8>, bool)> {
        let mut body = Cursor::new(record.body);
        let data = match record.kind {
            kind::COMPRESSED2 => body.u64().and_then(|len| body.take(len)),
            _ => Some(body.rest),
        };
        let mut input = InBuffer::around(data.context("a compressed record is cut short")?);
        input.set_pos(self.read);
        let mut bytes = std::mem::take(&mut self.partial);
        let is_last = loop {
            bytes.reserve(input.src.len() * 4 + 1024);
            let len = bytes.len();
            let mut output = OutBuffer::around_pos(&mut bytes, len);
            self.decoder.run(&mut input, &mut output).context("a compressed record is damaged")?;
            self.written += bytes.len() - len;
            let is_last = input.pos() == input.src.len() && bytes.len() < bytes.capacity();
            if is_last || bytes.len() >= PART_BYTES {
                break is_last;
            }
        };
        ensure!(self.written <= MAX_DECOMPRESSED, "a compressed record holds more than 256 MB");
        (self.read, self.written) = if is_last { (0, 0) } else { (input.pos(), self.written) };
        bytes.shrink_to_fit();
        Ok((bytes, is_last))
    }
}
