//! Finds trio's tasks, which are also anyio's when it runs on trio.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::classes::Classes;
use crate::coroutines::{frame_of, suspended_frames};
use crate::frames::{Walker, innermost};
use crate::heap::{Global, Heap};
use crate::tasks::MAX_AWAITERS;
use crate::throttle::Throttle;
use crate::{Memory, PythonFrame, RawTask};

const MODULE: &str = "trio._core._run";
const MAX_LOOP_LOCALS: u32 = 64;
/// How far a thread's frames, and each one's variables, are searched for trio's runner.
const MAX_FRAMES: usize = 256;
const MAX_LOCALS: u32 = 24;
const MAX_KNOWN: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct Trio {
    runtime: u64,
    runner_type: Global,
    task_type: Global,
    runners: Vec<u64>,
    runner_search: Throttle,
    task_search: Throttle,
    /// Tasks by the frame of their outermost coroutine, as last seen.
    by_frame: FxHashMap<u64, u64>,
    /// Where the instances of a type keep an attribute.
    slots: FxHashMap<(u64, &'static str), Option<u32>>,
    classes: Classes,
}

impl Trio {
    pub fn new(runtime: u64) -> Self {
        Self { runtime, ..Self::default() }
    }

    pub fn task_of<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        walker: &mut Walker,
        frame: u64,
    ) -> Option<Arc<RawTask>> {
        let known = self.by_frame.get(&frame).copied();
        let known = known.filter(|&task| self.note(heap, task) == Some(frame));
        let task = known.or_else(|| self.running(heap, frame)).or_else(|| {
            let start = self.task_search.begin()?;
            let all = self.all(heap).into_iter();
            let found = all.filter(|&task| self.note(heap, task) == Some(frame)).last();
            self.task_search.end(start);
            found
        })?;
        self.describe(heap, walker, task, MAX_AWAITERS)
    }

    /// The loop that called the coroutine at `frame` has its task in a variable.
    fn running<M: Memory>(&mut self, heap: &Heap<M>, frame: u64) -> Option<u64> {
        let class = self.task_type.get(heap, self.runtime, MODULE, &["Task"])?;
        // From 3.12 an entry frame stands between the two.
        let depth = if heap.layout.minor >= 12 { 3 } else { 2 };
        let caller = heap.linked(Some(frame), heap.layout.frame_previous, depth).last()?;
        let mut tasks = variables(heap, caller, MAX_LOOP_LOCALS)
            .filter(|&object| heap.type_of(object) == Some(class));
        tasks.find(|&task| self.note(heap, task) == Some(frame))
    }

    pub fn suspended<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        walker: &mut Walker,
    ) -> Vec<(Arc<RawTask>, Vec<PythonFrame>)> {
        let suspended = self.all(heap).into_iter().filter_map(|task| {
            self.note(heap, task);
            // Only a task that waits can be asked to stop waiting.
            self.attribute(heap, task, "_abort_func")
                .filter(|&abort| !heap.is(abort, "NoneType"))?;
            Some((
                self.describe(heap, walker, task, MAX_AWAITERS)?,
                self.frames(heap, walker, task),
            ))
        });
        suspended.collect()
    }

    fn all<M: Memory>(&mut self, heap: &Heap<M>) -> Vec<u64> {
        let Some(class) = self.runner_type.get(heap, self.runtime, MODULE, &["Runner"]) else {
            return Vec::new();
        };
        if self.by_frame.len().max(self.slots.len()) > MAX_KNOWN {
            self.by_frame = FxHashMap::default();
            self.slots = FxHashMap::default();
        }
        if let Some(start) = self.runner_search.begin() {
            self.runners = runners(heap, self.runtime, class);
            self.runner_search.end(start);
        }
        let runners = self.runners.clone().into_iter();
        let sets = runners.filter_map(|runner| heap.set(self.attribute(heap, runner, "tasks")?));
        sets.flatten().collect()
    }

    /// Remembers, and returns, the frame of the task's outermost coroutine.
    fn note<M: Memory>(&mut self, heap: &Heap<M>, task: u64) -> Option<u64> {
        let frame = frame_of(heap, self.attribute(heap, task, "coro")?)?;
        self.by_frame.insert(frame, task);
        Some(frame)
    }

    /// `None` for trio's own tasks, whose names are like `<init>`.
    fn describe<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        walker: &mut Walker,
        task: u64,
        awaiters: usize,
    ) -> Option<Arc<RawTask>> {
        let name =
            heap.str(self.attribute(heap, task, "name")?).filter(|it| !it.starts_with('<'))?;
        let coroutine = self.note(heap, task).and_then(|frame| walker.frame(heap, frame));
        let coroutine = coroutine.map(|frame| frame.code);
        let mut described = RawTask { name, coroutine, ..RawTask::default() };
        let nursery = self.attribute(heap, task, "_parent_nursery").filter(|_| awaiters > 0);
        if let Some(parent) = nursery.and_then(|it| self.attribute(heap, it, "_parent_task"))
            && let Some(awaiter) = self.describe(heap, walker, parent, awaiters - 1)
        {
            described.awaited_by = Some(awaiter);
            described.awaited_at = self.frames(heap, walker, parent);
        }
        Some(Arc::new(described))
    }

    fn frames<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        walker: &mut Walker,
        task: u64,
    ) -> Vec<PythonFrame> {
        let outermost = self.attribute(heap, task, "coro");
        suspended_frames(heap, walker, &mut self.classes, outermost)
    }

    fn attribute<M: Memory>(
        &mut self,
        heap: &Heap<M>,
        object: u64,
        name: &'static str,
    ) -> Option<u64> {
        let class = heap.type_of(object)?;
        match *self.slots.entry((class, name)).or_insert_with(|| heap.member(class, name)) {
            Some(offset) => heap.pointer(object, offset),
            None => heap.attribute(object, name),
        }
    }
}

/// No module holds the runners, but `trio.run` has its own in a variable.
fn runners<M: Memory>(heap: &Heap<M>, runtime: u64, class: u64) -> Vec<u64> {
    let layout = heap.layout;
    let of_thread = |state| {
        let leaf = innermost(heap, state).filter(|&frame| frame != 0);
        let frames = heap.linked(leaf, layout.frame_previous, MAX_FRAMES);
        let mut objects = frames.flat_map(|frame| variables(heap, frame, MAX_LOCALS));
        objects.find(|&object| heap.type_of(object) == Some(class))
    };
    let mut runners: Vec<u64> = heap.thread_states(runtime).filter_map(of_thread).collect();
    runners.sort_unstable();
    runners.dedup();
    runners
}

fn variables<M: Memory>(heap: &Heap<M>, frame: u64, count: u32) -> impl Iterator<Item = u64> {
    let layout = heap.layout;
    let references =
        (0..count).filter_map(move |index| heap.pointer(frame, layout.frame_locals + 8 * index));
    references.map(move |reference| reference & !u64::from(layout.frame_code_tags))
}
