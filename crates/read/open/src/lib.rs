//! Opens a trace of any kind. The content decides the kind, never the name.
//!
//! Nothing here records. `stackloom-session` adds `live:NAME`, so code that must take those too is
//! given an [`Opener`].

mod etl;
mod gzip;
mod input;
mod replay;

use std::path::Path;

use anyhow::{Context, Result, bail};
use stackloom_framelog::FrameLog;
use stackloom_model::{Needs, Source};
use stackloom_perfdata::PerfData;
use stackloom_store::{Loom, LoomFiles};

pub use crate::etl::EtlOptions;
pub use crate::input::HEAD_BYTES;
use crate::input::Input;
pub use crate::replay::at_recorded_pace;

/// What `record` writes, and readers read, unless told otherwise.
pub const DEFAULT_SOURCE: &str = "trace.loom";

/// A way to open sources: [`open_file`], or one that also follows running sessions.
pub type Opener = fn(&Path, &OpenOptions) -> Result<Box<dyn Source>>;

#[derive(Clone, Debug)]
pub struct OpenOptions {
    pub needs: Needs,
    pub etl: EtlOptions,
    pub perf: stackloom_perfdata::Options,
}

impl OpenOptions {
    pub fn new(needs: Needs) -> Self {
        Self { needs, etl: EtlOptions::default(), perf: Default::default() }
    }
}

/// The NAME of a source that is `live:NAME`.
pub fn live_name(source: &Path) -> Option<&str> {
    source.to_str()?.strip_prefix("live:")
}

/// Whether a file that starts with `head` is a recording by perf or ETW.
pub fn is_foreign_trace(head: &[u8]) -> bool {
    stackloom_perfdata::is_perf_data(head) || stackloom_etl::is_log(head)
}

/// Opens a file, or standard input (`-`).
pub fn open_file(path: &Path, options: &OpenOptions) -> Result<Box<dyn Source>> {
    let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
    open_stored(path, options).with_context(|| format!("cannot read {name}"))
}

fn open_stored(path: &Path, options: &OpenOptions) -> Result<Box<dyn Source>> {
    if path.join("data").is_file() {
        return Ok(Box::new(PerfData::open_folder(path, options.needs, &options.perf)?));
    }
    if path.is_dir() {
        return Ok(Box::new(LoomFiles::open_folder(path)?));
    }
    let (head, input) = Input::open(path)?;
    match head.as_slice() {
        [] => bail!("it is empty"),
        head if stackloom_etl::is_log(head) || stackloom_etl::is_archive(head) => {
            etl::open(path, input, &options.etl, options.needs)
        }
        _ if !options.etl.more_files.is_empty() => {
            bail!("only .etl files can be read together; give one SOURCE")
        }
        head if stackloom_store::is_loom(head) => Ok(match input {
            Input::File(file) => Box::new(LoomFiles::open(file)?),
            Input::Pipe(pipe) => Box::new(Loom::open(pipe, None)?),
        }),
        head if stackloom_perfdata::is_perf_data(head) => Ok(Box::new(match input {
            Input::File(file) => PerfData::open_file(file, options.needs, &options.perf)?,
            Input::Pipe(pipe) => PerfData::open_pipe(pipe, options.needs, &options.perf)?,
        })),
        head if stackloom_framelog::is_frame_log(head) => {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            Ok(Box::new(match input {
                Input::File(file) => FrameLog::open(file, &name)?,
                Input::Pipe(pipe) => FrameLog::open(pipe, &name)?,
            }))
        }
        _ => bail!("it is not a .loom trace, a perf.data file, an .etl file or a frame log"),
    }
}
