//! The system's allocator, but for blocks that need more alignment than it gives by itself.
//!
//! glibc cuts such a block out of a larger one and caches the offcuts. Once freed, the block is then
//! too small for the next of its kind. Each gzip page of a Parquet file takes one, and the heap would
//! grow by gigabytes. So they are aligned here, inside ordinary blocks that can be used again.

use std::alloc::{GlobalAlloc, Layout, System};

/// What `malloc` aligns to on every target.
const PLAIN_ALIGNMENT: usize = 2 * size_of::<usize>();

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// The ordinary block for an aligned one. The word before the aligned one points at its start.
fn enclosing(layout: Layout) -> Option<Layout> {
    Layout::from_size_align(layout.size().checked_add(layout.align())?, PLAIN_ALIGNMENT).ok()
}

#[inline]
fn is_plain(layout: Layout) -> bool {
    layout.align() <= PLAIN_ALIGNMENT
}

// SAFETY: a plain block is the system's own. An aligned one starts between `PLAIN_ALIGNMENT` and
// `align` bytes into its enclosing block, which leaves room for the word before it and for its size.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        unsafe {
            if is_plain(layout) {
                return System.alloc(layout);
            }
            let start = enclosing(layout).map_or(std::ptr::null_mut(), |it| System.alloc(it));
            if start.is_null() {
                return start;
            }
            let block = start.add(layout.align() - start.addr() % layout.align());
            block.cast::<*mut u8>().sub(1).write(start);
            block
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `alloc` made it, with the same layout.
        unsafe {
            if is_plain(layout) {
                System.dealloc(block, layout);
            } else if let Some(enclosing) = enclosing(layout) {
                System.dealloc(block.cast::<*mut u8>().sub(1).read(), enclosing);
            }
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the block has that size.
        unsafe {
            if is_plain(layout) {
                return System.alloc_zeroed(layout);
            }
            let block = self.alloc(layout);
            if !block.is_null() {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for `size`, and both blocks hold what is copied.
        unsafe {
            if is_plain(layout) {
                return System.realloc(block, layout, size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
