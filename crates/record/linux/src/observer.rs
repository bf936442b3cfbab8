//! Reads from a live process, without stopping it, what a copied stack does not hold.

use rustc_hash::FxHashMap;
use stackloom_cpython::{Memory, PythonFrame};
use stackloom_model::{Collector, Event, Gil, Kind, Nanos, StackId, TaskId, TypeId, WaitReason};
use stackloom_resolve::{Registers, Resolver};

use crate::budget::{Budget, cpu_time};
use crate::procfs::{Blocked, Gauge, Stat, Status};
use crate::remote::Remote;
use crate::thread_copy::{ThreadCopy, Trail};
use crate::waits::Wait;

const TASK_INTERVAL: Nanos = 10_000_000;

/// A thread in a wait.
pub struct Seen {
    pub stack: StackId,
    pub reason: WaitReason,
    pub gil: Gil,
    pub task: TaskId,
    pub step: u16,
    /// Python's name for the thread.
    pub name: Option<String>,
}

#[derive(Default)]
pub struct Observer {
    memory: Remote,
    /// The thread of each process that was last seen in a task.
    loop_threads: FxHashMap<u32, u32>,
    tasks_sampled_at: Option<Nanos>,
    tasks_budget: Budget<150, 10_000_000>,
}

impl Observer {
    /// Python's name for the thread whose `PyThreadState` lies at `thread_state`.
    pub fn thread_name(
        &mut self,
        resolver: &mut Resolver,
        pid: u32,
        thread_state: u64,
    ) -> Option<String> {
        let memory = self.memory.begin(pid);
        resolver.inspect(pid, |inspector| {
            let offset = inspector.interpreter().offsets.layout.thread_id;
            inspector.thread_name(memory, memory.u64(thread_state.wrapping_add(offset.into()))?)
        })?
    }

    /// The asyncio task that ran `frames` a moment ago.
    pub fn task(
        &mut self,
        resolver: &mut Resolver,
        out: &mut Collector,
        pid: u32,
        tid: u32,
        frames: &[PythonFrame],
    ) -> TaskId {
        let Some(coroutine) = resolver.outermost_coroutine(frames) else { return TaskId::NONE };
        self.saw_task(pid, tid);
        let memory = self.memory.begin(pid);
        let task = resolver.inspect(pid, |inspector| inspector.task_of(memory, &coroutine));
        resolver.task(pid, task.flatten().as_deref(), Some(coroutine), out)
    }

    pub fn saw_task(&mut self, pid: u32, tid: u32) {
        self.loop_threads.insert(pid, tid);
    }

    /// The whole stack of a blocked thread. `known` are its registers when it blocked, which spare
    /// a search for the frame pointer. `None` if it has run since then, or runs meanwhile.
    pub fn waiting(
        &mut self,
        resolver: &mut Resolver,
        out: &mut Collector,
        pid: u32,
        tid: u32,
        known: Option<Registers>,
        time: Nanos,
    ) -> Option<Seen> {
        let syscall = Gauge::of_thread(pid, tid, "syscall").ok()?;
        let schedstat = Gauge::of_thread(pid, tid, "schedstat").ok();
        let schedule = || schedstat.as_ref().and_then(|file| file.schedule().ok());
        let before = schedule();
        let blocked = syscall.blocked().ok()??;
        let registers = known.unwrap_or(blocked.registers());
        if registers.sp != blocked.sp || blocked.sp == 0 {
            return None;
        }
        let mut trail = Trail::new(pid, tid, Status::read(tid).ok()?.own_tid);
        let (copy, name) = self.copy(resolver, pid, &mut trail, Some(registers));
        let reason = blocked.reason(pid, tid, &copy, &self.memory);
        if schedule() != before || syscall.blocked().ok()? != Some(blocked) {
            return None;
        }
        let place = copy.resolve(pid, time, resolver, out);
        let (stack, gil, task, step) = (place.stack, place.gil, place.task, place.step);
        Some(Seen { stack, reason, gil, task, step, name })
    }

    /// A thread that holds still, with its task, and Python's name for it.
    pub fn copy(
        &mut self,
        resolver: &mut Resolver,
        pid: u32,
        trail: &mut Trail,
        registers: Option<Registers>,
    ) -> (ThreadCopy, Option<String>) {
        let memory = &mut self.memory;
        let with_python = resolver.inspect(pid, |inspector| {
            let mut copy = ThreadCopy::take(memory, pid, Some(inspector), trail, registers);
            copy.find_task(memory, inspector);
            let name = copy.state.and_then(|state| inspector.thread_name(memory, state.id));
            (copy, name)
        });
        with_python.unwrap_or_else(|| (ThreadCopy::take(memory, pid, None, trail, registers), None))
    }

    pub fn suspended_tasks(
        &mut self,
        resolver: &mut Resolver,
        out: &mut Collector,
        pid: u32,
    ) -> Vec<(TaskId, StackId)> {
        let memory = self.memory.begin(pid);
        let tasks = resolver.inspect(pid, |inspector| inspector.suspended_tasks(memory));
        let named = tasks.into_iter().flatten().map(|(task, frames)| {
            (resolver.task(pid, Some(&task), None, out), resolver.python_stack(pid, &frames, out))
        });
        named.collect()
    }

    /// Pushes a sample of each suspended task of every process, if it is time for that.
    pub fn sample_tasks(
        &mut self,
        resolver: &mut Resolver,
        out: &mut Collector,
        event_type: TypeId,
        now: Nanos,
    ) {
        if now < self.tasks_budget.open_at().max(self.tasks_sampled_at.unwrap_or(0) + TASK_INTERVAL)
        {
            return;
        }
        let used = cpu_time();
        let since = self.tasks_sampled_at.replace(now);
        let duration = since.map_or(0, |since| now - since);
        let processes = resolver.python_processes();
        self.loop_threads.retain(|pid, _| resolver.interpreter(*pid).is_some());
        for pid in processes.into_iter().filter(|_| duration > 0) {
            let tid = self.loop_threads.get(&pid).filter(|tid| out.threads.contains_key(tid));
            let Some(&thread) = out.threads.get(tid.unwrap_or(&pid)) else { continue };
            for (task, stack) in self.suspended_tasks(resolver, out, pid) {
                let kind = Kind::TaskSample { duration, task };
                out.push(Event { time: now, thread, stack, event_type, kind, ..Event::default() });
            }
        }
        self.tasks_budget.spend(cpu_time() - used, now);
    }
}

impl Blocked {
    pub fn registers(&self) -> Registers {
        let first_argument = self.call.map_or(0, |(_, arguments)| arguments[0]);
        let lr = if cfg!(target_arch = "x86_64") { first_argument } else { 0 };
        Registers { ip: self.ip, sp: self.sp, fp: None, lr }
    }

    pub fn reason(&self, pid: u32, tid: u32, copy: &ThreadCopy, memory: &Remote) -> WaitReason {
        match self.call {
            Some((number, arguments)) => {
                Wait::of(number, &arguments).reason(pid, copy.gil_range.as_ref(), memory)
            }
            None if Stat::read(pid, tid).is_some_and(|stat| matches!(stat.state, b'T' | b't')) => {
                WaitReason::Other
            }
            None => WaitReason::PageFault,
        }
    }
}
