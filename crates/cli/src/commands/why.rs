use std::process::ExitCode;

use stackloom_analysis::text;
use stackloom_analysis::why::{FrameChoice, FrameWhyAnalysis, WhyAnalysis};
use stackloom_model::Needs;

use crate::printing::{DetailFlags, print, wrong_call};
use crate::reading::SourceArgs;

/// Account for the wall time of a mark range, a frame, or an interval of one thread
///
/// With --mark it takes the longest range of that name; the other filters narrow the choice. With
/// --tid it takes that thread, from --from to --to or for all of its life.
#[derive(clap::Args)]
pub struct Args {
    /// The frame of this number, or the longest
    #[arg(long, value_name = "N|worst")]
    frame: Option<FrameChoice>,
    /// With --frame: only this swap chain's frames
    #[arg(long, value_name = "ADDRESS", requires = "frame", value_parser = address)]
    swapchain: Option<u64>,
    #[command(flatten)]
    detail: DetailFlags,
    #[command(flatten)]
    source: SourceArgs,
}

fn address(text: &str) -> Result<u64, &'static str> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16)
        .or(Err("give it as the report does, in hex"))
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let flags = &args.source.flags;
    if args.frame.is_none() && flags.mark.is_none() && flags.tid.len() != 1 {
        return Err(wrong_call(
            "say what to explain: --mark TEXT, --frame worst, or one --tid with --from and --to",
        ));
    }
    let reading = args.source.open(Needs::STACKS)?;
    let (why, _) = match args.frame {
        Some(frame) => reading.analyse(FrameWhyAnalysis::new(frame, args.swapchain))?,
        None => reading.analyse(WhyAnalysis::default())?,
    };
    print(&why?, args.detail.json, |out, why| text::write_why(out, why, args.detail.get()))?;
    Ok(ExitCode::SUCCESS)
}
