//! Puts a new file in place without ever losing the previous one.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempPath;

use super::guard::{self, Content};
use super::os::{self, Entry, Folder};

/// A name in a folder that is held open.
#[derive(Clone)]
pub struct Destination {
    folder: Arc<Folder>,
    /// The path as people know it.
    shown: PathBuf,
}

impl Destination {
    /// The name itself, even if it is that of a link.
    pub fn new(path: &Path) -> Result<Self> {
        let shown = std::path::absolute(path)?;
        Ok(Self { folder: Folder::open(shown.parent().unwrap_or(&shown))?.into(), shown })
    }

    pub fn shown(&self) -> &Path {
        &self.shown
    }

    /// The path to use.
    pub fn held(&self) -> PathBuf {
        let folder = self.folder.path();
        // A device of Windows, such as NUL, has no name in a folder.
        self.shown.file_name().map_or_else(|| folder.into(), |name| folder.join(name))
    }

    /// In the same folder, with `suffix` after the name.
    pub fn with_suffix(&self, suffix: &str) -> Self {
        let mut shown = self.shown.clone().into_os_string();
        shown.push(suffix);
        Self { folder: self.folder.clone(), shown: shown.into() }
    }

    fn old(&self) -> Self {
        self.with_suffix(".old")
    }

    /// Fails unless a trace may go here. Says whether something must be moved to `.old` for it.
    fn check(&self) -> Result<bool> {
        let is_taken = guard::check_for_trace(&self.held(), &self.shown)? != Content::Nothing;
        if is_taken {
            guard::check_for_trace(&self.old().held(), self.old().shown())?;
        }
        Ok(is_taken)
    }

    pub fn stage(&self) -> Result<StagedFile> {
        let destination = self.clone();
        if let Some(file) = self.folder.unnamed_file() {
            return Ok(StagedFile { file, destination, stage: Stage::Unnamed });
        }
        let staged = hidden().tempfile_in(self.folder.path());
        // The library's message would name the temporary file.
        let (file, temporary) = staged.map_err(|error| io::Error::from(error.kind()))?.into_parts();
        Ok(StagedFile { file, destination, stage: Stage::Hidden(temporary) })
    }

    /// Whether the name has not passed from `file` to another.
    pub fn is_name_of(&self, file: &File) -> bool {
        guard::is_name_of(&self.held(), file)
    }
}

/// A file, with mode 0600, that takes its name only when committed. Dropped, it leaves no mark.
pub struct StagedFile {
    pub file: File,
    stage: Stage,
    destination: Destination,
}

enum Stage {
    /// A device or a pipe.
    Direct,
    /// Nothing is left of it if this process is killed.
    Unnamed,
    Hidden(TempPath),
}

impl StagedFile {
    /// For a trace. Fails at once if [`Self::commit`] would replace anything but a trace.
    pub fn create(path: &Path) -> Result<Self> {
        let staged = Self::for_export(path)?;
        if !matches!(staged.stage, Stage::Direct) {
            staged.destination.check().with_context(|| cannot_write(path))?;
        }
        Ok(staged)
    }

    /// For a file that will [`Self::replace`] the previous one.
    pub fn for_export(path: &Path) -> Result<Self> {
        Self::follow(path).with_context(|| cannot_write(path))
    }

    fn follow(path: &Path) -> Result<Self> {
        const MOST_LINKS: usize = 40;
        let mut path = path.to_owned();
        for links in 0..MOST_LINKS {
            ensure!(!path.is_dir(), "it is a folder; name a file in it");
            ensure!(
                !path.to_string_lossy().ends_with(std::path::is_separator),
                "there is no such folder"
            );
            let destination = Destination::new(&path)?;
            match os::entry(&destination.held(), (links > 0).then_some(&path))? {
                Entry::Plain => return destination.stage(),
                Entry::Stream(file) => return Ok(Self { file, destination, stage: Stage::Direct }),
                Entry::Link(target) => path = destination.shown.with_file_name(target),
            }
        }
        bail!("it is a loop of links")
    }

    pub fn path(&self) -> &Path {
        &self.destination.shown
    }

    pub(crate) fn destination(&self) -> &Destination {
        &self.destination
    }

    /// Gives the file its name, after `make_room` has allowed that.
    fn put_in_place<T: Default>(
        self,
        make_room: impl FnOnce(&File, &Destination) -> Result<T>,
    ) -> Result<T> {
        let Self { file, stage, destination } = self;
        let put = || {
            let temporary = match stage {
                Stage::Direct => return Ok(T::default()),
                Stage::Unnamed => {
                    let link = |name: &Path| os::give_name(&file, name);
                    hidden().make_in(destination.folder.path(), link)?.into_temp_path()
                }
                Stage::Hidden(temporary) => temporary,
            };
            let outcome = make_room(&file, &destination)?;
            temporary.persist(destination.held()).map_err(io::Error::from)?;
            anyhow::Ok(outcome)
        };
        put().with_context(|| cannot_write(&destination.shown))
    }

    /// Keeps a previous trace as `FILE.old`. [`Self::file`] may be written on afterwards.
    pub fn commit(self) -> Result<Committed> {
        let destination = self.destination.clone();
        let displaced = self.put_in_place(|_, destination| {
            let (is_taken, old) = (destination.check()?, destination.old());
            if is_taken {
                fs::rename(destination.held(), old.held()).with_context(|| {
                    format!("cannot keep the previous trace as {}", old.shown.display())
                })?;
            }
            Ok(is_taken)
        })?;
        Ok(Committed { destination, displaced })
    }

    /// As [`Self::commit`], but a previous file is not kept. So a trace replaces only a `.loom`,
    /// and nothing else replaces a trace.
    pub fn replace(self) -> Result<()> {
        self.put_in_place(|mut file, destination| {
            file.rewind()?;
            let new = Content::of(file)?;
            file.seek(io::SeekFrom::End(0))?;
            guard::check_for_export(new, &destination.held(), &destination.shown)
        })
    }

    /// Fills the file through `write`, and commits it if that succeeds.
    pub fn fill(mut self, write: impl FnOnce(&mut File) -> Result<()>) -> Result<PathBuf> {
        write(&mut self.file).with_context(|| cannot_write(self.path()))?;
        Ok(self.commit()?.destination.shown)
    }
}

pub struct Committed {
    destination: Destination,
    displaced: bool,
}

impl Committed {
    /// Removes the trace and puts the previous one back, unless the name has passed from `file` to
    /// another recording.
    pub fn undo(&self, file: &File) -> Result<()> {
        let Self { destination, displaced } = self;
        if !destination.is_name_of(file) {
            return Ok(());
        }
        let undone = fs::remove_file(destination.held()).and_then(|()| {
            match displaced.then(|| fs::rename(destination.old().held(), destination.held())) {
                Some(Err(error)) if error.kind() != ErrorKind::NotFound => Err(error),
                _ => Ok(()),
            }
        });
        undone.with_context(|| format!("cannot remove {}", destination.shown.display()))
    }
}

fn hidden() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".stackloom-");
    builder
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
