//! Time by thread and stack: what flame graphs and function tables are made from.

use serde::{Deserialize, Serialize};
use stackloom_model::{Batch, Kind, Nanos, ThreadId, Trace};

use crate::costs::{Cost, Costs};
use crate::states::{Interval, Tracker};
use crate::{Analysis, OrderedMap, PathId, Paths, Scope, final_threads};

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

/// Makes a [`Profile`]. To look at one while the trace goes on, finish a clone.
#[derive(Clone, Debug)]
pub struct Profiler {
    weight: Weight,
    costs: Costs,
    tracker: Tracker,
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

impl Analysis for Profiler {
    type Output = Profile;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        self.costs.make_room(&trace.tables);
        if self.weight != Weight::Cpu {
            self.tracker.feed(trace, batch, |interval| add_wait(&mut self.costs, interval, scope));
        }
        if self.weight == Weight::OffCpu {
            return;
        }
        for event in &batch.events {
            if let Kind::Sample { duration, .. } = event.kind
                && scope.admits(event)
            {
                self.costs.add(event.thread, event.stack, duration, 1);
            }
        }
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Profile {
        self.finish_into(Paths::new(scope.filter().plumbing), trace, scope)
    }
}

fn add_wait(costs: &mut Costs, interval: &Interval, scope: &Scope) {
    if let Interval::Waiting(wait) = interval
        && let nanos @ 1.. = scope.overlap(wait.thread, wait.start, wait.end)
    {
        costs.add(wait.thread, wait.stack, nanos, 0);
    }
}

impl Profiler {
    pub fn new(weight: Weight) -> Self {
        Self { weight, costs: Costs::default(), tracker: Tracker::default() }
    }

    pub(crate) fn finish_into(mut self, mut paths: Paths, trace: &Trace, scope: &Scope) -> Profile {
        self.tracker.finish(trace, |interval| add_wait(&mut self.costs, interval, scope));
        let mut costs = self.costs.into_pairs();
        costs.sort_unstable_by_key(|&((stack, thread), _)| {
            u64::from(stack.0) << 32 | u64::from(thread.0)
        });
        let threads = final_threads(&trace.tables);
        let mut shown =
            OrderedMap::<_, Cost>::with_capacity_and_hasher(costs.len(), Default::default());
        for ((stack, thread), cost) in costs {
            let key = (threads[thread.index()], paths.of(&trace.tables, stack));
            shown.entry(key).or_default().add(cost.nanos, cost.samples);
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
