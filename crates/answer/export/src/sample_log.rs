//! Each thread's samples in time order, for the formats that list them thread by thread.

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use stackloom_analysis::{Analysis, LongList, PathId, Paths, Profile, Scope, Unit, final_threads};
use stackloom_model::{Batch, Kind, Nanos, ThreadId, Trace};

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub time: Nanos,
    /// CPU time, or in a log that was made from a profile, an amount in its unit.
    pub duration: Nanos,
    pub path: PathId,
}

pub struct SampleLog {
    pub(crate) paths: Paths,
    pub(crate) threads: IndexMap<ThreadId, LongList<Sample>, FxBuildHasher>,
    pub(crate) unit: Unit,
}

impl SampleLog {
    pub fn new(plumbing: bool) -> Self {
        Self { paths: Paths::new(plumbing), threads: IndexMap::default(), unit: Unit::Nanoseconds }
    }

    /// `None` if the samples count something other than time, such as cycles.
    pub(crate) fn mean_duration(&self) -> Option<Nanos> {
        let total: u128 =
            self.threads.values().flatten().map(|sample| u128::from(sample.duration)).sum();
        let count: usize = self.threads.values().map(|samples| samples.len()).sum();
        (total > 0).then(|| total.div_ceil(count as u128) as Nanos)
    }
}

/// One sample for each stack, in no order of time.
impl From<Profile> for SampleLog {
    fn from(profile: Profile) -> Self {
        let mut log =
            Self { paths: profile.paths, threads: IndexMap::default(), unit: profile.unit };
        for row in profile.rows {
            let sample = Sample { time: 0, duration: row.cost.amount, path: row.path };
            log.threads.entry(row.thread).or_default().push(sample);
        }
        log
    }
}

impl Analysis for SampleLog {
    type Output = Self;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        for event in &batch.events {
            if let Kind::Sample { duration, .. } = event.kind
                && scope.admits(event)
            {
                let path = self.paths.of(&trace.tables, event.stack);
                let sample = Sample { time: event.time, duration, path };
                self.threads.entry(event.thread).or_default().push(sample);
            }
        }
    }

    /// Joins the rows of a thread that was renamed.
    fn finish(mut self, trace: &Trace, _: &Scope) -> Self {
        let final_threads = final_threads(&trace.tables);
        for (thread, samples) in std::mem::take(&mut self.threads) {
            let all = self.threads.entry(final_threads[thread.index()]).or_default();
            if all.is_empty() { *all = samples } else { all.extend(samples.iter().copied()) }
        }
        for samples in self.threads.values_mut() {
            sort_by_time(samples);
        }
        self
    }
}

/// They are in order but for the rare late one, and a sort would take memory for half of them.
fn sort_by_time(samples: &mut [Sample]) {
    const NEAR: usize = 1 << 16;
    let time = |sample: &Sample| sample.time;
    if samples.is_sorted_by_key(time) {
        return;
    }
    for start in (0..samples.len()).step_by(NEAR / 2) {
        let end = samples.len().min(start + NEAR);
        samples[start..end].sort_by_key(time);
    }
    if !samples.is_sorted_by_key(time) {
        samples.sort_by_key(time);
    }
}
