//! Which asyncio task or greenlet is running. By its name, reports tell a range's own samples from
//! those of the thread's other tasks.

use std::ffi::CStr;
use std::ptr::null_mut;

use pyo3::ffi;
use stackloom_model::Task;

use crate::api::{Object, Owned, attribute, text};

/// A task comes first, since SQLAlchemy runs greenlets as parts of one. Raises nothing.
pub unsafe fn running() -> Option<String> {
    asyncio_task().or_else(|| greenlet())
}

unsafe fn asyncio_task() -> Option<String> {
    let asyncio = imported(c"asyncio")?;
    call(asyncio.0, c"_get_running_loop")?;
    let name = call(call(asyncio.0, c"current_task")?.0, c"get_name")?;
    Some(text(name.0)?.into_owned())
}

unsafe fn greenlet() -> Option<String> {
    let current = call(imported(c"greenlet")?.0, c"getcurrent")?;
    let is_main = attribute(current.0, c"parent")?.0 == ffi::Py_None();
    // Without a scheduler, a thread's main greenlet is just the thread.
    let has_scheduler = || imported(c"gevent").or_else(|| imported(c"eventlet")).is_some();
    (!is_main || has_scheduler()).then(|| Task::greenlet_name(current.0.addr() as u64))
}

unsafe fn imported(name: &CStr) -> Option<Owned> {
    let module = ffi::PyDict_GetItemString(ffi::PyImport_GetModuleDict(), name.as_ptr());
    ffi::Py_IncRef(module);
    Owned::new(module)
}

unsafe fn call(object: Object, method: &CStr) -> Option<Owned> {
    let result = Owned::new(ffi::PyObject_CallObject(attribute(object, method)?.0, null_mut()));
    if result.is_none() {
        ffi::PyErr_Clear();
    }
    result.filter(|result| result.0 != ffi::Py_None())
}
