//! Reaps held threads that die while the tracer is busy attaching to another.
//!
//! An exec kills its process's other threads, and waits until they are reaped, which for a held one
//! is the tracer's job. An attach waits for that exec, and no signal ends its wait. So only a second
//! thread can keep the two from waiting for each other for ever.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::ptrace::reap;

/// The longest that an exec is held up.
const ROUND: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Reaper {
    watched: Mutex<Vec<u32>>,
}

impl Reaper {
    /// Its thread ends once the result is dropped. `own_child` is as for [`reap`].
    pub fn start(own_child: Option<u32>) -> io::Result<Arc<Self>> {
        let reaper = Arc::<Self>::default();
        let weak = Arc::downgrade(&reaper);
        std::thread::Builder::new().name("reaper".into()).spawn(move || {
            while let Some(reaper) = weak.upgrade() {
                reaper.watched().retain(|&tid| !reap(tid, own_child, libc::__WALL));
                std::thread::sleep(ROUND);
            }
        })?;
        Ok(reaper)
    }

    pub fn during<T>(&self, held: impl Iterator<Item = u32>, attach: impl FnOnce() -> T) -> T {
        self.watched().extend(held);
        let outcome = attach();
        self.watched().clear();
        outcome
    }

    fn watched(&self) -> MutexGuard<'_, Vec<u32>> {
        self.watched.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
