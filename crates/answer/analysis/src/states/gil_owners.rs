//! Who held each process's GIL, and when: sampled while the holder runs, timed while it waits.

use stackloom_model::{Event, Gil, Kind, Nanos, StackId, State, Tables, ThreadId, WaitReason};

use super::{Evidence, Wait};
use crate::LongList;
use crate::by_thread::ByThread;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Holding {
    pub start: Nanos,
    pub end: Nanos,
    pub thread: ThreadId,
    pub stack: StackId,
    /// Why the holder was off the CPU, if it was.
    pub waiting: Option<WaitReason>,
}

#[derive(Clone, Debug, Default)]
struct History {
    /// In order, and without overlap.
    holdings: LongList<Holding>,
    /// A holder that is off the CPU now.
    open: Option<Holding>,
}

/// Give it a tracker's waits, and each event after the waits that it ended.
#[derive(Clone, Debug, Default)]
pub struct GilOwners(ByThread<History>);

impl GilOwners {
    /// Returns the holding that the event shows, if any.
    #[inline]
    pub fn event(&mut self, tables: &Tables, event: &Event) -> Option<Holding> {
        let waiting = match event.kind {
            Kind::WaitSample { state, reason, .. }
            | Kind::Switch { state, reason, .. }
            | Kind::Waiting { state, reason, .. } => {
                Some(if state == State::Runnable { WaitReason::Preempted } else { reason })
            }
            _ => None,
        };
        let held = Holding {
            start: event.time,
            end: event.time,
            thread: event.thread,
            stack: event.stack,
            waiting,
        };
        match event.kind {
            Kind::Sample { duration, gil: Gil::Held, .. }
            | Kind::WaitSample { duration, gil: Gil::Held, .. } => {
                let held = Holding { start: event.time.saturating_sub(duration), ..held };
                self.of(tables, event.thread).push(held);
                return Some(held);
            }
            Kind::Switch { from, gil: Gil::Held, .. } if from == event.thread => {
                self.of(tables, from).open = Some(Holding { end: Nanos::MAX, ..held });
            }
            Kind::Waiting { gil: Gil::Held, .. } => {
                let open = &mut self.of(tables, event.thread).open;
                let start = open.filter(|open| open.thread == held.thread).unwrap_or(held).start;
                *open = Some(Holding { start, end: Nanos::MAX, ..held });
            }
            _ => {}
        }
        None
    }

    /// Returns the holding that the wait is, if it is one.
    #[inline]
    pub fn wait(&mut self, tables: &Tables, wait: &Wait) -> Option<Holding> {
        if wait.gil != Gil::Held || wait.evidence == Evidence::Sampled {
            return None;
        }
        let Wait { start, end, thread, stack, .. } = *wait;
        let history = self.of(tables, thread);
        history.open = None;
        let held = (wait.reason != WaitReason::Gil).then_some(Holding {
            start,
            end,
            thread,
            stack,
            waiting: Some(wait.reason),
        })?;
        history.push(held);
        Some(held)
    }

    #[inline]
    fn of(&mut self, tables: &Tables, thread: ThreadId) -> &mut History {
        self.0.of(thread, tables[thread].pid)
    }

    /// The holdings in a process that overlap `start..end`, cut to it.
    pub fn between(&self, pid: u32, start: Nanos, end: Nanos) -> impl Iterator<Item = Holding> {
        self.0.get(&pid).into_iter().flat_map(move |history| {
            let first = history.holdings.partition_point(|held| held.end <= start);
            let closed = history.holdings[first..].iter().take_while(move |held| held.start < end);
            let cut = move |held: &Holding| Holding {
                start: held.start.max(start),
                end: held.end.min(end),
                ..*held
            };
            closed.chain(&history.open).map(cut).filter(|held| held.start < held.end)
        })
    }

    /// Shares `start..end`, a part of a wait for the GIL, out among those who held it.
    pub fn blame(
        &self,
        tables: &Tables,
        wait: &Wait,
        (start, end): (Nanos, Nanos),
        mut charge: impl FnMut(&Holding, Nanos),
    ) {
        let waiter = tables[wait.thread];
        let others = || {
            self.between(waiter.pid, start, end)
                .filter(|held| tables[held.thread].tid != waiter.tid)
        };
        let seen: Nanos = others().map(|held| held.end - held.start).sum();
        let mut shares = crate::Shares::new(end - start, seen);
        for held in others() {
            charge(&held, shares.next(held.end - held.start));
        }
        // A wait shorter than the sampling period can miss all samples. Its waker let the GIL go.
        if seen == 0 && !wait.waker.is_none() {
            let (thread, stack) = (wait.waker, wait.waker_stack);
            charge(&Holding { start, end, thread, stack, waiting: None }, end - start);
        }
    }

    pub fn retain(&mut self, keep: impl Fn(Nanos, Nanos) -> bool) {
        self.0.retain(|history| {
            history.holdings.retain(|held| keep(held.start, held.end));
            history.open.is_some() || !history.holdings.is_empty()
        });
    }
}

impl History {
    #[inline]
    fn push(&mut self, mut held: Holding) {
        if let Some(last) = self.holdings.last_mut() {
            let what = |held: &Holding| (held.thread, held.stack, held.waiting);
            if held.start <= last.end && what(last) == what(&held) {
                last.end = last.end.max(held.end);
                return;
            }
            held.start = held.start.max(last.end);
        }
        if held.start < held.end {
            self.holdings.push(held);
        }
    }
}
