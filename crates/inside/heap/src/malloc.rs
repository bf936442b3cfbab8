//! `malloc` and its relatives. Each keeps the contract of the C function of its name.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use stackloom_model::Allocator::Malloc;

use crate::next::{self, Block};
use crate::redirect::{self, Redirection};
use crate::{mappings, objects, sampler};

/// Where the library that defines the program's `malloc` is loaded.
static ALLOCATOR: OnceLock<Range<usize>> = OnceLock::new();
static IS_SEEN: AtomicBool = AtomicBool::new(false);

/// Whether the program's calls of `malloc` and `free` come here.
pub fn is_seen() -> bool {
    IS_SEEN.load(Relaxed)
}

/// Whether `code` is that of the allocator, whose mappings hold blocks that are counted already.
pub fn is_allocator(code: usize) -> bool {
    is_seen() && ALLOCATOR.get().is_some_and(|range| range.contains(&code))
}

pub fn find_allocator() {
    let Some(first) = objects::first_definition(c"malloc") else { return };
    IS_SEEN.store(objects::is_own(first.addr()), Relaxed);
    let real = if is_seen() { next::MALLOC.get() } else { first };
    if let Some(object) = objects::containing(real.addr()) {
        _ = ALLOCATOR.set(object.range);
    }
}

/// For a library that was not preloaded. A program that defines its own `malloc` calls that directly.
pub fn redirect_if_needed() {
    let is_in_program = || {
        let first = objects::first_definition(c"malloc");
        first.and_then(|first| objects::containing(first.addr())).is_none_or(|it| it.is_program())
    };
    if is_seen() || is_in_program() {
        return;
    }
    let all = redirections().into_iter().chain(mappings::redirections());
    redirect::add(all.collect());
    IS_SEEN.store(true, Relaxed);
}

/// Defines each function under two names. Code that refers to the exported one may be given the C
/// library's, so a redirection needs the other.
macro_rules! hooks {
    ($($cell:ident: fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {
        mod hook {
            use super::*;
            $(
                #[inline(always)]
                pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
                    // SAFETY: the caller keeps the contract, and its arguments are passed on.
                    unsafe { $body }
                }
            )*
        }

        $(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($argument: $type),*) -> $result {
                // SAFETY: the contract is the same.
                unsafe { hook::$name($($argument),*) }
            }
        )*

        fn redirections() -> Vec<Redirection> {
            vec![$(Redirection::new(&next::$cell, hook::$name as *mut c_void)),*]
        }
    };
}

// Frees come first, so that no block is sampled before its free can be seen.
hooks! {
    FREE: fn free(block: Block) -> () {
        sampler::freeing(block, move || next::free(block))
    }
    // The old block is forgotten first, since another thread may get its address at once. If the
    // call then fails, that block is no longer counted.
    REALLOC: fn realloc(block: Block, size: usize) -> Block {
        let allocate = move || next::realloc(block, size);
        sampler::freeing(block, move || sampler::counted(size, Malloc, allocate))
    }
    MALLOC: fn malloc(size: usize) -> Block {
        sampler::counted(size, Malloc, move || next::malloc(size))
    }
    CALLOC: fn calloc(count: usize, each: usize) -> Block {
        sampler::counted(count.saturating_mul(each), Malloc, move || next::calloc(count, each))
    }
    MEMALIGN: fn memalign(alignment: usize, size: usize) -> Block {
        sampler::counted(size, Malloc, move || next::memalign(alignment, size))
    }
    ALIGNED_ALLOC: fn aligned_alloc(alignment: usize, size: usize) -> Block {
        sampler::counted(size, Malloc, move || next::aligned_alloc(alignment, size))
    }
    POSIX_MEMALIGN: fn posix_memalign(result: *mut Block, alignment: usize, size: usize) -> c_int {
        let mut error = 0;
        sampler::counted(size, Malloc, || {
            error = next::posix_memalign(result, alignment, size);
            if error == 0 { *result } else { null_mut() }
        });
        error
    }
    VALLOC: fn valloc(size: usize) -> Block {
        sampler::counted(size, Malloc, move || next::valloc(size))
    }
    PVALLOC: fn pvalloc(size: usize) -> Block {
        sampler::counted(size, Malloc, move || next::pvalloc(size))
    }
}
