//! Asks the dynamic linker what a name would mean without this library.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Of a function or an object. 0 is none.
pub type Address = usize;
pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> Address;

/// The symbol version that `dlsym` has had since glibc first ran on this architecture.
const FIRST_VERSION: &CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

/// Takes no lock and allocates nothing: an allocator may be calling `dlsym` to set itself up.
fn remembered(cell: &AtomicUsize, find: impl FnOnce() -> Address) -> Dlsym {
    let mut address = cell.load(Relaxed);
    if address == 0 {
        address = find();
        cell.store(address, Relaxed);
    }
    // SAFETY: glibc is loaded, so both callers find a `dlsym`.
    unsafe { std::mem::transmute::<Address, Dlsym>(address) }
}

fn glibc_dlsym() -> Dlsym {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    // SAFETY: both are C strings.
    remembered(&FOUND, || unsafe {
        libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), FIRST_VERSION.as_ptr()) as Address
    })
}

/// The one that the program would have called, which may be another preload's.
pub fn next_dlsym() -> Dlsym {
    static FOUND: AtomicUsize = AtomicUsize::new(0);
    remembered(&FOUND, || next(c"dlsym").unwrap_or(0))
}

/// A failure is left for `dlerror`.
fn look_up(handle: *mut c_void, name: &CStr) -> Option<Address> {
    // SAFETY: the handle is open or a pseudo-handle. The call must not become a jump, since its
    // return address says where `RTLD_NEXT` starts.
    Some(black_box(unsafe { glibc_dlsym()(handle, name.as_ptr()) })).filter(|&found| found != 0)
}

/// The definition in the global scope that comes after this library's.
pub fn next(name: &CStr) -> Option<Address> {
    look_up(libc::RTLD_NEXT, name)
}

/// Keeps this library's own failures from the program.
pub fn forget_error() {
    // SAFETY: it only takes the thread's last error.
    unsafe { libc::dlerror() };
}

/// A library that was loaded already. It stays loaded at least until this is dropped.
pub struct Library(*mut c_void);

impl Library {
    pub fn loaded(name: &CStr) -> Option<Self> {
        // SAFETY: with `RTLD_NOLOAD` no code runs.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        if handle.is_null() {
            forget_error();
            return None;
        }
        Some(Self(handle))
    }

    pub fn containing(address: Address) -> Option<Self> {
        // SAFETY: the name is a C string of the linker's, for an object that is in use.
        Self::loaded(unsafe { CStr::from_ptr(describe(address)?.dli_fname) })
    }

    /// Its own definition, or that of a library it needs.
    pub fn find(&self, name: &CStr) -> Option<Address> {
        let found = look_up(self.0, name).filter(|&found| !is_own(found));
        forget_error();
        found
    }

    /// As [`Self::find`], for a function that then stays loaded.
    ///
    /// # Safety
    /// `F` is the function's pointer type.
    pub unsafe fn function<F>(&self, name: &CStr) -> Option<F> {
        let address = self.find(name)?;
        pin(address);
        // SAFETY: by the contract.
        Some(unsafe { std::mem::transmute_copy(&address) })
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's own.
        unsafe { libc::dlclose(self.0) };
    }
}

/// Keeps the library around `address` loaded, so that the address can be remembered.
pub fn pin(address: Address) {
    std::mem::forget(Library::containing(address));
}

fn describe(address: Address) -> Option<libc::Dl_info> {
    // SAFETY: the struct is four pointers, which `dladdr` fills; it does not follow `address`.
    unsafe {
        let mut info = std::mem::zeroed();
        (libc::dladdr(address as _, &mut info) != 0).then_some(info)
    }
}

fn are_in_one_object(first: Address, second: Address) -> bool {
    let base = |address| describe(address).map(|info| info.dli_fbase);
    base(first) == base(second)
}

pub fn is_own(address: Address) -> bool {
    are_in_one_object(address, describe as *const () as Address)
}

/// Whether `caller` is in the main program, and the first definition of `name` is this library's.
pub fn comes_next_after(caller: Address, name: &CStr) -> bool {
    // SAFETY: it only reads the auxiliary vector.
    let program = unsafe { libc::getauxval(libc::AT_ENTRY) } as Address;
    are_in_one_object(caller, program) && look_up(libc::RTLD_DEFAULT, name).is_some_and(is_own)
}

/// How often the process has unloaded a library.
pub fn unloads() -> u64 {
    unsafe extern "C" fn read(
        info: *mut libc::dl_phdr_info,
        _: usize,
        count: *mut c_void,
    ) -> c_int {
        // SAFETY: `count` is the integer below.
        unsafe { *count.cast() = (*info).dlpi_subs };
        1
    }
    let mut count = 0u64;
    // SAFETY: `read` takes this very integer.
    unsafe { libc::dl_iterate_phdr(Some(read), (&raw mut count).cast()) };
    count
}

/// What `name` would be bound to for the code at `caller`. A plug-in's libraries are in a scope of
/// its own, which comes after the global one.
pub fn bound_for(caller: Address, name: &CStr) -> Option<Address> {
    next(name).or_else(|| Library::containing(caller)?.find(name))
}

/// The first definition in any loaded library, whichever scope that is in.
pub fn anywhere(name: &CStr) -> Option<Address> {
    unsafe extern "C" fn add(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: `all` is the vector below, and the linker gives each object a name.
        unsafe { (*all.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
        0
    }
    let mut libraries = Vec::<CString>::new();
    // SAFETY: `add` takes this very vector.
    unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut libraries).cast()) };
    libraries.iter().find_map(|library| Library::loaded(library)?.find(name))
}
