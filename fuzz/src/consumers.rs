//! What a parser lets through must not upset a report or an export either.

use std::io::{Write, sink};

use anyhow::Result;
use stackloom_analysis::cpu::{CpuAnalysis, Grouping};
use stackloom_analysis::events::StackNames;
use stackloom_analysis::info::Counter;
use stackloom_analysis::report::SummaryAnalysis;
use stackloom_analysis::tasks::{DEFAULT_STALL, TaskTotals};
use stackloom_analysis::text::{self, Detail};
use stackloom_analysis::why::{FrameChoice, FrameWhyAnalysis, WhyAnalysis};
use stackloom_analysis::{Analysis, Filter, Profiler, Scope, Weight};
use stackloom_export::{self as export, Exporter};
use stackloom_model::{Batch, Needs, Progress, Source, Trace};

const DETAIL: Detail = Detail { rows: 20, stacks: true, brief: false };

/// Reads a source as the command that `choice` stands for would, and counts its events.
pub fn consume(choice: u8, open: impl FnOnce(Needs) -> Result<Box<dyn Source>>) -> usize {
    let (command, variant) = (choice % 16, usize::from(choice / 16));
    let filter = match (command, variant % 4) {
        (5, 0 | 1) | (_, 3) => Filter { mark: Some("step".into()), ..Filter::default() },
        (5, _) => Filter { tids: vec![1], ..Filter::default() },
        (_, 2) => Filter { from: Some(1000), to: Some(1 << 26), ..Filter::default() },
        (_, shown) => Filter { plumbing: shown == 1, ..Filter::default() },
    };
    let needs = match command {
        0 | 13 => Needs::ALL,
        1 => Counter::needs(&filter),
        _ => Needs::STACKS,
    };
    let Ok(mut source) = open(filter.needs(needs)) else { return 0 };
    if choice == 13 {
        source = Box::new(export::Redacted::new(source, "user"));
    }
    let trace = Trace::new(source.header().clone());
    let mut reading = Reading { scope: Scope::new(filter, &trace), source, trace, events: 0 };
    // A refusal is as good as a result.
    let _ = reading.run(command, variant / 4);
    text::warnings(&reading.trace, !reading.trace.complete);
    reading.events
}

/// Unlike a `Reader`, it stays on one thread, so that an input always takes the same path.
struct Reading {
    source: Box<dyn Source>,
    trace: Trace,
    scope: Scope,
    events: usize,
}

impl Reading {
    fn run(&mut self, command: u8, variant: usize) -> Result<()> {
        let (header, filter) = (self.trace.header.clone(), self.scope.filter().clone());
        let (out, plumbing) = (&mut sink(), filter.plumbing);
        let weight = [Weight::Cpu, Weight::Wall, Weight::OffCpu, Weight::Cpu][variant].clone();
        let grouping = [Grouping::Tree, Grouping::Line, Grouping::Thread, Grouping::Module];
        match command {
            0 => {
                let mut names = StackNames::new(plumbing);
                self.each_batch(|trace, batch, _| {
                    batch.events.iter().try_for_each(|event| {
                        let event = names.decode(event, batch, trace);
                        text::write_event(out, as_json(&event), true).map_err(Into::into)
                    })
                })?;
            }
            1 => text::write_info(out, as_json(&self.analyse(Counter::default())?))?,
            2 | 3 => {
                let all = self.analyse(SummaryAnalysis::new(TaskTotals::new(DEFAULT_STALL)))?;
                text::write_summary(out, as_json(&all), None, true)?;
                all.waits.iter().try_for_each(|waits| text::write_waits(out, waits, DETAIL))?;
                all.gil.iter().try_for_each(|gil| text::write_gil(out, gil, DETAIL))?;
                all.tasks.iter().try_for_each(|tasks| text::write_tasks(out, tasks, DETAIL))?;
                all.frames.iter().try_for_each(|frames| text::write_frames(out, frames, DETAIL))?;
            }
            4 => {
                let cpu = self.analyse(CpuAnalysis::new(weight, grouping[variant]))?;
                text::write_cpu(out, as_json(&cpu), DETAIL)?;
            }
            5 => text::write_why(out, as_json(&self.analyse(WhyAnalysis::default())??), DETAIL)?,
            6 => {
                let why = self.analyse(FrameWhyAnalysis::new(FrameChoice::Worst, None))??;
                text::write_why(out, as_json(&why), DETAIL)?;
            }
            7 | 8 => {
                let profile = self.analyse(Profiler::new(weight))?;
                export::folded::write(out, &profile, &self.trace.tables)?;
                export::svg::write(out, &profile, &self.trace)?;
                if command == 8 {
                    export::pprof::write(out, &profile, &self.trace)?;
                }
            }
            9 => {
                let log = self.analyse(export::SampleLog::new(plumbing))?;
                export::speedscope::write(out, &log, &self.trace)?;
            }
            10 => self.analyse(export::firefox::Firefox::new(plumbing))?.write(out, &self.trace)?,
            11 | 12 => self.export(export::Perfetto::new(out, plumbing))?,
            13 => self.export(export::Loom::new(out, &header, &filter)?)?,
            14 => {
                let columns = Default::default();
                self.export(export::presentmon::PresentMon::new(out, &header, columns))?;
            }
            _ => self.save_page(out, filter)?,
        }
        Ok(())
    }

    fn save_page(&mut self, out: &mut dyn Write, filter: Filter) -> Result<()> {
        let mut index = stackloom_viewer::Index::new("trace".into(), false, &self.trace, filter);
        self.each_batch(|_, batch, _| {
            index.feed(batch);
            Ok(())
        })?;
        index.finish(self.trace.complete);
        stackloom_viewer::write_saved_page(out, index)
    }

    fn each_batch(
        &mut self,
        mut take: impl FnMut(&Trace, &Batch, &Scope) -> Result<()>,
    ) -> Result<()> {
        let mut batch = Batch::default();
        loop {
            let progress = self.source.read(&mut batch).expect("damage is a note, not an error");
            self.trace.absorb(&batch);
            self.scope.advance(&self.trace, &batch);
            self.events += batch.events.len();
            take(&self.trace, &batch, &self.scope)?;
            if let Progress::End { complete } = progress {
                self.trace.complete = complete;
                return self.scope.check(&self.trace);
            }
        }
    }

    fn analyse<A: Analysis>(&mut self, mut analysis: A) -> Result<A::Output> {
        self.each_batch(|trace, batch, scope| {
            analysis.feed(trace, batch, scope);
            Ok(())
        })?;
        Ok(analysis.finish(&self.trace, &self.scope))
    }

    fn export(&mut self, mut exporter: impl Exporter) -> Result<()> {
        self.each_batch(|trace, batch, scope| exporter.feed(trace, batch, scope))?;
        exporter.finish(&self.trace, &self.scope)
    }
}

/// Passes a result on, once it has been written as JSON.
fn as_json<T: serde::Serialize>(result: &T) -> &T {
    serde_json::to_writer(sink(), result).expect("every result can be written");
    result
}
