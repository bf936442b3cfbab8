//! `stackloom._provider`: marks and call tracing, inside the traced interpreter.
//!
//! One build of this loads in every CPython from 3.9, with or without a GIL, because
//! `--instrument` cannot choose the program's interpreter. So it calls only exported functions, and
//! learns sizes and offsets at run time; pyo3 lends it nothing but declarations.
//!
//! Its code runs only when Python calls it, and it starts no thread. So the thread is always
//! attached, which is why functions that need that can be safe. Every way in from Python goes
//! through `fault::contain`, so no panic reaches the program.

mod api;
mod calls;
mod frame;
mod marks;
mod method;
mod object;
mod stack;
mod tasks;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use api::Api;
use method::{method, python_functions};
use object::{Error, Owned, Raw};
use pyo3::ffi::{self, PyMethodDef, PyModuleDef_Slot};
use stackloom_provider::fault;

#[global_allocator]
static ALLOCATOR: fault::Allocator = fault::Allocator::new();

/// What follows the object header in a `PyModuleDef`.
#[repr(C)]
struct Definition {
    private: [usize; 3],
    name: *const u8,
    doc: *const u8,
    size: isize,
    methods: *const PyMethodDef,
    slots: *const PyModuleDef_Slot,
    garbage_collection: [usize; 3],
}

fn methods() -> Vec<PyMethodDef> {
    vec![
        method(
            c"mark",
            marks::mark,
            c"mark(name, /, **fields)\n--\n\nPuts a named moment into every session that listens.",
        ),
        method(
            c"frame",
            marks::frame,
            c"frame(swapchain=0, /)\n--\n\nEnds one frame of the program's loop, and begins the next.",
        ),
        method(
            c"is_recording",
            marks::is_recording,
            c"is_recording()\n--\n\nWhether any session listens to this process's marks.",
        ),
        method(c"begin_range", marks::begin_range, c""),
        method(c"end_range", marks::end_range, c""),
        method(c"mark_stack", marks::mark_stack, c""),
        method(c"mark_thread", marks::mark_thread, c""),
        method(c"trace_calls", calls::trace_calls, c""),
        method(c"check_calls", calls::check_calls, c""),
        method(c"hide", stack::hide, c""),
        method(c"allow_recorder", allow_recorder, c""),
        PyMethodDef::zeroed(),
    ]
}

python_functions! {
    /// Takes whether this process's descendants may trace it, which Yama forbids by default. The
    /// recorder of `stackloom.record()` is one.
    fn allow_recorder(_arguments) {
        #[cfg(target_os = "linux")]
        {
            let allowed = _arguments.positional().first().is_some_and(|allowed| allowed.is_true());
            let tracer = if allowed { std::process::id() } else { 0 };
            // SAFETY: the call takes no pointers.
            unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(tracer)) };
        }
        Owned::none()
    }
}

/// # Safety
/// Only Python's import system may call it.
#[unsafe(no_mangle)]
#[allow(non_snake_case)]
pub unsafe extern "C" fn PyInit__provider() -> Raw {
    fault::silence_panics();
    let defined = fault::contain(define_module);
    defined.unwrap_or_else(|| Error::Import.raise("a bug in stackloom")).unwrap_or(null_mut())
}

fn define_module() -> Option<Raw> {
    const PY_MOD_GIL: c_int = 4;
    const PY_MOD_GIL_NOT_USED: *mut c_void = std::ptr::without_provenance_mut(1);

    let api =
        Api::load().or_else(|| Error::Import.raise("stackloom needs CPython 3.9 or later"))?;
    let mut slots = vec![PyModuleDef_Slot { slot: 0, value: null_mut() }];
    if api::symbol(c"PyThreadState_GetUnchecked").is_some() {
        // That function came with this slot, in 3.13.
        slots.insert(0, PyModuleDef_Slot { slot: PY_MOD_GIL, value: PY_MOD_GIL_NOT_USED });
    }
    let words = (api.header + size_of::<Definition>()) / size_of::<usize>();
    let definition = vec![0usize; words].leak().as_mut_ptr().cast::<u8>();
    let rest = Definition {
        private: [0; 3],
        name: c"stackloom._provider".as_ptr().cast(),
        doc: c"Sends marks and calls to stackloom's sessions.".as_ptr().cast(),
        size: 0,
        methods: methods().leak().as_ptr(),
        slots: slots.leak().as_ptr(),
        garbage_collection: [0; 3],
    };
    // SAFETY: the definition has room for both parts, and is never freed. None's header is that of
    // a static object in this build, and Python fills in the type.
    unsafe {
        definition.copy_from(ffi::Py_None().cast(), api.header);
        definition.add(api.header).cast::<Definition>().write(rest);
        Some(ffi::PyModuleDef_Init(definition.cast()))
    }
}
