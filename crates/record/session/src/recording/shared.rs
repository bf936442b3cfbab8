//! What a recording's threads share. None of it is ever locked for long.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use stackloom_model::LateNames;

#[derive(Default)]
pub struct Shared {
    /// Why the recording ends. Setting it ends it.
    pub ending: OnceLock<&'static str>,
    /// Live readers, who want each event at once.
    pub listeners: AtomicUsize,
    /// Somebody waits for the events up to this time.
    pub awaited: AtomicU64,
    pub wanted_generation: AtomicU32,
    pub buffer_use: Mutex<(u64, u64)>,
    pub late_names: Mutex<Vec<LateNames>>,
    pub providers: Mutex<BTreeMap<String, bool>>,
}

impl Shared {
    pub fn end(&self, reason: &'static str) {
        self.ending.get_or_init(|| reason);
    }
}

/// What a thread that panicked left behind is still worth saving.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
