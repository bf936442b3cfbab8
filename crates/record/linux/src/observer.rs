//! Reads from a live process, without stopping it, what a copied stack does not hold.

use stackloom_cpython::{Memory, PythonFrame};
use stackloom_model::{Collector, Gil, Nanos, Position, StackId, TaskId, TypeId, WaitReason};
use stackloom_resolve::{Registers, Resolver};
use stackloom_sampler::{Processes, TaskSampler, ThreadCopy};

use crate::procfs::{self, Blocked, ProcFile, Stat, Status};
use crate::remote::Remote;
use crate::thread_copy::Copier;
use crate::waits::Wait;

/// A thread in a wait.
pub struct Seen {
    pub stack: StackId,
    pub reason: WaitReason,
    pub gil: Gil,
    pub task: TaskId,
    /// Python's name for the thread.
    pub name: Option<String>,
}

#[derive(Default)]
pub struct Observer {
    memory: Remote,
    tasks: TaskSampler,
}

impl Observer {
    /// One that looks for suspended tasks sparingly.
    pub fn light() -> Self {
        Self { tasks: TaskSampler::light(), ..Self::default() }
    }

    /// Python's name for the thread whose `PyThreadState` lies at `thread_state`.
    pub fn thread_name(
        &mut self,
        resolver: &mut Resolver,
        pid: u32,
        tid: u32,
        thread_state: u64,
    ) -> Option<String> {
        let memory = self.memory.begin(pid);
        let name = resolver.inspect(pid, |inspector| {
            let offset = inspector.interpreter().offsets.layout.thread_id;
            inspector.thread_name(memory, memory.u64(thread_state.wrapping_add(offset.into()))?)
        })?;
        name.filter(|name| is_better_name(name, pid, tid))
    }

    /// The asyncio task that ran `frames` a moment ago. If it `is_known`, nothing is read, and it
    /// has no name.
    pub fn task(
        &mut self,
        resolver: &mut Resolver,
        out: &mut Collector,
        (pid, tid): (u32, u32),
        frames: &[PythonFrame],
        is_known: bool,
    ) -> TaskId {
        let task =
            resolver.outermost_coroutine(frames).filter(|_| !is_known).and_then(|coroutine| {
                let memory = self.memory.begin(pid);
                resolver.inspect(pid, |inspector| inspector.task_of(memory, &coroutine))?
            });
        let task = resolver.running_task(pid, task.as_deref(), frames, out);
        if !task.is_none() {
            self.tasks.saw_task(pid, tid);
        }
        task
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
        let syscall = ProcFile::of_thread(pid, tid, "syscall").ok()?;
        let schedstat = ProcFile::of_thread(pid, tid, "schedstat").ok();
        let schedule = || schedstat.as_ref().and_then(|file| file.schedule().ok());
        let before = schedule();
        let blocked = syscall.blocked().ok()??;
        let registers = known.unwrap_or(blocked.registers());
        if registers.sp != blocked.sp || blocked.sp == 0 {
            return None;
        }
        let mut copier = Copier::new(pid, tid, Status::read(tid).ok()?.own_tid);
        let memory = &mut self.memory;
        let with_python = resolver.inspect(pid, |inspector| {
            let mut copy = copier.copy(memory, tid, Some(inspector), Some(registers));
            copy.find_task(memory, inspector);
            let name = copy.state.and_then(|state| inspector.thread_name(memory, state.id));
            (copy, name.filter(|name| is_better_name(name, pid, tid)))
        });
        let (copy, name) =
            with_python.unwrap_or_else(|| (copier.copy(memory, tid, None, Some(registers)), None));
        let reason = blocked.reason(pid, tid, &copy, &self.memory);
        if schedule() != before || syscall.blocked().ok()? != Some(blocked) {
            return None;
        }
        let Position { stack, gil, task, .. } = copy.resolve(pid, time, resolver, out);
        Some(Seen { stack, reason, gil, task, name })
    }

    /// Pushes a sample of each suspended task of every process, if it is time for that.
    pub fn sample_tasks(
        &mut self,
        resolver: &mut Resolver,
        out: &mut Collector,
        event_type: TypeId,
        now: Nanos,
    ) {
        self.tasks.sample(&mut self.memory, resolver, out, event_type, now);
    }
}

impl Processes for Remote {
    fn memory(&mut self, pid: u32) -> Option<impl Memory> {
        let remote = self.begin(pid);
        Some(|address, into: &mut [u8]| remote.read(address, into))
    }
}

/// Whether Python's name for a thread says more than the system's. Python makes one up for a thread
/// that it did not start, which may have named itself.
pub fn is_better_name(name: &str, pid: u32, tid: u32) -> bool {
    let is_made_up = name.strip_prefix("Dummy-").is_some_and(|rest| rest.parse::<u32>().is_ok());
    !is_made_up || procfs::name(pid, tid) == procfs::name(pid, pid)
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
