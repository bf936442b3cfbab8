//! C++'s `new` and `delete`, where they do not go through `malloc` and `free`.
//!
//! Those of the C++ libraries do, but jemalloc and tcmalloc bring their own. This library exports
//! none, since they would take the place of those that a plug-in defines for itself.

use std::ffi::c_void;
use std::ptr::null_mut;

use stackloom_model::Allocator::Malloc;

use crate::next::{Block, Next};
use crate::redirect::{self, Redirection};
use crate::{objects, sampler, thread};

/// No form has more than two arguments after the first, and all are integers or references.
type New = unsafe extern "C-unwind" fn(usize, usize, usize) -> Block;
type Delete = unsafe extern "C-unwind" fn(Block, usize, usize);

macro_rules! forms {
    (new: $($new:literal)*; delete: $($delete:literal)*) => {
        vec![
            $({
                static NEXT: Next = Next::new($delete, null_mut());
                unsafe extern "C-unwind" fn hook(block: Block, second: usize, third: usize) {
                    // SAFETY: a hook is in use only once its function has been found.
                    let delete = unsafe { std::mem::transmute::<*mut c_void, Delete>(NEXT.get()) };
                    // SAFETY: the caller keeps the contract.
                    sampler::freeing(block, move || unsafe { delete(block, second, third) });
                }
                Redirection::new(&NEXT, hook as *mut c_void)
            },)*
            $({
                static NEXT: Next = Next::new($new, null_mut());
                unsafe extern "C-unwind" fn hook(size: usize, second: usize, third: usize) -> Block {
                    // SAFETY: a hook is in use only once its function has been found.
                    let new = unsafe { std::mem::transmute::<*mut c_void, New>(NEXT.get()) };
                    // SAFETY: the caller keeps the contract.
                    sampler::counted(size, Malloc, move || unsafe { new(size, second, third) })
                }
                Redirection::new(&NEXT, hook as *mut c_void)
            },)*
        ]
    };
}

pub fn redirect_if_needed() {
    if !bypass_malloc() {
        return;
    }
    redirect::add(forms! {
        new: c"_Znwm" c"_Znam" c"_ZnwmRKSt9nothrow_t" c"_ZnamRKSt9nothrow_t"
            c"_ZnwmSt11align_val_t" c"_ZnamSt11align_val_t"
            c"_ZnwmSt11align_val_tRKSt9nothrow_t" c"_ZnamSt11align_val_tRKSt9nothrow_t";
        delete: c"_ZdlPv" c"_ZdaPv" c"_ZdlPvm" c"_ZdaPvm"
            c"_ZdlPvRKSt9nothrow_t" c"_ZdaPvRKSt9nothrow_t"
            c"_ZdlPvSt11align_val_t" c"_ZdaPvSt11align_val_t"
            c"_ZdlPvmSt11align_val_t" c"_ZdaPvmSt11align_val_t"
            c"_ZdlPvSt11align_val_tRKSt9nothrow_t" c"_ZdaPvSt11align_val_tRKSt9nothrow_t"
    });
}

/// Whether the allocator's library defines `new`, and a trial of it moves no countdown.
fn bypass_malloc() -> bool {
    let Some(new) = objects::first_definition(c"_Znwm") else { return false };
    let Some(delete) = objects::first_definition(c"_ZdlPv") else { return false };
    let allocator = objects::first_definition(c"malloc")
        .map(|first| if objects::is_own(first.addr()) { crate::next::MALLOC.get() } else { first });
    let library = objects::containing(new.addr()).filter(|object| !object.is_program());
    if !library.zip(allocator).is_some_and(|(library, code)| library.range.contains(&code.addr())) {
        return false;
    }
    let countdowns = || thread::current().countdowns.clone();
    // SAFETY: those are the plain forms, and the block is deleted once.
    let trial = || unsafe {
        let block = std::mem::transmute::<*mut c_void, New>(new)(1, 0, 0);
        std::mem::transmute::<*mut c_void, Delete>(delete)(block, 0, 0);
    };
    // The first may set the allocator up.
    trial();
    let before = countdowns();
    trial();
    before == countdowns()
}
