//! Two versions of CPython specialize one kind of call so that it bypasses the hook.
//!
//! Early 3.11 does it to `__getitem__`, unless the function's version needs over 16 bits; so such
//! functions are given such versions. 3.13 does it to `__init__`, and nothing harmless prevents that;
//! so `sys.monitoring` reports those functions, and is turned off for each other at its first call.

use std::cell::RefCell;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32};

use pyo3::ffi;
use stackloom_provider::send::Listeners;

use super::codes::{Code, Codes};
use super::settings::{leave, listeners};
use crate::api::{Api, symbol};
use crate::frame::{CodeObject, Frame};
use crate::method::{Arguments, method, python_functions};
use crate::object::{Object, Owned};

#[derive(Clone, Copy, PartialEq)]
pub enum Bypass {
    None,
    GetItem,
    Init,
}

/// While `sys.monitoring` is in use, its `DISABLE`.
static DISABLE: AtomicPtr<ffi::PyObject> = AtomicPtr::new(null_mut());

thread_local! {
    /// Who has heard of each monitored call in progress.
    static OPEN: RefCell<Vec<Listeners>> = const { RefCell::new(Vec::new()) };
}

const FIND_GETITEMS: &CStr = c"
classes, seen = [object], set()
for known in classes:
    for subclass in type.__subclasses__(known):
        if id(subclass) not in seen:
            seen.add(id(subclass))
            classes.append(subclass)
result = [type.__dict__['__dict__'].__get__(known).get('__getitem__') for known in classes]
";

/// Ids 3 and 4 are the ones that are not set aside for some kind of tool.
const START_MONITORING: &CStr = c"
from sys import monitoring
tool = [tool for tool in (4, 3) if monitoring.get_tool(tool) is None][0]
monitoring.use_tool_id(tool, 'stackloom')
events = monitoring.events
monitoring.register_callback(tool, events.PY_START, started)
monitoring.register_callback(tool, events.PY_RETURN, returned)
monitoring.register_callback(tool, events.PY_UNWIND, unwound)
monitoring.set_events(tool, events.PY_START | events.PY_RETURN | events.PY_UNWIND)
result = monitoring.DISABLE
";

const STOP_MONITORING: &CStr = c"
from sys import monitoring
for tool in 4, 3:
    if monitoring.get_tool(tool) == 'stackloom':
        monitoring.set_events(tool, 0)
        monitoring.free_tool_id(tool)
";

impl Bypass {
    pub fn of_interpreter() -> Self {
        // SAFETY: it is a constant integer.
        let version = symbol(c"Py_Version").map(|version| unsafe { version.cast::<u32>().read() });
        match version.unwrap_or(0) >> 8 {
            0x03_0b_00..0x03_0b_07 => Self::GetItem,
            0x03_0d_00..0x03_0e_00 => Self::Init,
            _ => Self::None,
        }
    }

    /// It may leave an exception.
    pub fn close(self) {
        match self {
            Self::GetItem => {
                let Some(found) = run(FIND_GETITEMS) else { return };
                found.items().for_each(|function| renumber(&function));
            }
            // `sys.monitoring` keeps the object alive.
            Self::Init if !is_monitoring() => match run(START_MONITORING) {
                Some(disable) => DISABLE.store(disable.raw(), Relaxed),
                None => listeners().note(
                    "calls of __init__ may be missing, because sys.monitoring has no free tool id",
                ),
            },
            _ => {}
        }
    }

    /// It may leave an exception.
    pub fn reopen(self) {
        if !DISABLE.swap(null_mut(), Relaxed).is_null() {
            run(STOP_MONITORING);
        }
    }
}

/// Returns what the code has called `result`.
fn run(source: &CStr) -> Option<Owned> {
    let callbacks =
        [(c"started", started as _), (c"returned", returned as _), (c"unwound", unwound as _)];
    // SAFETY: the names are C strings, the definitions are never freed, and each call that makes
    // an object returns a new reference.
    unsafe {
        let globals = Owned::from_raw(ffi::PyDict_New())?;
        let define =
            |name: &CStr, value| ffi::PyDict_SetItemString(globals.raw(), name.as_ptr(), value);
        define(c"__builtins__", ffi::PyEval_GetBuiltins());
        for (name, callback) in callbacks {
            let definition = Box::leak(Box::new(method(name, callback, c"")));
            let function = ffi::PyCFunction_NewEx(definition, null_mut(), null_mut());
            define(name, Owned::from_raw(function)?.raw());
        }
        let file = c"stackloom._provider".as_ptr();
        let code =
            Owned::from_raw(ffi::Py_CompileString(source.as_ptr(), file, ffi::Py_file_input))?;
        Owned::from_raw(ffi::PyEval_EvalCode(code.raw(), globals.raw(), globals.raw()))?;
        globals.entry(c"result")
    }
}

/// For [`Bypass::GetItem`], once a frame has run without an exception: it may be a class's body.
#[inline]
pub fn look_at_namespace(frame: Frame) {
    if let Some(function) = frame.namespace().and_then(|namespace| namespace.entry(c"__getitem__"))
    {
        renumber(&function);
    }
}

/// Takes any object.
#[cold]
fn renumber(function: &Object) {
    static NEXT: AtomicU32 = AtomicU32::new(1 << 31);
    let is_function = symbol(c"PyFunction_Type")
        .is_some_and(|class| class.as_ptr() == function.class().raw().cast());
    if let (true, Ok(offsets)) = (is_function, &Api::get().offsets) {
        let version = function.raw().wrapping_byte_add(offsets.objects.function_version as usize);
        // SAFETY: the table says that a function has a `u32` there, and any unused number will do.
        unsafe { version.cast::<u32>().write(NEXT.fetch_add(1, Relaxed)) };
    }
}

#[inline]
pub fn is_monitoring() -> bool {
    !DISABLE.load(Relaxed).is_null()
}

fn monitored(arguments: &Arguments) -> Option<&Code> {
    let layout = &Api::get().offsets.as_ref().ok()?.layout;
    // SAFETY: `sys.monitoring` gives each of these callbacks a code object first.
    let code = unsafe { CodeObject::new(arguments.positional().first()?, layout) };
    Codes::get()?.of(code).filter(|code| code.may_be_init)
}

fn disable() -> Option<Owned> {
    // SAFETY: `sys.monitoring` keeps the object alive.
    unsafe { Object::from_raw(DISABLE.load(Relaxed)) }.map(Object::keep).or_else(Owned::none)
}

fn end_call() -> Option<Owned> {
    if let Ok(Some(listeners)) = OPEN.try_with(|open| open.borrow_mut().pop()) {
        leave(listeners);
    }
    Owned::none()
}

python_functions! {
    fn started(arguments) {
        let Some(code) = monitored(&arguments) else { return disable() };
        let heard = code.callee.enter(listeners());
        let _ = OPEN.try_with(|open| open.borrow_mut().push(heard));
        Owned::none()
    }

    fn returned(arguments) {
        if monitored(&arguments).is_some() { end_call() } else { disable() }
    }

    fn unwound(arguments) {
        if monitored(&arguments).is_some() { end_call() } else { Owned::none() }
    }
}
