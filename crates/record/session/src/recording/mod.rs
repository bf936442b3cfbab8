//! A running recording: one thread polls the captures, and another feeds the outputs.

mod in_process;
mod installed;
mod live;
mod options;
mod outputs;
mod polling;
mod recorder;
mod rules;
mod status;
mod triggers;

pub use in_process::launch_environment;
pub(crate) use in_process::{is_python, provider_name, start_in_process};
pub use options::{RecordOptions, Snapshots, Target};
pub(crate) use polling::{Captures, KindFilter};
pub use recorder::{Control, Recorder};
pub use rules::Rule;
pub use status::{Element, Latency, ReaderStatus, SessionMode, Started, Status, Support};
