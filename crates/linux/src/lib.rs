//! The kernel and portable captures on Linux.
#![cfg(target_os = "linux")]

mod options;
mod system_events;

pub use options::{Counter, Options, Stacks, Target, Tracepoints};
pub use system_events::{SYSTEM_PROVIDER, SystemEvent, SystemTypes};
