//! What the sampling side hands to the naming side.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use stackloom_model::{Loss, Nanos, WaitReason};
use stackloom_resolve::{Code, CodeKey, Mapped};

use crate::thread_copy::ThreadCopy;

#[derive(Serialize, Deserialize)]
pub enum Fact {
    /// A process was found, or has run a new program.
    ProcessStart {
        parent: u32,
        name: String,
        command: String,
    },
    ProcessRenamed(String),
    ProcessEnd {
        status: i32,
        signal: u8,
    },
    Code(CodeKey, Code),
    /// A thread without a name goes by that of its process.
    ThreadStart(Option<String>),
    ThreadRenamed(String),
    ThreadEnd,
    /// Where the thread is in the `Ran`s that follow.
    Running(Option<Arc<ThreadCopy>>),
    /// The thread was ready for `runnable`, and then ran for `running`.
    Ran {
        running: Nanos,
        runnable: Nanos,
    },
    /// Where the thread is in the `Waited`s that follow. One that waits for a CPU and has no copy
    /// is where it last ran.
    Waiting {
        copy: Option<Arc<ThreadCopy>>,
        reason: WaitReason,
        /// By a signal or a debugger.
        is_stopped: bool,
    },
    Waited(Nanos),
    /// The file or the peer of the `Waiting` that follows.
    NextWaitIsFor(String),
    Lost(Loss),
    Note(String),
    /// It holds an open file, so another process has to open its own. Skipping a variant would
    /// renumber any that came after it.
    #[serde(skip)]
    Mapped(Mapped),
}

#[derive(Serialize, Deserialize)]
pub struct Dated {
    pub time: Nanos,
    pub pid: u32,
    /// For a fact about a process, that of its first thread.
    pub tid: u32,
    pub fact: Fact,
}

impl Dated {
    /// About as much memory as it takes.
    pub(crate) fn bytes(&self) -> usize {
        let copied = match &self.fact {
            Fact::Running(Some(copy)) | Fact::Waiting { copy: Some(copy), .. } => {
                size_of_val(&*copy.stack) + size_of_val(&*copy.python)
            }
            _ => 0,
        };
        size_of::<Self>() + copied
    }
}

/// The facts of the present tick.
pub struct Outbox {
    pub facts: Vec<Dated>,
    /// The end of the period that the tick stands for.
    pub time: Nanos,
    pub period: Nanos,
}

impl Outbox {
    pub fn new(time: Nanos, period: Nanos) -> Self {
        Self { facts: Vec::new(), time, period }
    }

    pub fn push(&mut self, pid: u32, tid: u32, fact: Fact) {
        self.push_at(self.time, pid, tid, fact);
    }

    pub fn push_at(&mut self, time: Nanos, pid: u32, tid: u32, fact: Fact) {
        self.facts.push(Dated { time, pid, tid, fact });
    }
}
