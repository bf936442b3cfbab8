//! Unpacks a gzipped source as it is read.

use std::io::{Error, ErrorKind, Read, Result, Take};

use flate2::read::MultiGzDecoder;

/// As for a zip file: it may unpack to this many times its size, and to this much in any case.
const LARGEST_EXPANSION: u64 = 100;
const SMALLEST_ALLOWANCE: u64 = 256 << 20;

pub(crate) fn is_gzip(head: &[u8]) -> bool {
    head.starts_with(b"\x1f\x8b\x08")
}

pub(crate) struct Unpacked<R> {
    /// The limit of the `Take` counts the packed bytes.
    decoder: MultiGzDecoder<Take<R>>,
    unpacked: u64,
}

impl<R: Read> Unpacked<R> {
    pub fn new(packed: R) -> Self {
        Self { decoder: MultiGzDecoder::new(packed.take(u64::MAX)), unpacked: 0 }
    }
}

impl<R: Read> Read for Unpacked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let packed = u64::MAX - self.decoder.get_ref().limit();
        if self.unpacked > packed.saturating_mul(LARGEST_EXPANSION).max(SMALLEST_ALLOWANCE) {
            return Err(Error::other(format!(
                "it unpacks to over {LARGEST_EXPANSION} times its size; if you trust it, unpack \
                 it yourself"
            )));
        }
        let len = match self.decoder.read(buffer) {
            // Each format has its own way to tell that a file was cut short.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => 0,
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                return Err(Error::other(format!("the gzip file is damaged: {error}")));
            }
            other => other?,
        };
        self.unpacked += len as u64;
        Ok(len)
    }
}
