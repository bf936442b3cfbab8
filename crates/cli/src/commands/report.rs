use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use stackloom_analysis::calls::CallsAnalysis;
use stackloom_analysis::cpu::{CpuAnalysis, Grouping};
use stackloom_analysis::frames::FramesAnalysis;
use stackloom_analysis::gil::GilAnalysis;
use stackloom_analysis::marks::MarksAnalysis;
use stackloom_analysis::report::SummaryAnalysis;
use stackloom_analysis::tags::StackTags;
use stackloom_analysis::tasks::{DEFAULT_STALL, TaskTotals, TasksAnalysis};
use stackloom_analysis::text::{self, Detail};
use stackloom_analysis::waits::WaitsAnalysis;
use stackloom_analysis::{Analysis, Weight};
use stackloom_model::Needs;

use crate::printing::{DetailFlags, print, wrong_call};
use crate::reading::SourceArgs;

/// Show where the time went, and what was waited for
#[derive(clap::Args)]
pub struct Args {
    /// What to report; without it, a summary of all that the trace holds
    #[arg(long)]
    view: Option<View>,
    /// How the cpu view groups its time [default: function]
    #[arg(long)]
    by: Option<By>,
    /// Group by the tags of this WPA file, in place of those for CPython; may be repeated
    #[arg(long, value_name = "FILE")]
    stacktags: Vec<PathBuf>,
    /// Which time the cpu view counts: cpu, off-cpu or wall [default: cpu]
    #[arg(long)]
    weight: Option<Weight>,
    /// The shortest step of a task that counts as a stall
    #[arg(long, value_name = "MS", default_value_t = DEFAULT_STALL / 1_000_000)]
    stall: u64,
    #[command(flatten)]
    detail: DetailFlags,
    #[command(flatten)]
    source: SourceArgs,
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
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    Function,
    Tree,
    Line,
    /// The lines of your own Python, each with the libraries that it called
    OwnLine,
    Thread,
    Module,
    Tag,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let by_tag = args.by == Some(By::Tag) || !args.stacktags.is_empty();
    if by_tag && args.by.is_some_and(|by| by != By::Tag) {
        return Err(wrong_call("--stacktags belongs to --by tag"));
    }
    let asks_for_cpu = by_tag || args.by.is_some() || args.weight.is_some();
    if asks_for_cpu && args.view.is_some_and(|view| view != View::Cpu) {
        return Err(wrong_call("--by, --stacktags and --weight belong to --view cpu"));
    }
    let grouping = match args.by {
        None if args.view.is_none() && !asks_for_cpu => Grouping::OwnLine,
        None | Some(By::Function | By::Tag) => Grouping::Function,
        Some(By::Tree) => Grouping::Tree,
        Some(By::Line) => Grouping::Line,
        Some(By::OwnLine) => Grouping::OwnLine,
        Some(By::Thread) => Grouping::Thread,
        Some(By::Module) => Grouping::Module,
    };
    let mut cpu = CpuAnalysis::new(args.weight.unwrap_or_default(), grouping);
    cpu.tags = by_tag.then(|| StackTags::load(&args.stacktags)).transpose()?;
    let tasks = TaskTotals::new(args.stall.saturating_mul(1_000_000));
    let (stacks, no_stacks) = (Needs::STACKS, Needs { stacks: false, ..Needs::STACKS });
    match args.view.or(asks_for_cpu.then_some(View::Cpu)) {
        Some(View::Cpu) => args.show(cpu.needs(), cpu, text::write_cpu),
        Some(View::Waits) => args.show(stacks, WaitsAnalysis::default(), text::write_waits),
        Some(View::Gil) => args.show(stacks, GilAnalysis::default(), text::write_gil),
        Some(View::Tasks) => args.show(stacks, TasksAnalysis::new(tasks), text::write_tasks),
        Some(View::Calls) => args.show(stacks, CallsAnalysis::default(), text::write_calls),
        Some(View::Marks) => args.show(no_stacks, MarksAnalysis::default(), text::write_marks),
        Some(View::Frames) => args.show(stacks, FramesAnalysis::default(), text::write_frames),
        None => args.show(stacks, SummaryAnalysis::new(cpu, tasks), |out, summary, detail| {
            text::write_summary(out, summary, args.detail.limit, detail.stacks)
        }),
    }
}

impl Args {
    fn show<A: Analysis<Output: serde::Serialize>>(
        &self,
        needs: Needs,
        analysis: A,
        write: impl FnOnce(&mut dyn Write, &A::Output, Detail) -> std::io::Result<()>,
    ) -> anyhow::Result<ExitCode> {
        let only_samples =
            self.view == Some(View::Cpu) && self.weight.unwrap_or_default() == Weight::Cpu;
        let (result, _) = self.source.open_with(needs, only_samples)?.analyse(analysis)?;
        print(&result, self.detail.json, |out, result| write(out, result, self.detail.get()))?;
        Ok(ExitCode::SUCCESS)
    }
}
