//! The framing: a signature, then checksummed chunks.

use std::io::{self, Read};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use stackloom_model::{Header, Nanos};

const MAGIC: [u8; 8] = *b"\x89LOOM\r\n\x1a";
const VERSION: u32 = 1;
pub(crate) const SIGNATURE_LEN: usize = 12;
pub(crate) const HEAD_LEN: usize = 36;
const CHECKSUM_AT: usize = 32;
const MAX_BODY: usize = 64 << 20;
/// A reader keeps all but the events, so their expansion bounds its memory by the file's size.
const MAX_EXPANSION: usize = 64;

pub(crate) mod kind {
    pub const HEADER: u8 = 1;
    pub const DEFINITIONS: u8 = 2;
    pub const EVENTS: u8 = 3;
    pub const REMARKS: u8 = 4;
    pub const GENERATION: u8 = 5;
    pub const END: u8 = 6;
    pub const DIGEST: u8 = 7;
    pub const PART: u8 = 8;
}

const STORED: u8 = 0;
const ZSTD: u8 = 1;

/// Whether a file that starts with these bytes is a `.loom` trace.
pub fn is_loom(start: &[u8]) -> bool {
    start.starts_with(&MAGIC)
}

/// What a chunk says of itself without being unpacked.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Head {
    pub kind: u8,
    /// Some event tells of a process or a module, and matters after its own time. A digest with
    /// this flag is empty, since too much of its segment does.
    pub lasting: bool,
    /// It repeats what the previous file of a series has said.
    pub restated: bool,
    pub events: u32,
    pub first: Nanos,
    pub reached: Nanos,
}

impl Head {
    pub fn of(kind: u8) -> Self {
        Self { kind, ..Self::default() }
    }

    /// Also gives the length of the body as stored.
    pub fn parse(bytes: &[u8]) -> (Self, usize) {
        let head = Self {
            kind: bytes[0],
            lasting: bytes[2] & 1 != 0,
            restated: bytes[2] & 2 != 0,
            events: u32::from_le_bytes(field(bytes, 12)),
            first: u64::from_le_bytes(field(bytes, 16)),
            reached: u64::from_le_bytes(field(bytes, 24)),
        };
        (head, length(bytes, 4))
    }

    /// Whether the next digest can stand in for it.
    pub fn is_of_segment(self) -> bool {
        self.kind == kind::EVENTS && !self.restated
    }
}

/// A piece of the stream, ready to be written. Clones share their bytes.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub(crate) head: Head,
    bytes: Arc<[u8]>,
}

impl Chunk {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Whether the rest of the stream can be read without this chunk.
    pub fn is_skippable(&self) -> bool {
        self.head.kind == kind::EVENTS
    }

    pub fn events(&self) -> u64 {
        self.head.events.into()
    }

    /// From its earliest event to the time that it reaches.
    pub fn times(&self) -> (Nanos, Nanos) {
        (self.head.first, self.head.reached)
    }

    /// The last chunk of a stream. `complete` is false if the recording failed.
    pub fn end(complete: bool) -> Self {
        Self::stored(Head::of(kind::END), &[complete.into()])
    }

    pub(crate) fn generation() -> Self {
        Self::stored(Head::of(kind::GENERATION), &[])
    }

    /// The signature and the header.
    pub(crate) fn opening(header: &Header) -> io::Result<Self> {
        let chunk = Self::stored(Head::of(kind::HEADER), &serde_json::to_vec(header)?);
        let bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &chunk.bytes].concat().into();
        Ok(Self { bytes, ..chunk })
    }

    pub(crate) fn stored(head: Head, body: &[u8]) -> Self {
        Self::framed(head, STORED, body, body.len())
    }

    fn framed(head: Head, codec: u8, body: &[u8], unpacked_len: usize) -> Self {
        let mut bytes = Vec::with_capacity(HEAD_LEN + body.len());
        bytes.extend([head.kind, codec, u8::from(head.lasting) | u8::from(head.restated) << 1, 0]);
        bytes.extend((body.len() as u32).to_le_bytes());
        bytes.extend((unpacked_len as u32).to_le_bytes());
        bytes.extend(head.events.to_le_bytes());
        bytes.extend(head.first.to_le_bytes());
        bytes.extend(head.reached.to_le_bytes());
        bytes.extend(checksum(&bytes, body).to_le_bytes());
        bytes.extend_from_slice(body);
        Self { head, bytes: bytes.into() }
    }
}

fn checksum(head: &[u8], body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&head[..CHECKSUM_AT]);
    hasher.update(body);
    hasher.finalize()
}

fn field<const N: usize>(head: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| head[at + index])
}

fn length(head: &[u8], at: usize) -> usize {
    u32::from_le_bytes(field(head, at)) as usize
}

/// Compresses bodies into chunks.
pub(crate) struct Packer(zstd::bulk::Compressor<'static>);

impl Packer {
    pub fn new() -> io::Result<Self> {
        zstd::bulk::Compressor::new(1).map(Self)
    }

    pub fn pack(&mut self, head: Head, body: &[u8]) -> io::Result<Chunk> {
        if body.len() > MAX_BODY {
            return Err(io::Error::other("a name or an event is larger than 64 MB"));
        }
        // Below this size zstd's own framing takes back what it saves.
        if body.len() >= 128 {
            let packed = self.0.compress(body)?;
            if packed.len() < body.len() && may_expand(head, packed.len(), body.len()) {
                return Ok(Chunk::framed(head, ZSTD, &packed, body.len()));
            }
        }
        Ok(Chunk::stored(head, body))
    }
}

fn may_expand(head: Head, packed_len: usize, unpacked_len: usize) -> bool {
    matches!(head.kind, kind::EVENTS | kind::DIGEST)
        || unpacked_len <= packed_len.saturating_mul(MAX_EXPANSION)
}

#[derive(Default)]
pub(crate) struct Unpacker {
    zstd: zstd::bulk::Decompressor<'static>,
    body: Vec<u8>,
}

impl Unpacker {
    /// The body of a whole chunk.
    pub fn unpack<'a>(&'a mut self, head: Head, chunk: &'a [u8]) -> Result<&'a [u8]> {
        let (packed, len) = (&chunk[HEAD_LEN..], length(chunk, 8));
        match chunk[1] {
            STORED => return Ok(packed),
            ZSTD => {}
            codec => bail!("a chunk has the unknown compression {codec}"),
        }
        ensure!(len <= MAX_BODY && may_expand(head, packed.len(), len), "a chunk is too large");
        self.body.clear();
        self.body.reserve(len);
        let unpacked = self.zstd.decompress_to_buffer(packed, &mut self.body).ok();
        ensure!(unpacked == Some(len), "a chunk does not decompress");
        Ok(&self.body)
    }
}

/// Cuts a stream into chunks. After a read that timed out, it carries on where it stopped.
pub(crate) struct Splitter<R> {
    pub input: R,
    /// The chunk that `next` has just given, or the part of the next that has arrived.
    pub chunk: Vec<u8>,
    whole: bool,
    /// Where the last whole chunk ends.
    pub position: u64,
}

impl<R: Read> Splitter<R> {
    /// Reads the signature and the header.
    pub fn open(input: R) -> Result<(Self, Header)> {
        const CUT: &str = "the trace ends inside its header, so nothing was recorded";
        let mut splitter =
            Self { input, chunk: Vec::new(), whole: true, position: SIGNATURE_LEN as u64 };
        ensure!(splitter.fill(SIGNATURE_LEN)?, CUT);
        ensure!(is_loom(&splitter.chunk), "this is not a .loom trace");
        let version = u32::from_le_bytes(field(&splitter.chunk, 8));
        ensure!(
            version == VERSION,
            "the trace has format version {version}, and this stackloom reads version {VERSION}; \
             upgrade stackloom"
        );
        let head = splitter.next().context("the trace's header is damaged")?.context(CUT)?;
        ensure!(head.kind == kind::HEADER, "the trace has no header");
        let header = serde_json::from_slice(Unpacker::default().unpack(head, &splitter.chunk)?);
        Ok((splitter, header.context("the trace's header is damaged")?))
    }

    /// `None` if the stream ends before another whole chunk.
    pub fn next(&mut self) -> Result<Option<Head>> {
        if std::mem::take(&mut self.whole) {
            self.chunk.clear();
        }
        if !self.fill(HEAD_LEN)? {
            return Ok(None);
        }
        let (parsed, len) = Head::parse(&self.chunk);
        ensure!(len <= MAX_BODY, "a chunk is too large");
        if !self.fill(HEAD_LEN + len)? {
            return Ok(None);
        }
        let (head, body) = self.chunk.split_at(HEAD_LEN);
        ensure!(checksum(head, body).to_le_bytes() == field(head, CHECKSUM_AT), "wrong checksum");
        self.whole = true;
        self.position += self.chunk.len() as u64;
        Ok(Some(parsed))
    }

    /// The buffer grows with the bytes that arrive, not with the length that a file claims.
    fn fill(&mut self, len: usize) -> io::Result<bool> {
        let missing = len.saturating_sub(self.chunk.len());
        self.input.by_ref().take(missing as u64).read_to_end(&mut self.chunk)?;
        Ok(self.chunk.len() >= len)
    }
}
