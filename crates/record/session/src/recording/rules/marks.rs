//! Slow ranges and slow frames.

use std::sync::Arc;

use stackloom_model::{Batch, Kind, Nanos, OpenRanges, Phase, Sequences, Thread, Trigger};

use super::names::Names;
use super::watcher::{Watcher, hangs, trigger};

/// A program that begins ranges and never ends them must not fill the recorder's memory.
const MAX_OPEN_RANGES: usize = 1 << 16;

pub struct Marks {
    /// `None` takes any name.
    name: Option<String>,
    only_requests: bool,
    /// `None` takes any mark of the name.
    limit: Option<Nanos>,
    /// With the thread and the name, since their ids end with their generation.
    open: OpenRanges<(Thread, Arc<str>)>,
}

impl Marks {
    pub fn new(name: &str, limit: Option<Nanos>) -> Self {
        Self { name: Some(name.into()), only_requests: false, limit, open: OpenRanges::default() }
    }

    pub fn of_requests(name: Option<String>, limit: Nanos) -> Self {
        Self { name, only_requests: true, limit: Some(limit), open: OpenRanges::default() }
    }
}

impl Watcher for Marks {
    fn watch(&mut self, names: &mut Names, batch: &Batch, found: &mut Vec<Trigger>) {
        let (tables, limit) = (&names.trace.tables, self.limit.unwrap_or(0));
        let fits = |name: &str| self.name.as_deref().is_none_or(|wanted| wanted == name);
        let mut check = |(thread, name): &(Thread, Arc<str>), from, to: Nanos| {
            if self.limit.is_none() || to.saturating_sub(from) > limit {
                found.push(Trigger { range: Some(name.to_string()), ..trigger(*thread, from, to) });
            }
        };
        let mut moments = Vec::new();
        for event in &batch.events {
            match event.kind {
                Kind::Mark { name, phase: Phase::Instant, .. }
                    if self.limit.is_none() && fits(&tables[name]) =>
                {
                    moments.push(trigger(tables[event.thread], event.time, event.time));
                }
                Kind::Mark { name, .. } => {
                    let is_wanted = fits(&tables[name])
                        && (event.kind.is_request() || !self.only_requests)
                        && self.open.len() < MAX_OPEN_RANGES;
                    let begin =
                        |_: &_| is_wanted.then(|| (tables[event.thread], tables[name].clone()));
                    if let Some((range, opener)) = self.open.step_with(tables, event, begin) {
                        check(&opener, range.start, range.end);
                    }
                }
                Kind::ProcessEnd { .. } => {
                    for (range, opener) in self.open.end_process(tables[event.thread].pid) {
                        check(&opener, range.start, event.time);
                    }
                }
                _ => {}
            }
        }
        self.open.retain(|range, opener| {
            let hangs = hangs(range.start, limit, batch.reached);
            if hangs {
                check(opener, range.start, batch.reached);
            }
            !hangs
        });
        found.append(&mut moments);
    }
}

pub struct Frames {
    limit: Nanos,
    sequences: Sequences,
}

impl Frames {
    pub fn new(limit: Nanos) -> Self {
        Self { limit, sequences: Sequences::default() }
    }
}

impl Watcher for Frames {
    fn watch(&mut self, names: &mut Names, batch: &Batch, found: &mut Vec<Trigger>) {
        let tables = &names.trace.tables;
        for event in &batch.events {
            if let Kind::ProcessEnd { .. } = event.kind {
                self.sequences.end_process(tables[event.thread].pid);
            }
            let frame_time =
                self.sequences.step(tables, batch, event).and_then(|frame| frame.frame_time);
            if let Some(length) = frame_time.filter(|&length| length > self.limit) {
                found.push(trigger(
                    tables[event.thread],
                    event.time.saturating_sub(length),
                    event.time,
                ));
            }
        }
    }
}
