//! What a recording tells of itself.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use stackloom_model::{CaptureKind, Loss, Nanos};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Support {
    Honoured,
    Approximated,
    Unavailable,
}

/// How one keyword, stack, provider or counter of a profile fares here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Element {
    pub kind: String,
    pub name: String,
    pub support: Support,
    /// What stands in for it, or why nothing does.
    pub detail: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Started {
    pub capture: CaptureKind,
    /// Why a better capture was passed over.
    pub fallback: Option<String>,
    pub elements: Vec<Element>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SessionMode {
    File,
    Memory,
    /// Keeps nothing, and only serves live readers.
    #[default]
    Live,
}

/// From an event's time until it is in a live reader's socket. Zero until one has read.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Latency {
    pub p50: Nanos,
    pub p99: Nanos,
    pub max: Nanos,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReaderStatus {
    pub pid: u32,
    pub queued_bytes: u64,
    pub missed_events: u64,
}

/// What has become of the periods that were to be sent to a collector.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PushStatus {
    pub url: String,
    pub sent: u64,
    pub queued: u64,
    pub dropped: u64,
    /// By a collector that took the rest of their period.
    pub rejected_profiles: u64,
    pub last_error: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    pub mode: SessionMode,
    /// The recorder's.
    pub pid: u32,
    pub target_pid: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_target_pids: Vec<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target_cgroup: Option<PathBuf>,
    pub capture: Option<CaptureKind>,
    pub profiles: Vec<String>,
    /// Why the recording is over, once it is.
    pub ended: Option<String>,
    pub error: Option<String>,
    pub duration_ns: Nanos,
    pub events: u64,
    pub lost_events: u64,
    pub lost_buffers: u64,
    pub losses: BTreeMap<Loss, u64>,
    /// Of the ring if there is one, else of the captures, in units of `buffer_bytes`.
    pub buffers_in_use: u64,
    pub buffers_total: u64,
    pub buffer_bytes: u64,
    pub latency_ns: Latency,
    pub readers: Vec<ReaderStatus>,
    /// What live readers, present and past, were too slow for. The recording itself has these.
    pub missed_by_readers: u64,
    /// Whether each is on.
    pub providers: BTreeMap<String, bool>,
    pub file: Option<PathBuf>,
    pub file_bytes: u64,
    pub snapshots: Vec<PathBuf>,
    /// How often a rule matched and the interval or the limit forbade a snapshot.
    pub snapshots_skipped: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub push: Option<PushStatus>,
    pub notes: Vec<String>,
}

impl Status {
    pub(super) const MAX_NOTES: usize = 64;

    pub(super) fn set_buffer_use(&mut self, (used_bytes, total_bytes): (u64, u64)) {
        self.buffers_in_use = used_bytes.div_ceil(self.buffer_bytes);
        self.buffers_total = total_bytes.div_ceil(self.buffer_bytes);
    }

    pub(super) fn note(&mut self, note: &str) {
        if self.notes.len() < Self::MAX_NOTES && !self.notes.iter().any(|known| known == note) {
            self.notes.push(note.into());
        }
    }
}
