//! A chunk's body: numbered columns of variable-length integers.
//!
//! A column that is absent or used up reads as zeros, and one with an unknown number is skipped.
//! That is how the format grows.

use anyhow::{Context, Result, ensure};

#[derive(Default)]
pub struct Column {
    pub bytes: Vec<u8>,
    previous: u64,
}

impl Column {
    #[inline(always)]
    pub fn put(&mut self, number: impl Into<u64>) {
        put_varint(&mut self.bytes, number.into());
    }

    /// Stores the difference from the column's previous number.
    #[inline(always)]
    pub fn put_delta(&mut self, number: impl Into<u64>) {
        let number = number.into();
        let delta = number.wrapping_sub(std::mem::replace(&mut self.previous, number)) as i64;
        self.put(((delta << 1) ^ (delta >> 63)) as u64);
    }

    pub fn put_bytes(&mut self, bytes: impl AsRef<[u8]>) {
        self.put(bytes.as_ref().len() as u64);
        self.bytes.extend_from_slice(bytes.as_ref());
    }
}

#[inline(always)]
fn put_varint(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

pub fn empty<const N: usize>() -> [Column; N] {
    std::array::from_fn(|_| Column::default())
}

pub fn len(columns: &[Column]) -> usize {
    columns.iter().map(|column| column.bytes.len()).sum()
}

/// Moves the columns into one body.
pub fn join(columns: &mut [Column]) -> Vec<u8> {
    let mut body = Vec::with_capacity(len(columns) + 5 * columns.len());
    for (number, column) in columns.iter_mut().enumerate() {
        if !column.bytes.is_empty() {
            put_varint(&mut body, number as u64);
            put_varint(&mut body, column.bytes.len() as u64);
            body.append(&mut column.bytes);
        }
        column.previous = 0;
    }
    body
}

#[derive(Clone, Copy, Default)]
pub struct Cursor<'a> {
    pub bytes: &'a [u8],
    previous: u64,
}

impl<'a> Cursor<'a> {
    pub fn has_more(&self) -> bool {
        !self.bytes.is_empty()
    }

    #[inline(always)]
    pub fn get(&mut self) -> u64 {
        match self.bytes {
            [byte @ ..0x80, rest @ ..] => {
                self.bytes = rest;
                u64::from(*byte)
            }
            _ => self.get_long(),
        }
    }

    #[inline(never)]
    fn get_long(&mut self) -> u64 {
        let (mut number, mut shift) = (0, 0_u32);
        while let [byte, rest @ ..] = self.bytes {
            self.bytes = rest;
            number |= u64::from(byte & 0x7f).wrapping_shl(shift);
            if *byte < 0x80 {
                break;
            }
            shift += 7;
        }
        number
    }

    /// As [`Self::get`], for numbers whose lengths vary by chance. Up to four bytes take no branch.
    #[inline(always)]
    pub fn get_wide(&mut self) -> u64 {
        let Some(&first) = self.bytes.first_chunk() else { return self.get_long() };
        let word = u32::from_le_bytes(first);
        let last_bytes = !word & 0x8080_8080;
        if last_bytes == 0 {
            return self.get_long();
        }
        self.bytes = &self.bytes[last_bytes.trailing_zeros() as usize / 8 + 1..];
        let word = word & (last_bytes ^ (last_bytes - 1));
        let group = |index: u32| (word & 0x7f << (8 * index)) >> index;
        (group(0) | group(1) | group(2) | group(3)).into()
    }

    #[inline(always)]
    pub fn get_delta(&mut self) -> u64 {
        let zigzag = self.get();
        self.step(zigzag)
    }

    #[inline(always)]
    pub fn get_wide_delta(&mut self) -> u64 {
        let zigzag = self.get_wide();
        self.step(zigzag)
    }

    #[inline(always)]
    fn step(&mut self, zigzag: u64) -> u64 {
        self.previous = self.previous.wrapping_add((zigzag >> 1) ^ (zigzag & 1).wrapping_neg());
        self.previous
    }

    pub fn get_bytes(&mut self) -> Result<&'a [u8]> {
        let len = usize::try_from(self.get())?;
        self.bytes.split_off(..len).context("a length runs past its chunk")
    }

    pub fn get_text(&mut self) -> Result<&'a str> {
        str::from_utf8(self.get_bytes()?).ok().context("a name is not UTF-8")
    }
}

pub fn split<const N: usize>(body: &[u8]) -> Result<[Cursor<'_>; N]> {
    let mut columns = [Cursor::default(); N];
    let mut body = Cursor { bytes: body, previous: 0 };
    while body.has_more() {
        let (number, bytes) = (body.get(), body.get_bytes()?);
        if number < N as u64 {
            columns[number as usize].bytes = bytes;
        }
    }
    Ok(columns)
}

/// Checks an id against the table that it points into.
#[inline(always)]
pub fn id<T>(number: u64, table: &[T]) -> Result<u32> {
    ensure!(number < table.len() as u64, "an id has no definition");
    Ok(number as u32)
}
