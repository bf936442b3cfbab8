//! The frame evaluation hook.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use pyo3::ffi::{self, PyInterpreterState, PyThreadState};
use stackloom_cpython::{ABSENT, Offsets};
use stackloom_provider::Events;
use stackloom_provider::fault::contain;
use stackloom_provider::send::Listeners;

use super::builtins;
use super::bypasses::{self, Bypass};
use super::codes::Codes;
use super::recursion::Recursion;
use super::settings::{self, Asker, C_CALLS, SESSION_TRACES, leave, listeners};
use crate::api::{Api, function, interpreter};
use crate::frame::Frame;
use crate::object::{Raw, without_exception};

/// It unwinds when an interpreter that is shutting down ends a daemon thread.
type Evaluator = unsafe extern "C-unwind" fn(*mut PyThreadState, *mut c_void, c_int) -> Raw;

static HOOK: OnceLock<Hook> = OnceLock::new();

pub struct Hook {
    offsets: Offsets,
    codes: &'static Codes,
    recursion: Recursion,
    bypass: Bypass,
    get_evaluator: unsafe extern "C" fn(*mut PyInterpreterState) -> *mut c_void,
    set_evaluator: unsafe extern "C" fn(*mut PyInterpreterState, *mut c_void),
    /// The interpreter's own evaluator, or another tool's.
    next: AtomicPtr<c_void>,
    is_installed: AtomicBool,
}

impl Hook {
    pub fn get() -> Result<&'static Self, String> {
        // SAFETY: it is the running interpreter.
        if unsafe { ffi::PyInterpreterState_GetID(interpreter()) } != 0 {
            return Err("calls can be traced only in the main interpreter".into());
        }
        if let Some(hook) = HOOK.get() {
            return Ok(hook);
        }
        let unable = |why: &str| format!("calls cannot be traced in this interpreter: {why}");
        let offsets = Api::get().offsets.as_ref().map_err(|why| unable(why))?;
        let hook = Self::new(offsets).ok_or_else(|| unable("it lacks the hooks of PEP 523"))?;
        Ok(HOOK.get_or_init(|| hook))
    }

    fn new(offsets: &'static Offsets) -> Option<Self> {
        let codes = Codes::get()?;
        Some(Self {
            offsets: *offsets,
            codes,
            recursion: Recursion::new(offsets, codes),
            bypass: Bypass::of_interpreter(),
            // SAFETY: that is its type.
            get_evaluator: unsafe { function(&[c"_PyInterpreterState_GetEvalFrameFunc"]) }?,
            // SAFETY: that is its type.
            set_evaluator: unsafe { function(&[c"_PyInterpreterState_SetEvalFrameFunc"]) }?,
            next: AtomicPtr::default(),
            is_installed: AtomicBool::new(false),
        })
    }

    fn evaluator(&self) -> *mut c_void {
        // SAFETY: it is the running interpreter.
        unsafe { (self.get_evaluator)(interpreter()) }
    }

    /// Under another tool's hook this one stays in place, since that tool may go on calling it.
    pub fn set_installed(&self, wanted: bool) {
        let current = self.evaluator();
        let default = crate::api::symbol(c"_PyEval_EvalFrameDefault");
        let is_default = default.is_some_and(|default| default.as_ptr() == current);
        // SAFETY: both callers give an evaluator.
        let install = |evaluator| unsafe { (self.set_evaluator)(interpreter(), evaluator) };
        if current == evaluate as *mut c_void {
            if !wanted {
                self.is_installed.store(false, Relaxed);
                install(self.next.load(Relaxed));
            }
        } else if wanted && (!self.is_installed.swap(true, Relaxed) || is_default) {
            self.next.store(current, Relaxed);
            install(evaluate as *mut c_void);
        }
        without_exception(|| if wanted { self.bypass.close() } else { self.bypass.reopen() });
    }

    pub fn is_displaced(&self) -> bool {
        self.evaluator() != evaluate as *mut c_void
    }

    /// Sends the call of `frame`, and returns to whom.
    #[inline(always)]
    fn enter(&self, frame: Frame) -> Listeners {
        let listeners = listeners();
        if !listeners.any() {
            self.stop_if_unasked();
            return listeners;
        }
        let Some(code) = frame.code().and_then(|code| self.codes.of(code)) else {
            return Listeners::NONE;
        };
        // From 3.11, calling a generator function runs its frame once just to make the generator.
        let makes_generator = code.is_generator
            && self.offsets.layout.frame_owner != ABSENT
            && !frame.is_of_generator();
        if makes_generator || code.may_be_init && bypasses::is_monitoring() {
            return Listeners::NONE;
        }
        code.callee.enter(listeners)
    }

    /// Once the last session with `--instrument` has gone, the program gets its speed back.
    #[cold]
    fn stop_if_unasked(&self) {
        if SESSION_TRACES.load(Relaxed) && !Listeners::of(Events::INSTRUMENT).any() {
            self.set_installed(settings::change(Asker::Session, None));
        }
    }
}

/// The program's own code runs outside `contain`, and with nothing here that needs dropping.
unsafe extern "C-unwind" fn evaluate(
    thread: *mut PyThreadState,
    raw_frame: *mut c_void,
    throw: c_int,
) -> Raw {
    // SAFETY: this is installed only after the hook has been made and has noted the evaluator that
    // comes next. Python gives it a frame.
    let (hook, next, frame) = unsafe {
        let hook = HOOK.get().unwrap_unchecked();
        let next = std::mem::transmute::<*mut c_void, Evaluator>(hook.next.load(Relaxed));
        (hook, next, Frame::new(raw_frame, &hook.offsets).unwrap_unchecked())
    };
    let before = || (C_CALLS.load(Relaxed).then(builtins::watch_thread), hook.enter(frame));
    let (open_builtins, listeners) = contain(before).unwrap_or((None, Listeners::NONE));
    // SAFETY: these are Python's own arguments.
    let result =
        unsafe { hook.recursion.with_room(thread, frame, || next(thread, raw_frame, throw)) };
    contain(|| {
        // Only in 3.11, where the frame outlives its evaluation.
        if hook.bypass == Bypass::GetItem && !result.is_null() {
            bypasses::look_at_namespace(frame);
        }
        if let Some(count) = open_builtins {
            builtins::end_calls_above(count);
        }
        if listeners.any() {
            leave(listeners);
        }
    });
    result
}
