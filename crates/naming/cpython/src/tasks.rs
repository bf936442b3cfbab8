//! Finds asyncio's tasks, what each is suspended in, and which task awaits it.
//!
//! The structs of `_asyncio` are in no header and change between patch releases. Only their first
//! fields, which never move, are assumed; the rest is learned from the first task seen.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::classes::{Class, Classes};
use crate::coroutines::{frame_of, suspended_frames};
use crate::frames::Walker;
use crate::heap::{Global, Heap, MAX_ITEMS, at};
use crate::throttle::Throttle;
use crate::{ABSENT, CodeKey, Memory, PythonFrame};

pub(crate) const MAX_AWAITERS: usize = 32;
/// How many futures, such as those of `gather` and `shield`, may stand between two tasks.
const MAX_RELAYS: u32 = 4;
const MAX_CALLBACKS: u64 = 8;
const MAX_TASK_BYTES: u32 = 320;
/// How long what was read of a task stands, as long as the task keeps its name and callback.
const DESCRIPTION_LIFE: Duration = Duration::from_millis(20);
/// How long after a task was last seen a sample that is read late may still be counted to it.
const AFTERLIFE: Duration = Duration::from_millis(200);

/// A future's slots after its loop: the first callback, its context, and a list of the others.
const FIRST_CALLBACK: u32 = 1;
const MORE_CALLBACKS: u32 = 3;

/// A task of asyncio or of trio, or a greenlet.
#[derive(Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RawTask {
    pub name: String,
    /// Its outermost coroutine, unless that is not Python code.
    pub coroutine: Option<CodeKey>,
    pub awaited_by: Option<Arc<RawTask>>,
    /// The coroutines of `awaited_by`, leaf first.
    pub awaited_at: Vec<PythonFrame>,
    /// Of a greenlet, the address of its outermost frame, whose code is `coroutine`.
    pub greenlet_root: Option<u64>,
}

struct Description {
    task: Arc<RawTask>,
    /// The task's coroutine, name and first callback.
    identity: [u64; 3],
    read_at: Instant,
    seen_at: Instant,
}

#[derive(Default)]
pub(crate) struct Tasks {
    runtime: u64,
    all_tasks: Global,
    current_tasks: Global,
    classes: Classes,
    /// Of `task_coro`. `task_fut_waiter` is the field before it, and `task_name` the one after.
    coroutine_offset: Option<u32>,
    node_offset: Option<u32>,
    /// Tasks by the frame of their outermost coroutine, as last seen.
    by_frame: FxHashMap<u64, u64>,
    described: FxHashMap<u64, Description>,
    search: Throttle,
}

impl Tasks {
    pub fn new(runtime: u64) -> Self {
        Self { runtime, ..Self::default() }
    }

    pub fn forget(&mut self) {
        self.by_frame = FxHashMap::default();
        self.described = FxHashMap::default();
        self.classes = Classes::default();
    }

    fn begin(&mut self, walker: &mut Walker) {
        walker.begin();
        if self.by_frame.len().max(self.described.len()) > 1 << 16 {
            self.forget();
        }
    }

    pub fn task_of<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        walker: &mut Walker,
        coroutine: &PythonFrame,
    ) -> Option<Arc<RawTask>> {
        self.begin(walker);
        let before = self.by_frame.get(&coroutine.address).copied();
        match self.locate(heap, coroutine.address) {
            Some(task) => self.describe(heap, walker, task, MAX_AWAITERS),
            None => {
                let ended = self.described.get(&before?)?;
                (ended.seen_at.elapsed() < AFTERLIFE).then(|| ended.task.clone())
            }
        }
    }

    /// Tries what is known, then the running tasks, then all of them.
    fn locate<M: Memory>(&mut self, heap: &Heap<M>, frame: u64) -> Option<u64> {
        if let Some(task) = self.by_frame.get(&frame).copied()
            && self.note(heap, task) == Some(frame)
        {
            return Some(task);
        }
        let running = self.running(heap).unwrap_or_default();
        if let Some(task) = running.into_iter().find(|&task| self.note(heap, task) == Some(frame)) {
            return Some(task);
        }
        let start = self.search.begin()?;
        let all = self.all(heap).unwrap_or_default();
        let found = all.into_iter().filter(|&task| self.note(heap, task) == Some(frame)).last();
        self.search.end(start);
        found
    }

    /// Remembers, and returns, the frame of the task's outermost coroutine.
    fn note<M: Memory>(&mut self, heap: &Heap<M>, task: u64) -> Option<u64> {
        let frame = frame_of(heap, heap.pointer(task, self.coroutine_offset(heap, task)?)?)?;
        self.by_frame.insert(frame, task);
        Some(frame)
    }

    pub fn suspended<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        walker: &mut Walker,
    ) -> Vec<(Arc<RawTask>, Vec<PythonFrame>)> {
        self.begin(walker);
        let all = self.all(heap).unwrap_or_default();
        let suspended = all.into_iter().filter_map(|task| {
            self.note(heap, task);
            let described = self.describe(heap, walker, task, MAX_AWAITERS)?;
            heap.pointer(task, self.coroutine_offset? - 8)?;
            Some((described, self.coroutines(heap, walker, task)))
        });
        suspended.collect()
    }

    fn running<M: Memory>(&mut self, heap: &Heap<M>) -> Option<Vec<u64>> {
        if heap.objects.thread_running_task != ABSENT {
            let states = heap.thread_states(self.runtime);
            let running = |state| heap.pointer(state, heap.objects.thread_running_task);
            return Some(states.filter_map(running).collect());
        }
        let tasks = self.current_tasks.get(heap, self.runtime, "_asyncio", &["_current_tasks"])?;
        Some(heap.dict(tasks)?.iter().map(|entry| entry.value).collect())
    }

    fn all<M: Memory>(&mut self, heap: &Heap<M>) -> Option<Vec<u64>> {
        let names = ["_scheduled_tasks", "_all_tasks", "Task"];
        let registry = self.all_tasks.get(heap, self.runtime, "_asyncio", &names)?;
        if heap.objects.thread_tasks == ABSENT {
            let references = heap.set(heap.attribute(registry, "data")?)?;
            return Some(references.into_iter().filter_map(|weak| heap.slot(weak, 0)).collect());
        }
        let heads =
            heap.thread_states(self.runtime).map(|state| at(state, heap.objects.thread_tasks));
        let nodes = heads.flat_map(|head| {
            heap.linked(heap.pointer(head, 0), 0, usize::MAX).take_while(move |&node| node != head)
        });
        // A node that was unlinked during the walk may lead in a circle that misses the head.
        let mut visited = rustc_hash::FxHashSet::default();
        let nodes = nodes.take(MAX_ITEMS as usize).take_while(|&node| visited.insert(node));
        Some(nodes.filter_map(|node| self.task_around(heap, node)).collect())
    }

    fn task_around<M: Memory>(&mut self, heap: &Heap<M>, node: u64) -> Option<u64> {
        if self.node_offset.is_none() {
            self.node_offset = (64..MAX_TASK_BYTES).step_by(8).find(|&offset| {
                self.classes.of(heap, node.wrapping_sub(offset.into())) == Class::Task
            });
        }
        Some(node.wrapping_sub(self.node_offset?.into()))
    }

    /// `None` unless `task` is one.
    fn coroutine_offset<M: Memory>(&mut self, heap: &Heap<M>, task: u64) -> Option<u32> {
        if self.classes.of(heap, task) != Class::Task {
            return None;
        }
        if self.coroutine_offset.is_none() {
            let holds = |offset, name| heap.pointer(task, offset).is_some_and(|o| heap.is(o, name));
            self.coroutine_offset = (64..MAX_TASK_BYTES).step_by(8).find(|&offset| {
                holds(offset, "coroutine") && (holds(offset + 8, "str") || holds(offset + 8, "int"))
            });
        }
        self.coroutine_offset
    }

    fn describe<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        walker: &mut Walker,
        task: u64,
        awaiters: usize,
    ) -> Option<Arc<RawTask>> {
        let offset = self.coroutine_offset(heap, task)?;
        let coroutine = heap.pointer(task, offset)?;
        let name = heap.pointer(task, offset + 8)?;
        let identity = [coroutine, name, heap.slot(task, FIRST_CALLBACK).unwrap_or(0)];
        let now = Instant::now();
        // From 3.12 a default name is kept as its number until someone asks for it.
        let name = match heap.is(name, "int") {
            true => format!("Task-{}", heap.small_int(name)?),
            false => heap.str(name)?,
        };
        let mut known = None;
        if let Some(description) = self.described.get_mut(&task)
            && (description.identity, &description.task.name) == (identity, &name)
            && now - description.read_at < DESCRIPTION_LIFE
        {
            description.seen_at = now;
            known = Some(description.task.clone());
        }
        if known.is_some() && name.starts_with("Task-") {
            return known;
        }

        // Some libraries give all their tasks one name, and a new task may take every address of
        // the last. Only its awaiter tells it apart.
        let awaiter = self.awaiter(heap, task, MAX_RELAYS).filter(|_| awaiters > 0);
        let awaited_by = awaiter.and_then(|by| self.describe(heap, walker, by, awaiters - 1));
        if known.as_ref().is_some_and(|known| known.awaited_by == awaited_by) {
            return known;
        }
        let frame = (self.classes.of(heap, coroutine) == Class::Generator)
            .then(|| walker.frame(heap, frame_of(heap, coroutine)?));
        let awaited_at = match awaiter {
            Some(awaiter) if awaited_by.is_some() => self.coroutines(heap, walker, awaiter),
            _ => Vec::new(),
        };
        let coroutine = frame.flatten().map(|frame| frame.code);
        let described =
            Arc::new(RawTask { name, coroutine, awaited_by, awaited_at, greenlet_root: None });
        let description =
            Description { task: described.clone(), identity, read_at: now, seen_at: now };
        self.described.insert(task, description);
        Some(described)
    }

    /// The task that the end of `future` wakes, found through the future's callbacks.
    fn awaiter<M: Memory>(&mut self, heap: &Heap<M>, future: u64, relays: u32) -> Option<u64> {
        let more =
            heap.slot(future, MORE_CALLBACKS).and_then(|list| heap.list(list, MAX_CALLBACKS));
        let more = more.into_iter().flatten().filter_map(|pair| heap.tuple(pair, 1)?.pop());
        heap.slot(future, FIRST_CALLBACK).into_iter().chain(more).find_map(|callback| {
            let held: Vec<u64> = match self.classes.of(heap, callback) {
                // A task's own wake-up call, or a `TaskGroup`'s method.
                class @ (Class::Wrapper | Class::Method) => {
                    let owner = heap.slot(callback, u32::from(class == Class::Method))?;
                    return match self.classes.of(heap, owner) {
                        Class::Task => Some(owner),
                        _ => heap.attribute(owner, "_parent_task"),
                    };
                }
                // `gather`, `wait`, `wait_for` and `shield` finish a future of their own.
                Class::Function => {
                    let cells = heap.pointer(callback, heap.objects.function_closure)?;
                    let cells = heap.tuple(cells, MAX_CALLBACKS)?;
                    cells.into_iter().filter_map(|cell| heap.slot(cell, 0)).collect()
                }
                Class::Partial => heap.tuple(heap.slot(callback, 1)?, MAX_CALLBACKS)?,
                _ => return None,
            };
            if let Some(host) = held.iter().find_map(|&held| self.host_of_group(heap, held)) {
                return Some(host);
            }
            let is_relay =
                |&held: &u64| held != future && self.classes.of(heap, held) == Class::Future;
            let relay = held.into_iter().find(is_relay)?;
            self.awaiter(heap, relay, relays.checked_sub(1)?)
        })
    }

    /// The task that entered `group`, if that is one of anyio's task groups.
    fn host_of_group<M: Memory>(&mut self, heap: &Heap<M>, group: u64) -> Option<u64> {
        let class = heap.type_of(group).filter(|_| self.classes.of(heap, group) == Class::Other)?;
        heap.type_name(class).filter(|name| name == b"TaskGroup")?;
        heap.attribute(heap.attribute(group, "cancel_scope")?, "_host_task")
    }

    /// The frames in which a task is suspended, leaf first.
    fn coroutines<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        walker: &mut Walker,
        task: u64,
    ) -> Vec<PythonFrame> {
        let outermost = self.coroutine_offset.and_then(|offset| heap.pointer(task, offset));
        suspended_frames(heap, walker, &mut self.classes, outermost)
    }
}
