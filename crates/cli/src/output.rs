//! The file that a command writes: private, and in its place only once it is whole.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};

use crate::reading::wrong_call;

/// `-` is standard output. `source` is the file being read, which must not be replaced.
pub fn write(
    path: &Path,
    source: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let buffered = |out: &mut dyn Write| {
        let mut out = BufWriter::with_capacity(1 << 16, out);
        write(&mut out)?;
        anyhow::Ok(out.flush()?)
    };
    if path == "-" {
        return buffered(&mut std::io::stdout().lock());
    }
    let failure = || format!("cannot write {}", path.display());
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return buffered(&mut File::options().write(true).open(path).with_context(failure)?);
    }
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    if fs::canonicalize(source).is_ok_and(|source| source == target) {
        return Err(wrong_call("the output would replace its source; give it another name"));
    }
    let folder = target.parent().unwrap_or(&target);
    fs::metadata(folder).with_context(failure)?;
    let mut file = tempfile::NamedTempFile::new_in(folder).with_context(failure)?;
    buffered(file.as_file_mut()).with_context(failure)?;
    file.persist(&target).map_err(|failed| failed.error).with_context(failure)?;
    Ok(())
}
