use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use stackloom_query::{Comparison, DiffQuery};

use crate::output;
use crate::printing::OutputFlags;
use crate::reading::Terminal;

/// Show which functions grew and shrank from one trace to another
#[derive(clap::Args)]
pub struct Args {
    /// Also write a differential flame graph
    #[arg(short = 'o', long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    query: DiffQuery,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let comparison = args.query.compare(&mut Terminal::default())?;
    if let Some(path) = &args.svg {
        write_flame_graph(path, &args.query, &comparison)?;
    }
    let verdict = comparison.require_within_limit();
    let printed = match args.svg.is_some_and(|path| path == *"-") {
        true => Ok(ExitCode::SUCCESS),
        false => args.output.print(&*comparison.into_answer()),
    };
    // A closed pipe must not open the gate.
    verdict.and(printed)
}

fn write_flame_graph(path: &Path, query: &DiffQuery, comparison: &Comparison) -> Result<()> {
    comparison.require_profiles()?;
    let title = format!("From {} to {}", query.a.display(), query.b.display());
    // It must replace neither source.
    let is_a = path.canonicalize().ok() == query.a.canonicalize().ok();
    output::write(path, if is_a { &query.a } else { &query.b }, |out| {
        Ok(stackloom_export::svg::write_difference(out, comparison.sides(), &title)?)
    })
}
