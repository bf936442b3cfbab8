//! Call tracing: who has asked for it.
//!
//! Python calls come through the frame evaluation hook of PEP 523. It costs less than
//! `sys.monitoring`, covers all threads and versions alike, is balanced by construction, and leaves
//! `sys.settrace` and `sys.setprofile` to debuggers and coverage.

mod builtins;
mod bypasses;
mod codes;
mod filters;
mod hook;
mod recursion;
mod settings;

use std::sync::atomic::Ordering::Relaxed;

use filters::Filters;
use hook::Hook;
use settings::{Asker, C_CALLS, SESSION_TRACES, Settings, listeners};
use stackloom_provider::Events;
use stackloom_provider::send::Listeners;

use crate::method::python_functions;
use crate::object::{Error, Owned};

/// For a session with `--instrument` that has attached to the running process.
#[inline]
pub fn start_if_asked() {
    let asking = Listeners::of(Events::INSTRUMENT);
    if asking.any() && !SESSION_TRACES.load(Relaxed) {
        start_for(asking, Settings::default());
    }
}

#[cold]
fn start_for(sessions: Listeners, settings: Settings) {
    if let Err(why) = change(Asker::Session, Some(settings)) {
        SESSION_TRACES.store(true, Relaxed);
        sessions.note(&why);
    }
}

/// Changes the settings, and puts the hook in or takes it out to match.
fn change(asker: Asker, settings: Option<Settings>) -> Result<(), String> {
    Hook::get()?.set_installed(settings::change(asker, settings));
    if C_CALLS.load(Relaxed) {
        builtins::watch_thread();
    }
    Ok(())
}

python_functions! {
    /// Takes whether the program itself asks, then `c_calls`, `include` and `ignore`. With nothing,
    /// it ends what the program has asked for.
    fn trace_calls(arguments) {
        const USAGE: &str = "trace_calls() takes nothing, or two flags and two lists of pairs";
        let settings = match *arguments.positional() {
            [] => None,
            [is_program, c_calls, include, ignore] => {
                let filters = Filters::new(include, ignore, !is_program.is_true());
                let filters = filters.or_else(|| Error::Type.raise(USAGE))?;
                let settings = Settings { c_calls: c_calls.is_true(), filters };
                if !is_program.is_true() {
                    let asking = Listeners::of(Events::INSTRUMENT);
                    if asking.any() {
                        start_for(asking, settings);
                    }
                    return Owned::none();
                }
                Some(settings)
            }
            _ => return Error::Type.raise(USAGE),
        };
        match change(Asker::Program, settings) {
            Ok(()) => Owned::none(),
            Err(why) => Error::Runtime.raise(&why),
        }
    }

    /// Tells the sessions if another tool has taken the hook.
    fn check_calls(_) {
        if settings::in_force().is_some() && Hook::get().is_ok_and(Hook::is_displaced) {
            listeners().note(
                "calls may be missing, because another tool, such as a debugger or a JIT compiler, \
                 took over the evaluation of frames (PEP 523)",
            );
        }
        Owned::none()
    }
}
