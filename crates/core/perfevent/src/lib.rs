//! What Linux's perf_event writes, whether it is read from a ring or from a perf.data file.

mod record;
mod tracepoint;

pub use record::{Comm, Fork, HEADER_SIZE, Mmap, Record, kind, misc};
pub use tracepoint::{FORMAT_ATTRIBUTE, declared_fields, tracepoint_type};
