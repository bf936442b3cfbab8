//! Functions that Python can call.

use std::ffi::{CStr, c_int};

use pyo3::ffi::{self, PyMethodDef, PyMethodDefPointer};
use stackloom_provider::fault::contain;

use crate::object::{Object, Owned, Raw, or_clear};

pub type FastFunction = unsafe extern "C" fn(Raw, *const Raw, isize, Raw) -> Raw;

pub fn method(name: &'static CStr, function: FastFunction, doc: &'static CStr) -> PyMethodDef {
    /// 3.9 has it too, though not in its stable ABI.
    const METH_FASTCALL: c_int = 0x80;
    PyMethodDef {
        ml_name: name.as_ptr(),
        // SAFETY: the union holds any kind of function, and the flags say which.
        ml_meth: unsafe { std::mem::transmute::<FastFunction, PyMethodDefPointer>(function) },
        ml_flags: METH_FASTCALL | ffi::METH_KEYWORDS,
        ml_doc: doc.as_ptr(),
    }
}

/// What a `METH_FASTCALL | METH_KEYWORDS` function was called with.
#[derive(Clone, Copy)]
pub struct Arguments {
    values: *const Raw,
    count: usize,
    names: Raw,
}

impl Arguments {
    #[inline]
    pub fn positional(&self) -> &[&Object] {
        match self.count {
            0 => &[],
            // SAFETY: the caller keeps that many objects alive there.
            count => unsafe { std::slice::from_raw_parts(self.values.cast(), count) },
        }
    }

    /// The names and the values.
    pub fn keywords(&self) -> impl Iterator<Item = (&Object, &Object)> {
        // SAFETY: the names are a tuple, and their values follow the positional ones.
        unsafe {
            let len = if self.names.is_null() { 0 } else { ffi::PyTuple_Size(self.names) };
            (0..len).map_while(|index| {
                let name = Object::from_raw(ffi::PyTuple_GetItem(self.names, index))?;
                Some((name, Object::from_raw(*self.values.add(self.count).offset(index))?))
            })
        }
    }
}

/// A body gives `None` once it has raised an exception. If it panics, the program gets `None`.
///
/// # Safety
/// The other arguments are those with which Python has called a [`FastFunction`].
#[inline(always)]
pub unsafe fn run(
    body: impl FnOnce(Arguments) -> Option<Owned>,
    values: *const Raw,
    count: isize,
    names: Raw,
) -> Raw {
    let result = contain(|| body(Arguments { values, count: count as usize, names }));
    or_clear(result).unwrap_or_else(Owned::none).map_or(std::ptr::null_mut(), Owned::into_raw)
}

/// Defines [`FastFunction`]s, whose bodies are as [`run`] takes them.
macro_rules! python_functions {
    ($($(#[$doc:meta])* fn $name:ident($arguments:pat) $body:block)*) => {$(
        $(#[$doc])*
        pub(crate) unsafe extern "C" fn $name(
            _: $crate::object::Raw,
            values: *const $crate::object::Raw,
            count: isize,
            names: $crate::object::Raw,
        ) -> $crate::object::Raw {
            #[inline(always)]
            fn body($arguments: $crate::method::Arguments) -> Option<$crate::object::Owned> $body
            // SAFETY: only Python calls this.
            unsafe { $crate::method::run(body, values, count, names) }
        }
    )*};
}
pub(crate) use python_functions;
