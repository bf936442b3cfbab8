//! A mapping of one part of the shared memory.

use std::ops::Deref;
use std::ptr::NonNull;

use crate::os;
use crate::shared::Part;

pub struct View<T: Part>(NonNull<T>);

// SAFETY: a part holds only atomics.
unsafe impl<T: Part> Send for View<T> {}
// SAFETY: as above.
unsafe impl<T: Part> Sync for View<T> {}

impl<T: Part> View<T> {
    /// # Safety
    /// `address` starts a writable mapping of a whole `T`, which cannot shrink and has no other owner.
    #[cfg(any(target_os = "linux", windows))]
    pub unsafe fn new(address: NonNull<T>) -> Self {
        Self(address)
    }

    /// # Safety
    /// Nothing may use this afterwards, or drop it.
    pub unsafe fn unmap(&self) {
        // SAFETY: by the contract.
        unsafe { os::unmap(self.0.as_ptr().cast(), size_of::<T>()) };
    }
}

impl<T: Part> Deref for View<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping lives as long as `self`, and any bytes are valid for a part.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Part> Drop for View<T> {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more.
        unsafe { self.unmap() };
    }
}
