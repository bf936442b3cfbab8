//! What is known of a trace before its first event.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Nanos;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub format: Format,
    pub capture: Option<CaptureKind>,
    /// Tells this recording from all others, and is the same each time it is opened.
    pub id: Uuid,
    pub host: String,
    /// What was recorded, as a command line.
    pub command: String,
    pub clock: Clock,
    /// When the trace begins, on its clock. Times are shown to people from here.
    pub start: Nanos,
    /// The CPU time that one folded count stands for. Without it, each sample counts once.
    pub sample_period: Option<Nanos>,
    /// If any process has a [`crate::Kind::ProcessStart`], all that were recorded have. The threads
    /// of others are named only as wakers, or as rivals for a CPU.
    #[serde(default)]
    pub announces_all: bool,
    /// What made the flight recorder save this snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trigger: Option<Trigger>,
    /// Other facts for `info` to list, by name.
    pub facts: Vec<(String, String)>,
}

/// The stretch of one thread's time that met a snapshot rule.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trigger {
    /// As the user wrote it.
    pub rule: String,
    pub pid: u32,
    pub tid: u32,
    /// On the trace's clock. It can lie before the oldest event that the ring kept.
    pub from: Nanos,
    pub to: Nanos,
    /// The name of the range, if the stretch is one.
    pub range: Option<String>,
}

/// For display only: no consumer behaves differently for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub enum Format {
    #[default]
    #[serde(rename = "loom")]
    Loom,
    #[serde(rename = "perf.data")]
    PerfData,
    #[serde(rename = "etl")]
    Etl,
    #[serde(rename = "frame-log")]
    FrameLog,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum CaptureKind {
    Kernel,
    Portable,
    Etw,
}

/// Ties the trace's clock to others. Each is read at [`Header::start`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clock {
    /// Nanoseconds since the Unix epoch.
    pub wall: Option<u64>,
    /// The CPU's cycle counter, and its rate in Hz.
    pub cycles: Option<(u64, u64)>,
    /// The counter that stamped the source's records, and its rate in Hz, unless that is the
    /// trace's clock itself.
    pub raw: Option<(u64, u64)>,
}
