//! This library's own allocator. The program's may be what a sample was taken in the middle of.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::null_mut;

use crate::lock::Lock;
use crate::next::system_mmap;

const SMALLEST: usize = 16;
/// A larger block is a mapping of its own.
const LARGEST: usize = 32 << 10;
const REGION_BYTES: usize = 128 << 10;
const PAGE_ALIGNMENT: usize = 4096;

/// Blocks have powers of two for sizes, and are reused only at the same size.
struct Pools {
    /// By the size's logarithm: the first free block, which holds the address of the next.
    free: [*mut u8; LARGEST.ilog2() as usize + 1],
    /// What is left of the latest region.
    next: usize,
    end: usize,
}

const EMPTY: Pools = Pools { free: [null_mut(); _], next: 0, end: 0 };
static POOLS: Lock<Pools> = Lock::new(EMPTY);

/// For a child that has just been forked.
pub fn start_afresh() {
    // SAFETY: the child has only this thread.
    unsafe { POOLS.start_afresh(EMPTY) };
}

pub struct OwnMemory;

fn map(len: usize) -> *mut u8 {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let start = unsafe { system_mmap(null_mut(), len, access, flags, -1, 0) };
    if start == libc::MAP_FAILED { null_mut() } else { start.cast() }
}

fn pooled_size(layout: Layout) -> Option<usize> {
    let size = layout.size().max(layout.align()).max(SMALLEST);
    (size <= LARGEST).then(|| size.next_power_of_two())
}

impl Pools {
    fn take(&mut self, size: usize) -> *mut u8 {
        let list = &mut self.free[size.ilog2() as usize];
        if !list.is_null() {
            // SAFETY: a free block begins with the address of the next.
            return std::mem::replace(list, unsafe { *list.cast() });
        }
        let mut start = self.next.next_multiple_of(size.min(PAGE_ALIGNMENT));
        if start + size > self.end {
            start = map(REGION_BYTES).expose_provenance();
            if start == 0 {
                return null_mut();
            }
            self.end = start + REGION_BYTES;
        }
        self.next = start + size;
        std::ptr::with_exposed_provenance_mut(start)
    }
}

// SAFETY: a block is at least as large as its layout, aligned to its size or to a page, and given
// to one owner at a time.
unsafe impl GlobalAlloc for OwnMemory {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match pooled_size(layout) {
            _ if layout.align() > PAGE_ALIGNMENT => null_mut(),
            Some(size) => POOLS.with(|pools| pools.take(size)).unwrap_or(null_mut()),
            None => map(layout.size()),
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let Some(size) = pooled_size(layout) else {
            // SAFETY: it is a mapping of that length, which its owner is done with.
            unsafe { libc::syscall(libc::SYS_munmap, block, layout.size()) };
            return;
        };
        POOLS.with(|pools| {
            let next = std::mem::replace(&mut pools.free[size.ilog2() as usize], block);
            // SAFETY: the block is free, aligned, and large enough for an address.
            unsafe { *block.cast() = next };
        });
    }
}
