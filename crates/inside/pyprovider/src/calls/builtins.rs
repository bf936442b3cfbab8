//! Calls of C functions, which only a thread's profile function hears of.

use std::cell::RefCell;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use stackloom_provider::fault::contain;
use stackloom_provider::send::{Function, Listeners};

use super::settings::{C_CALLS, Callee, leave, listeners};
use crate::api::{Api, field, function};
use crate::object::{Class, Object, Raw, modules, without_exception};

type Profiler = extern "C" fn(Raw, Raw, c_int, Option<&Object>) -> c_int;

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
    names: FxHashMap<(usize, usize), Rc<Callee>>,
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
pub fn watch_thread() -> usize {
    if with_thread(|thread| !std::mem::replace(&mut thread.is_watched, true)) {
        without_exception(|| {
            let other = || modules()?.entry(c"sys")?.call_method(c"getprofile");
            if other().is_some() { note_other_profiler() } else { set_profiler(Some(profile)) }
        });
    }
    with_thread(|thread| thread.open.len())
}

/// Ends the calls whose returns went to another profile function.
#[inline(never)]
pub fn end_calls_above(count: usize) {
    while let Some(listeners) =
        with_thread(|thread| (thread.open.len() > count).then(|| thread.open.pop()).flatten())
    {
        leave(listeners);
    }
}

fn set_profiler(profiler: Option<Profiler>) {
    type Set = unsafe extern "C" fn(Option<Profiler>, Raw);
    // SAFETY: that is its type, and the profiler needs no object.
    unsafe { function::<Set>(&[c"PyEval_SetProfile"]).inspect(|set| set(profiler, null_mut())) };
}

fn note_other_profiler() {
    listeners().note("C calls are missing, because another tool uses sys.setprofile()");
}

extern "C" fn profile(_: Raw, _frame: Raw, what: c_int, callable: Option<&Object>) -> c_int {
    contain(|| hear(what, callable));
    0
}

#[inline(always)]
fn hear(what: c_int, callable: Option<&Object>) {
    let is_wanted = C_CALLS.load(Relaxed);
    match what {
        C_CALL => {
            let heard = callable.filter(|_| is_wanted).map_or(Listeners::NONE, enter);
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
}

fn enter(callable: &Object) -> Listeners {
    let listeners = listeners();
    let Ok(offsets) = &Api::get().offsets else { return Listeners::NONE };
    if !listeners.any() || !callable.is_instance(Class::Builtin) {
        return Listeners::NONE;
    }
    // SAFETY: the table says so, and the function keeps what it is bound to alive.
    let (definition, bound): (usize, Option<&Object>) = unsafe {
        let (raw, objects) = (callable.raw(), &offsets.objects);
        (field(raw, objects.builtin_definition), field(raw, objects.builtin_self))
    };
    let key = (definition, bound.map_or(0, |bound| class_of(bound).raw().addr()));
    let callee = with_thread(|thread| thread.names.get(&key).cloned()).unwrap_or_else(|| {
        let callee = Rc::new(Callee::new(without_exception(|| describe(callable))));
        with_thread(|thread| {
            if thread.names.len() == MAX_NAMES {
                thread.names.clear();
            }
            thread.names.insert(key, Rc::clone(&callee));
        });
        callee
    });
    if callee.function.name() == "setprofile" {
        note_other_profiler();
    }
    callee.enter(listeners)
}

/// That of a method which is bound to `bound`.
fn class_of(bound: &Object) -> &Object {
    if bound.is_instance(Class::Type) { bound } else { bound.class() }
}

fn describe(callable: &Object) -> Function {
    let text_of = |object: &Object, name| {
        let value = object.attribute(name).filter(|value| !value.is_none())?;
        Some(value.text()?.into_owned())
    };
    // A method has no module of its own, but its class has.
    let module = text_of(callable, c"__module__")
        .or_else(|| text_of(class_of(&*callable.attribute(c"__self__")?), c"__module__"));
    let name = text_of(callable, c"__qualname__").unwrap_or_default();
    Function::new(&name, &module.unwrap_or_default(), 0, false)
}
