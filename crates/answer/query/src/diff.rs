//! `diff`: two sources read through one filter.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use stackloom_analysis::cpu::{Cpu, Grouping};
use stackloom_analysis::diff::Diff;
use stackloom_analysis::frames::{Frames, FramesAnalysis};
use stackloom_analysis::{Profile, Profiler, Weight, text};
use stackloom_model::{Needs, Trace};

use crate::answer::{DEFAULT_ROWS, answer};
use crate::{Answer, Frontend, ReadFlags, Selection, wrong_call};

#[derive(clap::Args)]
pub struct DiffQuery {
    /// The trace before
    pub a: PathBuf,
    /// The trace after
    pub b: PathBuf,
    /// Which time to compare: cpu, off-cpu or wall
    #[arg(long, default_value = "cpu")]
    weight: Weight,
    /// Exit with status 1 if the total, or a function, grew by more than this share of A's total
    #[arg(long, value_name = "PERCENT", value_parser = percentage)]
    fail_above: Option<f64>,
    /// Also list the functions whose change is within noise
    #[arg(long)]
    all: bool,
    /// Show up to N functions
    #[arg(long, value_name = "N", default_value_t = DEFAULT_ROWS)]
    limit: usize,
    #[command(flatten)]
    flags: ReadFlags,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|number| (0.0..f64::INFINITY).contains(number)).ok_or("give a number such as 5")
}

/// What was read of one of the two traces.
pub struct Side {
    pub profile: Profile,
    pub trace: Trace,
    frames: Frames,
    path: PathBuf,
}

pub struct Comparison {
    pub before: Side,
    pub after: Side,
    pub diff: Diff,
    rows: usize,
}

impl DiffQuery {
    pub fn compare(&self, frontend: &mut dyn Frontend) -> Result<Comparison> {
        if self.a == *"-" && self.b == *"-" {
            return Err(wrong_call("only one of the traces can come from standard input"));
        }
        let before = self.read(frontend, &self.a)?;
        let after = self.read(frontend, &self.b)?;
        let by_function =
            |side: &Side| Cpu::of(&side.profile, &side.trace.tables, Grouping::Function);
        let mut diff = Diff::new(&by_function(&before), &by_function(&after), self.fail_above);
        diff.frames = before.frames.changes_to(&after.frames);
        if !self.all {
            diff.drop_noise();
        }
        let mut comparison = Comparison { before, after, diff, rows: self.limit };
        if let Err(error) = comparison.require_profiles() {
            // Frame logs have no samples, and are compared by their frames alone.
            if comparison.diff.frames.is_empty() {
                return Err(error);
            }
            comparison.diff.functions.clear();
            comparison.diff.over_limit = false;
        }
        Ok(comparison)
    }

    fn read(&self, frontend: &mut dyn Frontend, path: &Path) -> Result<Side> {
        let reading = Selection::new(path, self.flags.clone()).open(frontend, Needs::STACKS)?;
        let analyses = (Profiler::new(self.weight), FramesAnalysis::default());
        let ((profile, frames), trace) = reading.analyse(analyses)?;
        Ok(Side { profile, trace, frames, path: path.into() })
    }
}

impl Comparison {
    pub fn require_profiles(&self) -> Result<()> {
        for side in [&self.before, &self.after] {
            if side.profile.total_nanos() == 0 {
                let path = side.path.display();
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
            let function = diff.functions.iter().find(|change| change.over_limit);
            let what = function.map_or("the total", |change| &change.name);
            bail!("{what} grew by more than {limit}% of A's total");
        }
        if let Some(change) = diff.frames_over_limit() {
            bail!("the mean frame time of {} grew by more than {limit}%", change.process);
        }
        Ok(())
    }

    pub fn into_answer(self) -> Box<dyn Answer> {
        let detail = text::Detail { rows: self.rows, stacks: false, brief: false };
        answer(self.diff, move |out, diff| text::write_diff(out, diff, detail))
    }
}
