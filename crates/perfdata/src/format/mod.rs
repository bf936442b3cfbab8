//! The layout of perf.data, as `perf.data-file-format.txt` and `perf_event.h` describe it.

pub(crate) mod attr;
pub(crate) mod cursor;
mod input;
mod open;
pub(crate) mod record;
pub(crate) mod recording;
pub(crate) mod stream;

pub use open::is_perf_data;
