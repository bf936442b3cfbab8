//! The tree of parts, before it has names.

use stackloom_model::{GC_FRAME, Nanos, StringId, TaskId, ThreadId, WaitReason, Waker};

use super::result::{Activity, OutboundCall, Part};
use super::timeline::OutboundSpan;
use crate::PathId;
use crate::names::Names;

/// See [`Part`].
#[derive(Clone, Debug, Default)]
pub(super) struct Node {
    pub state: Activity,
    pub thread: ThreadId,
    pub task: TaskId,
    pub path: PathId,
    pub nanos: Nanos,
    pub count: u64,
    pub reason: Option<WaitReason>,
    pub woken_by: Option<Waker>,
    pub waker: ThreadId,
    pub ended_by_exit: bool,
    pub throttled_to_millicpus: Option<u64>,
    pub outbound: Option<OutboundSpan>,
    pub request: Option<StringId>,
    pub is_queued_at_server: bool,
    pub parts: Vec<Node>,
}

impl Node {
    /// Whether its own parts say what it waited for. Those of a wait for a CPU only had the CPU.
    pub fn waits_for_parts(&self) -> bool {
        self.state == Activity::Blocked || !self.task.is_none() || self.is_queued_at_server
    }

    pub fn is_collecting(&self, names: &Names) -> bool {
        let tables = names.tables;
        let mut frames = names.paths.frames(self.path);
        self.state == Activity::Running
            && frames.any(|frame| *tables[tables.function_of(frame).name] == *GC_FRAME)
    }

    pub fn named(&self, names: &mut Names) -> Part {
        let mut part = self.named_alone(names);
        part.parts = self.parts.iter().map(|node| node.named(names)).collect();
        part
    }

    pub fn named_alone(&self, names: &mut Names) -> Part {
        let tables = names.tables;
        Part {
            state: self.state,
            thread: names.thread(self.thread),
            task: (!self.task.is_none()).then(|| tables[tables[self.task].name].clone()),
            location: names.location(self.path),
            total_ns: self.nanos,
            count: self.count,
            reason: self.reason,
            woken_by: self.woken_by,
            waker: (!self.waker.is_none()).then(|| names.thread(self.waker)),
            ended_by_exit: self.ended_by_exit,
            garbage_collection: self.is_collecting(names),
            throttled_to_millicpus: self.throttled_to_millicpus,
            outbound: self.outbound.map(|call| OutboundCall {
                peer: tables[call.peer].clone(),
                operation: tables[call.operation].clone(),
            }),
            request: self.request.map(|name| tables[name].clone()),
            queued_at_server: self.is_queued_at_server,
            parts: Vec::new(),
        }
    }
}
