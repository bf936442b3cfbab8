//! What this crate asks of the system.

use std::fs::File;
use std::io::Result;

use stackloom_etl::Record;
use stackloom_model::Nanos;
use uuid::Uuid;

use crate::{Enable, Properties};

/// A session as its controller or as its consumer knows it.
pub type Handle = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    Flush,
    Stop,
}

/// A session's counters since its start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    pub events_lost: u32,
    pub buffers_lost: u32,
    pub bytes_in_use: u64,
    pub bytes: u64,
}

/// Each method is one call of the system's, or little more.
pub trait Etw: Send + Sync {
    /// The time on the clock of the records.
    fn now(&self) -> Nanos;

    /// `QueryAllTraces`.
    fn session_names(&self) -> Vec<String>;

    fn is_running(&self, pid: u32) -> bool;

    /// `StartTrace`. A name that is taken gives [`std::io::ErrorKind::AlreadyExists`], and too
    /// many sessions give [`std::io::ErrorKind::QuotaExceeded`].
    fn start(&self, name: &str, properties: &Properties) -> Result<Handle>;

    /// `ControlTrace`.
    fn control(&self, name: &str, control: Control) -> Result<Statistics>;

    /// Sets the whole machine's sampling interval, in 100 ns, and returns the one before.
    fn swap_sample_interval(&self, interval: u32) -> Result<u32>;

    /// `TraceStackTracingInfo`, with each event's class and opcode.
    fn set_kernel_stacks(&self, session: Handle, events: &[(Uuid, u8)]) -> Result<()>;

    /// `TraceSystemTraceEnableFlagsInfo`.
    fn set_kernel_flags(&self, session: Handle, groups: [u32; 8]) -> Result<()>;

    /// `EnableTraceEx2`, with one of the `EVENT_CONTROL_CODE_*`.
    fn enable(&self, session: Handle, provider: &Enable, code: u32) -> Result<()>;

    /// `OpenTrace`, for a real-time session's records with their raw timestamps.
    fn open(&self, name: &str) -> Result<Handle>;

    /// `ProcessTrace`. It returns once the session has stopped or `consumer` is closed.
    fn process(&self, consumer: Handle, take: &mut dyn FnMut(&Record)) -> Result<()>;

    /// `CloseTrace`.
    fn close(&self, consumer: Handle);

    /// Writes one empty event as `provider`.
    fn write_event(&self, provider: Uuid) -> Result<()>;

    /// Opens a file by the path that the kernel has for it.
    fn open_file(&self, nt_path: &str) -> Result<File>;
}
