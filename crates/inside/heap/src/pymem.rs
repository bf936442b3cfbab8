//! Stands in front of Python's allocators of objects, while somebody listens.
//!
//! Each hook keeps its allocator's context, so a thread that runs while they are changed calls
//! either function with the right one.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};

use stackloom_model::Allocator;

use crate::countdown::{self, SMALL};
use crate::next::Block;
use crate::{interpreter, malloc, objects, sampler, thread};

/// `PYMEM_DOMAIN_MEM` and `PYMEM_DOMAIN_OBJ`. The raw domain is `malloc`.
const MEMORY: usize = 1;
const OBJECTS: usize = 2;
/// What the debug hooks add to each request.
const DEBUG_BYTES: usize = 24;

type Context = *mut c_void;
type Malloc = unsafe extern "C" fn(Context, usize) -> Block;
type Calloc = unsafe extern "C" fn(Context, usize, usize) -> Block;
type Realloc = unsafe extern "C" fn(Context, Block, usize) -> Block;
type Free = unsafe extern "C" fn(Context, Block);

/// `PyMemAllocatorEx`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Functions {
    context: Context,
    /// `malloc`, `calloc`, `realloc` and `free`.
    addresses: [*mut c_void; 4],
}

/// By domain: the functions that the hooks stand in front of.
static ORIGINALS: [[AtomicPtr<c_void>; 4]; 3] =
    [const { [const { AtomicPtr::new(null_mut()) }; 4] }; 3];
/// A larger request goes on to `malloc`, and is counted there.
static LARGEST_OWN: AtomicUsize = AtomicUsize::new(0);
static IS_HOOKED: AtomicBool = AtomicBool::new(false);
/// Somebody else's hooks were there first.
static IS_SHUT_OUT: AtomicBool = AtomicBool::new(false);

/// Whether Python's objects are sampled one by one, so that its arenas must not be.
pub fn sees_objects() -> bool {
    interpreter::python().is_some_and(|python| python.allocators.is_some())
        && !IS_SHUT_OUT.load(Relaxed)
}

pub struct Allocators {
    get: unsafe extern "C" fn(c_int, *mut Functions),
    set: unsafe extern "C" fn(c_int, *const Functions),
    /// Null unless all allocators are Python's own.
    name: extern "C" fn() -> *const c_char,
    is_initialized: extern "C" fn() -> c_int,
}

impl Allocators {
    pub fn find() -> Option<Self> {
        // SAFETY: those are the functions' types.
        unsafe {
            Some(Self {
                get: objects::function(c"PyMem_GetAllocator")?,
                set: objects::function(c"PyMem_SetAllocator")?,
                name: objects::function(c"_PyMem_GetCurrentAllocatorName")?,
                is_initialized: objects::function(c"Py_IsInitialized")?,
            })
        }
    }

    /// Unless this holds or Python is mapping an arena, leave its allocators alone: 3.12 has no lock
    /// for them before it starts or after it ends, and would crash.
    pub fn are_in_use(&self) -> bool {
        (self.is_initialized)() != 0
    }

    /// Hooks only Python's own allocators. Any other may be tracemalloc's, which calls these hooks
    /// already, or will put back what it found.
    pub fn hook(&self) {
        let name = (self.name)();
        IS_SHUT_OUT.store(name.is_null() && !IS_HOOKED.load(Relaxed), Relaxed);
        if name.is_null() {
            return;
        }
        // SAFETY: the name is a literal of Python's.
        let largest_own = match unsafe { CStr::from_ptr(name) }.to_bytes() {
            b"pymalloc" if malloc::is_seen() => None,
            b"pymalloc" => Some(SMALL),
            b"pymalloc_debug" => Some(SMALL - DEBUG_BYTES),
            b"mimalloc" | b"mimalloc_debug" => Some(usize::MAX),
            _ => return,
        };
        LARGEST_OWN.store(largest_own.unwrap_or(SMALL), Relaxed);
        self.hook_domain::<MEMORY>(largest_own.is_some());
        self.hook_domain::<OBJECTS>(largest_own.is_some());
        IS_HOOKED.store(true, Relaxed);
    }

    fn hook_domain<const DOMAIN: usize>(&self, needs_frees: bool) {
        let found = self.current(DOMAIN);
        for (original, address) in ORIGINALS[DOMAIN].iter().zip(found.addresses) {
            original.store(address, Release);
        }
        let addresses = match needs_frees {
            true => in_place::hooks::<DOMAIN>(),
            false => moved::hooks::<DOMAIN>(found.addresses[3]),
        };
        self.replace(DOMAIN, Functions { addresses, ..found });
    }

    /// Hooks that another stands in front of have to stay.
    pub fn unhook(&self) {
        self.unhook_domain::<MEMORY>();
        self.unhook_domain::<OBJECTS>();
    }

    fn unhook_domain<const DOMAIN: usize>(&self) {
        let found = self.current(DOMAIN);
        let ours = [in_place::hooks::<DOMAIN>()[0], moved::hooks::<DOMAIN>(null_mut())[0]];
        if ours.contains(&found.addresses[0]) {
            let addresses = ORIGINALS[DOMAIN].each_ref().map(|original| original.load(Relaxed));
            self.replace(DOMAIN, Functions { addresses, ..found });
            IS_HOOKED.store(false, Relaxed);
        }
    }

    fn current(&self, domain: usize) -> Functions {
        let mut functions = Functions { context: null_mut(), addresses: [null_mut(); 4] };
        // SAFETY: it fills in that struct.
        unsafe { (self.get)(domain as c_int, &raw mut functions) };
        functions
    }

    fn replace(&self, domain: usize, functions: Functions) {
        // SAFETY: the new functions manage the same blocks as the old.
        unsafe { (self.set)(domain as c_int, &raw const functions) };
    }
}

/// Defines a call of one of the [`ORIGINALS`].
macro_rules! original {
    ($name:ident = $index:literal as $type:ty, ($($argument:ident: $kind:ty),*) -> $result:ty) => {
        #[inline(always)]
        unsafe fn $name<const DOMAIN: usize>($($argument: $kind),*) -> $result {
            let address = ORIGINALS[DOMAIN][$index].load(Acquire);
            // SAFETY: a hook is set only after its original, and its caller keeps the contract.
            unsafe { std::mem::transmute::<*mut c_void, $type>(address)($($argument),*) }
        }
    };
}

original!(original_malloc = 0 as Malloc, (context: Context, size: usize) -> Block);
original!(original_calloc = 1 as Calloc, (context: Context, count: usize, size: usize) -> Block);
original!(original_realloc = 2 as Realloc, (context: Context, block: Block, size: usize) -> Block);
original!(original_free = 3 as Free, (context: Context, block: Block) -> ());

/// For pymalloc. A sampled object is made just too large for its pools, so it comes from `malloc`
/// and goes back to `free`. Python's frees, which are as many as its allocations, need no hook.
mod moved {
    use super::*;

    pub fn hooks<const DOMAIN: usize>(free: *mut c_void) -> [*mut c_void; 4] {
        [malloc::<DOMAIN> as _, calloc::<DOMAIN> as _, realloc::<DOMAIN> as _, free]
    }

    #[inline(always)]
    fn passes(size: usize) -> bool {
        !countdown::is_small(size) || countdown::passes(size)
    }

    /// `allocate` is given the size to ask for.
    #[cold]
    #[inline(never)]
    extern "C" fn sample(size: usize, allocate: impl FnOnce(usize) -> Block) -> Block {
        let bytes = countdown::draw(size);
        let asked = if bytes.is_some() { SMALL + 1 } else { size };
        let block = thread::current().already_counted(|| allocate(asked));
        sampler::allocated(block, size, bytes, Allocator::Python)
    }

    unsafe extern "C" fn malloc<const DOMAIN: usize>(context: Context, size: usize) -> Block {
        // SAFETY: the caller keeps the contract, and a larger block serves as well.
        let allocate = move |size| unsafe { original_malloc::<DOMAIN>(context, size) };
        if passes(size) { allocate(size) } else { sample(size, allocate) }
    }

    unsafe extern "C" fn calloc<const DOMAIN: usize>(
        context: Context,
        count: usize,
        each: usize,
    ) -> Block {
        // SAFETY: as above.
        let allocate =
            move |count, each| unsafe { original_calloc::<DOMAIN>(context, count, each) };
        match count.saturating_mul(each) {
            size if passes(size) => allocate(count, each),
            size => sample(size, move |size| allocate(1, size)),
        }
    }

    unsafe extern "C" fn realloc<const DOMAIN: usize>(
        context: Context,
        block: Block,
        size: usize,
    ) -> Block {
        // SAFETY: as above.
        let allocate = move |size| unsafe { original_realloc::<DOMAIN>(context, block, size) };
        match countdown::is_small(size) {
            false => allocate(size),
            // A block that came from `malloc` stays there, however small it becomes.
            true if countdown::passes(size) => thread::current().already_counted(|| allocate(size)),
            true => sample(size, allocate),
        }
    }
}

/// For the other allocators. A free-threaded Python finds its objects by walking mimalloc's heaps,
/// so they have to stay there.
mod in_place {
    use super::*;

    pub fn hooks<const DOMAIN: usize>() -> [*mut c_void; 4] {
        [malloc::<DOMAIN> as _, calloc::<DOMAIN> as _, realloc::<DOMAIN> as _, free::<DOMAIN> as _]
    }

    #[inline(always)]
    fn counted(size: usize, allocate: impl FnOnce() -> Block) -> Block {
        match size > LARGEST_OWN.load(Relaxed) {
            true => allocate(),
            false => sampler::counted(size, Allocator::Python, allocate),
        }
    }

    unsafe extern "C" fn malloc<const DOMAIN: usize>(context: Context, size: usize) -> Block {
        // SAFETY: the caller keeps the contract.
        counted(size, move || unsafe { original_malloc::<DOMAIN>(context, size) })
    }

    unsafe extern "C" fn calloc<const DOMAIN: usize>(
        context: Context,
        count: usize,
        each: usize,
    ) -> Block {
        // SAFETY: as above.
        let allocate = move || unsafe { original_calloc::<DOMAIN>(context, count, each) };
        counted(count.saturating_mul(each), allocate)
    }

    unsafe extern "C" fn realloc<const DOMAIN: usize>(
        context: Context,
        block: Block,
        size: usize,
    ) -> Block {
        // SAFETY: as above.
        let allocate = move || unsafe { original_realloc::<DOMAIN>(context, block, size) };
        sampler::freeing(block, move || match size > LARGEST_OWN.load(Relaxed) {
            true => allocate(),
            false => counted(size, move || thread::current().already_counted(allocate)),
        })
    }

    unsafe extern "C" fn free<const DOMAIN: usize>(context: Context, block: Block) {
        // SAFETY: as above.
        sampler::freeing(block, move || unsafe { original_free::<DOMAIN>(context, block) });
    }
}
