//! Where suspended tasks wait, by the user's line that awaits.

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Event, FrameId, Nanos, StackId, StringId, Tables, TaskId};

use super::awaiters;
use crate::names::Names;
use crate::states::{Call, Code, Shape};
use crate::waits::is_most;
use crate::{Location, OrderedMap, PathId};

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct AwaitPlace {
    /// With its heaviest stack. A task with no own code stands below the tasks that await it.
    #[serde(flatten)]
    pub location: Location,
    pub kind: AwaitKind,
    /// Added up over tasks.
    pub total_ns: Nanos,
    /// The most that one task spent there.
    pub max_ns: Nanos,
    pub tasks: usize,
    pub is_for_lock: bool,
    /// Tasks that were still waiting there at the end, and the longest of those waits.
    pub unfinished_tasks: usize,
    pub unfinished_ns: Nanos,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AwaitKind {
    /// Waits in the middle of a request or a job.
    Work,
    /// Waits for other tasks or for a thread, which have rows of their own.
    Delegated,
    /// Waits for new work: an idle connection, a consumer or a background loop.
    Idle,
}

#[derive(Clone, Debug, Default)]
pub(super) struct AwaitTotals {
    /// By pid, task and stack.
    seen: OrderedMap<(u32, TaskId, StackId), Seen>,
}

#[derive(Clone, Copy, Debug)]
struct Seen {
    total: Nanos,
    first: Nanos,
    last: Nanos,
}

impl Seen {
    const NEVER: Self = Self { total: 0, first: Nanos::MAX, last: 0 };

    fn add(&mut self, more: Self) {
        self.total = self.total.saturating_add(more.total);
        self.first = self.first.min(more.first);
        self.last = self.last.max(more.last);
    }
}

/// One task, though it has a row for each place at which it was awaited. Some libraries give all
/// their tasks one name, so the outermost task that awaits it is part of who it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TaskIdentity {
    pub pid: u32,
    pub name: StringId,
    pub root: StringId,
}

impl TaskIdentity {
    pub fn of(tables: &Tables, pid: u32, task: TaskId) -> Self {
        let name = tables[task].name;
        let root = match super::given_name(&tables[name]) {
            Some(_) => awaiters(tables, task).last().map_or(name, |(root, _)| tables[root].name),
            None => name,
        };
        Self { pid, name, root }
    }
}

#[derive(Default)]
struct Group {
    heaviest: (Nanos, PathId),
    by_task: FxHashMap<TaskIdentity, Nanos>,
    total: Nanos,
    /// Of the total: that of tasks which would be idle by their own evidence.
    seems_idle: Nanos,
    is_for_lock: bool,
    unfinished_tasks: usize,
    unfinished: Nanos,
}

impl AwaitTotals {
    #[inline]
    pub fn add(&mut self, pid: u32, task: TaskId, event: &Event, duration: Nanos) {
        let seen =
            Seen { total: duration, first: event.time.saturating_sub(duration), last: event.time };
        self.seen.entry((pid, task, event.stack)).or_insert(Seen::NEVER).add(seen);
    }

    /// The longest first within each kind.
    pub fn places(&self, names: &mut Names) -> Vec<AwaitPlace> {
        let tables = names.tables;
        let mut lives = FxHashMap::<TaskIdentity, Seen>::default();
        let mut processes = FxHashMap::<u32, Seen>::default();
        for (&(pid, task, _), &seen) in &self.seen {
            lives.entry(TaskIdentity::of(tables, pid, task)).or_insert(Seen::NEVER).add(seen);
            processes.entry(pid).or_insert(Seen::NEVER).add(seen);
        }
        let awaited = tables.tasks.iter().filter(|task| !task.awaited_by.is_none());
        let parents: FxHashSet<_> =
            awaited.map(|task| (tables[task.awaited_by].name, task.awaited_at)).collect();

        let mut shapes = FxHashMap::default();
        let mut groups = OrderedMap::<(FrameId, String, bool), Group>::default();
        let mut places = FxHashMap::<PathId, (FrameId, String)>::default();
        for (&(pid, task, stack), seen) in &self.seen {
            let shape = *shapes.entry(stack).or_insert_with(|| Shape::of(tables, stack));
            let path = match shape.code {
                Code::Library | Code::Unknown => awaited_path(names, task, stack),
                Code::Entry | Code::Handler => names.path(stack),
            };
            let (frame, place) = places.entry(path).or_insert_with(|| {
                (names.paths.leaf(names.paths.own_code(tables, path)), names.location(path).place)
            });
            // gevent's `joinall` is compiled, and shows no frame.
            let is_main_greenlet = &*tables[tables[task].coroutine] == "<module>";
            let is_delegated = matches!(shape.call, Call::Join | Call::InThread)
                || is_main_greenlet && shape.call == Call::Other && shape.is_direct
                || parents.contains(&(tables[task].name, stack));
            let identity = TaskIdentity::of(tables, pid, task);
            let is_idle = !tables.function_of(*frame).is_own()
                || waits_for_work(tables, task, shape, lives[&identity], processes[&pid]);

            let group = groups.entry((*frame, place.clone(), is_delegated)).or_default();
            group.heaviest = group.heaviest.max((seen.total, path));
            group.total = group.total.saturating_add(seen.total);
            group.seems_idle =
                group.seems_idle.saturating_add(if is_idle { seen.total } else { 0 });
            group.is_for_lock |= shape.call == Call::Lock;
            if seen.last == processes[&pid].last && is_most(seen.total, seen.last - seen.first) {
                group.unfinished_tasks += 1;
                group.unfinished = group.unfinished.max(seen.total);
            }
            let of_task = group.by_task.entry(identity).or_default();
            *of_task = of_task.saturating_add(seen.total);
        }

        let place = |((.., is_delegated), group): ((_, _, bool), Group)| AwaitPlace {
            location: names.location(group.heaviest.1),
            kind: match is_delegated {
                true => AwaitKind::Delegated,
                // The last of many tasks that queue at one line also lives as long as the loop.
                false if group.seems_idle > group.total / 2 => AwaitKind::Idle,
                false => AwaitKind::Work,
            },
            total_ns: group.total,
            max_ns: group.by_task.values().copied().max().unwrap_or(0),
            tasks: group.by_task.len(),
            is_for_lock: group.is_for_lock,
            unfinished_tasks: group.unfinished_tasks,
            unfinished_ns: group.unfinished,
        };
        let mut places: Vec<_> = groups.into_iter().map(place).collect();
        places.sort_by_key(|place| (place.kind, Reverse(place.total_ns)));
        places
    }
}

/// `life` is the task's, and `process` that of all tasks of its process.
fn waits_for_work(tables: &Tables, task: TaskId, shape: Shape, life: Seen, process: Seen) -> bool {
    let whole = process.last.saturating_sub(process.first);
    let is_lasting = life.last.saturating_sub(life.first) >= whole / 2;
    let stays = is_lasting && process.last.saturating_sub(life.last) <= whole / 20;
    let is_own_loop = shape.code == Code::Entry && shape.depth <= 1 && shape.is_direct;
    let is_awaited = !tables[task].awaited_by.is_none();
    match shape.call {
        Call::Serve | Call::Accept => true,
        Call::Receive | Call::Other if shape.is_websocket => is_lasting,
        Call::Take => is_own_loop && stays,
        Call::Sleep | Call::Signal => is_own_loop && stays && !is_awaited,
        Call::Receive => is_own_loop && is_lasting && !is_awaited,
        _ => false,
    }
}

/// A suspended task's coroutines, below those of the tasks that await it.
pub(crate) fn awaited_path(names: &mut Names, task: TaskId, stack: StackId) -> PathId {
    let tables = names.tables;
    let stacks = std::iter::once(stack).chain(awaiters(tables, task).map(|(_, stack)| stack));
    let leaf_first: Vec<_> = stacks.flat_map(|stack| tables.frames_of(stack)).collect();
    let root_first = leaf_first.into_iter().rev();
    root_first.fold(PathId::ROOT, |caller, frame| names.paths.child(tables, caller, frame))
}
