//! Takes little-endian values off the front of a slice.

use std::borrow::Cow;

#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub fn bytes(&mut self, len: u64) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(len).ok()?)
    }

    #[inline]
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*first)
    }

    #[inline]
    pub fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    #[inline]
    pub fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// Text up to a NUL or the end.
    pub fn text(&mut self) -> Cow<'a, str> {
        let end = memchr::memchr(0, self.0).unwrap_or(self.0.len());
        let text = String::from_utf8_lossy(&self.0[..end]);
        self.0 = self.0.get(end + 1..).unwrap_or_default();
        text
    }

    /// Text that is padded to a length, which comes first.
    pub fn padded_text(&mut self) -> Option<Cow<'a, str>> {
        let len = self.u32()?;
        Some(Cursor(self.bytes(len.into())?).text())
    }
}

#[inline]
pub(crate) fn words(bytes: &[u8]) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator {
    bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word))
}
