//! What the commands that record share.

#[cfg(target_os = "linux")]
pub mod background;
#[cfg(target_os = "linux")]
pub mod detached;
mod flags;
#[cfg_attr(not(target_os = "linux"), path = "console.rs")]
mod foreground;
#[cfg(target_os = "linux")]
mod signals;
pub mod telling;

pub use flags::{CaptureFlags, TargetFlags};
pub use foreground::Foreground;

/// Ends a recording, from any thread.
pub type Stopper = std::sync::Arc<dyn Fn() + Send + Sync>;
