//! Adds running sessions to the sources that `stackloom-open` reads.

use std::path::Path;

use anyhow::Result;
use stackloom_model::Source;
use stackloom_open::{OpenOptions, Opener, live_name, open_file};

/// [`open`], for code that is given the way to open its sources.
pub const OPENER: Opener = |source, options| open(source, options);

/// Opens a file, standard input (`-`), or the running session `live:NAME`.
pub fn open(source: impl AsRef<Path>, options: &OpenOptions) -> Result<Box<dyn Source>> {
    match live_name(source.as_ref()) {
        None => open_file(source.as_ref(), options),
        #[cfg(target_os = "linux")]
        Some(name) => crate::Session::find(name)?.follow(),
        #[cfg(not(target_os = "linux"))]
        Some(name) => anyhow::bail!("cannot follow {name}: only Linux has named sessions"),
    }
}
