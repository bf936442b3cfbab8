//! The portable capture, apart from what it asks of an operating system.
//!
//! It has two sides. The sampling side keeps the pace and only copies: [`sample`] drives a system's
//! [`Threads`], and hands what they saw over a [`Link`], as [`Fact`]s. The naming side is a
//! [`PortableCapture`], which turns the facts into events, or [`dump`]. So loading a library's
//! symbols delays no sample, and holds no thread stopped.
#![cfg(any(target_os = "linux", windows))]

mod budget;
mod capture;
pub mod clock;
mod dump;
mod events;
mod facts;
mod link;
mod options;
mod system;
mod system_events;
mod tasks;
mod thread_copy;
mod ticks;

pub use budget::{Allowance, Budget};
pub use capture::PortableCapture;
pub use dump::dump;
pub use facts::{Dated, Fact, Outbox};
pub use link::{Controls, Link, MAX_BACKLOG_BYTES, Queue, SamplingThread};
pub use options::Options;
pub use system::{Processes, Threads};
pub use system_events::{SYSTEM_PROVIDER, SystemEvent, SystemTypes};
pub use tasks::TaskSampler;
pub use thread_copy::ThreadCopy;
pub use ticks::sample;
