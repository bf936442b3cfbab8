//! A running recording: one thread polls the captures, and another feeds the outputs.

mod live;
mod options;
mod outputs;
mod polling;
mod recorder;
mod rules;
mod status;
mod triggers;

pub use options::{RecordOptions, Snapshots, Target};
pub(crate) use polling::{Captures, KindFilter};
pub use recorder::{Control, Recorder};
pub use rules::Rule;
pub use status::{Element, Latency, ReaderStatus, SessionMode, Started, Status, Support};
