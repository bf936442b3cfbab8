//! The kernel and portable captures on Linux.
#![cfg(target_os = "linux")]

mod budget;
mod exit;
mod kernel;
mod observer;
mod options;
mod portable;
mod procfs;
mod remote;
mod system_events;
mod thread_copy;
mod waits;

pub use kernel::{
    KernelCapture, Obstacle, REQUESTS_PROVIDER, print_present_functions, tracepoints_matching,
};
pub use options::{Counter, Options, Stacks, Target, Tracepoints};
pub use portable::{PortableCapture, dump};
pub use system_events::{SYSTEM_PROVIDER, SystemEvent, SystemTypes};

/// The monotonic clock, which every Linux recording runs on.
pub fn now() -> stackloom_model::Nanos {
    let time = nix::time::ClockId::CLOCK_MONOTONIC.now();
    time.map_or(0, |time| std::time::Duration::from(time).as_nanos() as u64)
}
