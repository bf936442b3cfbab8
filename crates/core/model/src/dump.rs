//! Every thread of some processes at one moment.

use crate::{Collector, Gil, Nanos, StackId, Tables, TaskId, WaitReason};

pub struct Dump {
    /// The one that was asked for and its descendants, each after its parent.
    pub processes: Vec<DumpedProcess>,
    pub tables: Tables,
    pub notes: Vec<String>,
}

#[derive(Default)]
pub struct DumpedProcess {
    pub pid: u32,
    pub parent: u32,
    pub name: String,
    pub command: String,
    /// Such as `3.14t`.
    pub python: Option<String>,
    pub threads: Vec<DumpedThread>,
    /// The suspended asyncio tasks.
    pub tasks: Vec<(TaskId, StackId)>,
}

pub struct DumpedThread {
    pub tid: u32,
    pub name: String,
    /// By a signal or a debugger.
    pub is_stopped: bool,
    /// `None` if it is running.
    pub wait: Option<WaitReason>,
    pub place: Position,
}

/// Where a thread was.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    pub stack: StackId,
    pub task: TaskId,
    pub step: u16,
    pub gil: Gil,
}

impl Collector {
    /// The tables and the notes of a [`Dump`] whose stacks were named here.
    pub fn into_tables_and_notes(mut self) -> (Tables, Vec<String>) {
        let mut batch = Default::default();
        self.drain(Nanos::MAX, &mut batch);
        (self.names.into_tables(), batch.notes)
    }
}
