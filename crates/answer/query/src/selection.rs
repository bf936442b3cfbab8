//! A source and its filter, and how they become a [`Reading`].

use std::path::PathBuf;

use anyhow::{Result, ensure};
use stackloom_analysis::Analysis;
use stackloom_model::{Event, Kind, Needs, Phase, Reader, Source};
use stackloom_open::{DEFAULT_SOURCE, live_name};

use crate::{Frontend, ReadFlags, Reading, focus};

#[derive(Clone, clap::Args)]
pub struct Selection {
    /// A .loom, perf.data, .etl or frame log; - for standard input; or live:NAME
    #[arg(default_value = DEFAULT_SOURCE)]
    pub source: PathBuf,
    /// Further .etl files of the same recording
    pub more: Vec<PathBuf>,
    #[command(flatten)]
    pub flags: ReadFlags,
}

impl Selection {
    pub fn new(source: impl Into<PathBuf>, flags: ReadFlags) -> Self {
        Self { source: source.into(), more: Vec::new(), flags }
    }

    pub fn is_live(&self) -> bool {
        live_name(&self.source).is_some()
    }

    pub fn open<'a>(&self, frontend: &'a mut dyn Frontend, needs: Needs) -> Result<Reading<'a>> {
        let source = self.open_source(frontend, needs, false)?;
        self.read(frontend, source)
    }

    /// For a caller that puts something in front of the source before it calls [`Self::read`].
    ///
    /// With `stateless`, the consumer learns nothing from events outside `--from` and `--to`, so
    /// the source may skip them.
    pub fn open_source(
        &self,
        frontend: &mut dyn Frontend,
        needs: Needs,
        stateless: bool,
    ) -> Result<Box<dyn Source>> {
        let filter = self.flags.filter()?;
        ensure!(
            self.source != *DEFAULT_SOURCE || self.source.exists(),
            "there is no {DEFAULT_SOURCE} here\n\
             Record one with `stackloom record -- COMMAND`, or name another file."
        );
        let mut options = self.flags.options(filter.needs(needs));
        options.etl.more_files.extend_from_slice(&self.more);
        let mut source = frontend.open(&self.source, &options)?;
        let filter = filter.placed_in(source.header())?;
        let (from, to) = filter.bounds(source.header());
        if stateless && filter.mark.is_none() {
            source.narrow(from, to);
        } else {
            focus::on_times(&mut source, (from, to), || frontend.open(&self.source, &options))?;
        }
        Ok(source)
    }

    pub fn read<'a>(
        &self,
        frontend: &'a mut dyn Frontend,
        source: Box<dyn Source>,
    ) -> Result<Reading<'a>> {
        let mut filter = self.flags.filter()?.placed_in(source.header())?;
        if let Some(pattern) = filter.mark.as_ref().filter(|_| filter.mark_is_pattern) {
            filter.mark_is_pattern = !self.has_range_named(frontend, pattern)?;
        }
        let reader = Reader::new(source).with_own(self.flags.own());
        Ok(Reading::new(frontend, reader, filter, self.is_live()))
    }

    /// An exact name wins over a pattern, which takes a reading of its own to know. What can be
    /// read only once gets the pattern, which fits that name too.
    fn has_range_named(&self, frontend: &mut dyn Frontend, wanted: &str) -> Result<bool> {
        if !self.source.is_file() && !self.source.is_dir() {
            return Ok(false);
        }
        let needs = Needs { stacks: false, ..Needs::STACKS };
        let mut source = self.open_source(frontend, needs, false)?;
        focus::skim(&mut *source);
        let mut reader = Reader::new(source);
        while let Some((trace, batch)) = reader.next_batch()? {
            let has_name = |event: &Event| {
                matches!(event.kind, Kind::Mark { name, phase: Phase::Begin, .. }
                    if *trace.tables[name] == *wanted)
            };
            if batch.events.iter().any(has_name) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn analyse<A: Analysis>(
        &self,
        frontend: &mut dyn Frontend,
        needs: Needs,
        analysis: A,
    ) -> Result<A::Output> {
        let (output, _) = self.open(frontend, needs)?.analyse(analysis)?;
        Ok(output)
    }
}
