//! One call for every source. The content decides the kind, never the name.

use std::fs::File;
use std::io::{Cursor, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail};
use stackloom_framelog::FrameLog;
use stackloom_model::{Needs, Source};
use stackloom_perfdata::PerfData;
use stackloom_store::Loom;

use crate::open_etl::{self, EtlOptions};

/// What `record` writes, and readers read, unless told otherwise.
pub const DEFAULT_SOURCE: &str = "trace.loom";

/// Enough to hold any format's signature, and a frame log's first lines.
const HEAD_BYTES: u64 = 4096;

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

/// Opens a file, standard input (`-`), or the running session `live:NAME`.
pub fn open(source: impl AsRef<Path>, options: &OpenOptions) -> Result<Box<dyn Source>> {
    let path = source.as_ref();
    if let Some(name) = live_name(path) {
        #[cfg(target_os = "linux")]
        return crate::Session::find(name)?.follow();
        #[cfg(not(target_os = "linux"))]
        bail!("cannot follow {name}: only Linux has named sessions");
    }
    let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
    open_stored(path, options).with_context(|| format!("cannot read {name}"))
}

fn open_stored(path: &Path, options: &OpenOptions) -> Result<Box<dyn Source>> {
    if path.join("data").is_file() {
        return Ok(Box::new(PerfData::open_folder(path, options.needs, &options.perf)?));
    }
    let (head, input) = Input::open(path)?;
    match head.as_slice() {
        [] => bail!("it is empty"),
        head if stackloom_etl::is_log(head) || stackloom_etl::is_archive(head) => {
            open_etl::open(path, input, options)
        }
        _ if !options.etl.more_files.is_empty() => {
            bail!("only .etl files can be read together; give one SOURCE")
        }
        head if stackloom_store::is_loom(head) => Ok(match input {
            Input::File(file) => {
                let size = file.metadata()?.len();
                Box::new(Loom::open(file, Some(size))?)
            }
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

/// A source's bytes, from the first one on.
pub(crate) enum Input {
    /// A regular file, which can be mapped and sought in.
    File(File),
    Pipe(Box<dyn Read + Send>),
}

impl Input {
    /// Also gives the first bytes.
    pub(crate) fn open(path: &Path) -> Result<(Vec<u8>, Self)> {
        let mut head = Vec::new();
        let mut pipe: Box<dyn Read + Send> = if path == "-" {
            Box::new(std::io::stdin())
        } else {
            let mut file = File::open(path)?;
            if file.metadata()?.is_file() {
                (&file).take(HEAD_BYTES).read_to_end(&mut head)?;
                file.rewind()?;
                return Ok((head, Self::File(file)));
            }
            Box::new(file)
        };
        pipe.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
        Ok((head.clone(), Self::Pipe(Box::new(Cursor::new(head).chain(pipe)))))
    }
}
