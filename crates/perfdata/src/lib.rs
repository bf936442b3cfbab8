//! Reads perf.data.

mod tracepoint;

pub use tracepoint::{FORMAT_ATTRIBUTE, declared_fields, tracepoint_type};
