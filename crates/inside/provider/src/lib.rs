//! The shared memory through which a traced process sends marks, calls, presents and allocations.
//!
//! A process makes its memory at its first event, maps one page of it, and tells the recorders that it can reach. A
//! recorder that starts later finds the memory among the process's open files. Each recorder claims
//! one slot of it and opens a gate for the events that it wants; with every gate shut, an event
//! costs three loads. Threads fill chunks of each open slot, and the recorder hands them back.
//!
//! [`send`] is the traced process's side, and needs no Python. [`Recorder`] is the other. All that
//! depends on the operating system is in `os`.

mod clock;
mod events;
pub mod fault;
pub mod heap;
mod hooks;
mod installation;
mod launch;
#[cfg_attr(target_os = "linux", path = "os/linux/mod.rs")]
#[cfg_attr(windows, path = "os/windows/mod.rs")]
#[cfg_attr(not(any(target_os = "linux", windows)), path = "os/unsupported.rs")]
mod os;
mod process;
mod record;
#[cfg_attr(
    not(any(target_os = "linux", windows)),
    allow(dead_code, reason = "no process is ever found")
)]
mod recorder;
mod ring;
pub mod send;
mod shared;
#[cfg(all(test, target_os = "linux"))]
mod tests;
#[cfg(any(windows, test))]
mod tracelogging;
mod view;

pub use events::{Events, FRAMES_PROVIDER, PYTHON_GUID, PYTHON_PROVIDER};
pub use installation::Installation;
pub use launch::{Instrument, Preloads, launch_environment, new_token};
pub use record::PresentNews;
#[cfg(target_os = "linux")]
pub use recorder::Group;
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub use recorder::simulation;
pub use recorder::{HeapNews, Options, Recorder};
