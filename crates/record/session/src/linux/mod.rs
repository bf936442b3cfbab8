//! All that a recording needs of Linux. Another system supplies the same names.

mod captures;
mod files;
mod keywords;
mod machine;
mod plan;
mod process;

pub use captures::{add_provider, available_capture, start, support};
pub use files::{give_name, is_same_file, is_trusted, planted_link, unnamed_file};
pub use machine::{as_user, total_memory, user};
pub use process::{HeldCommand, ProcessWatch};
pub use stackloom_linux::now;
pub use stackloom_linux::print_present_functions;
