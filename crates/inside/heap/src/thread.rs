//! What each thread keeps for itself.
//!
//! Rust's `thread_local!` would go through `__tls_get_addr` in a library, which is slow and may call
//! `malloc`. So the variable is defined in assembly, in the initial-exec model.

use std::arch::{asm, global_asm};
use std::cell::Cell;
use std::ffi::c_int;

use stackloom_provider::fault;

use crate::countdown::CLASSES;

/// It starts as zeros.
#[repr(C, align(8))]
pub struct Thread {
    /// For each class of sizes, the bytes until its next sample.
    pub countdowns: [Cell<u32>; CLASSES],
    /// 0 until the countdowns have been drawn.
    pub random: Cell<u64>,
    /// The end of its own stack, and the lowest address of that which is known to be readable.
    pub stack_checked: Cell<(usize, usize)>,
    /// A stack pointer below this is on some other stack.
    pub stack_floor: Cell<usize>,
    pub tid: Cell<u32>,
    /// The thread is in this library's own code, so every hook only passes its call on.
    pub is_busy: Cell<bool>,
    /// What it allocates now has been counted by an outer hook.
    pub is_counted: Cell<bool>,
}

global_asm!(
    ".pushsection .tbss,\"awT\",%nobits",
    ".p2align 3",
    ".globl stackloom_heap_thread",
    ".hidden stackloom_heap_thread",
    ".type stackloom_heap_thread,%object",
    "stackloom_heap_thread:",
    ".zero {size}",
    ".popsection",
    size = const size_of::<Thread>(),
);

/// A `Thread` is not `Sync`, so the reference cannot leave its thread.
#[inline(always)]
pub fn current() -> &'static Thread {
    let address: *const Thread;
    // SAFETY: these are the ABI's sequences for the address of an initial-exec variable, which has
    // the size and alignment of a `Thread`, for which zeros are valid.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + stackloom_heap_thread@GOTTPOFF]",
            out(reg) address,
            options(pure, nomem, nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "adrp {0}, :gottprel:stackloom_heap_thread",
            "ldr {0}, [{0}, :gottprel_lo12:stackloom_heap_thread]",
            "mrs {1}, tpidr_el0",
            "add {0}, {0}, {1}",
            out(reg) address,
            out(reg) _,
            options(pure, nomem, nostack),
        );
        &*address
    }
}

impl Thread {
    pub fn id(&self) -> u32 {
        if self.tid.get() == 0 {
            // SAFETY: the call takes no arguments.
            self.tid.set(unsafe { libc::syscall(libc::SYS_gettid) } as u32);
        }
        self.tid.get()
    }

    /// Runs an allocator whose own calls of `malloc` must not be sampled again.
    #[inline]
    pub fn already_counted<T>(&self, allocate: impl FnOnce() -> T) -> T {
        let before = self.is_counted.replace(true);
        let result = allocate();
        self.is_counted.set(before);
        result
    }
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

/// Runs work of this library's own, unless that is what the thread was interrupted in. The program
/// sees no panic, no change of `errno` and no new point of cancellation.
///
/// It has a frame to itself, because a C++ exception passes through its callers with another copy
/// of the unwinder than ours, so those must have nothing to catch or clean up.
#[inline(never)]
pub fn on_our_own<T>(work: impl FnOnce() -> T) -> Option<T> {
    const CANCEL_DISABLE: c_int = 1;
    let thread = current();
    if thread.is_busy.replace(true) {
        return None;
    }
    let mut cancellation = 0;
    // SAFETY: `errno` is this thread's, and the state is written to a local.
    let errno = unsafe {
        pthread_setcancelstate(CANCEL_DISABLE, &raw mut cancellation);
        *libc::__errno_location()
    };
    let result = fault::contain(work);
    // SAFETY: as above.
    unsafe {
        *libc::__errno_location() = errno;
        pthread_setcancelstate(cancellation, &raw mut cancellation);
    }
    thread.is_busy.set(false);
    result
}
