//! All that a recording needs of Linux. Another system supplies the same names.

mod captures;
mod cgroup_target;
mod keywords;
mod machine;
mod monitor;
mod plan;
mod process;

pub use captures::{
    Machine, PRIVILEGED_CAPTURE, add_provider, check_privileged, monitor, needs_privileged,
    start_captures, support,
};
pub use machine::{as_user, total_memory, user};
pub use monitor::ancestors;
pub use process::{HeldCommand, ProcessWatch};
pub use stackloom_linux::now;
pub use stackloom_linux::print_present_functions;
