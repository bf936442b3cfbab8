//! A code object's names and line table, copied out of its process.

use std::hash::{DefaultHasher, Hash, Hasher};

/// `CO_COROUTINE`.
const COROUTINE: u32 = 0x80;

/// Stands for one code object's names and line table. A capture makes it up, and never gives the
/// same key to different code, even at a reused address. Keys with the top bit set are this
/// crate's.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct CodeKey(pub u64);

/// A string's characters as CPython stores them, in `kind` bytes each.
#[derive(Clone, Copy, Debug)]
pub struct RawStr<'a> {
    pub kind: u32,
    pub bytes: &'a [u8],
}

impl RawStr<'_> {
    /// Python keeps each byte of a path that it could not decode as a surrogate. Those bytes are
    /// read as UTF-8, as every other path is.
    pub fn decode(self) -> String {
        let mut text = Vec::with_capacity(self.bytes.len());
        for unit in self.bytes.chunks_exact(self.kind.clamp(1, 4) as usize) {
            match unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte)) {
                escape @ 0xdc80..=0xdcff => text.push(escape as u8),
                point => {
                    let character = char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER);
                    text.extend(character.encode_utf8(&mut [0; 4]).bytes());
                }
            }
        }
        String::from_utf8_lossy(&text).into()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Code {
    pub qualname: String,
    pub filename: String,
    pub first_line: u32,
    pub flags: u32,
    pub line_table: Vec<u8>,
}

impl Code {
    pub fn is_coroutine(&self) -> bool {
        self.flags & COROUTINE != 0
    }

    /// Whether a greenlet that begins in this code is the event loop of gevent or eventlet, or a
    /// worker of gevent's pool of real threads. Neither is a task.
    pub fn is_greenlet_hub(&self) -> bool {
        let mut parts = self.filename.rsplit(['/', '\\']);
        matches!(
            (parts.next(), parts.next()),
            (Some("hub.py"), Some("gevent" | "hubs")) | (Some("threadpool.py"), Some("gevent"))
        )
    }

    /// From 3.13, the interpreter pushes a frame of such code beneath an `__init__` call.
    pub fn is_trampoline(&self) -> bool {
        self.qualname == "__init__" && matches!(&*self.filename, "" | "__init__")
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.qualname.len() + self.filename.len() + self.line_table.len()
    }

    /// Equal for equal code, in whichever process it lives.
    pub fn key(&self) -> CodeKey {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        CodeKey(hasher.finish() | 1 << 63)
    }

    /// The line of the instruction `offset` bytes into the bytecode of Python 3.`minor`. An
    /// instruction that has no line counts to the one before it.
    pub fn line(&self, minor: u32, offset: i32) -> u32 {
        let table = self.line_table.as_slice();
        let offset = i64::from(offset);
        let delta = match minor {
            _ if offset < 0 => 0,
            ..=9 => lnotab_delta(table, offset),
            10 => linetable_delta(table, offset),
            _ => locations_delta(table, offset),
        };
        (i64::from(self.first_line) + delta).try_into().unwrap_or(0)
    }
}

/// Pairs of a step in the bytecode and then a step in lines.
fn lnotab_delta(table: &[u8], offset: i64) -> i64 {
    let mut start = 0;
    let mut delta = 0;
    for &[bytes, lines] in table.as_chunks().0 {
        start += i64::from(bytes);
        if start > offset {
            break;
        }
        delta += i64::from(lines as i8);
    }
    delta
}

/// Pairs of a range's length and its step in lines (`Objects/lnotab_notes.txt`).
fn linetable_delta(table: &[u8], offset: i64) -> i64 {
    let mut end = 0;
    let mut delta = 0;
    for &[bytes, lines] in table.as_chunks().0 {
        end += i64::from(bytes);
        if lines as i8 != i8::MIN {
            delta += i64::from(lines as i8);
        }
        if end > offset {
            break;
        }
    }
    delta
}

/// Entries that each begin with the only byte whose top bit is set (`Objects/locations.md`).
fn locations_delta(table: &[u8], offset: i64) -> i64 {
    let mut end = 0;
    let mut delta = 0;
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        end += 2 * i64::from((entry[0] & 7) + 1);
        delta += match entry[0] >> 3 & 15 {
            form @ 10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        if end > offset {
            break;
        }
    }
    delta
}

fn signed_varint(bytes: &[u8]) -> i64 {
    let mut value = 0;
    for (index, &byte) in bytes.iter().take(6).enumerate() {
        value |= i64::from(byte & 63) << (6 * index);
        if byte & 64 == 0 {
            break;
        }
    }
    if value & 1 == 0 { value >> 1 } else { -(value >> 1) }
}
