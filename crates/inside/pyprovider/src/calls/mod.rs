//! Call tracing: who has asked for it, and for which functions.
//!
//! Python calls come through the frame evaluation hook of PEP 523. It costs less than
//! `sys.monitoring`, covers all threads and versions alike, is balanced by construction, and leaves
//! `sys.settrace` and `sys.setprofile` to debuggers and coverage.

mod builtins;
mod bypasses;
mod hook;
mod recursion;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::ffi;
use stackloom_provider::Events;
use stackloom_provider::send::{Function, Listeners};

use crate::api::{Arguments, Object, none, python_functions, raise, text, wrong_call};
use crate::code::send_stack;

#[derive(Default)]
struct Settings {
    c_calls: bool,
    include: Vec<String>,
    ignore: Vec<String>,
}

struct State {
    /// A tracer of the program's own, whose calls go to every session.
    program: Option<Settings>,
    /// `--instrument`, whose calls go to the sessions that have it.
    session: Option<Settings>,
    /// stackloom's own folders.
    hidden: Vec<String>,
}

/// Never held while Python code can run.
static STATE: Mutex<State> = Mutex::new(State { program: None, session: None, hidden: Vec::new() });

// What the hot path needs of the state.
static PROGRAM_TRACES: AtomicBool = AtomicBool::new(false);
static SESSION_TRACES: AtomicBool = AtomicBool::new(false);
static C_CALLS: AtomicBool = AtomicBool::new(false);
/// Even. It changes with the settings, which voids all verdicts.
static EPOCH: AtomicU32 = AtomicU32::new(2);

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    fn settings(&self) -> Option<&Settings> {
        self.program.as_ref().or(self.session.as_ref())
    }

    fn admits(&self, function: &Function) -> bool {
        let file = function.file();
        let included = |prefixes: &[String]| {
            !function.is_python()
                || prefixes.is_empty()
                || prefixes.iter().any(|p| file.starts_with(p))
        };
        !lies_in(file, &self.hidden)
            && file != "stackloom._provider"
            && self
                .settings()
                .is_some_and(|own| included(&own.include) && !lies_in(file, &own.ignore))
    }
}

fn lies_in(file: &str, paths: &[String]) -> bool {
    let mut rests = paths.iter().filter_map(|path| file.strip_prefix(path));
    rests.any(|rest| rest.is_empty() || rest.starts_with(std::path::is_separator))
}

pub fn is_hidden(file: &str) -> bool {
    lies_in(file, &state().hidden)
}

/// A function, and whether the settings admit it.
pub struct Judged {
    function: Function,
    /// The epoch, plus 1 if it is admitted.
    verdict: AtomicU32,
}

impl Judged {
    fn new(function: Function) -> Self {
        Self { function, verdict: AtomicU32::new(0) }
    }

    /// Sends a call of the function, if it is admitted. Returns who has heard of it.
    #[inline(always)]
    unsafe fn enter(&self, listeners: Listeners) -> Listeners {
        if !self.is_admitted() {
            return Listeners::NONE;
        }
        send_stack(listeners, Events::PUSH);
        listeners.call(&self.function);
        listeners
    }

    #[inline]
    fn is_admitted(&self) -> bool {
        match self.verdict.load(Relaxed) ^ EPOCH.load(Relaxed) {
            1 => true,
            0 => false,
            _ => self.judge(),
        }
    }

    #[cold]
    fn judge(&self) -> bool {
        let state = state();
        let admitted = state.admits(&self.function);
        self.verdict.store(EPOCH.load(Relaxed) | u32::from(admitted), Relaxed);
        admitted
    }
}

#[inline]
fn listeners() -> Listeners {
    let wanting = Listeners::of(Events::CALLS);
    match PROGRAM_TRACES.load(Relaxed) {
        true => wanting,
        false => wanting.and(Listeners::of(Events::INSTRUMENT)),
    }
}

/// Changes the state, and puts the hook in or takes it out to match.
unsafe fn change(edit: impl FnOnce(&mut State)) -> Result<(), String> {
    let hook = hook::Hook::get()?;
    let is_wanted = {
        let mut state = state();
        edit(&mut state);
        PROGRAM_TRACES.store(state.program.is_some(), Relaxed);
        SESSION_TRACES.store(state.session.is_some(), Relaxed);
        C_CALLS.store(state.settings().is_some_and(|settings| settings.c_calls), Relaxed);
        EPOCH.fetch_add(2, Relaxed);
        state.settings().is_some()
    };
    hook.set_installed(is_wanted);
    if C_CALLS.load(Relaxed) {
        builtins::watch_thread();
    }
    Ok(())
}

/// For a session with `--instrument` that has attached to the running process.
#[inline]
pub unsafe fn start_if_asked() {
    let asking = Listeners::of(Events::INSTRUMENT);
    if asking.any() && !SESSION_TRACES.load(Relaxed) {
        start_for(asking, Settings::default());
    }
}

#[cold]
unsafe fn start_for(sessions: Listeners, settings: Settings) {
    if let Err(why) = change(|state| state.session = Some(settings)) {
        SESSION_TRACES.store(true, Relaxed);
        sessions.note(&why);
    }
}

/// Once the last such session has gone, the program gets its speed back.
#[cold]
unsafe fn stop_if_unasked() {
    if SESSION_TRACES.load(Relaxed) && !Listeners::of(Events::INSTRUMENT).any() {
        let _ = change(|state| state.session = None);
    }
}

unsafe fn strings(list: Object) -> Option<Vec<String>> {
    let len = usize::try_from(ffi::PyList_Size(list)).ok()?;
    (0..len).map(|index| Some(text(ffi::PyList_GetItem(list, index as isize))?.into())).collect()
}

python_functions! {
    /// Takes whether the program itself asks, then `c_calls`, `include` and `ignore`. With nothing,
    /// it ends what the program has asked for.
    fn trace_calls(arguments) {
        let (is_program, settings) = match *arguments.positional() {
            [] => (true, None),
            [is_program, c_calls, include, ignore] => {
                let (include, ignore) = (strings(include)?, strings(ignore)?);
                let c_calls = c_calls == ffi::Py_True();
                (is_program == ffi::Py_True(), Some(Settings { c_calls, include, ignore }))
            }
            _ => return wrong_call("trace_calls() takes no arguments or four"),
        };
        let asking = Listeners::of(Events::INSTRUMENT);
        match settings {
            Some(settings) if !is_program && asking.any() => start_for(asking, settings),
            _ if !is_program => {}
            settings => {
                if let Err(why) = change(|state| state.program = settings) {
                    return Some(raise(ffi::PyExc_RuntimeError, &why));
                }
            }
        }
        Some(none())
    }

    /// Tells the sessions if another tool has taken the hook.
    fn check_calls(_) {
        if state().settings().is_some() && hook::Hook::get().is_ok_and(|hook| hook.is_displaced()) {
            listeners().note(
                "calls may be missing, because another tool, such as a debugger or a JIT compiler, \
                 took over the evaluation of frames (PEP 523)",
            );
        }
        Some(none())
    }

    /// Takes a folder whose functions are left out of calls and stacks.
    fn hide(arguments) {
        let &[folder] = arguments.positional() else { return wrong_call("hide() takes a folder") };
        let folder = text(folder)?.into();
        state().hidden.push(folder);
        Some(none())
    }
}
