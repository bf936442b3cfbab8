//! Reading only the part of a long trace that a question is about.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::Result;
use stackloom_model::{Nanos, OpenRanges, Progress, Reader, Source};
use stackloom_open::OpenOptions;

use crate::Frontend;

/// Leaves of a source little more than its longest and its typical ranges. False if it has no index that allows that.
pub fn skim(source: &mut dyn Source) -> bool {
    source.focus(Nanos::MAX, Nanos::MAX)
}

/// Lets `source` skip what lies outside `from..=to`, but for the ranges that begin in that time,
/// since those count whole.
pub fn on_times(
    source: &mut Box<dyn Source>,
    (from, to): (Nanos, Nanos),
    mut reopen: impl FnMut() -> Result<Box<dyn Source>>,
) -> Result<()> {
    if !source.focus(from, to) || to == Nanos::MAX {
        return Ok(());
    }
    let mut skimmed = std::mem::replace(source, reopen()?);
    skim(&mut *skimmed);
    let (mut ranges, mut last_end) = (OpenRanges::default(), to);
    Reader::new(skimmed).run(|trace, batch| {
        for event in &batch.events {
            let begin = |_: &_| (from..=to).contains(&event.time).then_some(());
            let ended = ranges.step_with(&trace.tables, event, begin);
            last_end = last_end.max(ended.map_or(0, |(range, ())| range.end));
        }
        let is_done = trace.end > to && ranges.is_empty();
        Ok(if is_done { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    })?;
    source.focus(from, if ranges.is_empty() { last_end } else { Nanos::MAX });
    Ok(())
}

/// For a first reading, whose warnings the second will give again.
pub struct Unwarned<'a>(pub &'a mut dyn Frontend);

impl Frontend for Unwarned<'_> {
    fn open(&mut self, source: &Path, options: &OpenOptions) -> Result<Box<dyn Source>> {
        self.0.open(source, options)
    }

    fn progress(&mut self, progress: Progress) -> Result<ControlFlow<()>> {
        self.0.progress(progress)
    }

    fn ended(&mut self, _: Vec<String>) {}
}
