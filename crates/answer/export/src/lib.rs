//! Writes events in other tools' formats. Nothing here opens a source, or asks what kind it is.

pub mod firefox;
mod flame;
pub mod folded;
mod json;
mod loom;
pub mod otlp;
mod parquet;
mod perfetto;
pub mod pprof;
pub mod presentmon;
mod redact;
mod sample_log;
pub mod speedscope;
pub mod svg;
pub mod tables;

use anyhow::Result;
pub use loom::Loom;
pub use parquet::Parquet;
pub use perfetto::Perfetto;
pub use redact::Redacted;
pub use sample_log::SampleLog;
use stackloom_analysis::{Filter, NO_STACK, Scope, Weight};
use stackloom_model::{Batch, FrameId, FunctionKind, Header, Tables, Thread, Trace};
use uuid::Uuid;

/// An export that is fed batch by batch, and writes as early as its format allows.
pub trait Exporter {
    /// `trace` has absorbed `batch`, and `scope` has advanced over it.
    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) -> Result<()>;

    fn finish(self, trace: &Trace, scope: &Scope) -> Result<()>;
}

fn title(header: &Header) -> &str {
    if header.command.is_empty() { "stackloom trace" } else { &header.command }
}

/// A process that the trace does not name is called by its number.
fn process_name(tables: &Tables, thread: &Thread) -> String {
    match &*tables[thread.process] {
        "" => format!("pid {}", thread.pid),
        name => name.into(),
    }
}

/// Shown stacks tell only the lines of Python frames apart.
fn shown_line(tables: &Tables, frame: FrameId) -> u32 {
    if tables.function_of(frame).kind == FunctionKind::Python { tables[frame].line } else { 0 }
}

/// What pprof and OTLP call a weight, and its unit.
fn measure(weight: &Weight) -> (&str, &'static str) {
    match weight {
        Weight::Cpu => ("cpu", "nanoseconds"),
        Weight::OffCpu => ("off_cpu", "nanoseconds"),
        Weight::Wall => ("wall", "nanoseconds"),
        Weight::Event(name) => (name, "count"),
        Weight::Live => ("inuse_space", "bytes"),
        Weight::Peak => ("peak_space", "bytes"),
        Weight::Allocated => ("alloc_space", "bytes"),
        Weight::Touched => ("touched_space", "bytes"),
        Weight::Copied => ("copied_space", "bytes"),
    }
}

/// The first bytes of a hash that is the same on every host and in every release.
fn digest<const N: usize>(bytes: impl AsRef<[u8]>) -> [u8; N] {
    let digest = sha1_smol::Sha1::from(bytes).digest().bytes();
    std::array::from_fn(|index| digest[index])
}

/// A part of a trace is a trace of its own, whose id is the same each time that it is taken.
fn trace_id(header: &Header, filter: &Filter) -> Uuid {
    if filter.selects_all() {
        return header.id;
    }
    let Filter { pids, tids, from, to, mark, all_threads, fields, .. } = filter;
    let mut part = serde_json::json!([header.id, pids, tids, from, to, mark, all_threads]);
    if !fields.is_empty() {
        part = serde_json::json!([part, fields]);
    }
    uuid::Builder::from_sha1_bytes(digest(part.to_string())).into_uuid()
}
