//! What passes between the sampling thread and the one that polls.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::mpsc::SyncSender;

use stackloom_cpython::{Code, CodeKey, PythonFrame, RawTask, Walk};
use stackloom_model::{Collector, Gil, Nanos, Position};
use stackloom_resolve::{Mapped, RawStack, Registers, Resolver};

#[derive(Default)]
pub struct Shared {
    pub is_sampling: AtomicBool,
    pub is_ending: AtomicBool,
    /// No fact from before this time is still to be sent.
    pub horizon: AtomicU64,
    /// When it changes, code must be defined anew.
    pub code_epoch: AtomicU32,
}

/// What was copied of a thread while it was suspended.
#[derive(Default)]
pub struct ThreadCopy {
    pub registers: Registers,
    pub stack: Vec<u8>,
    pub python: Vec<PythonFrame>,
    pub walk: Walk,
    pub gil: Gil,
    pub task: Option<Arc<RawTask>>,
    pub step: u16,
    /// Python knows the thread.
    pub has_state: bool,
    /// Somebody else had it suspended, as before it starts.
    pub was_suspended: bool,
    /// From when it had stopped until it was resumed.
    pub held: Range<Nanos>,
}

impl ThreadCopy {
    pub fn resolve(
        &self,
        pid: u32,
        time: Nanos,
        resolver: &mut Resolver,
        out: &mut Collector,
    ) -> Position {
        let raw = RawStack {
            pid,
            registers: Some(self.registers),
            stack: &self.stack,
            python: &self.python,
            python_cut: self.walk.cut,
        };
        let stack = resolver.resolve(&raw, time, out);
        let task = resolver.task(pid, self.task.as_deref(), self.walk.coroutine, out);
        Position { stack, task, step: if task.is_none() { 0 } else { self.step }, gil: self.gil }
    }
}

/// How a thread spent the time since the last look at it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spent {
    pub running: Nanos,
    pub runnable: Nanos,
    pub blocked: Nanos,
}

pub enum Fact {
    ProcessStart { parent: u32, name: String, command: String },
    ProcessEnd { status: i32 },
    ThreadStart,
    Renamed(String),
    ThreadEnd,
    Mapped(Mapped),
    Code(CodeKey, Code),
    Seen(Arc<ThreadCopy>, Spent),
    Note(String),
}

pub struct Dated {
    pub time: Nanos,
    pub pid: u32,
    /// For a fact about a process, that of its first thread.
    pub tid: u32,
    pub fact: Fact,
}

pub struct Outbox(pub SyncSender<Dated>);

impl Outbox {
    /// It may wait for room, so no thread must be suspended meanwhile.
    pub fn send(&self, time: Nanos, (pid, tid): (u32, u32), fact: Fact) {
        // The receiver outlives the sampler.
        let _ = self.0.send(Dated { time, pid, tid, fact });
    }
}
