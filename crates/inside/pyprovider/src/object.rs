//! Safe references to Python objects. Each call below is sound because its objects are alive and
//! the thread is attached, which the crate's front page explains.

use std::borrow::Cow;
use std::cell::UnsafeCell;
use std::ffi::{CStr, CString};
use std::hint::black_box;
use std::marker::PhantomData;
use std::ops::Deref;
use std::ptr::{self, NonNull, null_mut};

use pyo3::ffi;

use crate::api::{Api, field, park_on_exit};

pub type Raw = *mut ffi::PyObject;

/// It exists only behind a reference, which keeps it alive.
#[repr(C)]
pub struct Object(UnsafeCell<PhantomData<Raw>>);

/// A strong reference.
pub struct Owned(NonNull<Object>);

impl Owned {
    /// # Safety
    /// `raw` is null, or a strong reference that the caller gives up.
    #[inline]
    pub unsafe fn from_raw(raw: Raw) -> Option<Self> {
        NonNull::new(raw.cast()).map(Self)
    }

    #[inline]
    pub fn into_raw(self) -> Raw {
        std::mem::ManuallyDrop::new(self).raw()
    }

    /// `None` comes with an exception.
    #[inline]
    pub fn integer(number: u64) -> Option<Self> {
        // SAFETY: it returns a new reference.
        unsafe { Self::from_raw(ffi::PyLong_FromUnsignedLongLong(number)) }
    }

    pub fn boolean(truth: bool) -> Option<Self> {
        // SAFETY: it returns a new reference.
        unsafe { Self::from_raw(ffi::PyBool_FromLong(truth.into())) }
    }

    #[inline]
    pub fn none() -> Option<Self> {
        // SAFETY: `None` is a static object.
        unsafe { Object::from_raw(ffi::Py_None()) }.map(Object::keep)
    }
}

impl Deref for Owned {
    type Target = Object;

    #[inline]
    fn deref(&self) -> &Object {
        // SAFETY: this reference keeps it alive.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this holds a reference, and lives only within one call from Python.
        unsafe { ffi::Py_DecRef(self.raw()) }
    }
}

/// The built-in types that this module tells apart.
#[derive(Clone, Copy)]
pub enum Class {
    Builtin,
    Bytes,
    Dict,
    Float,
    Int,
    List,
    Module,
    Type,
}

impl Object {
    /// # Safety
    /// `raw` is null, or an object that stays alive for `'a`.
    #[inline]
    pub unsafe fn from_raw<'a>(raw: Raw) -> Option<&'a Self> {
        // SAFETY: by the contract.
        unsafe { raw.cast::<Self>().as_ref() }
    }

    #[inline]
    pub fn raw(&self) -> Raw {
        ptr::from_ref(self).cast_mut().cast()
    }

    #[inline]
    pub fn keep(&self) -> Owned {
        // SAFETY: see the module.
        unsafe { ffi::Py_IncRef(self.raw()) };
        Owned(self.into())
    }

    pub fn is_none(&self) -> bool {
        // SAFETY: it only gives an address.
        self.raw() == unsafe { ffi::Py_None() }
    }

    pub fn is_true(&self) -> bool {
        self.as_bool() == Some(true)
    }

    pub fn as_bool(&self) -> Option<bool> {
        // SAFETY: they only give addresses.
        let (yes, no) = unsafe { (ffi::Py_True(), ffi::Py_False()) };
        (self.raw() == yes || self.raw() == no).then_some(self.raw() == yes)
    }

    #[inline]
    pub fn class(&self) -> &Self {
        // SAFETY: the type is the last word of every object's header, and outlives the object.
        unsafe { field(self.raw(), (Api::get().header - size_of::<usize>()) as u32) }
    }

    #[inline]
    pub fn is_instance(&self, class: Class) -> bool {
        let class = match class {
            Class::Builtin => &raw mut ffi::PyCFunction_Type,
            Class::Bytes => &raw mut ffi::PyBytes_Type,
            Class::Dict => &raw mut ffi::PyDict_Type,
            Class::Float => &raw mut ffi::PyFloat_Type,
            Class::Int => &raw mut ffi::PyLong_Type,
            Class::List => &raw mut ffi::PyList_Type,
            Class::Module => &raw mut ffi::PyModule_Type,
            Class::Type => &raw mut ffi::PyType_Type,
        };
        let own = self.class().raw().cast();
        // SAFETY: both are types.
        own == class || unsafe { ffi::PyType_IsSubtype(own, class) } != 0
    }

    /// Of an `int`. Anything else leaves an exception.
    pub fn low_bits(&self) -> u64 {
        // SAFETY: see the module.
        unsafe { ffi::PyLong_AsUnsignedLongLongMask(self.raw()) }
    }

    /// Also for NumPy's integers, but not beyond 64 bits. Raises nothing.
    pub fn as_integer(&self) -> Option<i128> {
        // SAFETY: see the module. `PyNumber_Index` returns a new reference to an `int`.
        unsafe {
            if ffi::PyIndex_Check(self.raw()) == 0 {
                return None;
            }
            let number = or_clear(Owned::from_raw(ffi::PyNumber_Index(self.raw())))?;
            let mut overflow = 0;
            let signed = ffi::PyLong_AsLongLongAndOverflow(number.raw(), &mut overflow);
            if overflow == 0 {
                return Some(signed.into());
            }
            let unsigned = ffi::PyLong_AsUnsignedLongLong(number.raw());
            or_clear(ffi::PyErr_Occurred().is_null().then_some(unsigned.into()))
        }
    }

    pub fn as_float(&self) -> Option<f64> {
        // SAFETY: see the module.
        self.is_instance(Class::Float).then(|| unsafe { ffi::PyFloat_AsDouble(self.raw()) })
    }

    pub fn as_bytes(&self) -> Option<&[u8]> {
        // SAFETY: a `bytes` never changes, and owns that many bytes.
        self.is_instance(Class::Bytes).then(|| unsafe {
            let len = ffi::PyBytes_Size(self.raw()) as usize;
            std::slice::from_raw_parts(ffi::PyBytes_AsString(self.raw()).cast(), len)
        })
    }

    /// Those of a `list`, and none of anything else.
    pub fn items(&self) -> impl Iterator<Item = Owned> {
        let item = |index| {
            // SAFETY: it is a list, and each item is kept before other code can run.
            unsafe {
                let is_there =
                    self.is_instance(Class::List) && index < ffi::PyList_Size(self.raw());
                is_there.then(|| Self::from_raw(ffi::PyList_GetItem(self.raw(), index)))?
            }
        };
        (0..).map_while(item).map(Self::keep)
    }

    /// An entry of a `dict`, or a global of a module. It runs no Python code, and raises nothing.
    pub fn entry(&self, key: &CStr) -> Option<Owned> {
        // SAFETY: each call gets the type that it needs, and the entry is kept at once.
        unsafe {
            let dict = match self.is_instance(Class::Dict) {
                true => self.raw(),
                false => {
                    self.is_instance(Class::Module).then(|| ffi::PyModule_GetDict(self.raw()))?
                }
            };
            Self::from_raw(ffi::PyDict_GetItemString(dict, key.as_ptr())).map(Self::keep)
        }
    }

    /// Raises nothing.
    pub fn attribute(&self, name: &CStr) -> Option<Owned> {
        // SAFETY: it returns a new reference.
        or_clear(unsafe { Owned::from_raw(ffi::PyObject_GetAttrString(self.raw(), name.as_ptr())) })
    }

    /// With no arguments. It gives `None` for Python's, and raises nothing.
    pub fn call_method(&self, name: &CStr) -> Option<Owned> {
        let method = self.attribute(name)?;
        // SAFETY: the types differ only in that one may unwind. It returns a new reference.
        let result = unsafe {
            let call: unsafe extern "C-unwind" fn(Raw, Raw) -> Raw =
                std::mem::transmute::<*const (), _>(black_box(ffi::PyObject_CallObject as _));
            Owned::from_raw(park_on_exit(|| call(method.raw(), null_mut())))
        };
        or_clear(result).filter(|result| !result.is_none())
    }

    /// `str(self)`. `None` comes with an exception, but only with one like `KeyboardInterrupt`:
    /// recording must not make a program fail.
    #[inline]
    pub fn text(&self) -> Option<Cow<'_, str>> {
        let mut len = 0;
        // SAFETY: a string keeps its UTF-8 form for as long as it lives.
        unsafe {
            let bytes = (Api::get().as_utf8)(self.raw(), &mut len);
            if bytes.is_null() {
                return self.other_text().map(Cow::Owned);
            }
            let bytes = std::slice::from_raw_parts(bytes.cast(), len as usize);
            Some(str::from_utf8_unchecked(bytes).into())
        }
    }

    /// For what is not a string, or has lone surrogates.
    #[cold]
    fn other_text(&self) -> Option<String> {
        /// More than any text that is sent.
        const MAX_BYTES: usize = 1 << 13;
        // SAFETY: the types differ only in that one may unwind. Both calls return new references.
        unsafe {
            ffi::PyErr_Clear();
            let to_text: unsafe extern "C-unwind" fn(Raw) -> Raw =
                std::mem::transmute::<*const (), _>(black_box(ffi::PyObject_Str as _));
            let encode = |text: Owned| {
                let (utf8, errors) = (c"utf-8".as_ptr(), c"backslashreplace".as_ptr());
                Owned::from_raw(ffi::PyUnicode_AsEncodedString(text.raw(), utf8, errors))
            };
            match Owned::from_raw(park_on_exit(|| to_text(self.raw()))).and_then(encode) {
                Some(encoded) => {
                    let bytes = encoded.as_bytes()?;
                    Some(String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_BYTES)]).into())
                }
                None if ffi::PyErr_ExceptionMatches(ffi::PyExc_Exception) != 0 => {
                    ffi::PyErr_Clear();
                    Some("<unprintable>".into())
                }
                None => None,
            }
        }
    }
}

/// `sys.modules`.
pub fn modules() -> Option<Owned> {
    // SAFETY: `sys` keeps its dictionary of modules. Late in the shutdown there is none, and
    // `PyImport_GetModuleDict` would abort.
    unsafe { Object::from_raw(ffi::PySys_GetObject(c"modules".as_ptr())) }.map(Object::keep)
}

/// Discards the exception that came with a `None`.
pub fn or_clear<T>(result: Option<T>) -> Option<T> {
    if result.is_none() {
        // SAFETY: the thread is attached.
        unsafe { ffi::PyErr_Clear() };
    }
    result
}

/// Sets aside the exception in flight, if there is one, and discards any that is raised meanwhile.
pub fn without_exception<T>(work: impl FnOnce() -> T) -> T {
    struct SetAside([Raw; 3]);
    impl Drop for SetAside {
        fn drop(&mut self) {
            // SAFETY: these are the references that `PyErr_Fetch` gave.
            unsafe { ffi::PyErr_Restore(self.0[0], self.0[1], self.0[2]) };
        }
    }
    let [mut class, mut value, mut traceback] = [null_mut(); 3];
    // SAFETY: the thread is attached.
    unsafe { ffi::PyErr_Fetch(&mut class, &mut value, &mut traceback) };
    let _restored = SetAside([class, value, traceback]);
    work()
}

#[derive(Clone, Copy)]
pub enum Error {
    Import,
    Recursion,
    Runtime,
    Type,
}

impl Error {
    #[cold]
    pub fn raise<T>(self, message: &str) -> Option<T> {
        // SAFETY: the classes are static objects, and the message is a C string.
        unsafe {
            let class = match self {
                Self::Import => ffi::PyExc_ImportError,
                Self::Recursion => ffi::PyExc_RecursionError,
                Self::Runtime => ffi::PyExc_RuntimeError,
                Self::Type => ffi::PyExc_TypeError,
            };
            ffi::PyErr_SetString(class, CString::new(message).unwrap_or_default().as_ptr());
        }
        None
    }
}
