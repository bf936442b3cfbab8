//! `why`: which interval to explain.

use anyhow::Result;
use stackloom_analysis::text;
use stackloom_analysis::why::{FrameChoice, FrameWhyAnalysis, WhyAnalysis};
use stackloom_model::{Nanos, Needs, Source};

use crate::answer::answer;
use crate::{Answer, DetailFlags, Frontend, Selection, focus, wrong_call};

#[derive(clap::Args)]
pub struct WhyQuery {
    /// The frame of this number, or the longest
    #[arg(long, value_name = "N|worst")]
    frame: Option<FrameChoice>,
    /// The longest call of the function of this name, as samples show it
    #[arg(long, value_name = "NAME", conflicts_with = "frame")]
    function: Option<String>,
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
        if self.frame.is_none()
            && self.function.is_none()
            && filter.mark.is_none()
            && filter.tids.len() > 1
        {
            return Err(wrong_call(
                "say what to explain: --mark TEXT, --frame worst, or one --tid with --from and --to",
            ));
        }
        let is_of_range = self.frame.is_none()
            && self.function.is_none()
            && (filter.mark.is_some() || filter.tids.is_empty());
        // The index has the longest range of each name and process, which other filters may reject.
        let is_in_index = filter.tids.is_empty()
            && filter.fields.is_empty()
            && [filter.from, filter.to] == [None; 2]
            && filter.from_time_of_day.or(filter.to_time_of_day).is_none();
        let (source, median_ns) = self.open_source(frontend, is_of_range && is_in_index)?;
        let mut reading = self.selection.read(frontend, source)?;
        reading.filter.may_be_sampled = true;
        let (why, _) = match self.frame {
            Some(frame) => reading.analyse(FrameWhyAnalysis::new(frame, self.swapchain))?,
            None => {
                let of_function = self.function.clone().map(WhyAnalysis::of_function);
                reading.analyse(of_function.unwrap_or_default())?
            }
        };
        let detail = self.detail.detail();
        let mut why = why?;
        why.median_ns = median_ns.or(why.median_ns);
        Ok(answer(why, move |out, why| text::write_why(out, why, detail)))
    }

    /// In a long trace, a range is first chosen from the marks alone, and only its time is read.
    /// The median of its name is then given too, since the ranges near it would skew that.
    fn open_source(
        &self,
        frontend: &mut dyn Frontend,
        is_of_range: bool,
    ) -> Result<(Box<dyn Source>, Option<Nanos>)> {
        let needs = Needs { fields: true, ..Needs::STACKS };
        let mut skimmed = self.selection.open_source(frontend, needs, false)?;
        if !(is_of_range && focus::skim(&mut *skimmed)) {
            return Ok((skimmed, None));
        }
        let mut source = self.selection.open_source(frontend, needs, false)?;
        let mut unwarned = focus::Unwarned(frontend);
        // What is wrong with the question is said by the reading that follows.
        if let Ok((Ok(why), trace)) =
            self.selection.read(&mut unwarned, skimmed)?.analyse(WhyAnalysis::default())
            && !why.sampled_edges
        {
            let start = trace.header.start.saturating_add(why.time_ns);
            if source.focus(start, start.saturating_add(why.duration_ns)) {
                return Ok((source, why.median_ns));
            }
        }
        Ok((source, None))
    }
}
