//! A source's bytes, whether they come from a file or a pipe.

use std::fs::File;
use std::io::{Cursor, Read, Seek};
use std::path::Path;

use anyhow::Result;

use crate::gzip::{Unpacked, is_gzip};

/// Enough to hold any format's signature, and a frame log's first lines.
pub const HEAD_BYTES: u64 = 4096;

/// A source's bytes, from the first one on.
pub(crate) enum Input {
    /// A regular file, which can be mapped and sought in.
    File(File),
    Pipe(Box<dyn Read + Send>),
}

impl Input {
    /// Also gives the first bytes. A gzipped source gives what it holds.
    pub(crate) fn open(path: &Path) -> Result<(Vec<u8>, Self)> {
        match Self::open_as_stored(path)? {
            (head, Self::File(file)) if is_gzip(&head) => Self::of_pipe(Unpacked::new(file)),
            (head, Self::Pipe(pipe)) if is_gzip(&head) => Self::of_pipe(Unpacked::new(pipe)),
            plain => Ok(plain),
        }
    }

    fn open_as_stored(path: &Path) -> Result<(Vec<u8>, Self)> {
        if path == "-" {
            return Self::of_pipe(std::io::stdin());
        }
        let mut file = File::open(path)?;
        if !file.metadata()?.is_file() {
            return Self::of_pipe(file);
        }
        let head = read_head(&file)?;
        file.rewind()?;
        Ok((head, Self::File(file)))
    }

    fn of_pipe(mut pipe: impl Read + Send + 'static) -> Result<(Vec<u8>, Self)> {
        let head = read_head(&mut pipe)?;
        Ok((head.clone(), Self::Pipe(Box::new(Cursor::new(head).chain(pipe)))))
    }
}

fn read_head(input: impl Read) -> Result<Vec<u8>> {
    let mut head = Vec::new();
    input.take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok(head)
}
