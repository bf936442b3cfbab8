//! The kernel and portable captures on Linux.
#![cfg(target_os = "linux")]

mod cgroup;
mod exit;
mod kernel;
mod observer;
mod options;
mod portable;
mod procfs;
mod remote;
mod thread_copy;
mod waits;

pub use cgroup::cgroup_processes;
pub use kernel::{
    KernelCapture, Obstacle, REQUESTS_PROVIDER, print_present_functions, tracepoints_matching,
};
pub use options::{Counter, Economy, Options, Stacks, Target, Tracepoints};
pub use portable::{ParentSockets, SamplingParent, dump, start_portable};
pub use stackloom_sampler::clock::now;
pub use stackloom_sampler::{SYSTEM_PROVIDER, SystemEvent, SystemTypes};
