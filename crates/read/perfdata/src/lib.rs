//! Reads perf.data.
//!
//! `format` knows the bytes: it finds the records and puts them in perf's order. `convert` gives
//! them their meaning, as events with named threads and stacks.

pub mod attributes;
mod code;
mod convert;
mod files;
mod format;
mod options;
mod source;

pub use code::RecordedCode;
pub use format::attr::{Attr, sample_type};
pub use format::is_perf_data;
pub use options::{Interface, Options, ScriptStacks};
pub use source::PerfData;

/// The provider of every event that is no tracepoint.
pub const PROVIDER: &str = "perf";
