//! All that a recording needs of Windows, under the names that `linux` has.

mod captures;
mod etw;
mod machine;
mod plan;
mod process;

pub use captures::{
    Machine, PRIVILEGED_CAPTURE, add_provider, ancestors, check_privileged, monitor,
    needs_privileged, start_captures, support,
};
pub use machine::total_memory;
pub use process::{HeldCommand, ProcessWatch};
pub use stackloom_win32::now;
