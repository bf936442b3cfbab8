//! `diff`: the runs before and the runs after, read through one filter.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use stackloom_analysis::diff::{Diff, Side};
use stackloom_analysis::frames::{Frames, FramesAnalysis};
use stackloom_analysis::processes::{Processes, ProcessesAnalysis};
use stackloom_analysis::{Profile, Profiler, Unit, Weight, text};
use stackloom_model::{Loss, Needs, Trace};

use crate::answer::{DEFAULT_ROWS, answer};
use crate::{Answer, Frontend, ReadFlags, Selection, wrong_call};

#[derive(clap::Args)]
pub struct DiffQuery {
    /// The trace before
    #[arg(required_unless_present = "before", conflicts_with_all = ["before", "after"])]
    a: Option<PathBuf>,
    /// The trace after
    #[arg(required_unless_present = "before")]
    b: Option<PathBuf>,
    /// Several runs before, whose spread tells the noise
    #[arg(long, value_name = "TRACE", num_args = 1.., requires = "after")]
    before: Vec<PathBuf>,
    /// Several runs after
    #[arg(long, value_name = "TRACE", num_args = 1.., requires = "before")]
    after: Vec<PathBuf>,
    #[command(flatten)]
    pub flags: DiffFlags,
}

#[derive(clap::Args)]
pub struct DiffFlags {
    /// What to compare: cpu, off-cpu or wall time, or live, peak, allocated, touched or copied bytes
    #[arg(long, default_value = "cpu")]
    weight: Weight,
    /// Exit with status 1 if the total, or a function, grew by more than this share of A's total,
    /// and with 3 if a run is missing, failed or is incomplete
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    pub fail_above: Option<f64>,
    /// List only your own lines, or only functions [default: both]
    #[arg(long)]
    by: Option<By>,
    /// Also list what changed by no more than noise
    #[arg(long)]
    all: bool,
    /// Show up to N rows of a table
    #[arg(long, value_name = "N", default_value_t = DEFAULT_ROWS)]
    limit: usize,
    /// Print Markdown, for a pull request's summary
    #[arg(long)]
    markdown: bool,
    #[command(flatten)]
    reading: ReadFlags,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum By {
    OwnLine,
    Function,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|number| (0.0..f64::INFINITY).contains(number)).ok_or("give a number such as 5")
}

/// What was read of one trace.
struct Run {
    profile: Profile,
    trace: Trace,
    frames: Frames,
    processes: Processes,
    path: PathBuf,
}

impl Run {
    fn side(&self) -> Side<'_> {
        Side { profile: &self.profile, trace: &self.trace }
    }

    /// Why its times may be less than those of the whole work.
    fn flaw(&self) -> Option<String> {
        let path = self.path.display();
        let targets = self.processes.processes.iter().filter(|it| it.parent_pid.is_none());
        let mut statuses = targets.filter_map(|target| Some(target.ending.as_ref()?.status));
        // Other tools' traces hold whatever else ran on the machine.
        let has_target =
            self.trace.header.capture.is_some() && !self.trace.header.command.is_empty();
        if let Some(status) = statuses.find(|&status| status > 0 && has_target) {
            return Some(format!("the run in {path} failed, with status {status}"));
        }
        // A slight gap is part of a busy machine's noise.
        let missing_ms = self.trace.losses.get(&Loss::UnaccountedCpu).copied().unwrap_or(0);
        let lacks_time = self.profile.unit != Unit::Bytes
            && missing_ms.saturating_mul(1_000_000) > self.profile.total().amount / 4;
        let is_whole = self.trace.complete && !lacks_time;
        (!is_whole).then(|| format!("{path} does not hold its whole run"))
    }
}

pub struct Comparison {
    before: Vec<Run>,
    after: Vec<Run>,
    pub diff: Diff,
    by: Option<By>,
    rows: usize,
    markdown: bool,
}

impl DiffQuery {
    pub fn paths(&self) -> [&[PathBuf]; 2] {
        match self.before.is_empty() {
            true => [self.a.as_slice(), self.b.as_slice()],
            false => [&self.before, &self.after],
        }
    }

    pub fn compare(&self, frontend: &mut dyn Frontend) -> Result<Comparison> {
        self.flags.compare(frontend, self.paths())
    }
}

impl DiffFlags {
    /// Each side has one path or more.
    pub fn compare(
        &self,
        frontend: &mut dyn Frontend,
        paths: [&[PathBuf]; 2],
    ) -> Result<Comparison> {
        if paths.into_iter().flatten().filter(|path| **path == *"-").count() > 1 {
            return Err(wrong_call("only one of the traces can come from standard input"));
        }
        if let Weight::Event(_) = self.weight {
            return Err(wrong_call(
                "diff compares time or memory; give a --weight such as wall or peak",
            ));
        }
        let mut read = |paths: &[PathBuf]| -> Result<Vec<Run>> {
            paths.iter().map(|path| self.read(frontend, path)).collect()
        };
        let (before, after) = (read(paths[0])?, read(paths[1])?);
        for flaw in before.iter().chain(&after).filter_map(Run::flaw) {
            if self.fail_above.is_some() {
                bail!("{flaw}, so it cannot be compared");
            }
            frontend.ended(vec![flaw]);
        }
        let [a, b] = [&before, &after].map(|runs| Vec::from_iter(runs.iter().map(Run::side)));
        let mut diff = Diff::new(&a, &b, self.fail_above);
        diff.frames = before[0].frames.changes_to(&after[0].frames);
        if !self.all {
            diff.drop_noise();
        }
        let mut comparison = Comparison {
            before,
            after,
            diff,
            by: self.by,
            rows: self.limit,
            markdown: self.markdown,
        };
        if let Err(error) = comparison.require_profiles() {
            // Frame logs have no samples, and are compared by their frames alone.
            let diff = &mut comparison.diff;
            if diff.frames.is_empty() {
                return Err(error);
            }
            diff.functions.clear();
            diff.own_lines.clear();
            diff.a_total_ns = 0;
            diff.b_total_ns = 0;
            diff.delta_ns = 0;
            diff.over_limit = false;
        }
        Ok(comparison)
    }

    fn read(&self, frontend: &mut dyn Frontend, path: &Path) -> Result<Run> {
        let reading = Selection::new(path, self.reading.clone()).open(frontend, Needs::STACKS)?;
        let profiler = Profiler::new(self.weight.clone()).with_askers();
        let analyses = (profiler, (FramesAnalysis::default(), ProcessesAnalysis::default()));
        let ((profile, (frames, processes)), trace) = reading.analyse(analyses)?;
        self.weight.check(&trace).with_context(|| format!("cannot compare {}", path.display()))?;
        Ok(Run { profile, trace, frames, processes, path: path.into() })
    }
}

impl Comparison {
    /// The first run of each.
    pub fn sides(&self) -> [Side<'_>; 2] {
        [self.before[0].side(), self.after[0].side()]
    }

    pub fn require_profiles(&self) -> Result<()> {
        for run in self.before.iter().chain(&self.after) {
            let has_time = run.profile.unit == Unit::Nanoseconds && !run.profile.total().is_zero();
            if !has_time && run.profile.unit != Unit::Bytes {
                let path = run.path.display();
                bail!("{path} has no time to compare; `stackloom info` shows what it holds");
            }
        }
        Ok(())
    }

    /// Fails, naming what grew, if anything is over `--fail-above`.
    pub fn require_within_limit(&self) -> Result<()> {
        let diff = &self.diff;
        let Some(limit) = diff.limit_percent else { return Ok(()) };
        if diff.fails() {
            let mut changes = diff.own_lines.iter().chain(&diff.functions);
            let what = changes.find(|change| change.over_limit);
            let what = what.map_or("the total", |change| &change.name);
            bail!("{what} grew by more than {limit}% of A's total");
        }
        if let Some(change) = diff.frames_over_limit() {
            bail!("the mean frame time of {} grew by more than {limit}%", change.process);
        }
        Ok(())
    }

    pub fn into_answer(self) -> Box<dyn Answer> {
        let Self { mut diff, by, rows, markdown, .. } = self;
        match by {
            Some(By::OwnLine) => diff.functions.clear(),
            Some(By::Function) => diff.own_lines.clear(),
            None => {}
        }
        answer(diff, move |out, diff| match markdown {
            true => diff.write_markdown(out, rows),
            false => {
                text::write_diff(out, diff, text::Detail { rows, stacks: false, brief: false })
            }
        })
    }
}
