//! What the commands that record share.

pub mod background;
mod flags;
mod foreground;
mod signals;
pub mod telling;

pub use flags::{CaptureFlags, TargetFlags, megabytes, seconds};
pub use foreground::{Foreground, Stopper};
