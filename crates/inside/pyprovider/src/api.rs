//! What this module learns of the interpreter at run time, since it does not know its build.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use pyo3::ffi;
use stackloom_cpython::Offsets;

use crate::object::{Object, Raw};

static API: OnceLock<Api> = OnceLock::new();

pub struct Api {
    /// The size of `PyObject`, whose last word is the type.
    pub header: usize,
    pub as_utf8: unsafe extern "C" fn(Raw, *mut isize) -> *const c_char,
    pub frame_code: unsafe extern "C" fn(Raw) -> Raw,
    pub frame_back: unsafe extern "C" fn(Raw) -> Raw,
    /// Or why there are none. Marks work without them.
    pub offsets: Result<Offsets, String>,
}

impl Api {
    pub fn load() -> Option<&'static Self> {
        let export = |name: &str| Some(symbol(&CString::new(name).ok()?)?.as_ptr() as u64);
        let memory = |address: u64, into: &mut [u8]| {
            // SAFETY: detection reads only the interpreter's own exported data.
            unsafe { ptr::copy(address as *const u8, into.as_mut_ptr(), into.len()) };
            Some(())
        };
        let offsets = Offsets::detect(export, &memory)?;
        // SAFETY: the type is a static object, and the fields have the types of those functions.
        let api = unsafe {
            let object_type = Object::from_raw((&raw mut ffi::PyBaseObject_Type).cast())?;
            Self {
                header: object_type.attribute(c"__basicsize__")?.low_bits() as usize,
                as_utf8: function(&[c"PyUnicode_AsUTF8AndSize"])?,
                frame_code: function(&[c"PyFrame_GetCode"])?,
                frame_back: function(&[c"PyFrame_GetBack"])?,
                offsets: offsets.map_err(|error| error.to_string()),
            }
        };
        Some(API.get_or_init(|| api))
    }

    #[inline]
    pub fn get() -> &'static Self {
        API.get().expect("the module has been imported")
    }
}

#[cfg(unix)]
pub fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: the name is a C string.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
}

#[cfg(windows)]
pub fn symbol(name: &CStr) -> Option<NonNull<c_void>> {
    unsafe extern "system" {
        fn GetProcAddress(module: *mut c_void, name: *const c_char) -> *mut c_void;
    }
    // SAFETY: `sys.dllhandle` is the interpreter's module, and the name is a C string.
    unsafe {
        let interpreter = ffi::PyLong_AsVoidPtr(ffi::PySys_GetObject(c"dllhandle".as_ptr()));
        NonNull::new(GetProcAddress(interpreter, name.as_ptr()))
    }
}

#[cfg(unix)]
pub fn interpreter() -> *mut ffi::PyInterpreterState {
    // SAFETY: the thread is attached.
    unsafe { ffi::PyInterpreterState_Get() }
}

/// 3.9's `python3.dll` lacks the function, so a module that imported it would not load there.
#[cfg(windows)]
pub fn interpreter() -> *mut ffi::PyInterpreterState {
    static GET: OnceLock<unsafe extern "C" fn() -> *mut ffi::PyInterpreterState> = OnceLock::new();
    // SAFETY: that is its type, and the thread is attached.
    unsafe { GET.get_or_init(|| function(&[c"PyInterpreterState_Get"]).expect("3.9 has it"))() }
}

/// The first of `names` that the interpreter exports.
///
/// # Safety
/// `F` is the type of a pointer to that function.
pub unsafe fn function<F: Copy>(names: &[&CStr]) -> Option<F> {
    let address = names.iter().find_map(|name| symbol(name))?;
    // SAFETY: by the contract.
    Some(unsafe { std::mem::transmute_copy(&address) })
}

/// # Safety
/// The struct at `of` is alive, and has a `T` at that offset.
#[inline]
pub unsafe fn field<T: Copy>(of: *mut impl Sized, offset: u32) -> T {
    // SAFETY: by the contract.
    unsafe { of.byte_add(offset as usize).cast::<T>().read() }
}

/// Runs `work`, which runs Python code. Up to 3.13, an interpreter that is shutting down ends a
/// daemon thread there by unwinding it, which would abort the process at the first Rust frame that
/// catches panics. So the thread sleeps for good instead, as later versions have it do.
#[inline]
pub fn park_on_exit<T>(work: impl FnOnce() -> T) -> T {
    struct Park;
    impl Drop for Park {
        fn drop(&mut self) {
            while !std::thread::panicking() {
                std::thread::sleep(std::time::Duration::MAX);
            }
        }
    }
    let park = Park;
    let result = work();
    std::mem::forget(park);
    result
}
