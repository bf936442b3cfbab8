//! Opens any source, and starts, names, controls and stops recordings.

mod open;

pub use open::{DEFAULT_SOURCE, OpenOptions, open};
