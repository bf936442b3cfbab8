use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail};
use stackloom_analysis::cpu::{Cpu, Grouping};
use stackloom_analysis::diff::Diff;
use stackloom_analysis::frames::{Frames, FramesAnalysis};
use stackloom_analysis::{Profile, Profiler, Weight, text};
use stackloom_model::{Needs, Trace};

use crate::output;
use crate::printing::{print, wrong_call};
use crate::reading::{ReadFlags, SourceArgs};

/// Show which functions grew and shrank from one trace to another
#[derive(clap::Args)]
pub struct Args {
    /// The trace before
    a: PathBuf,
    /// The trace after
    b: PathBuf,
    /// Which time to compare: cpu, off-cpu or wall
    #[arg(long, default_value = "cpu")]
    weight: Weight,
    /// Exit with status 1 if the total, or a function, grew by more than this share of A's total
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    fail_above: Option<f64>,
    /// Also write a differential flame graph
    #[arg(short = 'o', long, value_name = "FILE")]
    svg: Option<PathBuf>,
    /// Also list the functions whose change is within noise
    #[arg(long)]
    all: bool,
    /// Show up to N functions
    #[arg(long, value_name = "N", default_value_t = 25)]
    limit: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: ReadFlags,
}

fn percentage(text: &str) -> Result<f64, String> {
    let number = text.trim_end_matches('%').parse().ok();
    number
        .filter(|number| (0.0..f64::INFINITY).contains(number))
        .ok_or("give a number such as 5".into())
}

pub fn run(args: Args) -> Result<ExitCode> {
    if args.a.as_os_str() == "-" && args.b.as_os_str() == "-" {
        return Err(wrong_call("only one of the traces can come from standard input"));
    }
    let ((profile_a, frames_a), a) = args.read(&args.a)?;
    let ((profile_b, frames_b), b) = args.read(&args.b)?;
    let frames = frames_a.changes_to(&frames_b);
    let timeless = [(&profile_a, &args.a), (&profile_b, &args.b)];
    let timeless = timeless.into_iter().find(|(profile, _)| profile.total_nanos() == 0);
    if let Some((_, path)) = timeless.filter(|_| frames.is_empty() || args.svg.is_some()) {
        bail!("{} has no time to compare; `stackloom info` shows what it holds", path.display());
    }
    let by_function = |profile, trace: &Trace| Cpu::of(profile, &trace.tables, Grouping::Function);
    let mut diff =
        Diff::new(&by_function(&profile_a, &a), &by_function(&profile_b, &b), args.fail_above);
    diff.frames = frames;
    if timeless.is_some() {
        (diff.functions, diff.over_limit) = (Vec::new(), false);
    }
    if !args.all {
        diff.drop_noise();
    }

    if let Some(path) = &args.svg {
        let title = format!("From {} to {}", args.a.display(), args.b.display());
        let sides = ((&profile_a, &a.tables), (&profile_b, &b.tables));
        // It must replace neither source.
        let source =
            if path.canonicalize().ok() == args.a.canonicalize().ok() { &args.a } else { &args.b };
        output::write(path, source, |out| {
            Ok(stackloom_export::svg::write_difference(out, sides.0, sides.1, &title)?)
        })?;
    }
    let detail = text::Detail { rows: args.limit, stacks: false, brief: false };
    let printed = match args.svg.is_some_and(|path| path.as_os_str() == "-") {
        true => Ok(()),
        false => print(&diff, args.json, |out, diff| text::write_diff(out, diff, detail)),
    };
    // A closed pipe must not open the gate.
    if let Some(limit) = args.fail_above.filter(|_| diff.fails()) {
        let function = diff.functions.iter().find(|change| change.over_limit);
        let what = function.map_or("the total", |change| &change.name);
        bail!("{what} grew by more than {limit}% of A's total");
    }
    if let Some((limit, change)) = args.fail_above.zip(diff.frames_over_limit()) {
        bail!("the mean frame time of {} grew by more than {limit}%", change.process);
    }
    printed.map(|()| ExitCode::SUCCESS)
}

impl Args {
    fn read(&self, path: &Path) -> Result<((Profile, Frames), Trace)> {
        let source =
            SourceArgs { source: path.into(), more: Vec::new(), flags: self.flags.clone() };
        let analyses = (Profiler::new(self.weight), FramesAnalysis::default());
        source.open(Needs::STACKS)?.analyse(analyses)
    }
}
