//! Results go to standard output, and messages to standard error.

use std::io::{BufWriter, StdoutLock, Write};

use anyhow::Result;
use stackloom_analysis::text;
use stackloom_model::printable;

/// How a result is printed.
#[derive(clap::Args)]
pub struct DetailFlags {
    /// Print JSON, which always holds every row and whole stacks
    #[arg(long)]
    pub json: bool,
    /// Show up to N rows of a table; a tree gets finer as N grows [default: 25]
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Show whole stacks
    #[arg(long)]
    pub stacks: bool,
}

impl DetailFlags {
    pub fn get(&self) -> text::Detail {
        text::Detail { rows: self.limit.unwrap_or(25), stacks: self.stacks, brief: false }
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

/// An error that ends the command with status 2.
pub fn wrong_call(message: impl std::fmt::Display) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{message}\n")).into()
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
