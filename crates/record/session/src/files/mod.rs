//! Every file that stackloom writes takes its place through here, so that none is ever half
//! written, and nothing is replaced that should not be.

mod guard;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "elsewhere.rs")]
mod os;
mod staged;

pub use guard::is_source;
pub use staged::StagedFile;
pub(crate) use staged::{Committed, Destination, cannot_write};
