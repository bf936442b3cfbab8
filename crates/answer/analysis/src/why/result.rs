//! The answer of `why`.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{Nanos, WaitReason, Waker};

use crate::marks::MarkFields;
use crate::states::Evidence;
use crate::{Location, ThreadName};

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Why {
    /// The name of the mark range or the frame; empty for a bare interval.
    pub subject: Arc<str>,
    /// Those that the range was given.
    pub fields: MarkFields,
    /// The rule that made this snapshot, if this is what met it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trigger: Option<String>,
    /// How long the range had lasted when the trace begins. That is no part of the duration.
    pub lost_ns: Nanos,
    /// The trace ended before the range did.
    pub unfinished: bool,
    #[serde(flatten)]
    pub thread: ThreadName,
    /// From the trace's start.
    pub time_ns: Nanos,
    pub duration_ns: Nanos,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frame: Option<u64>,
    /// A frame's swap chain's median frame time. Its causes are of its time beyond a typical frame.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub typical_ns: Option<Nanos>,
    /// That of the requests of a request's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub median_ns: Option<Nanos>,
    /// It is a call that was found in samples, so its start and its end are estimates.
    pub sampled_edges: bool,
    /// Its thread served other requests meanwhile, and the trace does not tell their time from its own.
    pub includes_other_requests: bool,
    /// Where the task or greenlet that opened the range was suspended; the longest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub awaits: Vec<Await>,
    /// The greatest first.
    pub causes: Vec<Cause>,
    /// They add up to the duration; the greatest first.
    pub parts: Vec<Part>,
    pub evidence: Evidence,
    pub sampled: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    #[default]
    Running,
    Runnable,
    Blocked,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Part {
    pub state: Activity,
    #[serde(flatten)]
    pub thread: ThreadName,
    /// The part is this task's, not its thread's. If blocked it was suspended, and if runnable it
    /// waited for its event loop.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<Arc<str>>,
    #[serde(flatten)]
    pub location: Location,
    pub total_ns: Nanos,
    /// How many waits it is made of.
    pub count: u64,
    /// A blocked part has none only if it stands for time that the trace says nothing of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<WaitReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub woken_by: Option<Waker>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waker: Option<ThreadName>,
    /// Nothing woke it until its process exited.
    pub ended_by_exit: bool,
    /// It ran the garbage collector.
    pub garbage_collection: bool,
    /// It was runnable, and its cgroup had used up this limit, in thousandths of a CPU (0 if unknown).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttled_to_millicpus: Option<u64>,
    /// The call to another server, or the file, that the longest of its waits was for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outbound: Option<OutboundCall>,
    /// The request that a waker was serving for most of that time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<Arc<str>>,
    /// The thread is a server's, and `request` waited while that worked for other clients.
    pub queued_at_server: bool,
    /// What the waker, the awaited task, the holders of the GIL or the users of the CPU or the
    /// event loop did meanwhile.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct OutboundCall {
    pub peer: Arc<str>,
    /// Empty if it could not be read.
    pub operation: Arc<str>,
}

/// Where chains of waits end: in a thread that ran or queued, or in a wait with no known waker.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Cause {
    #[serde(flatten)]
    pub part: Part,
    /// How many threads and processes did the same at this place. The part names the chief one.
    pub threads: usize,
    pub processes: usize,
    /// How much of the part's time lies under its stack.
    pub focus_ns: Nanos,
    /// Who had the CPU that it queued for longest, and how many others had it too.
    pub behind: Option<ThreadName>,
    pub other_rivals: usize,
    /// The waits that lead here, from the interval's own thread on.
    pub via: Vec<Part>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Await {
    pub task: Arc<str>,
    #[serde(flatten)]
    pub location: Location,
    pub total_ns: Nanos,
}
