//! Parts of a file, either copied or mapped.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::{Deref, Range};
use std::sync::{Arc, Mutex};

type Shared = Arc<dyn Deref<Target = [u8]> + Send + Sync>;

/// Immutable bytes that stay at their address for as long as any clone lives.
#[derive(Clone)]
pub(crate) struct Bytes {
    whole: Shared,
    range: Range<usize>,
}

impl Bytes {
    pub fn new(owner: impl Deref<Target = [u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..owner.len(), whole: Arc::new(owner) }
    }

    pub fn part(&self, offset: u64, size: u64) -> Option<Self> {
        let start = usize::try_from(offset).ok()?;
        let size = usize::try_from(size).ok()?;
        let start = self.range.start.checked_add(start)?;
        let end = start.checked_add(size).filter(|&end| end <= self.range.end)?;
        Some(Self { whole: self.whole.clone(), range: start..end })
    }
}

impl Default for Bytes {
    fn default() -> Self {
        Self::new(Vec::new())
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.whole[self.range.clone()]
    }
}

/// No table of a real program is this large, but a sparse file can claim one.
const MAX_COPY: u64 = 256 << 20;

pub(crate) enum Contents {
    /// Read on demand. If the file shrinks, reads fail, where a mapping would raise SIGBUS.
    File(Mutex<File>),
    Memory(Bytes),
}

impl Contents {
    pub fn read(&self, offset: u64, size: u64) -> Option<Bytes> {
        match self {
            Self::Memory(bytes) => bytes.part(offset, size),
            Self::File(_) if size > MAX_COPY => None,
            Self::File(file) => {
                let mut file = file.lock().ok()?;
                file.seek(SeekFrom::Start(offset)).ok()?;
                let mut bytes = vec![0; size as usize];
                file.read_exact(&mut bytes).ok()?;
                Some(Bytes::new(bytes))
            }
        }
    }

    /// The checksum by which `.gnu_debuglink` names a file.
    pub fn crc32(&self) -> Option<u32> {
        const STEP: u64 = 1 << 20;
        let len = match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(file) => {
                file.lock().ok()?.metadata().ok().filter(|file| file.len() <= MAX_COPY)?.len()
            }
        };
        let mut hasher = crc32fast::Hasher::new();
        for offset in (0..len).step_by(STEP as usize) {
            hasher.update(&self.read(offset, STEP.min(len - offset))?);
        }
        Some(hasher.finalize())
    }
}

/// The text from `offset` to the next NUL.
pub(crate) fn c_string(bytes: &[u8], offset: usize) -> &[u8] {
    let rest = bytes.get(offset..).unwrap_or_default();
    &rest[..memchr::memchr(0, rest).unwrap_or(rest.len())]
}

pub(crate) fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub(crate) fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}
