//! The summary of a trace that is still being read, for `top` and the viewer.

use std::time::{Duration, Instant};

use stackloom_analysis::report::{Summary, SummaryAnalysis};
use stackloom_analysis::tasks::{DEFAULT_STALL, TaskTotals};
use stackloom_analysis::{Analysis, Scope};
use stackloom_model::{Batch, Trace};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// A pause between two summaries is also at least this many times as long as making one takes.
const PAUSE_FACTOR: u32 = 10;

/// At the trace's end it holds just what `report` gives.
#[derive(Clone)]
pub struct RunningSummary {
    /// `None` once the trace has ended.
    analysis: Option<SummaryAnalysis>,
    latest: Option<Summary>,
    due: Instant,
}

impl Default for RunningSummary {
    fn default() -> Self {
        let analysis = Some(SummaryAnalysis::new(TaskTotals::new(DEFAULT_STALL)));
        Self { analysis, latest: None, due: Instant::now() + SHORTEST_PAUSE }
    }
}

impl RunningSummary {
    pub fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        if let Some(analysis) = &mut self.analysis {
            analysis.feed(trace, batch, scope);
        }
    }

    /// Sums up what has been read so far, unless that was done only lately.
    pub fn refresh(&mut self, trace: &Trace, scope: &Scope) {
        let began = Instant::now();
        if let Some(analysis) = self.analysis.as_ref().filter(|_| began >= self.due) {
            self.latest = Some(analysis.clone().finish(trace, scope));
            self.due = Instant::now() + SHORTEST_PAUSE.max(began.elapsed() * PAUSE_FACTOR);
        }
    }

    pub fn finish(&mut self, trace: &Trace, scope: &Scope) {
        if let Some(analysis) = self.analysis.take() {
            self.latest = Some(analysis.finish(trace, scope));
        }
    }

    pub fn latest(&self) -> Option<&Summary> {
        self.latest.as_ref()
    }
}
