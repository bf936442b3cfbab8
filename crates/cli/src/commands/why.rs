use std::process::ExitCode;

use stackloom_analysis::text;
use stackloom_analysis::why::WhyAnalysis;
use stackloom_model::Needs;

use crate::reading::{DetailFlags, SourceArgs, print, wrong_call};

/// Account for the wall time of a mark range, or of an interval of one thread
///
/// With --mark it takes the longest range of that name; the other filters narrow the choice. With
/// --tid it takes that thread, from --from to --to or for all of its life.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    detail: DetailFlags,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let flags = &args.source.flags;
    if flags.mark.is_none() && flags.tid.len() != 1 {
        return Err(wrong_call(
            "say what to explain: --mark TEXT, or one --tid with --from and --to",
        ));
    }
    let (why, _) = args.source.open(Needs::STACKS)?.analyse(WhyAnalysis::default())?;
    print(&why?, args.detail.json, |out, why| text::write_why(out, why, args.detail.get()))?;
    Ok(ExitCode::SUCCESS)
}
