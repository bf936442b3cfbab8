//! Reads packed little-endian values. Each read gives `None` past the end.

use uuid::Uuid;

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub rest: &'a [u8],
    pub pointer_size: usize,
}

impl<'a> Cursor<'a> {
    /// For bytes that hold no pointers.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { rest: bytes, pointer_size: 8 }
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..len)
    }

    #[inline]
    pub fn skip(&mut self, len: usize) -> Option<&mut Self> {
        self.take(len).map(|_| self)
    }

    pub fn skip_pointers(&mut self, count: usize) -> Option<&mut Self> {
        self.skip(count * self.pointer_size)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.take(N)?.try_into().ok()
    }

    #[inline]
    pub fn u8(&mut self) -> Option<u8> {
        self.array().map(u8::from_le_bytes)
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

    /// The bytes before the next NUL, or all that are left.
    pub fn narrow(&mut self) -> &'a [u8] {
        let len = memchr::memchr(0, self.rest).unwrap_or(self.rest.len());
        self.terminated(len, 1)
    }

    /// The same in UTF-16.
    pub fn wide(&mut self) -> &'a [u8] {
        let units = self.rest.as_chunks::<2>().0;
        let len = units.iter().position(|unit| *unit == [0, 0]).unwrap_or(units.len());
        self.terminated(2 * len, 2)
    }

    fn terminated(&mut self, len: usize, terminator: usize) -> &'a [u8] {
        let text = &self.rest[..len];
        self.rest = self.rest.get(len + terminator..).unwrap_or_default();
        text
    }

    pub fn narrow_text(&mut self) -> String {
        String::from_utf8_lossy(self.narrow()).into_owned()
    }

    pub fn wide_text(&mut self) -> String {
        utf16(self.wide())
    }

    pub fn sid(&mut self) -> Option<&'a [u8]> {
        self.take(8 + 4 * usize::from(*self.rest.get(1)?))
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
