//! How a process ended.

use stackloom_model::Kind;

/// From a status as `wait` gives it. There is none if the parent reaped the process unseen.
pub fn process_end(wait_status: Option<i32>) -> Kind {
    match wait_status {
        None => Kind::ProcessEnd { status: -1, signal: 0 },
        Some(raw) if libc::WIFSIGNALED(raw) => {
            let signal = libc::WTERMSIG(raw);
            Kind::ProcessEnd { status: 128 + signal, signal: signal as u8 }
        }
        Some(raw) => Kind::ProcessEnd { status: libc::WEXITSTATUS(raw), signal: 0 },
    }
}
