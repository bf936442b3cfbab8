//! A source's bytes, whether they come from a file or a pipe.

use std::fs::File;
use std::io::{Cursor, Read, Seek};
use std::path::Path;

use anyhow::Result;

/// Enough to hold any format's signature, and a frame log's first lines.
pub const HEAD_BYTES: u64 = 4096;

/// A source's bytes, from the first one on.
pub(crate) enum Input {
    /// A regular file, which can be mapped and sought in.
    File(File),
    Pipe(Box<dyn Read + Send>),
}

impl Input {
    /// Also gives the first bytes.
    pub(crate) fn open(path: &Path) -> Result<(Vec<u8>, Self)> {
        let mut head = Vec::new();
        let mut pipe: Box<dyn Read + Send> = if path == "-" {
            Box::new(std::io::stdin())
        } else {
            let mut file = File::open(path)?;
            if file.metadata()?.is_file() {
                (&file).take(HEAD_BYTES).read_to_end(&mut head)?;
                file.rewind()?;
                return Ok((head, Self::File(file)));
            }
            Box::new(file)
        };
        pipe.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        Ok((head.clone(), Self::Pipe(Box::new(Cursor::new(head).chain(pipe)))))
    }
}
