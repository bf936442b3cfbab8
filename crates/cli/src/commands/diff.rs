use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use stackloom_query::{Comparison, DiffFlags, DiffQuery};
use stackloom_session::is_source;

use crate::output;
use crate::printing::{OutputFlags, say};
use crate::reading::Terminal;

/// The gate's status when there is nothing to judge. A regression has 1, and a wrong call 2.
const CANNOT_COMPARE: u8 = 3;

/// Show which lines and functions grew and shrank from one trace to another
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    outputs: Outputs,
    #[command(flatten)]
    query: DiffQuery,
}

#[derive(clap::Args)]
pub struct Outputs {
    /// Also write a differential flame graph, of the first run on each side
    #[arg(short = 'o', long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    format: OutputFlags,
}

pub fn run(args: Args) -> Result<ExitCode> {
    compare(&args.query.flags, args.query.paths(), &args.outputs)
}

pub fn compare(flags: &DiffFlags, paths: [&[PathBuf]; 2], outputs: &Outputs) -> Result<ExitCode> {
    let comparison = match flags.compare(&mut Terminal::default(), paths) {
        Ok(comparison) => comparison,
        Err(error) => return cannot_compare(flags, error),
    };
    if let Some(path) = &outputs.svg {
        write_flame_graph(path, paths, &comparison)?;
    }
    let verdict = comparison.require_within_limit();
    let printed = match outputs.svg.as_ref().is_some_and(|path| path == "-") {
        true => Ok(ExitCode::SUCCESS),
        false => outputs.format.print(&*comparison.into_answer()),
    };
    // A closed pipe must not open the gate.
    verdict.and(printed)
}

pub fn cannot_compare(flags: &DiffFlags, error: anyhow::Error) -> Result<ExitCode> {
    if flags.fail_above.is_none() || error.is::<clap::Error>() {
        return Err(error);
    }
    say(format!("{error:#}"));
    Ok(ExitCode::from(CANNOT_COMPARE))
}

fn write_flame_graph(path: &Path, sources: [&[PathBuf]; 2], comparison: &Comparison) -> Result<()> {
    comparison.require_profiles()?;
    let [before, after] = sources.map(|runs| &runs[0]);
    let title = format!("From {} to {}", before.display(), after.display());
    // It must replace no source.
    let threatened = sources.into_iter().flatten().find(|source| is_source(path, source));
    output::write(path, threatened.unwrap_or(before), |out| {
        Ok(stackloom_export::svg::write_difference(out, comparison.sides(), &title)?)
    })
}
