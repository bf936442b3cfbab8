//! The file that a command writes: private, and in its place only once it is whole.

use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use stackloom_session::{StagedFile, is_source};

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
    if is_source(path, source) {
        return Err(wrong_call("the output would replace its source; give it another name"));
    }
    let mut staged = StagedFile::for_export(path)?;
    buffered(&mut staged.file).with_context(|| format!("{} was not written", path.display()))?;
    staged.replace()
}
