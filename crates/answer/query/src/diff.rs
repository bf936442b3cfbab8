//! `diff`: two sources read through one filter.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use stackloom_analysis::diff::{Diff, Side};
use stackloom_analysis::frames::{Frames, FramesAnalysis};
use stackloom_analysis::{Profile, Profiler, Unit, Weight, text};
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
struct Input {
    profile: Profile,
    trace: Trace,
    frames: Frames,
    path: PathBuf,
}

impl Input {
    fn side(&self) -> Side<'_> {
        Side { profile: &self.profile, trace: &self.trace }
    }
}

pub struct Comparison {
    before: Input,
    after: Input,
    pub diff: Diff,
    rows: usize,
}

impl DiffQuery {
    pub fn compare(&self, frontend: &mut dyn Frontend) -> Result<Comparison> {
        if self.a == *"-" && self.b == *"-" {
            return Err(wrong_call("only one of the traces can come from standard input"));
        }
        if let Weight::Event(_) = self.weight {
            return Err(wrong_call("diff compares time; give --weight cpu, off-cpu or wall"));
        }
        let before = self.read(frontend, &self.a)?;
        let after = self.read(frontend, &self.b)?;
        let mut diff = Diff::new(before.side(), after.side(), self.fail_above);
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
            comparison.diff.a_total_ns = 0;
            comparison.diff.b_total_ns = 0;
            comparison.diff.delta_ns = 0;
            comparison.diff.over_limit = false;
        }
        Ok(comparison)
    }

    fn read(&self, frontend: &mut dyn Frontend, path: &Path) -> Result<Input> {
        let reading = Selection::new(path, self.flags.clone()).open(frontend, Needs::STACKS)?;
        let analyses = (Profiler::new(self.weight.clone()), FramesAnalysis::default());
        let ((profile, frames), trace) = reading.analyse(analyses)?;
        Ok(Input { profile, trace, frames, path: path.into() })
    }
}

impl Comparison {
    pub fn sides(&self) -> [Side<'_>; 2] {
        [self.before.side(), self.after.side()]
    }

    pub fn require_profiles(&self) -> Result<()> {
        for side in [&self.before, &self.after] {
            if side.profile.unit != Unit::Nanoseconds || side.profile.total().is_zero() {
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
