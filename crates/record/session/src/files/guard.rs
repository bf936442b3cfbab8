//! What an output may replace.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use same_file::Handle;

/// What stands at a path.
#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    /// Nothing, or an empty file.
    Nothing,
    /// A link or a pipe that is not to be written through. It holds no data of its own.
    Link,
    Loom,
    /// A recording by perf or ETW.
    ForeignTrace,
    Other,
}

impl Content {
    pub fn at(path: &Path) -> io::Result<Self> {
        match path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::Nothing),
            Err(error) => Err(error),
            Ok(entry) if entry.is_dir() => Ok(Self::Other),
            Ok(entry) if !entry.is_file() => Ok(Self::Link),
            Ok(entry) if entry.len() == 0 => Ok(Self::Nothing),
            Ok(_) => Self::of(&File::open(path)?),
        }
    }

    /// Reads on from the file's position.
    pub fn of(file: &File) -> io::Result<Self> {
        let mut head = Vec::new();
        file.take(stackloom_open::HEAD_BYTES).read_to_end(&mut head)?;
        Ok(match &head[..] {
            [] => Self::Nothing,
            head if stackloom_store::is_loom(head) => Self::Loom,
            head if stackloom_open::is_foreign_trace(head) => Self::ForeignTrace,
            _ => Self::Other,
        })
    }
}

/// Fails unless a trace may take the place of what is at `path`, which people know as `shown`.
pub fn check_for_trace(path: &Path, shown: &Path) -> Result<Content> {
    let (name, remedy) =
        (shown.file_name().unwrap_or_default().display(), "remove it, or choose another name");
    let content =
        Content::at(path).with_context(|| format!("{name} may not be a trace; {remedy}"))?;
    if content == Content::Other {
        bail!("{name} is not a trace, and would be lost; {remedy}");
    }
    Ok(content)
}

/// Fails unless an export of the kind `new` may replace what is at `path`, of which no copy is kept.
pub fn check_for_export(new: Content, path: &Path, shown: &Path) -> Result<()> {
    let old = match new {
        Content::Loom => check_for_trace(path, shown)?,
        _ => Content::at(path).unwrap_or(Content::Other),
    };
    if old == Content::ForeignTrace || (old == Content::Loom && new != Content::Loom) {
        bail!("it is a trace, and would be lost; remove it, or choose another name");
    }
    Ok(())
}

/// Whether `output` is the file that `source` is read from, by whatever links. `-` is standard input.
pub fn is_source(output: &Path, source: &Path) -> bool {
    let regular = |path: &Path| path.is_file().then(|| Handle::from_path(path).ok()).flatten();
    let source = if source == "-" { Handle::stdin().ok() } else { regular(source) };
    source.is_some() && source == regular(output)
}

/// Whether `path` itself, and no link, is a name of `file`.
pub fn is_name_of(path: &Path, file: &File) -> bool {
    let is_same =
        || io::Result::Ok(Handle::from_path(path)? == Handle::from_file(file.try_clone()?)?);
    path.symlink_metadata().is_ok_and(|entry| entry.is_file()) && is_same().unwrap_or(false)
}
