use std::process::ExitCode;

use stackloom_query::WhyQuery;

use crate::printing::OutputFlags;
use crate::reading::Terminal;

/// Account for the wall time of a request, a mark range, a call, a frame or an interval of one thread
///
/// By itself it takes what triggered a snapshot, or else the slowest request, or else the longest
/// mark range. With --request or --mark it takes the longest of that name; the other filters narrow
/// the choice. With --tid it takes that thread, from --from to --to or for all of its life.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    query: WhyQuery,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.output.print(&*args.query.answer(&mut Terminal::default())?)
}
