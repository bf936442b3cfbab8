//! Decides whether a thread is in a garbage collection, and below which Python frame that began.
//!
//! The interpreter says that a collection is under way, but not in which thread, and finalizers
//! can run more Python code or let other threads run. So the native frames settle it. A stripped
//! build has no names for them, but its collector's functions are those that are seen during
//! collections and hardly ever else.

use std::ops::Range;

use stackloom_cpython::GcState;

/// A function is the collector's once it has been seen in this many collections' samples...
const CONVINCING_SAMPLES: u32 = 3;
/// ...and this many times as often as outside of them.
const CONVINCING_RATIO: u32 = 8;

/// What is known of one native function's part in garbage collection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GcEvidence {
    /// Outside the interpreter.
    Unrelated,
    /// By its name, the collector.
    Collector,
    /// By its name, where a thread waits for the world to go on.
    Suspension,
    Counted {
        inside: u32,
        outside: u32,
    },
}

impl GcEvidence {
    /// `None` stands for a function that is not the interpreter's.
    pub fn of_name(name: Option<&str>) -> Self {
        match name {
            None => Self::Unrelated,
            Some("gc_collect_main" | "_PyGC_Collect" | "gc_collect_with_callback") => {
                Self::Collector
            }
            Some(
                "_PyThreadState_Attach"
                | "_PyThreadState_Suspend"
                | "tstate_wait_attach"
                | "_Py_HandlePending"
                | "PyEval_AcquireThread"
                | "PyEval_RestoreThread",
            ) => Self::Suspension,
            Some(_) => Self::Counted { inside: 0, outside: 0 },
        }
    }

    #[inline]
    pub fn count(&mut self, is_inside: bool) {
        if let Self::Counted { inside, outside } = self {
            let count = if is_inside { inside } else { outside };
            *count = count.saturating_add(1);
        }
    }

    fn is_collector(self, least_samples: u32) -> bool {
        match self {
            Self::Counted { inside, outside } => {
                inside >= least_samples && inside / CONVINCING_RATIO >= outside
            }
            other => other == Self::Collector,
        }
    }
}

/// The native frames that a collection runs in, or that wait for one.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Collection {
    pub native: Range<usize>,
    /// The index of the Python frame that they lie below.
    pub python: usize,
}

/// `inner` is as [`crate::join::join`] gives it. Everything is leaf first.
pub(crate) fn find_collection(
    state: GcState,
    evidence: impl Fn(usize) -> GcEvidence,
    inner: &[usize],
) -> Option<Collection> {
    let below = |python: usize| Collection {
        native: inner.partition_point(|&it| it < python)..inner.partition_point(|&it| it <= python),
        python,
    };
    let leaves = below(0);
    let python = match state {
        GcState::Idle => return None,
        GcState::WorldStopped => leaves
            .native
            .clone()
            .find(|&index| evidence(index) == GcEvidence::Suspension)
            .map(|_| 0),
        GcState::Collecting if inner.is_empty() => Some(0),
        GcState::Active | GcState::Collecting => {
            let known = (0..inner.len()).find(|&at| evidence(at).is_collector(CONVINCING_SAMPLES));
            let is_plausible = || leaves.native.clone().any(|at| evidence(at).is_collector(0));
            let guessed = || (state == GcState::Collecting && is_plausible()).then_some(0);
            known.map(|index| inner[index]).or_else(guessed)
        }
    };
    python.map(below)
}

#[cfg(test)]
mod tests {
    use super::GcEvidence::*;
    use super::*;

    const NEW: GcEvidence = Counted { inside: 0, outside: 0 };
    const COMMON: GcEvidence = Counted { inside: 2, outside: 50 };
    const LEARNED: GcEvidence = Counted { inside: 50, outside: 1 };

    fn found(state: GcState, evidence: &[GcEvidence], inner: &[usize]) -> Option<usize> {
        find_collection(state, |index| evidence[index], inner).map(|it| it.python)
    }

    #[test]
    fn a_collection_lies_above_the_finalizers_that_it_calls() {
        for state in [GcState::Active, GcState::Collecting] {
            assert_eq!(found(state, &[NEW, COMMON, LEARNED, COMMON], &[0, 2, 2, 3]), Some(2));
        }
    }

    #[test]
    fn another_thread_that_runs_meanwhile_is_not_collecting() {
        assert_eq!(found(GcState::Collecting, &[COMMON, COMMON], &[0, 1]), None);
        assert_eq!(found(GcState::Active, &[NEW, COMMON], &[0, 1]), None);
        assert_eq!(found(GcState::Collecting, &[NEW, COMMON], &[0, 1]), Some(0));
    }

    #[test]
    fn a_sleeping_thread_does_not_wait_for_a_stopped_world() {
        assert_eq!(found(GcState::WorldStopped, &[Unrelated, COMMON], &[0, 1]), None);
        assert_eq!(found(GcState::WorldStopped, &[Unrelated, Suspension], &[0, 0]), Some(0));
    }
}
