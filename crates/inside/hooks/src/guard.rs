//! Keeps this library's panics from the program.

use stackloom_provider::fault;

/// Runs work of this library's own, and never the program's call. It has a frame to itself, because
/// the program's exceptions pass through its callers with another copy of the unwinder than ours,
/// so those must have nothing to catch or clean up.
#[inline(never)]
pub fn guarded<T>(work: impl FnOnce() -> T) -> Option<T> {
    fault::silence_panics();
    fault::contain(work)
}
