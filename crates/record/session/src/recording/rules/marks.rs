//! Slow ranges and slow frames.

use stackloom_model::{Batch, Kind, Nanos, OpenRanges, Phase, Sequences, Thread, Trigger};

use super::names::Names;
use super::watcher::{Watcher, hangs, trigger};

/// A program that begins ranges and never ends them must not fill the recorder's memory.
const MAX_OPEN_RANGES: usize = 1 << 16;

pub struct Marks {
    name: String,
    /// `None` takes any mark of the name.
    limit: Option<Nanos>,
    /// With the thread's row, since its id ends with its generation.
    open: OpenRanges<Thread>,
}

impl Marks {
    pub fn new(name: &str, limit: Option<Nanos>) -> Self {
        Self { name: name.into(), limit, open: OpenRanges::default() }
    }
}

impl Watcher for Marks {
    fn watch(&mut self, names: &mut Names, batch: &Batch, found: &mut Vec<Trigger>) {
        let (tables, limit) = (&names.trace.tables, self.limit.unwrap_or(0));
        let mut check = |thread, from, to: Nanos| {
            if self.limit.is_none() || to.saturating_sub(from) > limit {
                found.push(Trigger { range: Some(self.name.clone()), ..trigger(thread, from, to) });
            }
        };
        let mut moments = Vec::new();
        for event in &batch.events {
            match event.kind {
                Kind::Mark { name, phase: Phase::Instant, .. }
                    if self.limit.is_none() && *tables[name] == self.name =>
                {
                    moments.push(trigger(tables[event.thread], event.time, event.time));
                }
                Kind::Mark { name, .. } => {
                    let is_wanted = *tables[name] == self.name && self.open.len() < MAX_OPEN_RANGES;
                    let begin = |_: &_| is_wanted.then_some(tables[event.thread]);
                    if let Some((range, thread)) = self.open.step_with(tables, event, begin) {
                        check(thread, range.start, range.end);
                    }
                }
                Kind::ProcessEnd { .. } => {
                    for (range, thread) in self.open.end_process(tables[event.thread].pid) {
                        check(thread, range.start, event.time);
                    }
                }
                _ => {}
            }
        }
        self.open.retain(|range, thread| {
            let hangs = hangs(range.start, limit, batch.reached);
            if hangs {
                check(*thread, range.start, batch.reached);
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
