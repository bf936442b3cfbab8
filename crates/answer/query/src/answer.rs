//! A query's result, which can be written as JSON or as text.

use std::io::{Result, Write};

use serde::Serialize;
use stackloom_analysis::text::Detail;

pub(crate) const DEFAULT_ROWS: usize = 25;

pub trait Answer {
    /// One line, without its end. It always holds every row and whole stacks.
    fn write_json(&self, out: &mut dyn Write) -> Result<()>;

    fn write_text(&self, out: &mut dyn Write) -> Result<()>;
}

/// How much of an answer its text shows.
#[derive(Clone, Copy, clap::Args)]
pub struct DetailFlags {
    /// Show up to N rows of a table; a tree gets finer as N grows [default: 25]
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Show whole stacks
    #[arg(long)]
    pub stacks: bool,
}

impl DetailFlags {
    pub fn detail(self) -> Detail {
        Detail { rows: self.limit.unwrap_or(DEFAULT_ROWS), stacks: self.stacks, brief: false }
    }
}

struct WithLayout<T, F> {
    result: T,
    write_text: F,
}

impl<T: Serialize, F: Fn(&mut dyn Write, &T) -> Result<()>> Answer for WithLayout<T, F> {
    fn write_json(&self, out: &mut dyn Write) -> Result<()> {
        // Small writes through `dyn Write` would take longer than the analysis.
        let mut out = std::io::BufWriter::new(out);
        serde_json::to_writer(&mut out, &self.result)?;
        out.flush()
    }

    fn write_text(&self, out: &mut dyn Write) -> Result<()> {
        (self.write_text)(out, &self.result)
    }
}

pub(crate) fn answer<T: Serialize + 'static>(
    result: T,
    write_text: impl Fn(&mut dyn Write, &T) -> Result<()> + 'static,
) -> Box<dyn Answer> {
    Box::new(WithLayout { result, write_text })
}
