//! Costs by thread and stack: what flame graphs and function tables are made from.

mod commands;
mod delegation;

pub use commands::{Commands, short_command};
use delegation::Delegation;
use stackloom_model::{Batch, Event, Kind, Layout, Nanos, Tables, ThreadId, Trace};

use crate::costs::{Cost, Costs};
use crate::ledger::Ledger;
use crate::states::{Interval, Tracker};
use crate::{Analysis, OrderedMap, PathId, Paths, Scope, Unit, Weight};

/// What one count of waiting stands for in a trace that has no sampling period.
const DEFAULT_PERIOD: Nanos = 1_000_000;

/// Makes a [`Profile`]. To look at one while the trace goes on, finish a clone.
#[derive(Clone, Debug)]
pub struct Profiler {
    weight: Weight,
    costs: Costs,
    tracker: Tracker,
    ledger: Ledger,
    /// By event type: whether the weight counts it.
    counted_types: Vec<bool>,
    delegation: Option<Delegation>,
    commands: Commands,
}

#[derive(Clone, Debug)]
pub struct Profile {
    pub weight: Weight,
    pub unit: Unit,
    pub paths: Paths,
    /// One for each pair of a thread and a path.
    pub rows: Vec<ProfileRow>,
    /// The parts of the rows that pools spent for own lines, if the profiler looked for them.
    pub delegated: Vec<Delegated>,
    pub commands: Commands,
}

#[derive(Clone, Copy, Debug)]
pub struct Delegated {
    /// Where the pool's thread was.
    pub path: PathId,
    /// Where the thread that asked for the work was meanwhile.
    pub asker: PathId,
    pub asker_thread: ThreadId,
    pub cost: Cost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProfileRow {
    pub thread: ThreadId,
    pub path: PathId,
    pub cost: Cost,
    /// The count of the folded format: one for each sampling period, event or byte. It may round to 0.
    pub count: u64,
}

impl Analysis for Profiler {
    type Output = Profile;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        self.costs.make_room(&trace.tables);
        self.commands.feed(&trace.tables, batch);
        if let Some(delegation) = &mut self.delegation {
            delegation.feed(trace, batch, scope);
        }
        if let Weight::OffCpu | Weight::Wall = self.weight {
            self.tracker.feed(trace, batch, |interval| add_wait(&mut self.costs, interval, scope));
        }
        match self.weight {
            Weight::Cpu | Weight::Wall => self.add_samples(batch, scope),
            Weight::Event(_) => self.add_events(&trace.tables, batch, scope),
            Weight::Allocated | Weight::Touched | Weight::Copied => self.add_bytes(batch, scope),
            Weight::Live | Weight::Peak => {
                batch
                    .events
                    .iter()
                    .for_each(|event| self.ledger.event(&trace.tables, event, scope));
            }
            Weight::OffCpu => {}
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
        costs.add(wait.thread, wait.stack, Cost { amount: nanos, samples: 0 });
    }
}

/// A counter's event stands for its period: `count` in the kernel capture, and `period` in perf's.
fn occurrences(event: &Event, batch: &Batch, tables: &Tables) -> u64 {
    match event.kind {
        Kind::Sample { period, .. } => period,
        Kind::Generic if tables[event.event_type].layout == Layout::Tagged => {
            let period =
                batch.fields(event, tables).find(|field| matches!(field.0, "count" | "period"));
            period.and_then(|field| field.1.as_u64()).unwrap_or(1)
        }
        _ => 1,
    }
}

impl Profiler {
    pub fn new(weight: Weight) -> Self {
        Self {
            weight,
            costs: Costs::default(),
            tracker: Tracker::default(),
            ledger: Ledger::default(),
            counted_types: Vec::new(),
            delegation: None,
            commands: Commands::default(),
        }
    }

    /// Also finds the own lines on whose behalf pools used the CPU.
    pub fn with_askers(self) -> Self {
        Self { delegation: (self.weight == Weight::Cpu).then(Delegation::default), ..self }
    }

    pub fn weight(&self) -> &Weight {
        &self.weight
    }

    fn add_samples(&mut self, batch: &Batch, scope: &Scope) {
        for event in &batch.events {
            if let Kind::Sample { duration, .. } = event.kind
                && scope.admits(event)
            {
                self.costs.add(event.thread, event.stack, Cost { amount: duration, samples: 1 });
            }
        }
    }

    fn add_bytes(&mut self, batch: &Batch, scope: &Scope) {
        for event in &batch.events {
            if let Some(amount) = self.weight.bytes_of(&event.kind)
                && scope.admits(event)
            {
                self.costs.add(event.thread, event.stack, Cost { amount, samples: 1 });
            }
        }
    }

    fn add_held_blocks(&mut self) {
        for block in self.ledger.held(&self.weight) {
            self.costs.add(block.thread, block.stack, Cost { amount: block.bytes, samples: 1 });
        }
    }

    fn add_events(&mut self, tables: &Tables, batch: &Batch, scope: &Scope) {
        let new_types = tables.types[self.counted_types.len()..].iter();
        self.counted_types.extend(new_types.map(|event_type| self.weight.selects(event_type)));
        for event in &batch.events {
            if self.counted_types[event.event_type.index()] && scope.admits(event) {
                let cost = Cost { amount: occurrences(event, batch, tables), samples: 1 };
                self.costs.add(event.thread, event.stack, cost);
            }
        }
    }

    pub(crate) fn finish_into(mut self, mut paths: Paths, trace: &Trace, scope: &Scope) -> Profile {
        self.add_held_blocks();
        self.tracker.finish(trace, |interval| add_wait(&mut self.costs, interval, scope));
        let mut costs = self.costs.into_pairs();
        costs.sort_unstable_by_key(|&((stack, thread), _)| {
            u64::from(stack.0) << 32 | u64::from(thread.0)
        });
        let threads = self.commands.final_threads(&trace.tables);
        let mut shown =
            OrderedMap::<_, Cost>::with_capacity_and_hasher(costs.len(), Default::default());
        for ((stack, thread), cost) in costs {
            let key = (threads[thread.index()], paths.of(&trace.tables, stack));
            *shown.entry(key).or_default() += cost;
        }
        let is_untimed = !shown.is_empty() && shown.values().all(|cost| cost.amount == 0);
        let unit = match self.weight {
            Weight::Event(_) => Unit::Events,
            _ if self.weight.is_memory() => Unit::Bytes,
            _ if is_untimed => Unit::Samples,
            _ => Unit::Nanoseconds,
        };
        let period = trace.header.sample_period.filter(|&period| period > 0);
        let period = period.or((self.weight != Weight::Cpu).then_some(DEFAULT_PERIOD));
        let rows = shown.into_iter().map(|((thread, path), mut cost)| {
            if unit == Unit::Samples {
                cost.amount = cost.samples;
            }
            let count = match (unit, period) {
                (Unit::Nanoseconds, Some(period)) => {
                    cost.amount.saturating_add(period / 2) / period
                }
                (Unit::Nanoseconds, None) => cost.samples,
                _ => cost.amount,
            };
            ProfileRow { thread, path, cost, count }
        });
        let rows = rows.collect();
        let charges = self.delegation.map(|delegation| delegation.finish(trace, scope));
        let delegated = charges.into_iter().flatten().map(|charge| Delegated {
            path: paths.of(&trace.tables, charge.stack),
            asker: paths.of(&trace.tables, charge.asker),
            asker_thread: charge.asker_thread,
            cost: charge.cost,
        });
        let delegated = delegated.filter(|_| unit == Unit::Nanoseconds).collect();
        Profile { rows, delegated, commands: self.commands, weight: self.weight, unit, paths }
    }
}

impl Profile {
    pub fn total(&self) -> Cost {
        self.rows.iter().map(|row| row.cost).sum()
    }

    pub fn costs(&self) -> impl Iterator<Item = (PathId, Cost)> {
        self.rows.iter().map(|row| (row.path, row.cost))
    }

    /// As [`Self::costs`], but with a pool's work at the stack that asked for it.
    pub fn costs_by_asker(&self) -> Vec<(PathId, Cost)> {
        if self.delegated.is_empty() {
            return self.costs().collect();
        }
        let mut costs = OrderedMap::<PathId, Cost>::default();
        self.costs().for_each(|(path, cost)| *costs.entry(path).or_default() += cost);
        for work in &self.delegated {
            let left = costs.entry(work.path).or_default();
            left.amount = left.amount.saturating_sub(work.cost.amount);
            left.samples = left.samples.saturating_sub(work.cost.samples);
            *costs.entry(work.asker).or_default() += work.cost;
        }
        costs.into_iter().filter(|(_, cost)| !cost.is_zero()).collect()
    }
}
