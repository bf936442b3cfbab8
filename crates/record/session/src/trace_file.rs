//! Puts a new trace in place without ever losing the previous one.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::TempPath;

use crate::platform;

/// A file, with mode 0600, that takes its name only when committed. Dropped, it leaves no mark.
pub struct StagedFile {
    pub file: File,
    path: PathBuf,
    stage: Stage,
}

enum Stage {
    /// A device or a pipe.
    Direct,
    /// Nothing is left of it if this process is killed.
    #[cfg(target_os = "linux")]
    Unnamed,
    Hidden(TempPath),
}

impl StagedFile {
    pub fn create(path: &Path) -> Result<Self> {
        Self::stage(path).with_context(|| cannot_write(path))
    }

    fn stage(path: &Path) -> Result<Self> {
        let mut path = std::path::absolute(path)?;
        if cfg!(windows) && path.as_os_str().eq_ignore_ascii_case(r"\\.\NUL") {
            let file = File::options().write(true).open(&path)?;
            return Ok(Self { file, path, stage: Stage::Direct });
        }
        // A link or a pipe that another user planted is moved aside like any old file.
        let is_trusted = path.symlink_metadata().is_ok_and(|entry| platform::is_trusted(&entry));
        #[cfg(target_os = "linux")]
        if let Some(link) = platform::planted_link(if is_trusted { &path } else { folder(&path) }) {
            anyhow::bail!(
                "{} is another user's link, which root does not follow; name the real place",
                link.display()
            );
        }
        if let Ok(target) = path.metadata() {
            ensure!(!target.is_dir(), "it is a folder; name a file in it");
            if is_trusted && !target.is_file() {
                let file = File::options().write(true).open(&path)?;
                return Ok(Self { file, path, stage: Stage::Direct });
            } else if is_trusted && path.is_symlink() {
                path = path.canonicalize()?;
            }
        }
        #[cfg(target_os = "linux")]
        if let Some(file) = platform::unnamed_file(folder(&path)) {
            return Ok(Self { file, path, stage: Stage::Unnamed });
        }
        let staged = hidden().tempfile_in(folder(&path));
        // The library's message would name the temporary file.
        let (file, temporary) = staged.map_err(|error| io::Error::from(error.kind()))?.into_parts();
        Ok(Self { file, path, stage: Stage::Hidden(temporary) })
    }

    /// The file's place, and the name that it has until then.
    fn into_names(self) -> Result<(PathBuf, Option<TempPath>)> {
        let temporary = match self.stage {
            Stage::Direct => None,
            #[cfg(target_os = "linux")]
            Stage::Unnamed => {
                let link = |name: &Path| platform::give_name(&self.file, name);
                let named = hidden().make_in(folder(&self.path), link);
                Some(named.with_context(|| cannot_write(&self.path))?.into_temp_path())
            }
            Stage::Hidden(temporary) => Some(temporary),
        };
        Ok((self.path, temporary))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Keeps a previous file as `FILE.old`. [`Self::file`] may be written on afterwards.
    pub fn commit(self) -> Result<Committed> {
        let (path, temporary) = self.into_names()?;
        let Some(temporary) = temporary else { return Ok(Committed { path, displaced: false }) };
        let displaced = match fs::rename(&path, old_name(&path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => false,
            moved => moved.map(|()| true).with_context(|| {
                format!("cannot keep the previous trace as {}", old_name(&path).display())
            })?,
        };
        temporary.persist(&path).map_err(io::Error::from).with_context(|| cannot_write(&path))?;
        Ok(Committed { path, displaced })
    }

    /// As [`Self::commit`], but a previous file is not kept.
    pub fn replace(self) -> Result<()> {
        let (path, temporary) = self.into_names()?;
        let moved = temporary.map_or(Ok(()), |temporary| temporary.persist(&path));
        moved.map_err(io::Error::from).with_context(|| cannot_write(&path))
    }

    /// Fills the file through `write`, and commits it if that succeeds.
    pub fn fill(mut self, write: impl FnOnce(&mut File) -> Result<()>) -> Result<PathBuf> {
        write(&mut self.file).with_context(|| cannot_write(&self.path))?;
        Ok(self.commit()?.path)
    }
}

pub struct Committed {
    pub path: PathBuf,
    displaced: bool,
}

impl Committed {
    /// Removes the trace and puts the previous one back, unless the name has passed from `file` to
    /// another recording.
    pub fn undo(&self, file: &File) -> io::Result<()> {
        let named = self.path.symlink_metadata();
        if !named.is_ok_and(|named| named.is_file() && platform::is_same_file(&named, file)) {
            return Ok(());
        }
        fs::remove_file(&self.path)?;
        match self.displaced.then(|| fs::rename(old_name(&self.path), &self.path)) {
            Some(Err(error)) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }
}

fn hidden() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".stackloom-");
    builder
}

fn folder(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn old_name(path: &Path) -> PathBuf {
    path.with_added_extension("old")
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
