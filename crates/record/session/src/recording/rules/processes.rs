//! Processes that are killed, or that grow too large.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use stackloom_model::{Batch, Counter, Kind, Trigger};

use super::names::Names;
use super::watcher::{Watcher, trigger};

/// A process matches again only after it has fallen to this part of the level.
const REARMING_PERCENT: u64 = 90;

/// Matches each event of some kind.
pub struct Moments(pub fn(&Kind) -> bool);

impl Watcher for Moments {
    fn watch(&mut self, names: &mut Names, batch: &Batch, found: &mut Vec<Trigger>) {
        let events = batch.events.iter().filter(|event| self.0(&event.kind));
        found.extend(
            events.map(|event| trigger(names.trace.tables[event.thread], event.time, event.time)),
        );
    }
}

#[derive(Clone, Copy)]
pub enum Level {
    Bytes(u64),
    PercentOfLimit(u8),
}

pub struct Memory {
    level: Level,
    processes: FxHashMap<u32, Usage>,
}

#[derive(Default)]
struct Usage {
    counters: BTreeMap<Counter, u64>,
    is_above: bool,
}

impl Usage {
    /// Whether it has just risen past `level`.
    fn has_passed(&mut self, level: Level) -> bool {
        let value = |counter| self.counters.get(&counter).copied().unwrap_or(0);
        let parts = [Counter::ResidentAnonymous, Counter::ResidentFile, Counter::ResidentShared];
        let resident: u64 = parts.into_iter().map(value).sum();
        let bytes = match level {
            Level::Bytes(bytes) => bytes,
            Level::PercentOfLimit(percent) => {
                value(Counter::MemoryLimit) / 100 * u64::from(percent)
            }
        };
        let was_above = self.is_above;
        let threshold = if was_above { bytes / 100 * REARMING_PERCENT } else { bytes };
        self.is_above = bytes > 0 && resident > threshold;
        self.is_above && !was_above
    }
}

impl Memory {
    pub fn new(level: Level) -> Self {
        Self { level, processes: FxHashMap::default() }
    }
}

impl Watcher for Memory {
    fn watch(&mut self, names: &mut Names, batch: &Batch, found: &mut Vec<Trigger>) {
        for event in &batch.events {
            let thread = names.trace.tables[event.thread];
            match event.kind {
                Kind::Counter { counter, value } if counter.is_level() => {
                    let usage = self.processes.entry(thread.pid).or_default();
                    usage.counters.insert(counter, value);
                    if usage.has_passed(self.level) {
                        found.push(trigger(thread, event.time, event.time));
                    }
                }
                Kind::ProcessEnd { .. } => _ = self.processes.remove(&thread.pid),
                _ => {}
            }
        }
    }
}
