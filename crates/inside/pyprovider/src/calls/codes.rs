//! What is known of each code object, kept in the room that the object has for tools.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock};

use super::settings::Callee;
use crate::api::function;
use crate::frame::CodeObject;
use crate::object::{Raw, without_exception};

static CODES: OnceLock<Option<Codes>> = OnceLock::new();

/// It lives and dies with its code object.
pub struct Code {
    pub callee: Callee,
    pub is_generator: bool,
    /// Any function can be assigned to `__init__`, so this is generous.
    pub may_be_init: bool,
    pub special: Option<Special>,
}

/// How an untraced interpreter calls a special method.
#[derive(Clone, Copy, PartialEq)]
pub enum Special {
    /// As it calls any Python function, in some versions at least.
    Inline,
    ThroughC,
}

pub struct Codes {
    get_extra: unsafe extern "C" fn(Raw, isize, *mut *mut Code) -> c_int,
    set_extra: unsafe extern "C" fn(Raw, isize, *mut Code) -> c_int,
    index: isize,
}

unsafe extern "C" fn free_code(code: *mut Code) {
    if !code.is_null() {
        // SAFETY: Python gives back what `learn` has stored, once.
        drop(unsafe { Box::from_raw(code) });
    }
}

impl Codes {
    pub fn get() -> Option<&'static Self> {
        CODES.get_or_init(Self::new).as_ref()
    }

    fn new() -> Option<Self> {
        // SAFETY: those are the types of the functions.
        unsafe {
            let request: unsafe extern "C" fn(unsafe extern "C" fn(*mut Code)) -> isize =
                function(&[
                    c"PyUnstable_Eval_RequestCodeExtraIndex",
                    c"_PyEval_RequestCodeExtraIndex",
                ])?;
            Some(Self {
                get_extra: function(&[c"PyUnstable_Code_GetExtra", c"_PyCode_GetExtra"])?,
                set_extra: function(&[c"PyUnstable_Code_SetExtra", c"_PyCode_SetExtra"])?,
                index: Some(request(free_code)).filter(|&index| index >= 0)?,
            })
        }
    }

    #[inline]
    pub fn of<'a>(&self, code: CodeObject<'a>) -> Option<&'a Code> {
        self.known(code).or_else(|| self.learn(code))
    }

    /// It leaves the code object as it is.
    #[inline]
    pub fn known<'a>(&self, code: CodeObject<'a>) -> Option<&'a Code> {
        let mut known = null_mut();
        // SAFETY: at this index there is null or a `Code`, which lives as long as the object.
        unsafe {
            (self.get_extra)(code.object.raw(), self.index, &mut known);
            known.as_ref()
        }
    }

    #[cold]
    #[inline(never)]
    fn learn<'a>(&self, code: CodeObject<'a>) -> Option<&'a Code> {
        without_exception(|| self.store(code));
        self.known(code)
    }

    fn store(&self, code: CodeObject) {
        static WITHOUT_GIL: Mutex<()> = Mutex::new(());
        let (name, is_generator) = (code.name(), code.is_generator());
        let special = match &*name {
            _ if is_generator || !(name.starts_with("__") && name.ends_with("__")) => None,
            "__getitem__" | "__getattribute__" | "__init__" => Some(Special::Inline),
            _ => Some(Special::ThroughC),
        };
        let learnt = Box::new(Code {
            callee: Callee::new(code.describe()),
            is_generator,
            may_be_init: !is_generator && name.contains("init"),
            special,
        });
        let _turn = WITHOUT_GIL.lock();
        if self.known(code).is_none() {
            let learnt = Box::into_raw(learnt);
            // SAFETY: the code object takes the box, unless the call fails.
            unsafe {
                if (self.set_extra)(code.object.raw(), self.index, learnt) != 0 {
                    free_code(learnt);
                }
            }
        }
    }
}
