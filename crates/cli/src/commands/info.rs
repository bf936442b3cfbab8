use std::process::ExitCode;

use stackloom_analysis::info::Counter;
use stackloom_analysis::text;

use crate::printing::print;
use crate::reading::SourceArgs;

/// Show a trace's header facts and event counts
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let needs = Counter::needs(&args.source.flags.filter()?);
    let (info, _) = args.source.open(needs)?.analyse(Counter::default())?;
    print(&info, args.json, text::write_info)?;
    Ok(ExitCode::SUCCESS)
}
