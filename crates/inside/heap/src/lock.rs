//! A lock that gives up, and that a forked child can take over.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

const SPINS: u32 = 200;
const PAUSE: Duration = Duration::from_micros(50);
/// About two seconds. The holder may have been suspended by a garbage collector that now waits
/// here, or have jumped out of a signal handler.
const MOST_PAUSES: u32 = 20_000;

pub struct Lock<T> {
    is_held: AtomicBool,
    is_abandoned: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: only the thread that has set `is_held` reaches the value.
unsafe impl<T> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        let value = UnsafeCell::new(value);
        Self { is_held: AtomicBool::new(false), is_abandoned: AtomicBool::new(false), value }
    }

    /// `None` if the holder does not let go. After that, or a panic in `work`, nobody waits again.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        struct Abandon<'a>(&'a AtomicBool);
        impl Drop for Abandon<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }

        let unless_done = Abandon(&self.is_abandoned);
        let mut tries = 0;
        while self.is_held.load(Relaxed) || self.is_held.swap(true, Acquire) {
            tries += 1;
            if tries > SPINS + MOST_PAUSES || self.is_abandoned.load(Relaxed) {
                return None;
            }
            if tries < SPINS { std::hint::spin_loop() } else { std::thread::sleep(PAUSE) }
        }
        // SAFETY: this thread has set `is_held`.
        let result = work(unsafe { &mut *self.value.get() });
        self.is_held.store(false, Release);
        std::mem::forget(unless_done);
        Some(result)
    }

    /// Leaks the old value, which a thread that the fork left behind may have been changing.
    ///
    /// # Safety
    /// No thread that exists is inside [`Self::with`].
    pub unsafe fn start_afresh(&self, value: T) {
        // SAFETY: by the contract.
        unsafe { self.value.get().write(value) };
        self.is_abandoned.store(false, Relaxed);
        self.is_held.store(false, Release);
    }
}
