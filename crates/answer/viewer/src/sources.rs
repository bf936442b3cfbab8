//! The source files that the viewer may show. The page cannot name one: it asks for a function, and
//! the trace says which file that is in.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const LARGEST: u64 = 8 << 20;

/// The default has no file in reach.
#[derive(Default)]
pub struct Sources {
    folders: Vec<PathBuf>,
}

impl Sources {
    pub fn within(folders: &[PathBuf]) -> Result<Self> {
        let real = |folder: &PathBuf| {
            folder
                .canonicalize()
                .with_context(|| format!("cannot find the folder {}", folder.display()))
        };
        Ok(Self { folders: folders.iter().map(real).collect::<Result<_>>()? })
    }

    pub(crate) fn read(&self, file: &str) -> Result<String> {
        ensure!(!self.folders.is_empty(), "A saved page holds no source code.");
        ensure!(!file.is_empty(), "The trace does not name this function's file.");
        // Even looking for a file on a share would make Windows log in to the host that a trace names.
        let is_shared = file.chars().take(2).all(|character| matches!(character, '/' | '\\'));
        let found = (!is_shared).then(|| Path::new(file).canonicalize().ok()).flatten();
        let path = found.with_context(|| format!("{file} is not on this machine."))?;
        ensure!(
            self.folders.iter().any(|folder| path.starts_with(folder)),
            "{file} is out of reach; give its folder to “stackloom view” with --source-root."
        );
        let is_small = path.metadata().is_ok_and(|found| found.is_file() && found.len() <= LARGEST);
        ensure!(is_small, "{file} is not a file of at most 8 MB.");
        let bytes = std::fs::read(&path).with_context(|| format!("{file} cannot be read."))?;
        Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
    }
}
