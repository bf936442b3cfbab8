//! The frame evaluation hook.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Mutex, OnceLock};

use pyo3::ffi::{self, PyInterpreterState, PyThreadState};
use stackloom_cpython::{ABSENT, Layout};
use stackloom_provider::Events;
use stackloom_provider::send::Listeners;

use super::bypasses::{self, Bypass};
use super::recursion::Recursion;
use super::{C_CALLS, Judged, builtins, listeners, stop_if_unasked};
use crate::api::{Api, Object, field, function, without_exception};
use crate::code::{describe, send_stack};

type Evaluator = unsafe extern "C" fn(*mut PyThreadState, *mut c_void, c_int) -> Object;

/// `CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR`.
const GENERATOR_FLAGS: i32 = 0x2a0;
const FRAME_OWNED_BY_GENERATOR: u8 = 1;

static HOOK: OnceLock<Hook> = OnceLock::new();

pub struct Hook {
    layout: Layout,
    recursion: Recursion,
    bypass: Bypass,
    get_evaluator: unsafe extern "C" fn(*mut PyInterpreterState) -> *mut c_void,
    set_evaluator: unsafe extern "C" fn(*mut PyInterpreterState, *mut c_void),
    get_extra: unsafe extern "C" fn(Object, isize, *mut *mut Code) -> c_int,
    set_extra: unsafe extern "C" fn(Object, isize, *mut Code) -> c_int,
    /// Where each code object keeps its [`Code`].
    extra_index: isize,
    /// The interpreter's own evaluator, or another tool's.
    next: AtomicPtr<c_void>,
    is_installed: AtomicBool,
}

/// It lives and dies with its code object.
pub struct Code {
    pub judged: Judged,
    /// From 3.11, calling a generator function runs its frame once just to make the generator.
    makes_generator: bool,
    pub may_be_init: bool,
}

unsafe extern "C" fn free_code(code: *mut Code) {
    if !code.is_null() {
        drop(Box::from_raw(code));
    }
}

impl Hook {
    pub unsafe fn get() -> Result<&'static Self, String> {
        if ffi::PyInterpreterState_GetID(crate::api::interpreter()) != 0 {
            return Err("calls can be traced only in the main interpreter".into());
        }
        if let Some(hook) = HOOK.get() {
            return Ok(hook);
        }
        let unable = |why: &str| format!("calls cannot be traced in this interpreter: {why}");
        let layout = Api::get().layout.as_ref().map_err(|why| unable(why))?;
        let hook = Self::new(*layout).ok_or_else(|| unable("it lacks the hooks of PEP 523"))?;
        Ok(HOOK.get_or_init(|| hook))
    }

    /// Only for what the hook, once made, has set in motion.
    #[inline]
    pub unsafe fn current() -> &'static Self {
        HOOK.get().unwrap_unchecked()
    }

    unsafe fn new(layout: Layout) -> Option<Self> {
        let request: unsafe extern "C" fn(unsafe extern "C" fn(*mut Code)) -> isize = function(&[
            c"PyUnstable_Eval_RequestCodeExtraIndex",
            c"_PyEval_RequestCodeExtraIndex",
        ])?;
        Some(Self {
            layout,
            recursion: Recursion::new(layout.minor),
            bypass: Bypass::of_interpreter(),
            get_evaluator: function(&[c"_PyInterpreterState_GetEvalFrameFunc"])?,
            set_evaluator: function(&[c"_PyInterpreterState_SetEvalFrameFunc"])?,
            get_extra: function(&[c"PyUnstable_Code_GetExtra", c"_PyCode_GetExtra"])?,
            set_extra: function(&[c"PyUnstable_Code_SetExtra", c"_PyCode_SetExtra"])?,
            extra_index: Some(request(free_code)).filter(|&index| index >= 0)?,
            next: AtomicPtr::default(),
            is_installed: AtomicBool::new(false),
        })
    }

    /// Under another tool's hook this one stays in place, since that tool may go on calling it.
    pub unsafe fn set_installed(&self, wanted: bool) {
        let interpreter = crate::api::interpreter();
        let current = (self.get_evaluator)(interpreter);
        let is_default = Some(current) == function(&[c"_PyEval_EvalFrameDefault"]);
        if current == evaluate as *mut c_void {
            if !wanted {
                self.is_installed.store(false, Relaxed);
                (self.set_evaluator)(interpreter, self.next.load(Relaxed));
            }
        } else if wanted && (!self.is_installed.swap(true, Relaxed) || is_default) {
            self.next.store(current, Relaxed);
            (self.set_evaluator)(interpreter, evaluate as *mut c_void);
        }
        without_exception(|| if wanted { self.bypass.close() } else { self.bypass.reopen() });
    }

    pub unsafe fn is_displaced(&self) -> bool {
        (self.get_evaluator)(crate::api::interpreter()) != evaluate as *mut c_void
    }

    /// Sends the call of `frame`, and returns to whom.
    #[inline(always)]
    unsafe fn enter(&self, frame: *mut c_void) -> Listeners {
        let listeners = listeners();
        if !listeners.any() {
            stop_if_unasked();
            return listeners;
        }
        let layout = &self.layout;
        let object = field::<Object>(frame, layout.frame_code)
            .map_addr(|address| address & !(layout.frame_code_tags as usize));
        let Some(code) = self.code_of(object) else { return Listeners::NONE };
        if code.makes_generator
            && field::<u8>(frame, layout.frame_owner) != FRAME_OWNED_BY_GENERATOR
            || code.may_be_init && bypasses::is_monitoring()
        {
            return Listeners::NONE;
        }
        code.judged.enter(listeners)
    }

    #[inline]
    pub unsafe fn code_of<'a>(&self, object: Object) -> Option<&'a Code> {
        let mut code = null_mut();
        (self.get_extra)(object, self.extra_index, &mut code);
        code.as_ref().or_else(|| self.learn(object))
    }

    #[cold]
    unsafe fn learn<'a>(&self, object: Object) -> Option<&'a Code> {
        static WITHOUT_GIL: Mutex<()> = Mutex::new(());
        without_exception(|| {
            let is_generator = field::<i32>(object, self.layout.code_flags) & GENERATOR_FLAGS != 0;
            let code = Box::new(Code {
                judged: Judged::new(describe(object, &self.layout)),
                makes_generator: is_generator && self.layout.frame_owner != ABSENT,
                may_be_init: self.bypass == Bypass::Init
                    && !is_generator
                    && bypasses::may_be_init(object),
            });
            let _turn = WITHOUT_GIL.lock();
            let mut stored = null_mut();
            (self.get_extra)(object, self.extra_index, &mut stored);
            if stored.is_null() {
                stored = Box::into_raw(code);
                if (self.set_extra)(object, self.extra_index, stored) != 0 {
                    free_code(stored);
                    return None;
                }
            }
            stored.as_ref()
        })
    }
}

unsafe extern "C" fn evaluate(
    thread: *mut PyThreadState,
    frame: *mut c_void,
    throw: c_int,
) -> Object {
    let hook = Hook::current();
    let open_builtins = C_CALLS.load(Relaxed).then(|| builtins::watch_thread());
    let listeners = hook.enter(frame);
    let next: Evaluator = std::mem::transmute(hook.next.load(Relaxed));
    let result = hook.recursion.with_room(thread, || next(thread, frame, throw));
    if hook.bypass == Bypass::GetItem && !result.is_null() {
        bypasses::look_at_namespace(frame);
    }
    if let Some(count) = open_builtins {
        builtins::end_calls_above(count);
    }
    if listeners.any() {
        leave(listeners);
    }
    result
}

#[inline(always)]
pub unsafe fn leave(listeners: Listeners) {
    let listeners = listeners.and(Listeners::of(Events::CALLS));
    send_stack(listeners, Events::POP);
    listeners.leave();
}
