//! One event: what every kind has in common, and the typed meanings.

use serde::{Deserialize, Serialize};

use crate::{Counter, FrameId, ModuleId, Nanos, StackId, StringId, TaskId, ThreadId, TypeId};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Event {
    pub time: Nanos,
    /// The thread that `stack` belongs to.
    pub thread: ThreadId,
    pub stack: StackId,
    /// What the source calls this event, and the layout of `payload`.
    pub event_type: TypeId,
    pub cpu: Option<u16>,
    pub payload: ByteRange,
    /// [`crate::Tagged`] attributes of the record around the payload, such as a perf sample's
    /// registers and branch stack.
    pub attributes: ByteRange,
    /// What the event means to an analysis, whatever its source calls it.
    pub kind: Kind,
}

/// A run of [`crate::Batch::bytes`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ByteRange {
    pub start: u32,
    pub len: u32,
}

impl ByteRange {
    /// Appends `bytes` to `arena`, and says where they went.
    #[inline]
    pub fn append(arena: &mut Vec<u8>, bytes: &[u8]) -> Self {
        if bytes.is_empty() {
            return Self::default();
        }
        let start = arena.len() as u32;
        arena.extend_from_slice(bytes);
        Self { start, len: bytes.len() as u32 }
    }

    #[inline]
    pub fn of(self, arena: &[u8]) -> &[u8] {
        &arena[self.start as usize..][..self.len as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    /// Means only what its fields say.
    #[default]
    Generic,
    /// The thread was running. The sample stands for `duration` of CPU time, which is `period` in
    /// the unit of its timer or counter.
    ///
    /// Beside a `task`, `step` is a number that changes whenever the event loop begins another
    /// callback. It tells one long step of a task from many short ones. Without a task it is 0.
    Sample {
        duration: Nanos,
        period: u64,
        task: TaskId,
        step: u16,
        gil: Gil,
    },
    /// The thread was seen off the CPU, by a capture that sees no switches.
    WaitSample {
        duration: Nanos,
        state: State,
        reason: WaitReason,
        task: TaskId,
        step: u16,
        gil: Gil,
    },
    /// `task` was seen suspended, in the coroutines of `stack`.
    TaskSample {
        duration: Nanos,
        task: TaskId,
    },
    /// A CPU passed from one thread to another; either is `NONE` if idle or unknown. `state`,
    /// `reason`, `gil`, `task` and `step` are those of `from`.
    ///
    /// The event's thread is one of the two: Linux takes the stack as `from` starts to wait, ETW
    /// as `to` ends its wait. Where stacks are rationed, this one stands for `weight` short waits
    /// of the thread, and the others have weight 0.
    Switch {
        from: ThreadId,
        to: ThreadId,
        state: State,
        reason: WaitReason,
        gil: Gil,
        task: TaskId,
        step: u16,
        weight: u32,
    },
    /// Describes the wait that the thread is in: one that began before the recording, or a long
    /// one whose switch came without a stack.
    Waiting {
        state: State,
        reason: WaitReason,
        gil: Gil,
        task: TaskId,
    },
    /// `target` became runnable. The event's thread is the waker only if `by` is `Thread`.
    Wake {
        target: ThreadId,
        by: Waker,
    },
    /// `range` pairs a `Begin` with its `End` within one process. `task` is the asyncio task or
    /// greenlet that made the mark, if one did.
    ///
    /// A request that a process served is a range too, with a number from
    /// [`crate::MarkRange::FIRST_REQUEST`] up. Its task may be known only at its `End`.
    Mark {
        name: StringId,
        phase: Phase,
        range: u64,
        task: TaskId,
    },
    /// A call to another server has ended, after `duration`. The thread, the stack and the task are
    /// those that made it. `operation` is the shape of what was asked, if that could be read.
    /// Without a task, `step` tells apart the jobs that a thread runs for an event loop.
    Outbound {
        operation: StringId,
        peer: StringId,
        duration: Nanos,
        task: TaskId,
        step: u16,
    },
    /// The wait that the thread is in is for this file, or for a socket with this peer.
    WaitTarget {
        name: StringId,
    },
    Call {
        frame: FrameId,
    },
    /// Ends the thread's innermost open call.
    Return,
    /// A present call began. The payload is a [`crate::Present`].
    Present {
        swapchain: u64,
    },
    /// A process began, ran a new program, or was there when the recording began.
    ProcessStart {
        parent: u32,
        command: StringId,
    },
    /// `status` is as a shell gives it, or -1 if unknown. `signal` ended the process, unless it is 0.
    ProcessEnd {
        status: i32,
        signal: u8,
    },
    /// A reading for the process of the event's thread.
    Counter {
        counter: Counter,
        value: u64,
    },
    ThreadStart,
    ThreadEnd,
    ModuleLoad {
        module: ModuleId,
        start: u64,
        size: u64,
    },
    ModuleUnload {
        module: ModuleId,
        start: u64,
    },
    /// In the `stretch` that ends now, the thread made `count` waits of one reason that have no
    /// events of their own. `blocked` and `runnable` are their nanoseconds. The events of one
    /// stretch have the same time, and no switch of the thread lies within it.
    BriefWaits {
        stretch: Nanos,
        reason: WaitReason,
        count: u32,
        blocked: u32,
        runnable: u32,
    },
    /// A sampled allocation, which stands for about `count` of them with `bytes` in all. `block`
    /// is its number in the recording. `is_earlier` says that it was made before this trace began,
    /// and is told because it is still alive.
    Allocation {
        block: u64,
        bytes: u64,
        count: u32,
        allocator: Allocator,
        is_earlier: bool,
    },
    /// `bytes` of a block's bytes were freed. Only a mapping can be freed in part.
    Free {
        block: u64,
        bytes: u64,
    },
    /// A sampled page fault, which stands for `bytes` that were touched for the first time or, with
    /// `is_copy`, copied because another process shared them.
    Fault {
        bytes: u64,
        is_copy: bool,
    },
}

/// The provider of [`Kind::Allocation`] and [`Kind::Free`].
pub const HEAP_PROVIDER: &str = "Heap";
/// The provider of [`Kind::Fault`].
pub const FAULTS_PROVIDER: &str = "Pages";

/// Where an allocation's memory came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Allocator {
    /// `malloc`, a relative of it, or C++'s `new`.
    #[default]
    Malloc,
    /// Python's own allocator of objects.
    Python,
    /// An anonymous `mmap`, whose pages take no memory until they are touched.
    Mapping,
}

impl Kind {
    /// Whether it begins or ends a request.
    #[inline]
    pub fn is_request(&self) -> bool {
        matches!(*self, Self::Mark { phase: Phase::Begin | Phase::End, range, .. }
            if range >= crate::MarkRange::FIRST_REQUEST)
    }
}

/// What a thread does after it leaves a CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    #[default]
    Blocked,
    Runnable,
    Exited,
}

/// A source that cannot tell says `Other`, and the analysis then reads the stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub enum WaitReason {
    #[default]
    Other,
    Sleep,
    Lock,
    Gil,
    Io,
    Network,
    Pipe,
    Poll,
    Child,
    PageFault,
    Preempted,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum Waker {
    #[default]
    Unknown,
    Thread,
    Timer,
    Interrupt,
}

/// Whether the thread held its interpreter's GIL. `Unknown` also where there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Gil {
    #[default]
    Unknown,
    Held,
    Released,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    #[default]
    Instant,
    Begin,
    End,
}
