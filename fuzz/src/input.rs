//! The shape that inputs share: a few bytes of settings, and then pieces. A target makes a record
//! of each piece and adds lengths and checksums itself, so that mutations get past those.

use std::fs::File;
use std::io::{Seek, Write};

const SEPARATOR: &[u8] = b"<==>";

/// The settings, which are zeros where the input is too short, and the rest.
pub fn settings<const N: usize>(input: &[u8]) -> ([u8; N], &[u8]) {
    input.split_first_chunk().map_or(([0; N], &[]), |(settings, rest)| (*settings, rest))
}

pub fn pieces(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    let finder = memchr::memmem::Finder::new(SEPARATOR);
    std::iter::from_fn(move || {
        let piece = rest.get(..finder.find(rest).unwrap_or(rest.len().max(1)))?;
        rest = rest.get(piece.len() + SEPARATOR.len()..).unwrap_or_default();
        Some(piece)
    })
}

pub fn joined(settings: &[u8], pieces: &[Vec<u8>]) -> Vec<u8> {
    [settings, &pieces.join(SEPARATOR)].concat()
}

pub fn file_with(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile_in("/dev/shm").expect("a file can be made");
    file.write_all(bytes).and_then(|()| file.rewind()).expect("it can be written");
    file
}
