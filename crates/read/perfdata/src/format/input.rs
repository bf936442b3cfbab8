//! A recording's bytes, a block at a time, so that memory does not grow with its size.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::ops::{Deref, Range};

use memmap2::MmapOptions;

const WINDOW_SIZE: u64 = 4 << 20;
const PIPE_READ_SIZE: usize = 256 << 10;

pub(super) enum Block {
    Mapped(memmap2::Mmap),
    Owned(Vec<u8>),
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(map) => map,
            Self::Owned(bytes) => bytes,
        }
    }
}

/// Maps as much of a range as the file holds.
pub(super) fn map(file: &File, range: Range<u64>) -> io::Result<Block> {
    let len = range.end.min(file.metadata()?.len()).saturating_sub(range.start) as usize;
    if len == 0 {
        return Ok(Block::Owned(Vec::new()));
    }
    // SAFETY: perf only appends to a recording, and renames an old one before it starts anew.
    unsafe { MmapOptions::new().offset(range.start).len(len).map(file) }.map(Block::Mapped)
}

pub(super) enum Input {
    /// `unread` starts at the latest block.
    File {
        file: File,
        unread: Range<u64>,
    },
    Pipe {
        pipe: Box<dyn Read + Send>,
        buffer: Vec<u8>,
    },
}

impl Input {
    pub fn pipe(pipe: Box<dyn Read + Send>) -> Self {
        Self::Pipe { pipe, buffer: vec![0; PIPE_READ_SIZE] }
    }

    /// The block that starts `offset` bytes into `latest`, or beyond it. It is shorter than
    /// `wanted` only at the end.
    pub fn next_block(&mut self, latest: &[u8], offset: u64, wanted: usize) -> io::Result<Block> {
        match self {
            Self::File { file, unread } => {
                unread.start = unread.start.saturating_add(offset);
                let end = unread.start.saturating_add(WINDOW_SIZE.max(wanted as u64));
                map(file, unread.start..end.min(unread.end))
            }
            Self::Pipe { pipe, buffer } => {
                let skipped = offset.saturating_sub(latest.len() as u64);
                io::copy(&mut pipe.take(skipped), &mut io::sink())?;
                let mut bytes = latest[(offset - skipped) as usize..].to_vec();
                while bytes.len() < wanted {
                    match pipe.read(buffer) {
                        Ok(0) => break,
                        Ok(len) => bytes.extend_from_slice(&buffer[..len]),
                        Err(error) if error.kind() == ErrorKind::Interrupted => {}
                        Err(error) => return Err(error),
                    }
                }
                Ok(Block::Owned(bytes))
            }
        }
    }

    pub fn unread(&self) -> Option<u64> {
        match self {
            Self::File { unread, .. } => Some(unread.end.saturating_sub(unread.start)),
            Self::Pipe { .. } => None,
        }
    }
}
