//! The functions that the program would have called without this library.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use libc::off_t;

use crate::thread;

pub type Block = *mut c_void;

/// One of them.
pub struct Next {
    pub name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    pub const fn new(name: &'static CStr, address: *mut c_void) -> Self {
        Self { name, address: AtomicPtr::new(address) }
    }

    #[inline(always)]
    pub fn get(&self) -> *mut c_void {
        self.address.load(Relaxed)
    }

    pub fn set(&self, address: *mut c_void) {
        self.address.store(address, Relaxed);
    }
}

/// Each starts as a function that finds them all, since another library's constructor can allocate
/// before ours has run. If `dlsym` itself allocates meanwhile, it gets the value after `or`.
macro_rules! functions {
    ($($cell:ident = $symbol:literal, fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty,
        or $fallback:expr;)*) => {
        const ALL: &[&Next] = &[$(&$cell),*];
        $(
            pub static $cell: Next = {
                unsafe extern "C" fn first_call($($argument: $type),*) -> $result {
                    resolve();
                    match $cell.get() == first_call as *mut c_void {
                        true => $fallback,
                        // SAFETY: the caller keeps the function's contract.
                        false => unsafe { $name($($argument),*) },
                    }
                }
                Next::new($symbol, first_call as *mut c_void)
            };

            /// # Safety
            /// As for the C function.
            #[inline(always)]
            pub unsafe fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C" fn($($type),*) -> $result;
                // SAFETY: the address is that of a function of this type.
                unsafe { std::mem::transmute::<*mut c_void, Function>($cell.get())($($argument),*) }
            }
        )*
    };
}

functions! {
    FREE = c"free", fn free(block: Block) -> (), or ();
    MALLOC = c"malloc", fn malloc(size: usize) -> Block, or null_mut();
    CALLOC = c"calloc", fn calloc(count: usize, size: usize) -> Block, or null_mut();
    REALLOC = c"realloc", fn realloc(block: Block, size: usize) -> Block, or null_mut();
    MEMALIGN = c"memalign", fn memalign(alignment: usize, size: usize) -> Block, or null_mut();
    ALIGNED_ALLOC = c"aligned_alloc", fn aligned_alloc(alignment: usize, size: usize) -> Block,
        or null_mut();
    POSIX_MEMALIGN = c"posix_memalign",
        fn posix_memalign(result: *mut Block, alignment: usize, size: usize) -> c_int,
        or libc::ENOMEM;
    VALLOC = c"valloc", fn valloc(size: usize) -> Block, or null_mut();
    PVALLOC = c"pvalloc", fn pvalloc(size: usize) -> Block, or null_mut();
    MMAP = c"mmap",
        fn mmap(at: Block, len: usize, access: c_int, flags: c_int, file: c_int, offset: off_t)
            -> Block,
        // SAFETY: the caller keeps the contract of `mmap`.
        or unsafe { system_mmap(at, len, access, flags, file, offset) };
    MUNMAP = c"munmap", fn munmap(start: Block, len: usize) -> c_int, or 0;
    MREMAP = c"mremap",
        fn mremap(start: Block, len: usize, new_len: usize, flags: c_int, at: Block) -> Block,
        or libc::MAP_FAILED;
}

#[cold]
pub fn resolve() {
    thread::on_our_own(|| {
        for next in ALL {
            // SAFETY: the name is a C string.
            let found = unsafe { libc::dlsym(libc::RTLD_NEXT, next.name.as_ptr()) };
            if !found.is_null() {
                next.set(found);
            }
        }
    });
}

/// # Safety
/// As for `mmap`.
pub unsafe fn system_mmap(
    at: Block,
    len: usize,
    access: c_int,
    flags: c_int,
    file: c_int,
    offset: off_t,
) -> Block {
    let [access, flags, file] = [access, flags, file].map(c_long::from);
    // SAFETY: by the contract.
    unsafe { libc::syscall(libc::SYS_mmap, at, len, access, flags, file, offset) as Block }
}
