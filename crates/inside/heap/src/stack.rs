//! Copies the calling thread's registers and stack, without ever reading an unmapped page.

use std::arch::asm;
use std::ffi::c_void;

use stackloom_provider::heap::{MAX_STACK_BYTES, PIECE_BYTES, Piece};

use crate::thread::Thread;

/// The smallest that Linux has.
const PAGE_BYTES: usize = 4096;
/// A stack pointer further than this below the known part of the stack is on another stack.
const LARGEST_STEP: usize = 64 << 20;
/// Of a coroutine's or a signal handler's stack, whose end is not known.
const OTHER_STACK_BYTES: usize = 32 << 10;

unsafe extern "C" {
    /// Just above the first thread's outermost frame.
    static __libc_stack_end: *const c_void;
}

/// The instruction, stack and frame pointers and the link register, in the calling function. They
/// describe its frame for as long as it has not returned.
#[inline(always)]
pub fn registers() -> [u64; 4] {
    let (ip, sp, fp, lr);
    // SAFETY: it only copies registers. The frame pointer is read before any output is written.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            asm!("mov rax, rbp", "mov rcx, rsp", "lea rdx, [rip]", "nop",
                out("rax") fp, out("rcx") sp, out("rdx") ip, options(nomem, preserves_flags));
            lr = 0;
        }
        #[cfg(target_arch = "aarch64")]
        asm!("mov x0, x29", "mov x1, sp", "mov x2, x30", "adr x3, .",
            out("x0") fp, out("x1") sp, out("x2") lr, out("x3") ip,
            options(nomem, preserves_flags));
    }
    [ip, sp, fp, lr]
}

/// The pieces of a stack, from the one that holds the stack pointer upwards.
pub enum Stack {
    Own { start: usize, pieces: usize },
    Copied(Vec<Piece>),
}

impl Stack {
    pub fn at(sp: usize, thread: &Thread, pid: u32) -> Self {
        let start = sp / PIECE_BYTES * PIECE_BYTES;
        // glibc puts the record of any other thread at the end of its stack. After a fork, that
        // can be the process's first thread.
        // SAFETY: neither changes while the thread lives.
        let ends = unsafe { [__libc_stack_end.addr() + 16, libc::pthread_self() as usize] };
        let end = ends.into_iter().filter(|&end| end > sp).min();
        match end.filter(|&end| is_own_stack(start, end, thread)) {
            Some(end) => Self::Own {
                start,
                pieces: (end - start).min(MAX_STACK_BYTES).div_ceil(PIECE_BYTES),
            },
            None => Self::Copied(copy_what_is_mapped(start, pid)),
        }
    }

    pub fn pieces(&self) -> usize {
        match self {
            Self::Own { pieces, .. } => *pieces,
            Self::Copied(pieces) => pieces.len(),
        }
    }

    #[inline]
    pub fn piece(&self, index: usize) -> Piece {
        match *self {
            Self::Own { start, pieces } => {
                assert!(index < pieces);
                let words = std::ptr::with_exposed_provenance::<u64>(start + index * PIECE_BYTES);
                // SAFETY: those pages were found readable. Single reads keep a sanitizer's `memcpy`
                // from objecting to the gaps between variables.
                std::array::from_fn(|word| unsafe { words.add(word).read_volatile() })
            }
            Self::Copied(ref pieces) => pieces[index],
        }
    }
}

/// Whether no gap or guard lies between `start` and the stack's `end`. Each page is checked once.
fn is_own_stack(start: usize, end: usize, thread: &Thread) -> bool {
    let (checked_end, checked_start) = thread.stack_checked.get();
    let is_same_stack = checked_end == end;
    let known = if is_same_stack { checked_start } else { end };
    if start >= known {
        return true;
    }
    if known - start > LARGEST_STEP || is_same_stack && start < thread.stack_floor.get() {
        return false;
    }
    let first_page = start / PAGE_BYTES * PAGE_BYTES;
    match (first_page..known).step_by(PAGE_BYTES).find(|&page| !is_readable(page)) {
        Some(gap) if is_same_stack => thread.stack_floor.set(gap),
        Some(_) => {}
        None => {
            thread.stack_checked.set((end, first_page));
            if !is_same_stack {
                thread.stack_floor.set(0);
            }
            return true;
        }
    }
    false
}

/// The kernel reads the new mask before it finds that the operation is none, and changes nothing.
fn is_readable(address: usize) -> bool {
    const NO_OPERATION: libc::c_long = -1;
    const MASK_BYTES: usize = 8;
    // SAFETY: the call fails either way.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, NO_OPERATION, address, 0usize, MASK_BYTES) };
    std::io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL)
}

/// What follows such a stack may be another's, which could be unmapped at any moment.
fn copy_what_is_mapped(start: usize, pid: u32) -> Vec<Piece> {
    let mut pieces = vec![[0; _]; OTHER_STACK_BYTES / PIECE_BYTES];
    let into = libc::iovec { iov_base: pieces.as_mut_ptr().cast(), iov_len: OTHER_STACK_BYTES };
    let from = libc::iovec { iov_base: start as *mut c_void, iov_len: OTHER_STACK_BYTES };
    // SAFETY: the kernel writes no more than the vector holds, and stops at the first gap.
    let read = unsafe { libc::process_vm_readv(pid.cast_signed(), &into, 1, &from, 1, 0) };
    pieces.truncate(usize::try_from(read).unwrap_or(0) / PIECE_BYTES);
    pieces
}
