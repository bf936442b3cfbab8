//! Time off the CPU, by stack, reason and waker.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;
use stackloom_model::{FunctionKind, Nanos, StackId, Tables, ThreadId, Trace, WaitReason, Waker};

use crate::names::{Names, is_primitive};
use crate::states::{Evidence, EvidenceTimes, Follower, Interval, Tracked};
use crate::{Location, OrderedMap, PathId, Scope, ThreadName};

#[derive(Clone, Debug, Serialize)]
pub struct Waits {
    /// The longest first, and idle ones last.
    pub waits: Vec<WaitTime>,
    /// How well they are known.
    pub evidence: Evidence,
    pub sampled: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct WaitTime {
    #[serde(flatten)]
    pub thread: ThreadName,
    #[serde(flatten)]
    pub location: Location,
    pub reason: WaitReason,
    pub count: u64,
    /// Blocked, and then runnable until it got a CPU.
    pub total_ns: Nanos,
    pub blocked_ns: Nanos,
    pub runnable_ns: Nanos,
    pub max_ns: Nanos,
    pub woken_by: Waker,
    pub waker: Option<WakerStack>,
    /// A pool's thread, waiting for work.
    pub idle: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct WakerStack {
    #[serde(flatten)]
    pub thread: ThreadName,
    #[serde(flatten)]
    pub location: Location,
}

pub type WaitsAnalysis = Tracked<WaitTotals>;

#[derive(Clone, Debug, Default)]
pub struct WaitTotals {
    tallies: OrderedMap<Key<StackId>, Tally>,
    evidence: EvidenceTimes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key<S> {
    thread: ThreadId,
    stack: S,
    reason: WaitReason,
    woken_by: Waker,
    waker: ThreadId,
    waker_stack: S,
}

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    count: u64,
    blocked: Nanos,
    runnable: Nanos,
    longest: Nanos,
}

impl Tally {
    fn add(&mut self, more: Tally) {
        self.count += more.count;
        self.blocked = self.blocked.saturating_add(more.blocked);
        self.runnable = self.runnable.saturating_add(more.runnable);
        self.longest = self.longest.max(more.longest);
    }
}

impl Follower for WaitTotals {
    type Output = Waits;

    #[inline]
    fn interval(&mut self, _: &Tables, interval: &Interval, scope: &Scope) {
        let Interval::Waiting(wait) = interval else { return };
        let blocked = scope.overlap(wait.thread, wait.start, wait.ready);
        let runnable = scope.overlap(wait.thread, wait.ready, wait.end);
        if blocked + runnable == 0 {
            return;
        }
        let (woken_by, waker, waker_stack) = match wait.reason {
            WaitReason::Preempted => Default::default(),
            _ => (wait.woken_by, wait.waker, wait.waker_stack),
        };
        let (thread, stack, reason) = (wait.thread, wait.stack, wait.reason);
        let key = Key { thread, stack, reason, woken_by, waker, waker_stack };
        let tally = Tally { count: 1, blocked, runnable, longest: blocked + runnable };
        self.tallies.entry(key).or_default().add(tally);
        self.evidence.add(wait.evidence, blocked + runnable);
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Waits {
        let mut names = Names::new(&trace.tables, scope.filter().plumbing);
        let mut shown = OrderedMap::<Key<PathId>, Tally>::default();
        for (key, tally) in self.tallies {
            let key = Key {
                thread: names.final_thread(key.thread),
                stack: names.path(key.stack),
                reason: key.reason,
                woken_by: key.woken_by,
                waker: names.final_thread(key.waker),
                waker_stack: names.path(key.waker_stack),
            };
            shown.entry(key).or_default().add(tally);
        }

        // Threads that sat out the whole trace at one stack: alone and never woken, or together.
        let (from, to) = scope.bounds();
        let length = to.min(trace.end).saturating_sub(from.max(trace.header.start));
        let is_parked = |key: &Key<PathId>, tally: &Tally| {
            let thread = trace.tables[key.thread];
            thread.tid != thread.pid && tally.longest >= length - length / 5
        };
        let mut parked = FxHashMap::<PathId, u32>::default();
        for (key, _) in shown.iter().filter(|(key, tally)| is_parked(key, tally)) {
            *parked.entry(key.stack).or_default() += 1;
        }

        let wait_time = |(key, tally): (Key<PathId>, Tally)| WaitTime {
            idle: !matches!(key.reason, WaitReason::Preempted | WaitReason::Gil)
                && (waits_for_work(&names, key.thread, key.stack)
                    || is_parked(&key, &tally)
                        && (parked[&key.stack] > 1 || key.woken_by == Waker::Unknown)),
            thread: names.thread(key.thread),
            location: names.location(key.stack),
            reason: key.reason,
            count: tally.count,
            total_ns: tally.blocked.saturating_add(tally.runnable),
            blocked_ns: tally.blocked,
            runnable_ns: tally.runnable,
            max_ns: tally.longest,
            woken_by: key.woken_by,
            waker: (key.woken_by == Waker::Thread).then(|| WakerStack {
                thread: names.thread(key.waker),
                location: names.location(key.waker_stack),
            }),
        };
        let mut waits: Vec<_> = shown.into_iter().map(wait_time).collect();
        waits.sort_by_key(|wait| (wait.idle, Reverse(wait.total_ns)));
        let evidence = self.evidence.overall();
        Waits { waits, evidence, sampled: evidence == Evidence::Sampled }
    }
}

/// Whether a stack is that of a well-known pool's thread between two jobs.
fn waits_for_work(names: &Names, thread: ThreadId, path: PathId) -> bool {
    /// A file, and functions in it that hand out jobs or collect their results.
    const PYTHON_LOOPS: &[(&str, &[&str])] = &[
        ("futures/thread.py", &["_worker"]),
        ("futures/process.py", &["_process_worker", "wait_result_broken_or_wakeup"]),
        (
            "multiprocessing/pool.py",
            &["worker", "_handle_workers", "_handle_tasks", "_handle_results"],
        ),
        ("multiprocessing/queues.py", &["_feed"]),
        ("multiprocessing/resource_tracker.py", &["main"]),
        ("multiprocessing/forkserver.py", &["main"]),
    ];

    const NATIVE_LOOPS: &[&str] = &[
        "blas_thread_server",
        "gomp_barrier_wait_end",
        "__kmp_fork_barrier",
        "background_thread_entry",
        "NtWaitForWorkViaWorkerFactory",
        "rayon_core::sleep::Sleep::sleep",
    ];
    let tables = names.tables;
    let is_helper = tables[thread].tid != tables[thread].pid;
    for function in names.paths.frames(path).map(|frame| tables.function_of(frame)) {
        let name = &*tables[function.name];
        if function.kind != FunctionKind::Python {
            if is_helper && NATIVE_LOOPS.contains(&name) {
                return true;
            }
            continue;
        }
        // Before Python 3.11 a method's name lacks its class.
        let name = name.rsplit('.').next().unwrap_or(name);
        let file = tables[function.file].replace('\\', "/");
        if PYTHON_LOOPS.iter().any(|(of, loops)| file.ends_with(of) && loops.contains(&name)) {
            return true;
        }
        if name != "_wait_for_updates" && !is_primitive(&file) {
            return false;
        }
    }
    false
}
