//! Two versions of CPython specialize one kind of call so that it bypasses the hook.
//!
//! Early 3.11 does it to `__getitem__`, unless the function's version needs over 16 bits; so such
//! functions are given such versions. 3.13 does it to `__init__`, and nothing harmless prevents that;
//! so `sys.monitoring` reports those functions, and is turned off for each other at its first call.

use std::cell::RefCell;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32};

use pyo3::ffi;
use stackloom_provider::send::Listeners;

use super::hook::{Code, Hook, leave};
use super::listeners;
use crate::api::{
    Arguments, Object, Owned, attribute, field, none, python_functions, symbol, text, type_of,
};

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
    pub unsafe fn of_interpreter() -> Self {
        match symbol(c"Py_Version").map_or(0, |version| version.cast::<u32>().read() >> 8) {
            0x03_0b_00..0x03_0b_07 => Self::GetItem,
            0x03_0d_00..0x03_0e_00 => Self::Init,
            _ => Self::None,
        }
    }

    /// It may leave an exception.
    pub unsafe fn close(self) {
        match self {
            Self::GetItem => {
                let Some(found) = run(FIND_GETITEMS) else { return };
                (0..ffi::PyList_Size(found.0))
                    .for_each(|n| renumber(ffi::PyList_GetItem(found.0, n)));
            }
            // `sys.monitoring` keeps the object alive.
            Self::Init if !is_monitoring() => match run(START_MONITORING) {
                Some(disable) => DISABLE.store(disable.0, Relaxed),
                None => listeners().note(
                    "calls of __init__ may be missing, because sys.monitoring has no free tool id",
                ),
            },
            _ => {}
        }
    }

    /// It may leave an exception.
    pub unsafe fn reopen(self) {
        if !DISABLE.swap(null_mut(), Relaxed).is_null() {
            run(STOP_MONITORING);
        }
    }
}

/// Returns what the code has called `result`.
unsafe fn run(source: &CStr) -> Option<Owned> {
    let globals = Owned::new(ffi::PyDict_New())?;
    ffi::PyDict_SetItemString(globals.0, c"__builtins__".as_ptr(), ffi::PyEval_GetBuiltins());
    let callbacks =
        [(c"started", started as _), (c"returned", returned as _), (c"unwound", unwound as _)];
    for (name, callback) in callbacks {
        let definition = Box::leak(Box::new(crate::method(name, callback, c"")));
        let function = Owned::new(ffi::PyCFunction_NewEx(definition, null_mut(), null_mut()))?;
        ffi::PyDict_SetItemString(globals.0, name.as_ptr(), function.0);
    }
    let file = c"stackloom._provider".as_ptr();
    let code = Owned::new(ffi::Py_CompileString(source.as_ptr(), file, ffi::Py_file_input))?;
    Owned::new(ffi::PyEval_EvalCode(code.0, globals.0, globals.0))?;
    let result = ffi::PyDict_GetItemString(globals.0, c"result".as_ptr());
    ffi::Py_IncRef(result);
    Owned::new(result)
}

/// For [`Bypass::GetItem`], once a frame has run without an exception: it may be a class's body.
#[inline]
pub unsafe fn look_at_namespace(frame: *mut c_void) {
    const F_LOCALS_IN_3_11: u32 = 24;
    let namespace: Object = field(frame, F_LOCALS_IN_3_11);
    if !namespace.is_null() {
        renumber(ffi::PyDict_GetItemString(namespace, c"__getitem__".as_ptr()));
    }
}

/// Takes any object, or null.
#[cold]
unsafe fn renumber(function: Object) {
    const FUNC_VERSION_IN_3_11: usize = 128;
    static NEXT: AtomicU32 = AtomicU32::new(1 << 31);
    if !function.is_null()
        && symbol(c"PyFunction_Type")
            .is_some_and(|class| class.as_ptr() == type_of(function).cast())
    {
        function.byte_add(FUNC_VERSION_IN_3_11).cast::<u32>().write(NEXT.fetch_add(1, Relaxed));
    }
}

/// For [`Bypass::Init`]. Any function can be assigned to `__init__`, so this is generous.
pub unsafe fn may_be_init(code: Object) -> bool {
    attribute(code, c"co_name")
        .is_some_and(|name| text(name.0).is_some_and(|name| name.contains("init")))
}

#[inline]
pub fn is_monitoring() -> bool {
    !DISABLE.load(Relaxed).is_null()
}

unsafe fn monitored<'a>(arguments: Arguments) -> Option<&'a Code> {
    Hook::current().code_of(*arguments.positional().first()?).filter(|code| code.may_be_init)
}

unsafe fn disable() -> Option<Object> {
    let disable = DISABLE.load(Relaxed);
    ffi::Py_IncRef(disable);
    Some(if disable.is_null() { none() } else { disable })
}

unsafe fn end_call() -> Option<Object> {
    if let Ok(Some(listeners)) = OPEN.try_with(|open| open.borrow_mut().pop()) {
        leave(listeners);
    }
    Some(none())
}

python_functions! {
    fn started(arguments) {
        let Some(code) = monitored(arguments) else { return disable() };
        let heard = code.judged.enter(listeners());
        let _ = OPEN.try_with(|open| open.borrow_mut().push(heard));
        Some(none())
    }

    fn returned(arguments) {
        if monitored(arguments).is_some() { end_call() } else { disable() }
    }

    fn unwound(arguments) {
        if monitored(arguments).is_some() { end_call() } else { Some(none()) }
    }
}
