//! Who held the GIL, who waited for it, and which code kept them waiting.

use std::cmp::Reverse;

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Event, Nanos, StackId, Tables, ThreadId, Trace, WaitReason};

use crate::names::Names;
use crate::states::{Evidence, Follower, GilOwners, Holding, Interval, Tracked};
use crate::{Location, OrderedMap, Scope, Shares, ThreadName};

/// A longer wait than this is shared out by who held the GIL in its last stretch.
const MEMORY: Nanos = 60_000_000_000;

#[derive(Clone, Debug, Serialize, JsonSchema)]
#[schemars(rename = "Gil")]
pub struct GilUse {
    /// Those that held it or waited for it; the longest wait first.
    pub threads: Vec<ThreadGil>,
    pub holders: Vec<Holder>,
    pub sampled: bool,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct ThreadGil {
    #[serde(flatten)]
    pub thread: ThreadName,
    pub held_ns: Nanos,
    /// Until it ran again, so with the time that it then queued for a CPU.
    pub waited_ns: Nanos,
    pub waits: u64,
    pub max_wait_ns: Nanos,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Holder {
    #[serde(flatten)]
    pub thread: ThreadName,
    #[serde(flatten)]
    pub location: Location,
    /// Added up over all who waited.
    pub blocked_others_ns: Nanos,
}

pub type GilAnalysis = Tracked<GilTotals>;

#[derive(Clone, Debug, Default)]
pub struct GilTotals {
    owners: GilOwners,
    holdings_seen: u64,
    /// By thread id.
    tallies: Vec<Tally>,
    blamed: OrderedMap<(ThreadId, StackId), Nanos>,
    sampled: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Tally {
    held: Nanos,
    waited: Nanos,
    waits: u64,
    longest: Nanos,
}

impl Tally {
    #[inline]
    fn add(&mut self, more: Tally) {
        self.held = self.held.saturating_add(more.held);
        self.waited = self.waited.saturating_add(more.waited);
        self.waits += more.waits;
        self.longest = self.longest.max(more.longest);
    }
}

impl GilTotals {
    #[inline]
    fn add(&mut self, thread: ThreadId, tally: Tally) {
        if thread.index() >= self.tallies.len() {
            self.tallies.resize(thread.index() + 1, Tally::default());
        }
        self.tallies[thread.index()].add(tally);
    }

    #[inline]
    fn hold(&mut self, holding: Holding, scope: &Scope) {
        let held = scope.overlap(holding.thread, holding.start, holding.end);
        self.add(holding.thread, Tally { held, ..Tally::default() });
        self.holdings_seen += 1;
        if self.holdings_seen.is_multiple_of(1 << 17) {
            self.owners.retain(|_, end| end.saturating_add(MEMORY) > holding.end);
        }
    }
}

impl Follower for GilTotals {
    type Output = GilUse;

    #[inline]
    fn event(&mut self, tables: &Tables, event: &Event, scope: &Scope) {
        if let Some(holding) = self.owners.event(tables, event) {
            self.hold(holding, scope);
        }
    }

    #[inline]
    fn interval(&mut self, tables: &Tables, interval: &Interval, scope: &Scope) {
        let Interval::Waiting(wait) = interval else { return };
        self.sampled |= wait.evidence == Evidence::Sampled;
        if let Some(holding) = self.owners.wait(tables, wait) {
            self.hold(holding, scope);
        }
        if wait.reason != WaitReason::Gil {
            return;
        }
        let waited = scope.overlap(wait.thread, wait.start, wait.end);
        if waited > 0 {
            let waits = wait.count();
            self.add(wait.thread, Tally { held: 0, waited, waits, longest: waited / waits });
            let span = (wait.start.max(scope.bounds().0), wait.end.min(scope.bounds().1));
            let mut selected = Shares::new(waited, span.1 - span.0);
            self.owners.blame(tables, wait, span, |held, nanos| {
                let total = self.blamed.entry((held.thread, held.stack)).or_default();
                *total = total.saturating_add(selected.next(nanos));
            });
        }
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> GilUse {
        let mut names = Names::new(&trace.tables, scope.filter().plumbing);
        let mut tallies = OrderedMap::<_, Tally>::default();
        for (id, tally) in (0..).zip(self.tallies).filter(|(_, tally)| *tally != Tally::default()) {
            tallies.entry(names.final_thread(ThreadId(id))).or_default().add(tally);
        }
        let thread_gil = |(thread, tally): (_, Tally)| ThreadGil {
            thread: names.thread(thread),
            held_ns: tally.held,
            waited_ns: tally.waited,
            waits: tally.waits,
            max_wait_ns: tally.longest,
        };
        let mut threads: Vec<_> = tallies.into_iter().map(thread_gil).collect();
        threads.sort_by_key(|thread| Reverse((thread.waited_ns, thread.held_ns)));

        let mut blamed = OrderedMap::<_, Nanos>::default();
        for ((thread, stack), nanos) in self.blamed {
            let total = blamed.entry((names.final_thread(thread), names.path(stack))).or_default();
            *total = total.saturating_add(nanos);
        }
        blamed.sort_by(|_, a, _, b| b.cmp(a));
        let holders = blamed.into_iter().map(|((thread, path), blocked_others_ns)| Holder {
            thread: names.thread(thread),
            location: names.location(path),
            blocked_others_ns,
        });
        GilUse { threads, holders: holders.collect(), sampled: self.sampled }
    }
}
