//! Opens any source, and starts, names, controls and stops recordings.
//!
//! - [`open`] gives a file or a running session as one kind of source, and [`TraceSession`] reads
//!   it event by event, on the clock of your choice.
//! - [`Recorder`] records in this process, under a WPR profile.
//! - [`Server`] gives such a recording a name, by which a [`Session`] controls it from elsewhere.

mod files;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod named;
mod open;
#[cfg_attr(not(target_os = "linux"), allow(unused, reason = "parts serve named sessions"))]
mod recording;
mod trace_session;
#[cfg(not(any(target_os = "linux", all(windows, target_arch = "x86_64"))))]
mod unsupported;
#[cfg(all(windows, target_arch = "x86_64"))]
mod windows;

pub use files::{StagedFile, is_source};
#[cfg(target_os = "linux")]
use linux as platform;
#[cfg(target_os = "linux")]
pub use linux::print_present_functions;
#[cfg(target_os = "linux")]
pub use named::{Disposal, Link, RUNTIME_DIR, Server, Session, socket_folder};
pub use open::{OPENER, open};
pub use platform::{HeldCommand, support, total_memory};
pub use recording::*;
pub use stackloom_open::{DEFAULT_SOURCE, EtlOptions, OpenOptions, at_recorded_pace, live_name};
#[cfg(all(windows, target_arch = "x86_64"))]
pub use stackloom_windows::{dump, guard};
pub use trace_session::{Record, TimeBase, Timestamps, TraceSession};
#[cfg(not(any(target_os = "linux", all(windows, target_arch = "x86_64"))))]
use unsupported as platform;
#[cfg(all(windows, target_arch = "x86_64"))]
use windows as platform;
