//! The rules of `--snapshot-on`, and the watch that they keep on the events.

mod marks;
mod names;
mod processes;
mod rule;
mod stays;
#[cfg(test)]
mod tests;
mod watcher;

use stackloom_model::{Batch, Counter, Kind, Trigger};

use self::marks::{Frames, Marks};
use self::names::Names;
use self::processes::{Level, Memory, Moments};
pub use self::rule::Rule;
use self::stays::{Stays, Subject};
use self::watcher::Watcher;

pub struct Watch {
    watchers: Vec<(Rule, Box<dyn Watcher>)>,
    names: Names,
}

impl Watch {
    pub fn new(rules: &[Rule]) -> Self {
        let watchers = rules.iter().map(|rule| (rule.clone(), watcher(rule))).collect();
        Self { watchers, names: Names::default() }
    }

    pub fn start_generation(&mut self) {
        self.names = Names::default();
    }

    /// For each rule, what meets it in the batch.
    pub fn matches(&mut self, batch: &Batch) -> Vec<Vec<Trigger>> {
        self.names.trace.absorb(batch);
        let all = self.watchers.iter_mut().map(|(rule, watcher)| {
            let mut found = Vec::new();
            watcher.watch(&mut self.names, batch, &mut found);
            found.iter_mut().for_each(|trigger| trigger.rule = rule.to_string());
            found
        });
        all.collect()
    }
}

fn watcher(rule: &Rule) -> Box<dyn Watcher> {
    match *rule {
        Rule::Mark(ref name) => Box::new(Marks::new(name, None)),
        Rule::SlowRange(ref name, limit) => Box::new(Marks::new(name, Some(limit))),
        Rule::SlowRequest(ref name, limit) => Box::new(Marks::of_requests(name.clone(), limit)),
        Rule::SlowFrame(limit) => Box::new(Frames::new(limit)),
        Rule::LongWait(limit) => Box::new(Stays::new(Subject::Wait, limit)),
        Rule::Stall(limit) => Box::new(Stays::new(Subject::Step, limit)),
        Rule::Memory(bytes) => Box::new(Memory::new(Level::Bytes(bytes))),
        Rule::MemoryShare(percent) => Box::new(Memory::new(Level::PercentOfLimit(percent))),
        Rule::Killed => {
            Box::new(Moments(|kind| matches!(kind, Kind::ProcessEnd { signal: 1.., .. })))
        }
        Rule::OomKill => Box::new(Moments(|kind| {
            matches!(kind, Kind::Counter { counter: Counter::OomKilled, .. })
        })),
    }
}
