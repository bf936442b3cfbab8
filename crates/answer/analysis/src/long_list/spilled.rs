//! A list in extents of the temporary file, which are mapped side by side.

use std::marker::PhantomData;
use std::sync::Arc;

use super::scratch::{Extent, STEP_BYTES, Scratch};
use super::trimming;

const LARGEST_EXTENT_BYTES: usize = 8 << 20;

pub struct Spilled<T> {
    /// Holds `extents` in their order, and in them `len` items.
    region: Region,
    extents: Vec<Extent>,
    bytes: usize,
    len: usize,
    scratch: Arc<Scratch>,
    items: PhantomData<T>,
}

impl<T: Copy> Spilled<T> {
    /// It has room for at least one more.
    pub fn of(items: &[T]) -> Option<Self> {
        let mut spilled = Self {
            region: Region::reserve(LARGEST_EXTENT_BYTES)?,
            extents: Vec::new(),
            bytes: 0,
            len: 0,
            scratch: Scratch::shared()?,
            items: PhantomData,
        };
        spilled.add_bytes(size_of_val(items) + size_of::<T>())?;
        items.iter().for_each(|&item| spilled.push(item));
        Some(spilled)
    }

    pub fn grow(&mut self) -> Option<()> {
        self.add_bytes((self.bytes / 4).min(LARGEST_EXTENT_BYTES).max(size_of::<T>()))
    }

    fn add_bytes(&mut self, least: usize) -> Option<()> {
        let len = least.next_multiple_of(STEP_BYTES);
        if self.bytes + len > self.region.len {
            let (larger, mut at) = (Region::reserve(2 * (self.bytes + len))?, 0);
            for &extent in &self.extents {
                larger.map(at, &self.scratch, extent)?;
                at += extent.len;
            }
            self.region = larger;
        }
        let extent = self.scratch.allocate(len)?;
        self.region.map(self.bytes, &self.scratch, extent)?;
        self.extents.push(extent);
        self.bytes += len;
        Some(())
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        (self.len + 1) * size_of::<T>() <= self.bytes
    }

    #[inline]
    pub fn push(&mut self, item: T) {
        assert!(self.has_room());
        // SAFETY: that place is mapped, and the region starts at a page.
        unsafe { self.start().add(self.len).write(item) };
        self.len += 1;
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    #[inline]
    pub fn items(&self) -> &[T] {
        // SAFETY: so many have been written, to extents that nothing else uses.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }

    #[inline]
    pub fn items_mut(&mut self) -> &mut [T] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }

    #[inline]
    fn start(&self) -> *mut T {
        self.region.address as *mut T
    }
}

impl<T> Drop for Spilled<T> {
    fn drop(&mut self) {
        self.extents.iter().for_each(|&extent| self.scratch.release(extent));
    }
}

/// Address space of our own.
struct Region {
    address: usize,
    len: usize,
}

impl Region {
    fn reserve(len: usize) -> Option<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: the kernel chooses a free place.
        let address =
            unsafe { libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0) };
        (address != libc::MAP_FAILED).then(|| {
            trimming::watch(address as usize, len);
            Self { address: address as usize, len }
        })
    }

    fn map(&self, at: usize, scratch: &Scratch, Extent { offset, len }: Extent) -> Option<()> {
        assert!(at + len <= self.len);
        let place = (self.address + at) as *mut libc::c_void;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        let offset = offset.try_into().ok()?;
        // SAFETY: it replaces only an unused part of this region.
        let mapped = unsafe { libc::mmap(place, len, access, flags, scratch.descriptor(), offset) };
        (mapped == place).then_some(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        trimming::forget(self.address);
        // SAFETY: its list has gone, or has moved to another region.
        unsafe { libc::munmap(self.address as *mut libc::c_void, self.len) };
    }
}
