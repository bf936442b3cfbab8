//! What the sampling thread hands to the thread that names and records it.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};

use stackloom_model::{Nanos, WaitReason};
use stackloom_resolve::{Code, CodeKey, Mapped};

use crate::thread_copy::ThreadCopy;

pub enum Fact {
    /// A process was found, or has run a new program. `tid` is its pid.
    Program {
        parent: u32,
        name: String,
        command: String,
    },
    ProcessEnd {
        status: Option<i32>,
    },
    Mapped(Mapped),
    Code(CodeKey, Code),
    ThreadStart {
        name: String,
    },
    /// Of the thread and, for a first thread that has no Python name, of its process.
    Renamed {
        name: String,
        is_pythons: bool,
    },
    ThreadEnd,
    /// The thread was ready for `runnable`, and then ran for `running`.
    Ran {
        copy: Option<Box<ThreadCopy>>,
        running: Nanos,
        runnable: Nanos,
    },
    /// Describes the wait that the next `Waited`s are in.
    Blocked {
        copy: Option<Box<ThreadCopy>>,
        reason: WaitReason,
    },
    Waited {
        duration: Nanos,
    },
    Note(String),
}

pub struct Dated {
    pub time: Nanos,
    pub pid: u32,
    pub tid: u32,
    pub fact: Fact,
}

#[derive(Default)]
pub struct Queue {
    pub facts: Vec<Dated>,
    /// No later fact has an earlier time.
    pub horizon: Nanos,
}

#[derive(Default)]
pub struct Shared {
    queue: Mutex<Queue>,
    /// Of the stacks that have been copied and not yet named.
    pub backlog_bytes: AtomicU64,
    pub code_epoch: AtomicU32,
    pub samples: AtomicBool,
    pub waits: AtomicBool,
    pub is_ending: AtomicBool,
}

/// Beyond this the sampler leaves out ticks, and weights the next samples.
pub const MAX_BACKLOG_BYTES: u64 = 24 << 20;

impl Shared {
    pub fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Fact {
    pub fn bytes(&self) -> u64 {
        match self {
            Self::Ran { copy: Some(copy), .. } | Self::Blocked { copy: Some(copy), .. } => {
                (size_of_val(&*copy.stack) + size_of_val(&*copy.python)) as u64
            }
            _ => 0,
        }
    }
}

/// The facts of the present tick.
#[derive(Default)]
pub struct Outbox {
    pub facts: Vec<Dated>,
    /// The end of the period that the tick stands for.
    pub time: Nanos,
    pub period: Nanos,
}

impl Outbox {
    pub fn push(&mut self, pid: u32, tid: u32, fact: Fact) {
        self.facts.push(Dated { time: self.time, pid, tid, fact });
    }
}
