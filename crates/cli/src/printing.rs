//! Results go to standard output, and messages to standard error.

use std::io::{BufWriter, StdoutLock, Write};
use std::process::ExitCode;

use anyhow::Result;
use stackloom_model::printable;
use stackloom_query::Answer;
pub use stackloom_query::wrong_call;

#[derive(clap::Args)]
pub struct OutputFlags {
    /// Print JSON, which always holds every row and whole stacks
    #[arg(long)]
    json: bool,
}

impl OutputFlags {
    pub fn print(&self, answer: &dyn Answer) -> Result<ExitCode> {
        let mut out = stdout();
        if self.json {
            answer.write_json(&mut out)?;
            writeln!(out)?;
        } else {
            answer.write_text(&mut out)?;
        }
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

/// A closed standard error is no reason to stop.
pub fn say(text: impl AsRef<str>) {
    let mut message = String::new();
    for (number, line) in text.as_ref().lines().enumerate() {
        message +=
            &format!("{}{}\n", if number == 0 { "stackloom: " } else { "  " }, printable(line));
    }
    let _ = std::io::stderr().write_all(message.as_bytes());
}

pub fn stdout() -> BufWriter<StdoutLock<'static>> {
    BufWriter::with_capacity(1 << 16, std::io::stdout().lock())
}

/// Writes one line of JSON. A closed pipe stays an I/O error, which ends a command quietly.
pub fn write_json(out: &mut impl Write, value: &impl serde::Serialize) -> std::io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    writeln!(out)
}

/// Prints a result as JSON, or as `text` lays it out.
pub fn print<T: serde::Serialize>(
    result: &T,
    json: bool,
    text: impl FnOnce(&mut dyn Write, &T) -> std::io::Result<()>,
) -> Result<()> {
    let mut out = stdout();
    if json {
        write_json(&mut out, result)?;
    } else {
        text(&mut out, result)?;
    }
    Ok(out.flush()?)
}
