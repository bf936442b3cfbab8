//! The text of the source files that a trace names, where it can be trusted to be what ran.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use stackloom_model::Header;

const LARGEST_FILE_BYTES: u64 = 8 << 20;
const LONGEST_LINE_CHARS: usize = 300;

/// Which files may be read. A trace can name any file, and may be a stranger's.
#[derive(Clone, Debug)]
pub enum SourceFiles {
    /// For the user's own terminal: any file whose name ends in `.py`.
    Python,
    /// For a page that is served: any file in these folders, given by their real paths.
    Within(Vec<PathBuf>),
}

pub struct SourceFile {
    text: String,
    /// False if the trace is from another machine, and this copy is newer than it, as any fresh
    /// checkout is. Then nothing tells whether it is the same code.
    pub is_unchanged: bool,
}

impl SourceFiles {
    pub fn within(folders: &[PathBuf]) -> Result<Self> {
        let real = |folder: &PathBuf| {
            let path = folder.canonicalize();
            path.with_context(|| format!("cannot find the folder {}", folder.display()))
        };
        Ok(Self::Within(folders.iter().map(real).collect::<Result<_>>()?))
    }

    /// The error is a sentence that says why there is no text.
    pub fn read(&self, header: &Header, file: &str) -> Result<SourceFile> {
        ensure!(!file.is_empty(), "The trace does not name this function's file.");
        // Even looking for a file on a share would make Windows log in to the host that a trace names.
        let is_shared = file.chars().take(2).all(|character| matches!(character, '/' | '\\'));
        let found = (!is_shared).then(|| Path::new(file).canonicalize().ok()).flatten();
        let path = found.with_context(|| format!("{file} is not on this machine."))?;
        match self {
            Self::Python => {
                ensure!(path.extension() == Some("py".as_ref()), "{file} is not Python.")
            }
            Self::Within(folders) => ensure!(
                folders.iter().any(|folder| path.starts_with(folder)),
                "{file} is out of reach; give its folder to “stackloom view” with --source-root."
            ),
        }
        let unreadable = || format!("{file} cannot be read.");
        let metadata = path.metadata().with_context(unreadable)?;
        let is_small = metadata.is_file() && metadata.len() <= LARGEST_FILE_BYTES;
        ensure!(is_small, "{file} is not a file of at most 8 MB.");

        let began =
            header.clock.wall.map(|wall| SystemTime::UNIX_EPOCH + Duration::from_nanos(wall));
        let is_older = began.zip(metadata.modified().ok()).map(|(began, written)| written <= began);
        let is_this_machine = || gethostname::gethostname().eq_ignore_ascii_case(&header.host);
        ensure!(
            is_older != Some(false) || !is_this_machine(),
            "{file} has changed since the recording, so its lines are not shown."
        );
        let bytes = std::fs::read(&path).with_context(unreadable)?;
        let text = encoding_rs::UTF_8.decode(&bytes).0.into();
        Ok(SourceFile { text, is_unchanged: is_older == Some(true) })
    }

    /// One line without its indentation, if the file is at hand and unchanged since the recording.
    pub fn line(&self, header: &Header, file: &str, line: u32) -> Option<String> {
        let source = self.read(header, file).ok().filter(|source| source.is_unchanged)?;
        Some(source.lines().nth((line as usize).checked_sub(1)?)?.trim().into())
    }
}

impl SourceFile {
    /// Very long ones are cut.
    pub fn lines(&self) -> impl Iterator<Item = &str> {
        self.text.lines().map(|line| {
            line.char_indices().nth(LONGEST_LINE_CHARS).map_or(line, |(end, _)| &line[..end])
        })
    }
}
