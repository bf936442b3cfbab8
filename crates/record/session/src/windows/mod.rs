//! All that a recording needs of Windows, under the names that `linux` has.

mod captures;
mod etw;
mod machine;
mod plan;
mod process;

pub use captures::{add_provider, available_capture, start, support};
pub use machine::{is_same_file, is_trusted, total_memory};
pub use process::{HeldCommand, ProcessWatch};
pub use stackloom_win32::now;
