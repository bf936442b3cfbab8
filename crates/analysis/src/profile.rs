//! Time by thread and stack: what flame graphs and function tables are made from.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use stackloom_model::{Batch, Kind, Nanos, StackId, ThreadId, Trace};

use crate::{Analysis, OrderedMap, PathId, Paths, Scope};

/// What one count of waiting stands for in a trace that has no sampling period.
const DEFAULT_PERIOD: Nanos = 1_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Weight {
    #[default]
    Cpu,
    /// Time blocked or runnable.
    OffCpu,
    /// Both.
    Wall,
}

impl std::str::FromStr for Weight {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "cpu" => Ok(Self::Cpu),
            "off-cpu" => Ok(Self::OffCpu),
            "wall" => Ok(Self::Wall),
            _ => Err("the weights are cpu, off-cpu and wall".into()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Cost {
    nanos: Nanos,
    samples: u64,
}

impl Cost {
    #[inline]
    fn add(&mut self, nanos: Nanos, samples: u64) {
        self.nanos = self.nanos.saturating_add(nanos);
        self.samples += samples;
    }
}

/// Makes a [`Profile`]. To look at one while the trace goes on, finish a clone.
#[derive(Clone, Debug)]
pub struct Profiler {
    weight: Weight,
    costs: FxHashMap<(ThreadId, StackId), Cost>,
}

#[derive(Clone, Debug)]
pub struct Profile {
    pub weight: Weight,
    pub paths: Paths,
    /// One for each pair of a thread and a path.
    pub rows: Vec<ProfileRow>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProfileRow {
    pub thread: ThreadId,
    pub path: PathId,
    pub nanos: Nanos,
    /// How many CPU samples are in `nanos`.
    pub samples: u64,
    /// The count of the folded format: one for each sampling period. It may round to 0.
    pub count: u64,
}

impl Profiler {
    pub fn new(weight: Weight) -> Self {
        Self { weight, costs: FxHashMap::default() }
    }
}

impl Analysis for Profiler {
    type Output = Profile;

    fn feed(&mut self, _: &Trace, batch: &Batch, scope: &Scope) {
        for event in &batch.events {
            let (nanos, samples) = match event.kind {
                Kind::Sample { duration, .. } if self.weight != Weight::OffCpu => (duration, 1),
                Kind::WaitSample { duration, .. } if self.weight != Weight::Cpu => (duration, 0),
                _ => continue,
            };
            if scope.admits(event) {
                self.costs.entry((event.thread, event.stack)).or_default().add(nanos, samples);
            }
        }
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Profile {
        let mut paths = Paths::new(scope.filter().plumbing);
        let mut costs: Vec<_> = self.costs.into_iter().collect();
        costs.sort_unstable_by_key(|&((thread, stack), _)| (stack, thread));
        let mut shown = OrderedMap::<_, Cost>::default();
        for ((thread, stack), cost) in costs {
            let path = paths.of(&trace.tables, stack);
            shown.entry((thread, path)).or_default().add(cost.nanos, cost.samples);
        }
        let period = trace.header.sample_period.filter(|&period| period > 0);
        let period = period.or((self.weight != Weight::Cpu).then_some(DEFAULT_PERIOD));
        let rows = shown.into_iter().map(|((thread, path), Cost { nanos, samples })| {
            let count = period.map_or(samples, |period| nanos.saturating_add(period / 2) / period);
            ProfileRow { thread, path, nanos, samples, count }
        });
        Profile { weight: self.weight, rows: rows.collect(), paths }
    }
}

impl Profile {
    pub fn total_nanos(&self) -> Nanos {
        self.rows.iter().fold(0, |total, row| total.saturating_add(row.nanos))
    }
}
