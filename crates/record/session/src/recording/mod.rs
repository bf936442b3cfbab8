//! A running recording: one thread polls the captures, and another feeds the outputs.

mod captures;
mod in_process;
mod installed;
mod live;
mod monitor;
mod options;
mod outputs;
mod periods;
mod polling;
mod recorder;
mod renaming;
mod rules;
mod shared;
mod sinks;
mod start;
mod status;

pub(crate) use captures::{Captures, KindFilter};
pub use in_process::launch_environment;
pub(crate) use in_process::{is_python, provider_name, start_in_process};
pub(crate) use monitor::{Monitor, Wanted};
pub use options::{Cgroup, RecordOptions, Rotate, Snapshots, Target};
pub use periods::PeriodReader;
pub use recorder::{Control, Recorder};
pub use rules::Rule;
pub use start::available_capture;
pub(crate) use start::{Refusal, check_plan};
pub use status::{
    Element, Latency, PushStatus, ReaderStatus, SessionMode, Started, Status, Support,
};
