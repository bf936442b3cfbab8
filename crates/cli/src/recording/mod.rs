//! What the commands that record share.

#[cfg(target_os = "linux")]
pub mod background;
#[cfg(target_os = "linux")]
pub mod detached;
mod flags;
mod foreground;
pub mod messages;
#[cfg(windows)]
mod program;
#[cfg(target_os = "linux")]
pub mod push;
#[cfg_attr(not(target_os = "linux"), path = "console.rs")]
mod signals;

pub use flags::{CaptureFlags, TargetFlags};
pub use foreground::Foreground;

/// Ends a recording, from any thread.
pub type Stopper = std::sync::Arc<dyn Fn() + Send + Sync>;

/// On Windows a command's status has 32 bits, as that of a crash does. `ExitCode` has only 8, so
/// such a one ends this process at once.
pub fn exit_code(status: i32) -> std::process::ExitCode {
    u8::try_from(status).unwrap_or_else(|_| std::process::exit(status)).into()
}
