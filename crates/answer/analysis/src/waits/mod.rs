//! Time off the CPU: by stack, reason and waker; by the line that waits; and the longest waits.

mod idle;
mod places;
#[cfg(test)]
pub(crate) mod tests;
mod totals;

use std::cmp::Reverse;
use std::sync::Arc;

use idle::Habit;
pub(crate) use idle::is_most;
pub(crate) use places::by_place;
pub use places::{WaitPlace, WakerShare};
use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Event, FunctionId, Nanos, StackId, Tables, Trace, WaitReason, Waker};
pub use totals::WaitTotals;
use totals::{Key, MOST_LONG_WAITS, Tally};

use crate::names::Names;
use crate::states::{Call, Evidence, Follower, Interval, Shape, Tracked};
use crate::{Location, OrderedMap, Scope, ThreadName};

const MOST_TARGETS: usize = 3;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Waits {
    /// The longest first, and idle ones last.
    pub waits: Vec<WaitTime>,
    /// The same time across threads and processes, in the same order.
    pub places: Vec<WaitPlace>,
    /// Single waits that are not idle, the longest first.
    pub longest: Vec<LongWait>,
    /// The processes that their CPU limit held back, the most delayed first.
    pub throttled: Vec<Throttled>,
    /// How well they are known.
    pub evidence: Evidence,
    pub sampled: bool,
    /// There were so many stacks that the lightest rows were joined, and lack them.
    pub joined: bool,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct WaitTime {
    #[serde(flatten)]
    pub thread: ThreadName,
    #[serde(flatten)]
    pub location: Location,
    pub reason: WaitReason,
    /// The files or the peers that its stack waited for longest, where they are known.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub targets: Vec<Arc<str>>,
    /// Waits in a row that timed out at one place count as one, with the waker of the last.
    pub count: u64,
    /// Blocked, and then runnable until it got a CPU.
    pub total_ns: Nanos,
    pub blocked_ns: Nanos,
    pub runnable_ns: Nanos,
    pub max_ns: Nanos,
    pub woken_by: Waker,
    pub waker: Option<WakerStack>,
    /// The thread was waiting for new work.
    pub idle: bool,
    /// The length of a wait that the end of the trace or of the process cut off, or 0.
    pub unfinished_ns: Nanos,
    /// That wait is most of the recording.
    pub stuck: bool,
    /// It waited to take a lock, rather than for a condition or a queue.
    pub is_for_lock: bool,
    /// It waited for threads or processes to finish.
    pub is_for_others: bool,
    /// That of the location's place, whose name may be another's too.
    #[serde(skip)]
    function: FunctionId,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct WakerStack {
    #[serde(flatten)]
    pub thread: ThreadName,
    #[serde(flatten)]
    pub location: Location,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct LongWait {
    /// From the trace's start.
    pub time_ns: Nanos,
    pub duration_ns: Nanos,
    #[serde(flatten)]
    pub thread: ThreadName,
    #[serde(flatten)]
    pub location: Location,
    pub reason: WaitReason,
    pub unfinished: bool,
    pub woken_by: Waker,
    pub waker: Option<WakerStack>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Throttled {
    pub pid: u32,
    pub process: Arc<str>,
    /// In thousandths of a CPU; 0 if it is not known.
    pub quota_millicpus: u64,
    /// As its cgroup counts it, and so shared with the cgroup's other processes.
    pub total_ns: Nanos,
    /// The wall time that its most delayed thread lost.
    pub delayed_ns: Nanos,
}

impl LongWait {
    /// The command that explains it.
    pub fn command(&self) -> String {
        crate::text::why_command(self.thread.tid, self.time_ns, self.duration_ns)
    }
}

pub type WaitsAnalysis = Tracked<WaitTotals>;

impl Follower for WaitTotals {
    type Output = Waits;

    #[inline]
    fn event(&mut self, tables: &Tables, event: &Event, _: &Scope) {
        self.note(tables, event);
    }

    #[inline]
    fn interval(&mut self, tables: &Tables, interval: &Interval, scope: &Scope) {
        self.add(tables, interval, scope);
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Waits {
        self.close(&trace.tables, trace.end);
        let mut names = Names::new(&trace.tables, scope.filter().plumbing);
        let recorded = scope.length(trace);
        let idle = self.idle_tallies(&names, recorded);
        let waits = self.rows(&mut names, &idle, recorded);
        let evidence = self.evidence.overall();
        Waits {
            places: by_place(&waits, false),
            waits,
            longest: self.longest(&mut names, trace, &idle),
            throttled: self.throttled(&names, scope),
            evidence,
            joined: self.sums.has_joined,
            sampled: evidence == Evidence::Sampled,
        }
    }
}

impl WaitTotals {
    /// In the order of the tallies.
    fn idle_tallies(&self, names: &Names, recorded: Nanos) -> Vec<bool> {
        let tables = names.tables;
        let mut shapes = FxHashMap::default();
        let mut habits = Vec::<Habit>::new();
        let mut known = FxHashMap::default();
        let mut habit_of_tally = Vec::new();
        for (key, tally) in &self.sums.tallies {
            // Delays are many, at any stack, and never idle.
            if matches!(key.reason, WaitReason::Preempted | WaitReason::Gil) {
                habit_of_tally.push(None);
                continue;
            }
            let shape = *shapes.entry(key.stack).or_insert_with(|| Shape::of(tables, key.stack));
            let call = crate::states::call_of(tables, key.stack);
            let same = (tables[key.thread].tid, call, shape.call, key.reason, key.is_in_job);
            let index = *known.entry(same).or_insert_with(|| {
                habits.push(Habit {
                    thread: key.thread,
                    shape,
                    reason: key.reason,
                    is_in_job: key.is_in_job,
                    time: Default::default(),
                    is_unfinished: false,
                });
                habits.len() - 1
            });
            habits[index].time.add(tally.time);
            habits[index].is_unfinished |= tally.unfinished > 0;
            habit_of_tally.push(Some(index));
        }
        let running = self.threads.iter().map(|(&tid, thread)| (tid, thread.running));
        let idle = idle::judge(tables, &habits, running, recorded);
        habit_of_tally.into_iter().map(|habit| habit.is_some_and(|habit| idle[habit])).collect()
    }

    fn rows(&self, names: &mut Names, idle: &[bool], recorded: Nanos) -> Vec<WaitTime> {
        let mut shown = OrderedMap::<_, (Key, Tally)>::default();
        for ((key, tally), &idle) in self.sums.tallies.iter().zip(idle) {
            let waiter = (names.final_thread(key.thread), names.path(key.stack), key.reason);
            let waker = (key.woken_by, names.final_thread(key.waker), names.path(key.waker_stack));
            shown.entry((waiter, waker, idle)).or_insert((*key, Tally::default())).1.add(*tally);
        }
        let mut waits = Vec::new();
        for (((_, path, _), _, idle), (key, tally)) in shown {
            let own = names.paths.leaf(names.paths.own_code(names.tables, path));
            let is_delay = matches!(key.reason, WaitReason::Preempted | WaitReason::Gil);
            let shape = (!is_delay).then(|| Shape::of(names.tables, key.stack));
            waits.push(WaitTime {
                thread: names.thread(key.thread),
                location: names.location(path),
                reason: key.reason,
                targets: if is_delay {
                    Vec::new()
                } else {
                    self.targets_of(names.tables, key.stack)
                },
                count: tally.count,
                total_ns: tally.time.total,
                blocked_ns: tally.time.total.saturating_sub(tally.runnable),
                runnable_ns: tally.runnable,
                max_ns: tally.longest,
                woken_by: key.woken_by,
                waker: waker(names, &key),
                idle,
                unfinished_ns: tally.unfinished,
                stuck: tally.unfinished > 0 && is_most(tally.unfinished, recorded),
                is_for_lock: shape.is_some_and(|shape| shape.is_for_lock(key.reason)),
                is_for_others: shape.is_some_and(|shape| shape.call == Call::Join),
                function: names.tables[own].function,
            });
        }
        waits.sort_by_key(|wait| (wait.idle, Reverse(wait.total_ns)));
        waits
    }

    fn targets_of(&self, tables: &Tables, stack: StackId) -> Vec<Arc<str>> {
        let mut targets = Vec::from_iter(self.targets.get(&stack).into_iter().flatten());
        targets.sort_by_key(|&(_, total)| Reverse(total));
        targets.iter().take(MOST_TARGETS).map(|&(&name, _)| tables[name].clone()).collect()
    }

    fn longest(&self, names: &mut Names, trace: &Trace, idle: &[bool]) -> Vec<LongWait> {
        let mut singles: Vec<_> = self.sums.long.iter().filter(|wait| !idle[wait.tally]).collect();
        singles.sort_by_key(|wait| (Reverse(wait.time.last - wait.time.first), wait.time.first));
        let long_wait = |single: &&totals::Single| {
            let (key, _) = self.sums.tallies.get_index(single.tally)?;
            let path = names.path(key.stack);
            Some(LongWait {
                time_ns: trace.since_start(single.time.first),
                duration_ns: single.time.last - single.time.first,
                thread: names.thread(key.thread),
                location: names.location(path),
                reason: key.reason,
                unfinished: single.is_unfinished,
                woken_by: key.woken_by,
                waker: waker(names, key),
            })
        };
        singles.iter().take(MOST_LONG_WAITS).filter_map(long_wait).collect()
    }

    fn throttled(&self, names: &Names, scope: &Scope) -> Vec<Throttled> {
        let (from, to) = scope.bounds();
        let mut processes = OrderedMap::<u32, Throttled>::default();
        for thread in self.threads.values().filter(|thread| !thread.queued.is_empty()) {
            let name = names.thread(thread.thread);
            let Some(limit) = self.throttling.of(name.pid) else { continue };
            let mut is_throttled = limit.judge();
            let throttled = thread.queued.iter().filter(|&&(start, end)| is_throttled(start, end));
            let delayed = throttled.map(|&(start, end)| scope.overlap(thread.thread, start, end));
            let delayed_ns = delayed.fold(0, Nanos::saturating_add);
            let process = processes.entry(name.pid).or_insert_with(|| Throttled {
                pid: name.pid,
                process: name.process,
                quota_millicpus: limit.millicpus,
                total_ns: limit.throttled_between(from, to),
                delayed_ns: 0,
            });
            process.delayed_ns = process.delayed_ns.max(delayed_ns);
        }
        let mut processes: Vec<_> = processes.into_values().collect();
        processes.retain(|process| process.delayed_ns > 0);
        processes.sort_by_key(|process| Reverse(process.delayed_ns));
        processes
    }
}

fn waker(names: &mut Names, key: &Key) -> Option<WakerStack> {
    (key.woken_by == Waker::Thread).then(|| {
        let path = names.path(key.waker_stack);
        WakerStack { thread: names.thread(key.waker), location: names.location(path) }
    })
}
