//! Which calls are traced, and for whom.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use stackloom_provider::Events;
use stackloom_provider::send::{Function, Listeners, PROGRAM_TRACES_CALLS};

use super::filters::Filters;
use crate::object::without_exception;
use crate::stack::{is_hidden, send_stack};

#[derive(Default)]
pub struct Settings {
    pub c_calls: bool,
    pub filters: Filters,
}

/// The first that has settings decides.
#[derive(Clone, Copy)]
pub enum Asker {
    /// A tracer of the program's own, whose calls go to every session.
    Program,
    /// `--instrument`, whose calls go to the sessions that have it.
    Session,
}

/// By asker. Never locked while Python code can run.
static SETTINGS: Mutex<[Option<Arc<Settings>>; 2]> = Mutex::new([None, None]);

// What the hot path needs of the settings.
pub static SESSION_TRACES: AtomicBool = AtomicBool::new(false);
pub static C_CALLS: AtomicBool = AtomicBool::new(false);
/// Even. It changes with the settings, which voids all that was decided by them.
static EPOCH: AtomicU32 = AtomicU32::new(2);

fn locked() -> MutexGuard<'static, [Option<Arc<Settings>>; 2]> {
    SETTINGS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn in_force() -> Option<Arc<Settings>> {
    locked().iter().flatten().next().cloned()
}

/// Returns whether anybody still asks for calls.
pub fn change(asker: Asker, settings: Option<Settings>) -> bool {
    let mut all = locked();
    all[asker as usize] = settings.map(Arc::new);
    let in_force = all.iter().flatten().next();
    PROGRAM_TRACES_CALLS.store(all[Asker::Program as usize].is_some(), Relaxed);
    SESSION_TRACES.store(all[Asker::Session as usize].is_some(), Relaxed);
    C_CALLS.store(in_force.is_some_and(|settings| settings.c_calls), Relaxed);
    EPOCH.fetch_add(2, Relaxed);
    in_force.inspect(|settings| settings.filters.announce(listeners())).is_some()
}

#[inline]
pub fn listeners() -> Listeners {
    let wanting = Listeners::of(Events::CALLS);
    match PROGRAM_TRACES_CALLS.load(Relaxed) {
        true => wanting,
        false => wanting.and(Listeners::of(Events::INSTRUMENT)),
    }
}

/// A function, and whether the settings admit it.
pub struct Callee {
    pub function: Function,
    /// The epoch, plus 1 if it is admitted.
    decision: AtomicU32,
}

impl Callee {
    pub fn new(function: Function) -> Self {
        Self { function, decision: AtomicU32::new(0) }
    }

    /// Sends a call of the function, if it is admitted. Returns who has heard of it.
    #[inline(always)]
    pub fn enter(&self, listeners: Listeners) -> Listeners {
        let is_admitted = match self.decision.load(Relaxed) ^ EPOCH.load(Relaxed) {
            1 => true,
            0 => false,
            _ => self.decide(listeners),
        };
        if !is_admitted {
            return Listeners::NONE;
        }
        send_stack(listeners, Events::PUSH);
        listeners.call(&self.function);
        listeners
    }

    #[cold]
    fn decide(&self, listeners: Listeners) -> bool {
        let epoch = EPOCH.load(Relaxed);
        let admits = |settings: Arc<Settings>| {
            without_exception(|| settings.filters.admit(&self.function, listeners))
        };
        let is_admitted = !is_hidden(self.function.file()) && in_force().is_some_and(admits);
        self.decision.store(epoch | u32::from(is_admitted), Relaxed);
        is_admitted
    }
}

/// Ends a call that `listeners` have heard of.
#[inline(always)]
pub fn leave(listeners: Listeners) {
    let listeners = listeners.and(Listeners::of(Events::CALLS));
    send_stack(listeners, Events::POP);
    listeners.leave();
}
