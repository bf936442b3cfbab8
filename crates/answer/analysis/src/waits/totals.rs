//! Adds up waits as they end, by ids alone.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use stackloom_model::{
    Event, Kind, Nanos, Phase, StackId, StringId, Tables, ThreadId, WaitReason, Waker,
};

use super::idle::TimeSpent;
use crate::by_thread::ByThread;
use crate::states::{
    Evidence, EvidenceTimes, Interval, Polling, SHORTEST_THROTTLING, Throttling, Wait,
};
use crate::{OrderedMap, Scope};

/// How many single waits are listed, and how long one must be.
pub(super) const MOST_LONG_WAITS: usize = 10;
const LONG_WAIT: Nanos = 5_000_000;
const MOST_TALLIES: usize = 1 << 16;
/// A sampler sees the last of a thread this near to the end of its process or of the trace.
const NEAR_PROCESS_END: Nanos = 3_000_000;
const NEAR_TRACE_END: Nanos = 50_000_000;

#[derive(Clone, Debug, Default)]
pub struct WaitTotals {
    pub(super) sums: Sums,
    /// By tid.
    pub(super) threads: ByThread<ThreadWaits>,
    pub(super) evidence: EvidenceTimes,
    pub(super) throttling: Throttling,
    /// By stack: the time spent on each file or peer.
    pub(super) targets: FxHashMap<StackId, OrderedMap<StringId, Nanos>>,
    /// By pid: when it ended, and whether a signal did that.
    process_ends: FxHashMap<u32, (Nanos, bool)>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Sums {
    pub tallies: OrderedMap<Key, Tally>,
    /// Which waits are idle is known only at the end, so the longest of each tally are kept.
    pub long: Vec<Single>,
    long_kept: usize,
    most_tallies: usize,
    least_total: Nanos,
    without_tally: Nanos,
    pub has_joined: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub thread: ThreadId,
    pub stack: StackId,
    pub reason: WaitReason,
    pub is_in_job: bool,
    pub woken_by: Waker,
    pub waker: ThreadId,
    pub waker_stack: StackId,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub count: u64,
    pub time: TimeSpent,
    pub runnable: Nanos,
    pub longest: Nanos,
    pub unfinished: Nanos,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Single {
    /// Its place in the tallies.
    pub tally: usize,
    pub time: TimeSpent,
    pub is_unfinished: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct ThreadWaits {
    pub thread: ThreadId,
    pub running: TimeSpent,
    /// Its long waits for a CPU, if its process has a limit.
    pub queued: Vec<(Nanos, Nanos)>,
    polling: Polling,
    /// The last file or peer that a wait was said to be for, and when.
    target: Option<(Nanos, StringId)>,
    latest: Option<Latest>,
    /// The places of the tallies of its last delay and its last other wait.
    hints: [usize; 2],
    range: Option<OutermostRange>,
    has_ended: bool,
}

/// A thread's latest wait, which may yet go on.
#[derive(Clone, Copy, Debug)]
struct Latest {
    key: Key,
    tally: Tally,
    end: Nanos,
    /// Nothing that the trace holds ended it.
    is_cut_off: bool,
    is_sampled: bool,
}

#[derive(Clone, Copy, Debug)]
struct OutermostRange {
    number: u64,
    start: Nanos,
    end: Nanos,
}

impl Key {
    fn coarser(self) -> Self {
        if !self.waker_stack.is_none() {
            return Self { waker_stack: StackId::NONE, ..self };
        }
        Self { stack: StackId::NONE, woken_by: Waker::Unknown, waker: ThreadId::NONE, ..self }
    }
}

impl Tally {
    #[inline]
    pub fn add(&mut self, more: Tally) {
        self.count += more.count;
        self.time.add(more.time);
        self.runnable = self.runnable.saturating_add(more.runnable);
        self.longest = self.longest.max(more.longest);
        self.unfinished = self.unfinished.max(more.unfinished);
    }
}

impl Sums {
    /// `tally` is of one wait, or of some that were summed. `hint` is the place of a tally that it is
    /// likely to belong to, and becomes that of its own.
    #[inline(always)]
    fn count(&mut self, key: &Key, tally: &Tally, hint: &mut usize) {
        if tally.time.total == 0 {
            return;
        }
        if self.tallies.get_index(*hint).is_none_or(|(last, _)| last != key) {
            *hint = self.place_of(*key, tally.time.total);
        }
        let index = *hint;
        let longest =
            if tally.count == 1 { tally.time.total } else { tally.time.total / tally.count };
        let sum = &mut self.tallies[index];
        sum.add(*tally);
        sum.longest = sum.longest.max(longest);
        if longest >= LONG_WAIT && key.reason != WaitReason::Preempted {
            let is_unfinished = tally.unfinished > 0;
            self.long.push(Single { tally: index, time: tally.time, is_unfinished });
            if self.long.len() > 2 * self.long_kept + 4096 {
                self.keep_longest();
            }
        }
    }

    fn place_of(&mut self, mut key: Key, time: Nanos) -> usize {
        // Once tallies have been joined, a new one is begun only after each `least_total` of time
        // that has none. A heavy one so comes soon, and the light ones do not crowd in again.
        while self.has_joined && key != key.coarser() {
            if let Some(index) = self.tallies.get_index_of(&key) {
                return index;
            }
            self.without_tally = self.without_tally.saturating_add(time);
            if self.without_tally >= self.least_total || time >= LONG_WAIT {
                self.without_tally = 0;
                break;
            }
            key = key.coarser();
        }
        if self.tallies.len() >= self.most_tallies.max(MOST_TALLIES) {
            self.join_lightest();
        }
        let entry = self.tallies.entry(key);
        let index = entry.index();
        entry.or_default();
        index
    }

    /// Pairs of stacks can be nearly as many as the waits. All but the heaviest tallies, and those
    /// with the longest waits, lose their waker's stack; if they have none, their own and the waker.
    #[cold]
    fn join_lightest(&mut self) {
        let least_of = |most: usize, size: fn(&Tally) -> Nanos| {
            let mut sizes: Vec<_> = self.tallies.values().map(size).collect();
            *sizes.select_nth_unstable_by_key(most, |&size| Reverse(size)).1
        };
        let least_total = least_of(MOST_TALLIES / 4, |tally| tally.time.total);
        let least_longest = least_of(MOST_TALLIES / 16, |tally| tally.longest);
        let mut places = Vec::with_capacity(self.tallies.len());
        let mut joined = OrderedMap::<Key, Tally>::default();
        for (key, tally) in self.tallies.drain(..) {
            let is_kept = tally.time.total > least_total || tally.longest > least_longest;
            let entry = joined.entry(if is_kept { key } else { key.coarser() });
            places.push(is_kept.then_some(entry.index()));
            entry.or_default().add(tally);
        }
        self.long
            .retain_mut(|single| places[single.tally].map(|place| single.tally = place).is_some());
        self.has_joined = true;
        self.least_total = least_total;
        // With more threads than that there is nothing left to join.
        self.most_tallies = joined.len() + MOST_TALLIES / 4;
        self.tallies = joined;
    }

    #[cold]
    fn keep_longest(&mut self) {
        self.long.sort_by_key(|single| (single.tally, Reverse(single.time.total)));
        let of_each = self.long.chunk_by(|a, b| a.tally == b.tally);
        self.long = of_each.flat_map(|waits| waits.iter().take(MOST_LONG_WAITS)).copied().collect();
        self.long_kept = self.long.len();
    }
}

#[inline]
fn selected(scope: &Scope, thread: ThreadId, start: Nanos, end: Nanos) -> TimeSpent {
    let (from, to) = scope.bounds();
    match scope.overlap(thread, start, end) {
        0 => TimeSpent::default(),
        total => TimeSpent { total, first: start.max(from), last: end.min(to) },
    }
}

impl WaitTotals {
    #[inline]
    pub(super) fn note(&mut self, tables: &Tables, event: &Event) {
        let row = || tables[event.thread];
        match event.kind {
            // While a task's range is open, its thread still waits for work between steps. A request
            // can be a task's without saying so yet.
            Kind::Mark { phase: Phase::Begin, range: number, task, .. }
                if task.is_none() && !event.kind.is_request() =>
            {
                let range = &mut self.threads.of(event.thread, row().tid).range;
                if range.is_none_or(|outer| outer.end != Nanos::MAX) {
                    *range = Some(OutermostRange { number, start: event.time, end: Nanos::MAX });
                }
            }
            Kind::Mark { phase: Phase::End, range: number, .. } => {
                let range = &mut self.threads.of(event.thread, row().tid).range;
                if let Some(range) = range.as_mut().filter(|range| range.number == number) {
                    range.end = event.time;
                }
            }
            Kind::WaitTarget { name } => {
                self.threads.of(event.thread, row().tid).target = Some((event.time, name));
            }
            Kind::ThreadEnd => self.threads.of(event.thread, row().tid).has_ended = true,
            Kind::ProcessEnd { signal, .. } => {
                self.process_ends.insert(row().pid, (event.time, signal != 0));
            }
            Kind::Counter { .. } => self.throttling.event(tables, event),
            _ => {}
        }
    }

    #[inline]
    pub(super) fn add(&mut self, tables: &Tables, interval: &Interval, scope: &Scope) {
        let id = interval.thread();
        let thread = self.threads.of(id, tables[id].tid);
        thread.thread = id;
        let wait = match interval {
            Interval::Running(run) => {
                return thread.running.add(selected(scope, id, run.start, run.end));
            }
            Interval::Waiting(wait) => wait,
        };
        let time = selected(scope, id, wait.start, wait.end);
        let runnable = scope.overlap(id, wait.ready, wait.end);
        self.evidence.add(wait.evidence, time.total);
        if runnable >= SHORTEST_THROTTLING && self.throttling.of(tables[id].pid).is_some() {
            thread.queued.push((wait.ready, wait.end));
        }
        if let Some((told, name)) = thread.target.take_if(|(told, _)| *told <= wait.end)
            && told >= wait.start
        {
            let total = self.targets.entry(wait.stack).or_default().entry(name).or_default();
            *total = total.saturating_add(time.total);
        }
        let key = thread.key(wait);
        let mut tally = Tally { count: wait.count(), time, runnable, ..Tally::default() };
        let is_retry = thread.polling.is_retry(tables, wait);
        if wait.is_delay() {
            return self.sums.count(&key, &tally, &mut thread.hints[0]);
        }
        match &thread.latest {
            Some(earlier) if is_retry => tally.add(Tally { count: 0, ..earlier.tally }),
            Some(earlier) => self.sums.count(&earlier.key, &earlier.tally, &mut thread.hints[1]),
            None => {}
        }
        let is_sampled = wait.evidence == Evidence::Sampled;
        let is_unwoken = wait.woken_by == Waker::Unknown && wait.ready == wait.end;
        let is_cut_off = wait.ended_by_exit || is_unwoken && !wait.is_summed();
        thread.latest = Some(Latest { key, tally, end: wait.end, is_cut_off, is_sampled });
    }

    /// Counts each thread's last wait. The trace ends at `end`.
    pub(super) fn close(&mut self, tables: &Tables, end: Nanos) {
        for thread in self.threads.values() {
            let Some(Latest { key, mut tally, .. }) = thread.latest else { continue };
            if self.never_woke(tables, thread, end) {
                tally.unfinished = tally.time.total;
            }
            self.sums.count(&key, &tally, &mut 0);
        }
    }

    fn never_woke(&self, tables: &Tables, thread: &ThreadWaits, trace_end: Nanos) -> bool {
        let Some(last) = thread.latest else { return false };
        let row = tables[thread.thread];
        let lasts_until = |time: Nanos, slack| last.end.saturating_add(slack) >= time;
        match self.process_ends.get(&row.pid) {
            Some(&(killed_at, true)) => lasts_until(killed_at, NEAR_TRACE_END),
            _ if !last.is_cut_off => false,
            _ if !thread.has_ended => {
                lasts_until(trace_end, NEAR_TRACE_END) && lasts_until(thread.running.last, 0)
            }
            // Samples do not show who ended it, but only an exit does so after the main thread's end.
            _ if last.is_sampled => {
                let main = self.threads.get(&row.pid).filter(|_| row.tid != row.pid);
                main.is_some_and(|main| {
                    let waited_until = main.latest.map_or(0, |wait| wait.end);
                    last.end > waited_until && lasts_until(main.running.last, NEAR_PROCESS_END)
                })
            }
            _ => true,
        }
    }
}

impl ThreadWaits {
    #[inline]
    fn key(&self, wait: &Wait) -> Key {
        let middle = wait.start + wait.duration() / 2;
        let is_in_range =
            self.range.is_some_and(|range| (range.start..range.end).contains(&middle));
        let (woken_by, waker, waker_stack) = match wait.reason {
            WaitReason::Preempted => Default::default(),
            _ => (wait.woken_by, wait.waker, wait.waker_stack),
        };
        Key {
            thread: wait.thread,
            stack: wait.stack,
            reason: wait.reason,
            is_in_job: is_in_range || !wait.task.is_none(),
            woken_by,
            waker,
            waker_stack,
        }
    }
}
