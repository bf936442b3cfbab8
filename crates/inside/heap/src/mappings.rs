//! `mmap`, `munmap` and `mremap`. Each keeps the contract of the C function of its name.

use std::arch::naked_asm;
use std::ffi::{c_int, c_void};
use std::ops::Range;

use libc::{MAP_FAILED, off_t};

use crate::next::{self, Block, Next};
use crate::redirect::Redirection;
use crate::{countdown, interpreter, malloc, pymem, sampler};

/// Those of pymalloc, and the stacks of Python's frames, are powers of two up to this.
const LARGEST_ARENA: usize = 2 << 20;

/// The same function as `mmap`, on these architectures.
static MMAP64: Next = Next::new(c"mmap64", std::ptr::null_mut());

pub fn redirections() -> [Redirection; 4] {
    [
        Redirection::new(&next::MUNMAP, unmap as *mut c_void),
        Redirection::new(&next::MREMAP, remap as *mut c_void),
        Redirection::new(&next::MMAP, enter_map as *mut c_void),
        Redirection::new(&MMAP64, enter_map as *mut c_void),
    ]
}

/// Jumps to [`map`] with the return address, which Rust cannot read, as a last argument. The six
/// of `mmap` fill x86-64's registers for integers, so it travels in one for floats.
macro_rules! entry {
    ($(#[$attribute:meta])* $name:ident) => {
        $(#[$attribute])*
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!("movq xmm0, qword ptr [rsp]", "jmp {}", sym map);
            #[cfg(target_arch = "aarch64")]
            naked_asm!("fmov d0, x30", "b {}", sym map);
        }
    };
}

entry!(enter_map);
entry!(
    #[unsafe(no_mangle)]
    mmap
);
entry!(
    #[unsafe(no_mangle)]
    mmap64
);

unsafe extern "C" fn map(
    at: Block,
    len: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: off_t,
    caller: f64,
) -> Block {
    // SAFETY: the caller keeps the contract.
    let start = unsafe { next::mmap(at, len, access, flags, file, offset) };
    if start == MAP_FAILED || !sampler::follows_frees() {
        return start;
    }
    if flags & libc::MAP_FIXED != 0 {
        sampler::unmapping(pages(start, len));
    }
    let is_memory = flags & libc::MAP_ANONYMOUS != 0 && access & libc::PROT_WRITE != 0;
    if is_memory
        && !holds_counted_blocks(caller.to_bits() as usize, len, flags)
        && let Some(bytes) = countdown::draw_exact(len)
    {
        sampler::mapped(pages(start, len), len, bytes, flags & libc::MAP_NORESERVE != 0);
    }
    start
}

/// Whether a mapping is one from which `malloc` or Python will hand out blocks.
fn holds_counted_blocks(caller: usize, len: usize, flags: c_int) -> bool {
    let python = interpreter::python().filter(|python| python.range.contains(&caller));
    let Some(python) = python else { return malloc::is_allocator(caller) };
    let uses_mimalloc =
        python.interpreter.offsets.layout.free_threaded == 1 || flags & libc::MAP_NORESERVE != 0;
    let is_arena = uses_mimalloc || len.is_power_of_two() && len <= LARGEST_ARENA;
    if !is_arena || flags & libc::MAP_SHARED != 0 {
        return false;
    }
    // By its first arena Python has chosen its allocators, and tracemalloc may change them later.
    sampler::hook_python();
    pymem::sees_objects()
}

fn pages(start: Block, len: usize) -> Range<usize> {
    let end = start.addr().saturating_add(len);
    start.addr()..end.checked_next_multiple_of(page_bytes()).unwrap_or(end)
}

fn page_bytes() -> usize {
    // SAFETY: it only reads a variable of the dynamic linker's.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

unsafe extern "C" fn unmap(start: Block, len: usize) -> c_int {
    if sampler::follows_frees() && start.addr().is_multiple_of(page_bytes()) {
        sampler::unmapping(pages(start, len));
    }
    // SAFETY: the caller keeps the contract.
    unsafe { next::munmap(start, len) }
}

/// In C the last argument is optional, which on these architectures changes nothing.
unsafe extern "C" fn remap(
    start: Block,
    len: usize,
    new_len: usize,
    flags: c_int,
    at: Block,
) -> Block {
    let was_sampled = sampler::follows_frees() && sampler::unmapping(pages(start, len));
    // SAFETY: the caller keeps the contract.
    let moved = unsafe { next::mremap(start, len, new_len, flags, at) };
    let (start, len) = if moved == MAP_FAILED { (start, len) } else { (moved, new_len) };
    if was_sampled && let Some(bytes) = countdown::draw_exact(len) {
        sampler::mapped(pages(start, len), len, bytes, false);
    }
    moved
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: Block, len: usize) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { unmap(start, len) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(
    start: Block,
    len: usize,
    new_len: usize,
    flags: c_int,
    at: Block,
) -> Block {
    // SAFETY: the contract is the same.
    unsafe { remap(start, len, new_len, flags, at) }
}
