//! asyncio tasks and greenlets: where they wait, and the steps that stalled the event loop.

mod awaits;

use std::cmp::Reverse;
use std::sync::Arc;

use awaits::AwaitTotals;
pub use awaits::{AwaitKind, AwaitPlace};
pub(crate) use awaits::{TaskIdentity, awaited_path};
use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{
    Event, FunctionKind, Kind, Nanos, StackId, Tables, TaskId, ThreadId, Trace, WaitReason,
};

use crate::names::Names;
use crate::states::{Evidence, Follower, Interval, Tracked};
use crate::{Location, OrderedMap, PathId, Scope, StackText, ThreadName};

pub const DEFAULT_STALL: Nanos = 20_000_000;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Tasks {
    /// Those that kept the loop busy longest first.
    pub tasks: Vec<TaskTime>,
    /// Where they were suspended, by kind, and then the longest first.
    pub awaits: Vec<AwaitPlace>,
    /// In time order.
    pub stalls: Vec<Stall>,
    pub stall_threshold_ns: Nanos,
    pub sampled: bool,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct TaskTime {
    pub name: Arc<str>,
    pub coroutine: Arc<str>,
    pub pid: u32,
    pub running_ns: Nanos,
    /// Blocked without yielding to the loop.
    pub blocking_ns: Nanos,
    /// Waiting for a CPU or the GIL in the middle of a step.
    pub delayed_ns: Nanos,
    pub awaiting_ns: Nanos,
    /// The task that awaits this one, the one that awaits that, and so on.
    pub awaited_by: Vec<Awaiter>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Awaiter {
    pub task: Arc<str>,
    pub coroutine: Arc<str>,
    /// Its coroutines, down to the one that awaits.
    pub stack: StackText,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Stall {
    /// From the trace's start.
    pub time_ns: Nanos,
    pub duration_ns: Nanos,
    pub task: Arc<str>,
    pub coroutine: Arc<str>,
    /// Where most of it was spent.
    #[serde(flatten)]
    pub location: Location,
    /// Why it was blocked there, or `None` if it was running.
    pub reason: Option<WaitReason>,
    #[serde(flatten)]
    pub thread: ThreadName,
}

impl Stall {
    /// The command that explains it.
    pub fn command(&self) -> String {
        crate::text::why_command(self.thread.tid, self.time_ns, self.duration_ns)
    }
}

pub type TasksAnalysis = Tracked<TaskTotals>;

#[derive(Clone, Debug)]
pub struct TaskTotals {
    threshold: Nanos,
    tallies: OrderedMap<(u32, TaskId), Tally>,
    awaits: AwaitTotals,
    /// By tid.
    steps: FxHashMap<u32, Step>,
    stalls: Vec<Step>,
    has_task_samples: bool,
    sampled: bool,
}

#[derive(Clone, Copy, Debug)]
struct Tally {
    running: Nanos,
    blocking: Nanos,
    delayed: Nanos,
    awaiting: Nanos,
    first: Nanos,
    last: Nanos,
}

impl Default for Tally {
    fn default() -> Self {
        Self { running: 0, blocking: 0, delayed: 0, awaiting: 0, first: Nanos::MAX, last: 0 }
    }
}

impl Tally {
    fn add(&mut self, more: Tally) {
        self.running = self.running.saturating_add(more.running);
        self.blocking = self.blocking.saturating_add(more.blocking);
        self.delayed = self.delayed.saturating_add(more.delayed);
        self.awaiting = self.awaiting.saturating_add(more.awaiting);
        (self.first, self.last) = (self.first.min(more.first), self.last.max(more.last));
    }
}

/// A sample or a wait of a loop's thread.
#[derive(Clone, Copy)]
struct Sighting {
    thread: ThreadId,
    task: TaskId,
    step: u16,
    start: Nanos,
    end: Nanos,
    stack: StackId,
    reason: Option<WaitReason>,
    /// How much of it is the task's own doing. Waiting for a CPU or the GIL is not.
    own: Nanos,
}

/// All that a task does between two returns to the loop.
#[derive(Clone, Debug, Default)]
struct Step {
    thread: ThreadId,
    task: TaskId,
    number: u16,
    start: Nanos,
    end: Nanos,
    own: Nanos,
    spent: OrderedMap<(StackId, Option<WaitReason>), Nanos>,
}

impl Default for TaskTotals {
    fn default() -> Self {
        Self::new(DEFAULT_STALL)
    }
}

impl TaskTotals {
    /// A step that runs or blocks for `threshold` or longer is a stall.
    pub fn new(threshold: Nanos) -> Self {
        Self {
            threshold: threshold.max(1),
            tallies: OrderedMap::default(),
            awaits: AwaitTotals::default(),
            steps: FxHashMap::default(),
            stalls: Vec::new(),
            has_task_samples: false,
            sampled: false,
        }
    }

    fn count(&mut self, tables: &Tables, thread: ThreadId, task: TaskId, tally: Tally) {
        if !task.is_none() {
            self.tallies.entry((tables[thread].pid, task)).or_default().add(tally);
        }
    }

    fn see(&mut self, tables: &Tables, seen: Sighting) {
        let step = self.steps.entry(tables[seen.thread].tid).or_default();
        let goes_on = !seen.task.is_none()
            && tables[step.task].name == tables[seen.task].name
            && step.number == seen.step;
        let mut own = seen.own;
        if !goes_on {
            if step.own >= self.threshold {
                self.stalls.push(step.clone());
            }
            step.spent.clear();
            (step.thread, step.task, step.number) = (seen.thread, seen.task, seen.step);
            (step.start, step.own) = (seen.start, 0);
            // The step began somewhere within the time that its first sample stands for.
            if seen.reason.is_none() {
                own = 0;
            }
        }
        step.end = seen.end;
        step.own = step.own.saturating_add(own);
        let spent = step.spent.entry((seen.stack, seen.reason)).or_default();
        *spent = spent.saturating_add(seen.own);
    }
}

/// Whether a stack is inside a plain callback of asyncio's loop, which belongs to no task.
fn is_callback(tables: &Tables, stack: StackId) -> bool {
    tables.frames_of(stack).map(|frame| tables.function_of(frame)).any(|function| {
        function.kind == FunctionKind::Python
            && matches!(&*tables[function.name], "Handle._run" | "_run")
            && tables[function.file].replace('\\', "/").ends_with("asyncio/events.py")
    })
}

impl Follower for TaskTotals {
    type Output = Tasks;

    #[inline]
    fn event(&mut self, tables: &Tables, event: &Event, scope: &Scope) {
        let (thread, end, stack) = (event.thread, event.time, event.stack);
        match event.kind {
            Kind::Sample { duration, task, step, .. } if !task.is_none() && scope.admits(event) => {
                let start = end.saturating_sub(duration);
                let tally =
                    Tally { running: duration, first: start, last: end, ..Tally::default() };
                self.count(tables, thread, task, tally);
                let (reason, own) = (None, duration);
                self.see(tables, Sighting { thread, task, step, start, end, stack, reason, own });
            }
            Kind::TaskSample { duration, task } if scope.admits(event) => {
                self.has_task_samples = true;
                self.awaits.add(tables[thread].pid, task, event, duration);
                self.count(tables, thread, task, Tally { awaiting: duration, ..Tally::default() });
            }
            _ => {}
        }
    }

    #[inline]
    fn interval(&mut self, tables: &Tables, interval: &Interval, scope: &Scope) {
        let Interval::Waiting(wait) = interval else { return };
        if wait.task.is_none()
            && (wait.duration() < self.threshold || !is_callback(tables, wait.stack))
        {
            return;
        }
        let selected = scope.overlap(wait.thread, wait.start, wait.end);
        if selected == 0 {
            return;
        }
        self.sampled |= wait.evidence == Evidence::Sampled;
        let (thread, task, step, stack) = (wait.thread, wait.task, wait.step, wait.stack);
        let (start, end, reason) = (wait.start, wait.end, Some(wait.reason));
        let own = if wait.reason == WaitReason::Gil { 0 } else { wait.ready - start };
        let blocking = scope.overlap(thread, start, start + own);
        let tally = Tally { blocking, delayed: selected - blocking, ..Tally::default() };
        self.count(tables, thread, task, Tally { first: start, last: end, ..tally });
        self.see(tables, Sighting { thread, task, step, start, end, stack, reason, own });
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Tasks {
        let tables = &trace.tables;
        let mut names = Names::new(tables, scope.filter().plumbing);

        // A task has a row for each place at which it was awaited.
        let mut tallies = OrderedMap::<_, (TaskId, Tally)>::default();
        for ((pid, task), tally) in self.tallies {
            let row = tables[task];
            let (shown, total) = tallies.entry((pid, row.name, row.coroutine)).or_default();
            if tables[*shown].awaited_by.is_none() {
                *shown = task;
            }
            total.add(tally);
        }
        let task_time = |((pid, ..), (task, tally)): ((u32, _, _), (TaskId, Tally))| {
            let busy = tally.running.saturating_add(tally.blocking).saturating_add(tally.delayed);
            let between = tally.last.saturating_sub(tally.first).saturating_sub(busy);
            let awaiters = awaiters(tables, task).map(|(awaiter, stack)| {
                let path = names.path(stack);
                Awaiter {
                    task: tables[tables[awaiter].name].clone(),
                    coroutine: tables[tables[awaiter].coroutine].clone(),
                    stack: names.location(path).stack,
                }
            });
            TaskTime {
                name: tables[tables[task].name].clone(),
                coroutine: tables[tables[task].coroutine].clone(),
                pid,
                running_ns: tally.running,
                blocking_ns: tally.blocking,
                delayed_ns: tally.delayed,
                awaiting_ns: if self.has_task_samples { tally.awaiting } else { between },
                awaited_by: awaiters.collect(),
            }
        };
        let mut tasks: Vec<_> = tallies.into_iter().map(task_time).collect();
        tasks.sort_by_key(|task| {
            Reverse((task.running_ns.saturating_add(task.blocking_ns), task.awaiting_ns))
        });

        self.stalls.extend(self.steps.into_values().filter(|step| step.own >= self.threshold));
        self.stalls.sort_by_key(|step| (step.start, step.thread));
        let stall = |step: Step| {
            let (path, reason) = heaviest(&mut names, &step);
            let task = tables[step.task];
            Stall {
                time_ns: trace.since_start(step.start),
                duration_ns: step.end.saturating_sub(step.start),
                task: if step.task.is_none() {
                    "[callback]".into()
                } else {
                    tables[task.name].clone()
                },
                coroutine: tables[task.coroutine].clone(),
                location: names.location(path),
                reason,
                thread: names.thread(step.thread),
            }
        };
        let stalls = self.stalls.into_iter().map(stall).collect();
        let awaits = self.awaits.places(&mut names);
        Tasks { tasks, awaits, stalls, stall_threshold_ns: self.threshold, sampled: self.sampled }
    }
}

/// The heaviest stack of the function in which a step spent most. CPU time is spread over many
/// stacks, which one by one would lose to a single wait.
fn heaviest(names: &mut Names, step: &Step) -> (PathId, Option<WaitReason>) {
    let mut by_function = OrderedMap::<_, (Nanos, (Nanos, PathId))>::default();
    for (&(stack, reason), &nanos) in &step.spent {
        let path = names.path(stack);
        let own = names.paths.leaf(names.paths.own_code(names.tables, path));
        let (total, best) = by_function.entry((names.tables[own].function, reason)).or_default();
        (*total, *best) = (total.saturating_add(nanos), (nanos, path).max(*best));
    }
    let heaviest = by_function.into_iter().max_by_key(|(_, (total, _))| *total);
    heaviest.map_or((PathId::ROOT, None), |((_, reason), (_, (_, path)))| (path, reason))
}

/// A task's name, unless it was made up: by asyncio (`Task-1`), for a greenlet, or for a task that
/// ended before its name could be read.
pub(crate) fn given_name(name: &str) -> Option<&str> {
    let is_numbered = |prefix, radix| {
        name.strip_prefix(prefix).is_some_and(|number| u64::from_str_radix(number, radix).is_ok())
    };
    let is_made_up =
        is_numbered("Task-", 10) || is_numbered("Greenlet-", 16) || name.starts_with("[unknown]");
    (!is_made_up).then_some(name)
}

/// The chain of tasks that await `task`, each with the coroutines in which it does.
pub fn awaiters(tables: &Tables, task: TaskId) -> impl Iterator<Item = (TaskId, StackId)> + '_ {
    let link = |task: TaskId| (tables[task].awaited_by, tables[task].awaited_at);
    std::iter::successors(Some(link(task)), move |&(awaiter, _)| Some(link(awaiter)))
        .take_while(|(awaiter, _)| !awaiter.is_none())
}
