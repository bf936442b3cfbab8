//! The one way in which this crate sees a process.

/// Another address space. Its content is untrusted, and may change between two reads.
pub trait Memory {
    /// Fills all of `into`, or fails.
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()>;

    #[inline]
    fn array<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    #[inline]
    fn u64(&self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_le_bytes)
    }

    #[inline]
    fn u32(&self, address: u64) -> Option<u32> {
        self.array(address).map(u32::from_le_bytes)
    }
}

impl<F: Fn(u64, &mut [u8]) -> Option<()>> Memory for F {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        self(address, into)
    }
}
