//! Folders on systems other than Linux, where they are known by their paths.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;

pub struct Folder(PathBuf);

/// What stands at a name that is to be written.
pub enum Entry {
    /// Nothing, a file, or anything else that would be moved aside.
    Plain,
    #[expect(dead_code, reason = "links are always moved aside here")]
    Link(PathBuf),
    /// A device or a pipe.
    Stream(File),
}

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self(path.into()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn unnamed_file(&self) -> Option<File> {
        None
    }
}

/// `path` is in a [`Folder`].
pub fn entry(path: &Path, _link_target: Option<&Path>) -> Result<Entry> {
    let is_stream = match cfg!(windows) {
        true => path.as_os_str().eq_ignore_ascii_case(r"\\.\NUL"),
        false => path.symlink_metadata().is_ok_and(|entry| !entry.is_file() && !entry.is_symlink()),
    };
    Ok(if is_stream {
        Entry::Stream(File::options().write(true).open(path)?)
    } else {
        Entry::Plain
    })
}

pub fn give_name(_: &File, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
