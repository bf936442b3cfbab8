//! Accounts for the wall time of one interval of one thread or task.
//!
//! A [`History`] keeps what every thread did, and explains any [`Subject`] in it. [`WhyAnalysis`]
//! and [`FrameWhyAnalysis`] choose a subject as they read, and let the history forget the rest.

mod causes;
mod choice;
mod ended_ranges;
mod event_loop;
mod explain;
mod frame;
mod history;
mod node;
mod result;
mod sampled_calls;
mod shared_server;
mod spans;
mod task_logs;
mod tasks;
#[cfg(test)]
mod tests;
mod timeline;

pub use choice::{FrameWhyAnalysis, WhyAnalysis};
pub use frame::FrameChoice;
pub use history::{History, Subject};
pub use result::{Activity, Await, Cause, OutboundCall, Part, Why};
pub(crate) use sampled_calls::{SampledCalls, Wanted, handler};
pub use spans::Span;
pub use timeline::{CpuSample, ThreadLog, Timeline};
