//! Calls of C functions, which only a thread's profile function hears of.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::ffi;
use rustc_hash::FxHashMap;
use stackloom_provider::send::{Function, Listeners};

use super::hook::leave;
use super::{C_CALLS, Judged, listeners};
use crate::api::{
    Api, Object, Owned, attribute, field, function, is_instance, text, type_of, without_exception,
};

type Profiler = unsafe extern "C" fn(Object, Object, c_int, Object) -> c_int;

const C_CALL: c_int = 4;
const C_EXCEPTION: c_int = 5;
const C_RETURN: c_int = 6;
/// A program that keeps making classes must not fill the memory with their methods' names.
const MAX_NAMES: usize = 1 << 14;

#[derive(Default)]
struct Thread {
    is_watched: bool,
    /// Who has heard of each call in progress.
    open: Vec<Listeners>,
    /// By `PyMethodDef`, and the class that it is bound to.
    names: FxHashMap<(usize, usize), Rc<Judged>>,
}

thread_local! {
    static THREAD: RefCell<Thread> = RefCell::default();
}

/// `work` must run no Python code.
fn with_thread<T: Default>(work: impl FnOnce(&mut Thread) -> T) -> T {
    THREAD.try_with(|thread| work(&mut thread.borrow_mut())).unwrap_or_default()
}

/// Makes sure that this thread's C calls are heard. Returns how many are in progress.
#[inline(never)]
pub unsafe fn watch_thread() -> usize {
    if with_thread(|thread| !std::mem::replace(&mut thread.is_watched, true)) {
        without_exception(|| {
            let getter = ffi::PySys_GetObject(c"getprofile".as_ptr());
            let other = Owned::new(ffi::PyObject_CallObject(getter, null_mut()));
            match other.is_some_and(|other| other.0 == ffi::Py_None()) {
                true => set_profiler(Some(profile)),
                false => note_other_profiler(),
            }
        });
    }
    with_thread(|thread| thread.open.len())
}

/// Ends the calls whose returns went to another profile function.
#[inline(never)]
pub unsafe fn end_calls_above(count: usize) {
    while let Some(listeners) =
        with_thread(|thread| (thread.open.len() > count).then(|| thread.open.pop()).flatten())
    {
        leave(listeners);
    }
}

unsafe fn set_profiler(profiler: Option<Profiler>) {
    let set: Option<unsafe extern "C" fn(Option<Profiler>, Object)> =
        function(&[c"PyEval_SetProfile"]);
    if let Some(set) = set {
        set(profiler, null_mut());
    }
}

fn note_other_profiler() {
    listeners().note("C calls are missing, because another tool uses sys.setprofile()");
}

unsafe extern "C" fn profile(_: Object, _frame: Object, what: c_int, callable: Object) -> c_int {
    let is_wanted = C_CALLS.load(Relaxed);
    match what {
        C_CALL => {
            let heard = if is_wanted { enter(callable) } else { Listeners::NONE };
            with_thread(|thread| thread.open.push(heard));
        }
        C_RETURN | C_EXCEPTION => {
            if let Some(listeners) = with_thread(|thread| thread.open.pop()) {
                leave(listeners);
            }
        }
        _ => {}
    }
    if !is_wanted && with_thread(|thread| thread.open.is_empty()) {
        with_thread(|thread| thread.is_watched = false);
        without_exception(|| set_profiler(None));
    }
    0
}

unsafe fn enter(callable: Object) -> Listeners {
    let listeners = listeners();
    if !listeners.any() || !is_instance(callable, &raw mut ffi::PyCFunction_Type) {
        return Listeners::NONE;
    }
    // A `PyCFunctionObject` starts with these two.
    let (definition, bound): (usize, Object) = {
        let header = Api::get().header as u32;
        (field(callable, header), field(callable, header + size_of::<usize>() as u32))
    };
    let is_class = bound.is_null() || is_instance(bound, &raw mut ffi::PyType_Type);
    let key = (definition, if is_class { bound.addr() } else { type_of(bound).addr() });
    let judged = with_thread(|thread| thread.names.get(&key).cloned()).unwrap_or_else(|| {
        let judged = Rc::new(Judged::new(without_exception(|| describe(callable))));
        with_thread(|thread| {
            if thread.names.len() == MAX_NAMES {
                thread.names.clear();
            }
            thread.names.insert(key, Rc::clone(&judged));
        });
        judged
    });
    if judged.function.name() == "setprofile" {
        note_other_profiler();
    }
    judged.enter(listeners)
}

unsafe fn describe(callable: Object) -> Function {
    let text_of = |object, name| {
        let value = attribute(object, name).filter(|value| value.0 != ffi::Py_None())?;
        Some(text(value.0)?.into_owned())
    };
    // A method has no module of its own, but its class has.
    let module = text_of(callable, c"__module__").or_else(|| {
        let bound = attribute(callable, c"__self__")?;
        let is_class = is_instance(bound.0, &raw mut ffi::PyType_Type);
        text_of(if is_class { bound.0 } else { type_of(bound.0).cast() }, c"__module__")
    });
    let name = text_of(callable, c"__qualname__").unwrap_or_default();
    Function::new(&name, &module.unwrap_or_default(), 0, false)
}
