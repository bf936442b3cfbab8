//! All that a recording needs of Linux. Another system supplies the same names.

mod captures;
mod keywords;
mod machine;
mod plan;
mod process;

pub use captures::{add_provider, available_capture, start, support};
pub use machine::{as_user, is_same_file, is_trusted, total_memory, user};
pub use process::{HeldCommand, ProcessWatch};
pub use stackloom_linux::now;
pub use stackloom_linux::print_present_functions;
