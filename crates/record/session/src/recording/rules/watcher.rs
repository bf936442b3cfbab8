//! What the watchers of all rules share.

use stackloom_model::{Batch, Nanos, Thread, Trigger};

use super::names::Names;

/// What has not ended this long after passing its limit is taken to hang, and matches then.
const HANG: Nanos = 5_000_000_000;

pub trait Watcher: Send {
    /// Adds what meets its rule to `found`. `names` has the batch's definitions.
    fn watch(&mut self, names: &mut Names, batch: &Batch, found: &mut Vec<Trigger>);
}

pub fn hangs(start: Nanos, limit: Nanos, now: Nanos) -> bool {
    now.saturating_sub(start) > limit.saturating_add(HANG)
}

/// The rule is filled in later.
pub fn trigger(thread: Thread, from: Nanos, to: Nanos) -> Trigger {
    Trigger { pid: thread.pid, tid: thread.tid, from, to, ..Trigger::default() }
}
