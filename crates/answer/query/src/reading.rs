//! The loop that reads a source through a filter, and says afterwards what the trace lacks.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::Result;
use stackloom_analysis::{Analysis, Filter, Profile, Profiler, Scope, Weight, text};
use stackloom_model::{Batch, Header, Progress, Reader, Source, Trace};
use stackloom_open::OpenOptions;

/// What differs between the command, the Python API, `top` and the viewer.
pub trait Frontend {
    /// Only a front end can open `live:NAME`, since answers know nothing of recording.
    fn open(&mut self, source: &Path, options: &OpenOptions) -> Result<Box<dyn Source>>;

    /// Called after each batch. `Break` ends the reading, with an answer about what has been read.
    fn progress(&mut self, progress: Progress) -> Result<ControlFlow<()>>;

    /// Called when a reading has ended, with what the user should be told of it.
    fn ended(&mut self, warnings: Vec<String>);
}

/// An opened source, about to be read.
pub struct Reading<'a> {
    frontend: &'a mut dyn Frontend,
    reader: Reader,
    pub filter: Filter,
    /// A live reading ends at the filter's last time, since its source may never end.
    pub is_live: bool,
}

impl<'a> Reading<'a> {
    pub fn new(
        frontend: &'a mut dyn Frontend,
        reader: Reader,
        filter: Filter,
        is_live: bool,
    ) -> Self {
        Self { frontend, reader, filter, is_live }
    }

    /// The trace before its first batch. A consumer that needs its own copy starts from this.
    pub fn trace(&self) -> &Trace {
        self.reader.trace()
    }

    pub fn header(&self) -> &Header {
        &self.reader.trace().header
    }

    /// Gives `consume` each batch, until it breaks, the source ends or the front end has had enough.
    pub fn run(
        mut self,
        mut consume: impl FnMut(&Trace, &mut Batch, &Scope) -> Result<ControlFlow<()>>,
    ) -> Result<(Trace, Scope)> {
        let mut scope = Scope::new(self.filter, self.reader.trace());
        while let Some((trace, batch)) = self.reader.next_batch()? {
            scope.advance(trace, batch);
            let is_over = self.is_live && trace.end > scope.bounds().1;
            if consume(trace, batch, &scope)?.is_break()
                || is_over
                || self.frontend.progress(self.reader.progress())?.is_break()
            {
                break;
            }
        }
        let progress = self.reader.progress();
        let trace = self.reader.into_trace();
        let mut warnings = text::warnings(&trace, progress == Progress::End { complete: false });
        if matches!(progress, Progress::End { .. }) {
            warnings.extend(unmatched_filters(scope.filter(), &trace));
        }
        self.frontend.ended(warnings);
        scope.check(&trace)?;
        Ok((trace, scope))
    }

    pub fn analyse<A: Analysis>(self, mut analysis: A) -> Result<(A::Output, Trace)> {
        let (trace, scope) = self.run(|trace, batch, scope| {
            analysis.feed(trace, batch, scope);
            Ok(ControlFlow::Continue(()))
        })?;
        Ok((analysis.finish(&trace, &scope), trace))
    }

    pub fn profile(self, weight: &Weight) -> Result<(Profile, Trace)> {
        let (profile, trace) = self.analyse(Profiler::new(weight.clone()))?;
        weight.check(&trace)?;
        Ok((profile, trace))
    }
}

/// Says why a filter selected nothing of a trace that has been read to its end.
fn unmatched_filters(filter: &Filter, trace: &Trace) -> Vec<String> {
    let threads = &trace.tables.threads;
    let mut warnings = Vec::new();
    for pid in filter.pids.iter().filter(|&&pid| threads.iter().all(|row| row.pid != pid)) {
        warnings
            .push(format!("the trace has no process {pid}; `stackloom info` lists its processes"));
    }
    for tid in filter.tids.iter().filter(|&&tid| threads.iter().all(|row| row.tid != tid)) {
        warnings.push(format!(
            "the trace has no thread {tid}; `report --by thread` lists the busy ones"
        ));
    }
    if filter.from.is_some_and(|from| from > trace.duration()) {
        warnings.push(
            "--from is past the trace's end; it counts seconds from the trace's start".into(),
        );
    }
    warnings
}
