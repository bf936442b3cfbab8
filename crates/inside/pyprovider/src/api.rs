//! The few things that this module needs of CPython, done without knowing its build.

use std::borrow::Cow;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{self, NonNull, null_mut};
use std::sync::OnceLock;

use pyo3::ffi;
use stackloom_cpython::{Layout, Offsets};

pub type Object = *mut ffi::PyObject;

static API: OnceLock<Api> = OnceLock::new();

pub struct Api {
    /// The size of `PyObject`, whose last word is the type.
    pub header: usize,
    as_utf8: unsafe extern "C" fn(Object, *mut isize) -> *const c_char,
    pub frame_code: unsafe extern "C" fn(Object) -> Object,
    pub frame_back: unsafe extern "C" fn(Object) -> Object,
    /// Or why there is none. Marks work without it.
    pub layout: Result<Layout, String>,
}

impl Api {
    pub unsafe fn load() -> Option<&'static Self> {
        let size = attribute((&raw mut ffi::PyBaseObject_Type).cast(), c"__basicsize__")?;
        let export = |name: &str| Some(symbol(&CString::new(name).ok()?)?.as_ptr() as u64);
        let memory = |address: u64, into: &mut [u8]| {
            ptr::copy(address as *const u8, into.as_mut_ptr(), into.len());
            Some(())
        };
        let offsets = Offsets::detect(export, &memory)?;
        let api = Self {
            header: ffi::PyLong_AsSize_t(size.0),
            as_utf8: function(&[c"PyUnicode_AsUTF8AndSize"])?,
            frame_code: function(&[c"PyFrame_GetCode"])?,
            frame_back: function(&[c"PyFrame_GetBack"])?,
            layout: offsets.map(|offsets| offsets.layout).map_err(|error| error.to_string()),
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
    // SAFETY: this module runs only in attached threads, and `sys.dllhandle` is the interpreter.
    unsafe {
        let interpreter = ffi::PyLong_AsVoidPtr(ffi::PySys_GetObject(c"dllhandle".as_ptr()));
        NonNull::new(GetProcAddress(interpreter, name.as_ptr()))
    }
}

#[cfg(unix)]
pub use ffi::PyInterpreterState_Get as interpreter;

/// 3.9's `python3.dll` lacks it, so a module that imported it would not load there.
#[cfg(windows)]
pub unsafe fn interpreter() -> *mut ffi::PyInterpreterState {
    static GET: OnceLock<unsafe extern "C" fn() -> *mut ffi::PyInterpreterState> = OnceLock::new();
    GET.get_or_init(|| function(&[c"PyInterpreterState_Get"]).expect("it came with 3.9"))()
}

/// The first of `names` that the interpreter exports. `F` must be its type.
pub unsafe fn function<F: Copy>(names: &[&CStr]) -> Option<F> {
    names.iter().find_map(|name| symbol(name)).map(|address| std::mem::transmute_copy(&address))
}

#[inline]
pub unsafe fn field<T: Copy>(of: *mut impl Sized, offset: u32) -> T {
    of.byte_add(offset as usize).cast::<T>().read()
}

#[inline]
pub unsafe fn type_of(object: Object) -> *mut ffi::PyTypeObject {
    field(object, (Api::get().header - size_of::<usize>()) as u32)
}

#[inline]
pub unsafe fn is_instance(object: Object, class: *mut ffi::PyTypeObject) -> bool {
    let own = type_of(object);
    own == class || ffi::PyType_IsSubtype(own, class) != 0
}

/// A strong reference.
pub struct Owned(pub Object);

impl Owned {
    pub fn new(object: Object) -> Option<Self> {
        (!object.is_null()).then(|| Self(object))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this holds a reference, and lives only within one call from Python.
        unsafe { ffi::Py_DecRef(self.0) }
    }
}

/// Raises nothing.
pub unsafe fn attribute(object: Object, name: &CStr) -> Option<Owned> {
    let found = Owned::new(ffi::PyObject_GetAttrString(object, name.as_ptr()));
    if found.is_none() {
        ffi::PyErr_Clear();
    }
    found
}

#[inline]
pub unsafe fn none() -> Object {
    ffi::Py_IncRef(ffi::Py_None());
    ffi::Py_None()
}

#[cold]
pub unsafe fn raise(class: Object, message: &str) -> Object {
    ffi::PyErr_SetString(class, CString::new(message).unwrap_or_default().as_ptr());
    null_mut()
}

/// Sets aside the exception in flight, if there is one, and discards any that is raised meanwhile.
pub unsafe fn without_exception<T>(work: impl FnOnce() -> T) -> T {
    let [mut class, mut value, mut traceback] = [null_mut(); 3];
    ffi::PyErr_Fetch(&mut class, &mut value, &mut traceback);
    let result = work();
    ffi::PyErr_Restore(class, value, traceback);
    result
}

/// `str(object)`. It is borrowed from `object`, if that is a string. `None` comes with an
/// exception, but only with one like `KeyboardInterrupt`: recording must not make a program fail.
#[inline]
pub unsafe fn text<'a>(object: Object) -> Option<Cow<'a, str>> {
    let mut len = 0;
    let bytes = (Api::get().as_utf8)(object, &mut len);
    if bytes.is_null() {
        return other_text(object).map(Cow::Owned);
    }
    Some(str::from_utf8_unchecked(std::slice::from_raw_parts(bytes.cast(), len as usize)).into())
}

/// For what is not a string, or has lone surrogates.
#[cold]
unsafe fn other_text(object: Object) -> Option<String> {
    ffi::PyErr_Clear();
    let encode = |text: Owned| {
        let errors = c"backslashreplace".as_ptr();
        Owned::new(ffi::PyUnicode_AsEncodedString(text.0, c"utf-8".as_ptr(), errors))
    };
    match Owned::new(ffi::PyObject_Str(object)).and_then(encode) {
        Some(encoded) => Some(String::from_utf8_lossy(bytes(encoded.0)).into()),
        None if ffi::PyErr_ExceptionMatches(ffi::PyExc_Exception) != 0 => {
            ffi::PyErr_Clear();
            Some("<unprintable>".into())
        }
        None => None,
    }
}

/// `object` is a `bytes`.
pub unsafe fn bytes<'a>(object: Object) -> &'a [u8] {
    let len = ffi::PyBytes_Size(object) as usize;
    std::slice::from_raw_parts(ffi::PyBytes_AsString(object).cast(), len)
}

/// What a `METH_FASTCALL | METH_KEYWORDS` function was called with.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub values: *const Object,
    pub count: isize,
    pub names: Object,
}

impl Arguments {
    #[inline]
    pub unsafe fn positional<'a>(self) -> &'a [Object] {
        match self.count {
            0 => &[],
            count => std::slice::from_raw_parts(self.values, count as usize),
        }
    }

    pub unsafe fn keywords(self) -> impl Iterator<Item = (Object, Object)> {
        let len = if self.names.is_null() { 0 } else { ffi::PyTuple_Size(self.names) };
        let values = self.values.wrapping_offset(self.count);
        (0..len).map(move |index| (ffi::PyTuple_GetItem(self.names, index), *values.offset(index)))
    }
}

/// Defines functions that Python can call. A body gives `None` once it has raised an exception.
macro_rules! python_functions {
    ($($(#[$doc:meta])* fn $name:ident($arguments:pat) $body:block)*) => {$(
        $(#[$doc])*
        pub(crate) unsafe extern "C" fn $name(
            _: Object,
            values: *const Object,
            count: isize,
            names: Object,
        ) -> Object {
            #[inline(always)]
            unsafe fn body($arguments: Arguments) -> Option<Object> $body
            body(Arguments { values, count, names }).unwrap_or(std::ptr::null_mut())
        }
    )*};
}
pub(crate) use python_functions;

#[cold]
pub unsafe fn wrong_call<T>(message: &str) -> Option<T> {
    raise(ffi::PyExc_TypeError, message);
    None
}
