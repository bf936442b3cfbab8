//! The file that a command writes: private, and in its place only once it is whole.

use std::fs;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use stackloom_session::StagedFile;

use crate::printing::wrong_call;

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
    if fs::canonicalize(source)
        .is_ok_and(|source| fs::canonicalize(path).is_ok_and(|path| path == source))
    {
        return Err(wrong_call("the output would replace its source; give it another name"));
    }
    let mut staged = StagedFile::create(path)?;
    buffered(&mut staged.file).with_context(|| format!("{} was not written", path.display()))?;
    staged.replace()
}
