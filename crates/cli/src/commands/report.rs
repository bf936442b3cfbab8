use std::process::ExitCode;

use stackloom_query::ReportQuery;

use crate::printing::OutputFlags;
use crate::reading::Terminal;

/// Show where the time went, and what was waited for
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    query: ReportQuery,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.output.print(&*args.query.answer(&mut Terminal::default())?)
}
