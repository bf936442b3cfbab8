use std::process::ExitCode;

use stackloom_query::InfoQuery;

use crate::printing::OutputFlags;
use crate::reading::Terminal;

/// Show a trace's header facts and event counts
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    query: InfoQuery,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.output.print(&*args.query.answer(&mut Terminal::default())?)
}
