//! The kernel and portable captures on Linux.
#![cfg(target_os = "linux")]

pub mod observer;
mod options;
pub mod procfs;
pub mod remote;
mod system_events;
pub mod thread_copy;
pub mod waits;

pub use options::{Counter, Options, Stacks, Target, Tracepoints};
pub use system_events::{SYSTEM_PROVIDER, SystemEvent, SystemTypes};
