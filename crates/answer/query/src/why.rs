//! `why`: which interval to explain.

use anyhow::Result;
use stackloom_analysis::text;
use stackloom_analysis::why::{FrameChoice, FrameWhyAnalysis, WhyAnalysis};
use stackloom_model::Needs;

use crate::answer::answer;
use crate::{Answer, DetailFlags, Frontend, Selection, wrong_call};

#[derive(clap::Args)]
pub struct WhyQuery {
    /// The frame of this number, or the longest
    #[arg(long, value_name = "N|worst")]
    frame: Option<FrameChoice>,
    /// With --frame: only this swap chain's frames
    #[arg(long, value_name = "ADDRESS", requires = "frame", value_parser = address)]
    swapchain: Option<u64>,
    #[command(flatten)]
    detail: DetailFlags,
    #[command(flatten)]
    selection: Selection,
}

fn address(text: &str) -> Result<u64, &'static str> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16)
        .or(Err("give it as the report does, in hex"))
}

impl WhyQuery {
    pub fn answer(&self, frontend: &mut dyn Frontend) -> Result<Box<dyn Answer>> {
        let filter = self.selection.flags.filter()?;
        if self.frame.is_none() && filter.mark.is_none() && filter.tids.len() > 1 {
            return Err(wrong_call(
                "say what to explain: --mark TEXT, --frame worst, or one --tid with --from and --to",
            ));
        }
        let reading = self.selection.open(frontend, Needs { fields: true, ..Needs::STACKS })?;
        let (why, _) = match self.frame {
            Some(frame) => reading.analyse(FrameWhyAnalysis::new(frame, self.swapchain))?,
            None => reading.analyse(WhyAnalysis::default())?,
        };
        let detail = self.detail.detail();
        Ok(answer(why?, move |out, why| text::write_why(out, why, detail)))
    }
}
