use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, ensure};
use stackloom_query::DiffFlags;

use super::diff;
use crate::printing::say;

/// Record two commands in turn, several times each, and compare their runs as `diff` does
#[derive(clap::Args)]
pub struct Args {
    /// The command before, in quotes; it is split into words as by a shell, but none runs it
    #[arg(value_parser = words)]
    before: Words,
    /// The command after
    #[arg(value_parser = words)]
    after: Words,
    /// How often to run each
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Keep the traces in this folder, as before-1.loom, after-1.loom and so on
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// Flags for `record`, in quotes, such as '--sudo --rate 2000'
    #[arg(long, value_name = "FLAGS", value_parser = words, allow_hyphen_values = true)]
    record_with: Option<Words>,
    #[command(flatten)]
    outputs: diff::Outputs,
    #[command(flatten)]
    flags: DiffFlags,
}

#[derive(Clone)]
struct Words(Vec<String>);

fn words(text: &str) -> Result<Words, &'static str> {
    let words = shlex::split(text).ok_or("a quote is not closed")?;
    if words.is_empty() { Err("it is empty") } else { Ok(Words(words)) }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let scratch = tempfile::tempdir()?;
    let folder = args.keep.as_deref().unwrap_or(scratch.path());
    match args.record_all(folder) {
        Ok([before, after]) => diff::compare(&args.flags, [&before, &after], &args.outputs),
        Err(error) => diff::cannot_compare(&args.flags, error),
    }
}

impl Args {
    fn record_all(&self, folder: &Path) -> Result<[Vec<PathBuf>; 2]> {
        std::fs::create_dir_all(folder)
            .with_context(|| format!("cannot make the folder {}", folder.display()))?;
        let sides = [("before", &self.before), ("after", &self.after)];
        let mut traces = [Vec::new(), Vec::new()];
        for round in 1..=self.runs {
            say(format!("round {round} of {}", self.runs));
            // Each goes first in turn, so that a machine that warms up or slows down hits both alike.
            for side in if round % 2 == 1 { [0, 1] } else { [1, 0] } {
                let (name, command) = sides[side];
                let trace = folder.join(format!("{name}-{round}.loom"));
                self.record(command, &trace)?;
                traces[side].push(trace);
            }
        }
        Ok(traces)
    }

    fn record(&self, command: &Words, trace: &Path) -> Result<()> {
        let mut recorder = Command::new(std::env::current_exe()?);
        recorder.args(["record", "--quiet", "--output"]).arg(trace);
        recorder.args(self.record_with.iter().flat_map(|flags| &flags.0));
        // Standard output is for the comparison.
        recorder.arg("--").args(&command.0).stdin(Stdio::null()).stdout(std::io::stderr());
        let status = recorder.status()?;
        ensure!(status.success(), "`{}` failed ({status})", command.0.join(" "));
        Ok(())
    }
}
