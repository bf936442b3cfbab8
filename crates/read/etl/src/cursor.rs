//! Reads the values of ETW: pointers, GUIDs, UTF-16 and SIDs. Each read gives `None` past the end.

use std::ops::{Deref, DerefMut};

use stackloom_model as model;
use uuid::Uuid;

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    plain: model::Cursor<'a>,
    pub pointer_size: usize,
}

impl<'a> Deref for Cursor<'a> {
    type Target = model::Cursor<'a>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.plain
    }
}

impl DerefMut for Cursor<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.plain
    }
}

impl<'a> Cursor<'a> {
    /// For bytes that hold no pointers.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self::with_pointers(bytes, 8)
    }

    #[inline]
    pub fn with_pointers(bytes: &'a [u8], pointer_size: usize) -> Self {
        Self { plain: model::Cursor::new(bytes), pointer_size }
    }

    #[inline]
    pub fn skip(&mut self, len: usize) -> Option<&mut Self> {
        self.take(len).map(|_| self)
    }

    pub fn skip_pointers(&mut self, count: usize) -> Option<&mut Self> {
        self.skip(count * self.pointer_size)
    }

    #[inline]
    pub fn unsigned(&mut self, size: usize) -> Option<u64> {
        match size {
            1 => self.u8().map(u64::from),
            2 => self.u16().map(u64::from),
            4 => self.u32().map(u64::from),
            _ => self.u64(),
        }
    }

    #[inline]
    pub fn pointer(&mut self) -> Option<u64> {
        self.unsigned(self.pointer_size)
    }

    #[inline]
    pub fn guid(&mut self) -> Option<Uuid> {
        // As `Uuid::from_bytes_le`, but stored in two words, which can be loaded again at once.
        let bytes = u128::from_le_bytes(self.array()?);
        let (front, back) = (bytes as u64, (bytes >> 64) as u64);
        let front = front << 32 | u64::from(((front >> 32) as u32).rotate_left(16));
        Some(Uuid::from_u64_pair(front, back.swap_bytes()))
    }

    /// The UTF-16 text before the next NUL, or all that is left.
    pub fn wide(&mut self) -> &'a [u8] {
        let units = self.rest.as_chunks::<2>().0;
        let len = units.iter().position(|unit| *unit == [0, 0]).unwrap_or(units.len());
        let text = &self.rest[..2 * len];
        self.rest = self.rest.get(2 * len + 2..).unwrap_or_default();
        text
    }

    pub fn wide_text(&mut self) -> String {
        utf16(self.wide())
    }

    pub fn sid(&mut self) -> Option<&'a [u8]> {
        let parts = usize::from(*self.rest.get(1)?);
        self.take(8 + 4 * parts)
    }

    /// A TOKEN_USER: two pointers and a SID, or four zero bytes for no user. Writers other than
    /// the kernel leave the pointers zero, so only the SID itself tells the two apart.
    pub fn token_user(&mut self) -> Option<&'a [u8]> {
        let after_pointers = self.rest.get(2 * self.pointer_size..).unwrap_or_default();
        if self.rest.starts_with(&[0; 4]) && !matches!(after_pointers, [1, 0..=15, 0, 0, ..]) {
            return self.skip(4).map(|_| &[][..]);
        }
        self.skip_pointers(2)?.sid()
    }
}

pub fn utf16(bytes: &[u8]) -> String {
    encoding_rs::UTF_16LE.decode_without_bom_handling(bytes).0.into_owned()
}
