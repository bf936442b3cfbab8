//! How a process ended.

use stackloom_model::Kind;

/// From a status as `wait` gives it. There is none if the parent reaped the process unseen.
pub fn process_end(wait_status: Option<i32>) -> Kind {
    let (status, signal) = status_and_signal(wait_status);
    Kind::ProcessEnd { status, signal }
}

pub fn status_and_signal(wait_status: Option<i32>) -> (i32, u8) {
    match wait_status {
        None => (-1, 0),
        Some(raw) if libc::WIFSIGNALED(raw) => {
            (128 + libc::WTERMSIG(raw), libc::WTERMSIG(raw) as u8)
        }
        Some(raw) => (libc::WEXITSTATUS(raw), 0),
    }
}
