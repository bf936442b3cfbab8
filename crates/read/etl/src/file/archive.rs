//! A zip file of logs, as PerfView and Visual Studio save them, with the symbols that it holds.

use std::fs::File;
use std::io::{Read, Seek};

use anyhow::{Context, Result, bail, ensure};
use zip::ZipArchive;

/// An archive may unpack to this many times its size, and to this much in any case.
const LARGEST_EXPANSION: u64 = 100;
const SMALLEST_ALLOWANCE: u64 = 256 << 20;

pub fn is_archive(head: &[u8]) -> bool {
    head.starts_with(b"PK\x03\x04")
}

pub struct Archive {
    zip: ZipArchive<File>,
    /// Of the entries, without their folders.
    names: Vec<String>,
    allowance: u64,
}

impl Archive {
    pub fn open(file: File) -> Result<Self> {
        let allowance = (file.metadata()?.len() * LARGEST_EXPANSION).max(SMALLEST_ALLOWANCE);
        let zip =
            ZipArchive::new(file).context("the zip file is cut short or damaged; copy it again")?;
        let paths = (0..zip.len()).map(|index| zip.name_for_index(index)?.ok());
        let names = paths.map(|path| Some(path?.rsplit(['/', '\\']).next()?.to_string()));
        let names = names.map(Option::unwrap_or_default).collect();
        Ok(Self { zip, names, allowance })
    }

    /// The names and contents of the `.etl` files.
    pub fn logs(&mut self) -> Result<Vec<(String, File)>> {
        let mut logs = Vec::new();
        for (index, name) in self.names.clone().into_iter().enumerate() {
            // The archiver of macOS adds a `._` file of attributes for each entry.
            if name.to_lowercase().ends_with(".etl") && !name.starts_with("._") {
                let file = self.unpack(index).with_context(|| format!("cannot unpack {name}"))?;
                logs.push((name, file));
            }
        }
        if logs.is_empty() {
            bail!("it is a zip file with no .etl file in it");
        }
        Ok(logs)
    }

    pub fn files_named(&mut self, name: &str) -> Vec<File> {
        let has_name = |index: &usize| self.names[*index].eq_ignore_ascii_case(name);
        let indexes: Vec<_> = (0..self.names.len()).filter(has_name).collect();
        indexes.into_iter().filter_map(|index| self.unpack(index).ok()).collect()
    }

    /// Into a file without a name, which nothing has to delete.
    fn unpack(&mut self, index: usize) -> Result<File> {
        let entry = self.zip.by_index(index)?;
        let size = entry.size();
        ensure!(
            size <= self.allowance,
            "it would be over {LARGEST_EXPANSION} times the zip file's size; if you trust it, \
             unpack it yourself"
        );
        self.allowance -= size;
        let mut file = tempfile::tempfile()?;
        std::io::copy(&mut entry.take(size), &mut file)?;
        file.rewind()?;
        Ok(file)
    }
}
