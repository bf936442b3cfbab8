//! `report` and `info`. A new view needs a variant of [`View`] and an arm in `answer`. If the summary does not
//! hold it, its type also goes into [`crate::define_answers`].

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;
use stackloom_analysis::calls::CallsAnalysis;
use stackloom_analysis::cpu::{CpuAnalysis, Grouping};
use stackloom_analysis::frames::FramesAnalysis;
use stackloom_analysis::gil::GilAnalysis;
use stackloom_analysis::imports::ImportsAnalysis;
use stackloom_analysis::info::Counter;
use stackloom_analysis::marks::MarksAnalysis;
use stackloom_analysis::processes::ProcessesAnalysis;
use stackloom_analysis::report::SummaryAnalysis;
use stackloom_analysis::requests::{OutboundAnalysis, RequestsAnalysis};
use stackloom_analysis::tags::StackTags;
use stackloom_analysis::tasks::{DEFAULT_STALL, TaskTotals, TasksAnalysis};
use stackloom_analysis::text::{self, Detail};
use stackloom_analysis::waits::WaitsAnalysis;
use stackloom_analysis::{Analysis, Weight};
use stackloom_model::{Nanos, Needs};
use stackloom_open::DEFAULT_SOURCE;

use crate::answer::answer;
use crate::{Answer, DetailFlags, Frontend, Selection, wrong_call};

const NANOS_PER_MILLI: Nanos = 1_000_000;

#[derive(clap::Args)]
pub struct ReportQuery {
    /// What to report; without it, a summary of all that the trace holds
    #[arg(long)]
    view: Option<View>,
    /// How the cpu view groups its time [default: function]
    #[arg(long)]
    by: Option<By>,
    /// Group by the tags of this WPA file, in place of those for CPython; may be repeated
    #[arg(long, value_name = "FILE")]
    stacktags: Vec<PathBuf>,
    /// What the cpu view counts: cpu, off-cpu or wall time; live, peak, allocated, touched or copied bytes; or event:NAME [default: cpu]
    #[arg(long)]
    weight: Option<Weight>,
    /// Give each value of this field of the marks a row of its own
    #[arg(long, value_name = "NAME", conflicts_with_all = ["by", "stacktags", "weight"])]
    by_field: Option<String>,
    /// The shortest step of a task that counts as a stall
    #[arg(long, value_name = "MS", default_value_t = DEFAULT_STALL / NANOS_PER_MILLI)]
    stall: u64,
    #[command(flatten)]
    detail: DetailFlags,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum View {
    Cpu,
    Waits,
    Gil,
    Tasks,
    Calls,
    Marks,
    Frames,
    /// The requests that were served, by route, and what makes the slow ones slow
    Requests,
    /// Calls to databases and other servers, by the line that made them
    Outbound,
    /// The time that each package took to import
    Imports,
    /// Each process's resident memory and, after --heap, the lines that hold it and that leak
    Memory,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    Function,
    Tree,
    Line,
    /// The lines of your own Python, each with the libraries that it called
    OwnLine,
    Thread,
    /// Each process, with its command line
    Process,
    Module,
    Tag,
}

impl ReportQuery {
    pub fn answer(&self, frontend: &mut dyn Frontend) -> Result<Box<dyn Answer>> {
        let tasks = TaskTotals::new(self.stall.saturating_mul(NANOS_PER_MILLI));
        let stacks = Needs::STACKS;
        let no_stacks = Needs { stacks: false, ..stacks };
        let view = ViewReader { query: self, frontend };
        match self.view()? {
            Some(View::Cpu) => {
                let cpu = self.cpu_analysis()?;
                view.read(cpu.needs(), cpu, text::write_cpu)
            }
            Some(View::Waits) => view.read(stacks, WaitsAnalysis::default(), text::write_waits),
            Some(View::Gil) => view.read(stacks, GilAnalysis::default(), text::write_gil),
            Some(View::Tasks) => view.read(stacks, TasksAnalysis::new(tasks), text::write_tasks),
            Some(View::Calls) => view.read(stacks, CallsAnalysis::default(), text::write_calls),
            Some(View::Marks) => {
                let needs = Needs { fields: self.by_field.is_some(), ..no_stacks };
                view.read(needs, MarksAnalysis::by_field(self.by_field.clone()), text::write_marks)
            }
            Some(View::Requests) => {
                view.read(stacks, RequestsAnalysis::default(), text::write_requests)
            }
            Some(View::Outbound) => {
                view.read(stacks, OutboundAnalysis::default(), text::write_outbound)
            }
            Some(View::Frames) => view.read(stacks, FramesAnalysis::default(), text::write_frames),
            Some(View::Imports) => {
                view.read(stacks, ImportsAnalysis::default(), text::write_imports)
            }
            Some(View::Memory) => {
                view.read(stacks, ProcessesAnalysis::default(), text::write_memory)
            }
            None => {
                let limit = self.detail.limit;
                let mut summary = SummaryAnalysis::new(tasks);
                summary.source_words = self.source_words();
                view.read(stacks, summary, move |out, summary, detail| {
                    text::write_summary(out, summary, limit, detail.stacks)
                })
            }
        }
    }

    /// How another command names the same trace, and the same code as the user's own.
    fn source_words(&self) -> String {
        let source = self.selection.source.to_string_lossy();
        let source = (source != DEFAULT_SOURCE).then_some(&*source);
        let own = self.selection.flags.own().iter().flat_map(|name| ["--own", name]);
        let quoted = source.into_iter().chain(own).filter_map(|word| shlex::try_quote(word).ok());
        quoted.map(|word| format!(" {word}")).collect()
    }

    /// A flag of one view selects that view.
    fn view(&self) -> Result<Option<View>> {
        if self.by_field.is_some() {
            return match self.view {
                None | Some(View::Marks) => Ok(Some(View::Marks)),
                Some(_) => Err(wrong_call("--by-field belongs to --view marks")),
            };
        }
        if self.by.is_none() && self.weight.is_none() && self.stacktags.is_empty() {
            return Ok(self.view);
        }
        if !self.stacktags.is_empty() && self.by.is_some_and(|by| by != By::Tag) {
            return Err(wrong_call("--stacktags belongs to --by tag"));
        }
        if self.view.is_some_and(|view| view != View::Cpu) {
            return Err(wrong_call("--by, --stacktags and --weight belong to --view cpu"));
        }
        Ok(Some(View::Cpu))
    }

    fn cpu_analysis(&self) -> Result<CpuAnalysis> {
        let grouping = match self.by {
            None | Some(By::Function | By::Tag) => Grouping::Function,
            Some(By::Tree) => Grouping::Tree,
            Some(By::Line) => Grouping::Line,
            Some(By::OwnLine) => Grouping::OwnLine,
            Some(By::Thread) => Grouping::Thread,
            Some(By::Process) => Grouping::Process,
            Some(By::Module) => Grouping::Module,
        };
        let mut cpu = CpuAnalysis::new(self.weight.clone().unwrap_or_default(), grouping);
        if self.by == Some(By::Tag) || !self.stacktags.is_empty() {
            cpu.tags = Some(StackTags::load(&self.stacktags)?);
        }
        Ok(cpu)
    }
}

struct ViewReader<'a> {
    query: &'a ReportQuery,
    frontend: &'a mut dyn Frontend,
}

impl ViewReader<'_> {
    fn read<A: Analysis<Output: Serialize + 'static>>(
        self,
        needs: Needs,
        analysis: A,
        write: impl Fn(&mut dyn Write, &A::Output, Detail) -> std::io::Result<()> + 'static,
    ) -> Result<Box<dyn Answer>> {
        let Self { query, frontend } = self;
        let weight = query.weight.clone().unwrap_or_default();
        let stateless = query.view()? == Some(View::Cpu) && weight.is_stateless();
        let source = query.selection.open_source(frontend, needs, stateless)?;
        let (result, trace) = query.selection.read(frontend, source)?.analyse(analysis)?;
        weight.check(&trace)?;
        let detail = query.detail.detail();
        Ok(answer(result, move |out, result| write(out, result, detail)))
    }
}

#[derive(clap::Args)]
pub struct InfoQuery {
    #[command(flatten)]
    selection: Selection,
}

impl InfoQuery {
    pub fn answer(&self, frontend: &mut dyn Frontend) -> Result<Box<dyn Answer>> {
        let needs = Counter::needs(&self.selection.flags.filter()?);
        let info = self.selection.analyse(frontend, needs, Counter::default())?;
        Ok(answer(info, text::write_info))
    }
}
