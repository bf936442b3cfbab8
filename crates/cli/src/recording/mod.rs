//! What the commands that record share.

#[cfg(target_os = "linux")]
pub mod background;
mod flags;
#[cfg_attr(not(target_os = "linux"), path = "console.rs")]
mod foreground;
#[cfg(target_os = "linux")]
mod signals;
pub mod telling;

pub use flags::{CaptureFlags, TargetFlags, megabytes, seconds};
pub use foreground::{Foreground, Stopper};
