//! Gathers what reading an `.etl` takes: the files of the recording, and where symbols are.

use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use stackloom_model::{Needs, Source};
use stackloom_symbols::pe::PeSearch;

use crate::input::Input;

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct EtlOptions {
    /// The recording's other files, such as the kernel's log beside the user's.
    pub more_files: Vec<PathBuf>,
    /// PDB and PE files, folders of them, and symbol stores.
    pub symbols: Vec<PathBuf>,
    pub symbol_server: Option<String>,
}

pub(crate) fn open(
    path: &Path,
    input: Input,
    options: &EtlOptions,
    needs: Needs,
) -> Result<Box<dyn Source>> {
    let mut search = PeSearch::default();
    for place in &options.symbols {
        search.add_place(place)?;
    }
    // WPR saves the symbols of precompiled .NET code in a folder beside the trace.
    let beside = path.with_added_extension("NGENPDB");
    if beside.is_dir() {
        search.add_place(&beside)?;
    }
    if let Some(url) = &options.symbol_server {
        search.set_server(url)?;
    }

    let mut files = vec![(path.display().to_string(), seekable(input)?)];
    let mut seen = vec![path.canonicalize().ok()];
    for other in &options.more_files {
        let (name, real) = (other.display().to_string(), other.canonicalize().ok());
        // `--with *.etl` names the first file again.
        if real.is_none() || !seen.contains(&real) {
            let file = Input::open(other).and_then(|(_, input)| seekable(input));
            files.push((name.clone(), file.context(name)?));
            seen.push(real);
        }
    }
    stackloom_etl::open(files, needs, search)
}

/// A log is read twice, so what comes through a pipe is kept in a file without a name.
fn seekable(input: Input) -> Result<File> {
    match input {
        Input::File(file) => Ok(file),
        Input::Pipe(mut pipe) => {
            let mut file = tempfile::tempfile()?;
            std::io::copy(&mut pipe, &mut file)?;
            file.rewind()?;
            Ok(file)
        }
    }
}
