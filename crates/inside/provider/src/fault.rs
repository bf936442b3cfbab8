//! Keeps this code's own failures from the program that it runs in.
//!
//! After a panic or a failed allocation the process sends nothing more, and its trace says why.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release};

use crate::Events;
use crate::process::Process;
use crate::send::Listeners;

/// Runs `work`, and gives `None` if it panics. It costs nothing until then.
#[inline(always)]
pub fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).map_err(give_up).ok()
}

/// Keeps panics off the program's standard error. Each library has a hook of its own, so other Rust
/// code in the program is not affected.
pub fn silence_panics() {
    static DONE: Once = Once::new();
    DONE.call_once(|| std::panic::set_hook(Box::new(|_| {})));
}

#[cold]
fn give_up(panic: Box<dyn std::any::Any + Send>) {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
    let tell = || {
        Listeners::of(Events::ALL).note(&format!(
            "what it would have sent later is missing, because of a bug in stackloom: {message}"
        ));
    };
    if Process::current().is_some() {
        let _ = catch_unwind(tell);
    }
    Process::disconnect();
}

/// Enough for the threads that are in the middle of an event to finish it.
const RESERVE_BYTES: usize = 256 << 10;

/// The allocator of a library that is loaded into programs. Rust aborts when an allocation fails,
/// while the program might have handled that, so this one falls back on a reserve.
pub struct Allocator<A = System> {
    inner: A,
    reserve: UnsafeCell<[u8; RESERVE_BYTES]>,
    used: AtomicUsize,
}

// SAFETY: `used` gives each byte of the reserve to one caller only.
unsafe impl<A: Sync> Sync for Allocator<A> {}

impl Allocator {
    #[allow(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self::over(System)
    }
}

impl<A> Allocator<A> {
    pub const fn over(inner: A) -> Self {
        Self { inner, reserve: UnsafeCell::new([0; _]), used: AtomicUsize::new(0) }
    }

    #[cold]
    fn take_from_reserve(&self, layout: Layout) -> *mut u8 {
        if let Some(process) = Process::current() {
            process.memory.out_of_memory.store(1, Release);
        }
        Process::disconnect();
        let len = layout.size() + layout.align();
        let offset = self.used.fetch_add(len, Relaxed);
        if offset.saturating_add(len) > RESERVE_BYTES {
            return std::ptr::null_mut();
        }
        let start = self.reserve.get().cast::<u8>().wrapping_add(offset);
        start.map_addr(|address| address.next_multiple_of(layout.align()))
    }
}

// SAFETY: a block is the inner allocator's, or an aligned part of the reserve that is never used again.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Allocator<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the contract is the same.
        let block = unsafe { self.inner.alloc(layout) };
        if block.is_null() { self.take_from_reserve(layout) } else { block }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if block.addr().wrapping_sub(self.reserve.get().addr()) >= RESERVE_BYTES {
            // SAFETY: it came from the inner allocator, with this layout.
            unsafe { self.inner.dealloc(block, layout) };
        }
    }
}
