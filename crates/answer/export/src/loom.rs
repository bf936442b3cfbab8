//! A `.loom` trace of the selected events, with only the names that they use.

use std::io::Write;

use anyhow::Result;
use indexmap::IndexMap;
use stackloom_analysis::{Filter, Scope};
use stackloom_model::*;
use stackloom_store::{Writer, starting_at};

use crate::{Exporter, trace_id};

pub struct Loom<W> {
    writer: Writer<W>,
    names: Interner,
    translator: Translator,
    /// Until the first selected time is reached.
    open: Option<Open>,
    selected: Batch,
}

/// The events that began what is still going on, which are restated at the cut.
#[derive(Default)]
struct Open {
    /// By tid: its last switch, and what has been told of its wait since.
    states: IndexMap<u32, Vec<Event>>,
    calls: IndexMap<u32, Vec<Event>>,
    /// By pid and range.
    marks: IndexMap<(u32, u64), Event>,
}

impl Open {
    fn absorb(&mut self, event: Event, tables: &Tables) {
        let event =
            Event { payload: ByteRange::default(), attributes: ByteRange::default(), ..event };
        let Thread { pid, tid, .. } = tables[event.thread];
        match event.kind {
            Kind::Switch { from, to, .. } => {
                for side in [from, to].into_iter().filter(|side| !side.is_none()) {
                    let mut half = event;
                    if let Kind::Switch { from, to, .. } = &mut half.kind {
                        *(if side == *from { to } else { from }) = ThreadId::NONE;
                    }
                    self.states.insert(tables[side].tid, vec![half]);
                }
            }
            Kind::Waiting { .. } => self.states.entry(tid).or_default().push(event),
            Kind::Wake { target, .. } => {
                self.states.entry(tables[target].tid).or_default().push(event)
            }
            Kind::ThreadEnd => _ = self.states.swap_remove(&tid),
            Kind::Call { .. } => self.calls.entry(tid).or_default().push(event),
            Kind::Return => _ = self.calls.entry(tid).or_default().pop(),
            Kind::Mark { phase: Phase::Begin, range, .. } => {
                _ = self.marks.insert((pid, range), event)
            }
            Kind::Mark { phase: Phase::End, range, .. } => {
                _ = self.marks.swap_remove(&(pid, range))
            }
            _ => {}
        }
    }

    fn restated(self, time: Nanos) -> impl Iterator<Item = Event> {
        let lists = self.states.into_values().chain(self.calls.into_values());
        let mut events: Vec<_> = lists.flatten().chain(self.marks.into_values()).collect();
        events.sort_by_key(|event| event.time);
        events.into_iter().map(move |event| Event { time, ..event })
    }
}

impl<W: Write> Loom<W> {
    pub fn new(out: W, header: &Header, filter: &Filter) -> Result<Self> {
        let shifted = starting_at(header, filter.bounds(header).0);
        Ok(Self {
            writer: Writer::new(out, &Header { id: trace_id(header, filter), ..shifted })?,
            names: Interner::default(),
            translator: Translator::default(),
            open: Some(Open::default()),
            selected: Batch::default(),
        })
    }
}

/// The event, if it is of a selected thread. One that is half of a pair stays whatever the marks,
/// or its other half would mean something else.
fn of_selected_thread(event: &Event, scope: &Scope) -> Option<Event> {
    let is_own = scope.admits_thread(event.thread);
    match event.kind {
        Kind::Switch { from, to, .. } if !is_own => {
            let thread = [from, to]
                .into_iter()
                .find(|&side| !side.is_none() && scope.admits_thread(side))?;
            Some(Event { thread, stack: StackId::NONE, ..*event })
        }
        Kind::Wake { target, .. } => scope.admits_thread(target).then_some(*event),
        Kind::Generic
        | Kind::Sample { .. }
        | Kind::WaitSample { .. }
        | Kind::TaskSample { .. }
        | Kind::Present { .. } => scope.admits(event).then_some(*event),
        _ => is_own.then_some(*event),
    }
}

impl<W: Write> Exporter for Loom<W> {
    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) -> Result<()> {
        let Self { writer, names, translator, open, selected } = self;
        let (from, to) = scope.bounds();
        selected.clear();
        for event in batch.events.iter().filter_map(|event| of_selected_thread(event, scope)) {
            if event.time >= from {
                if let Some(open) = open.take() {
                    selected.events.extend(open.restated(from));
                }
                selected.events.extend((event.time <= to).then_some(event));
            } else if let Kind::ProcessStart { .. } | Kind::ModuleLoad { .. } = event.kind {
                selected.events.push(Event { time: from, ..event });
            } else if let Some(open) = open {
                open.absorb(event, &trace.tables);
            }
        }
        if let Some(open) = open.take_if(|_| trace.end >= from) {
            selected.events.extend(open.restated(from));
        }
        for event in &mut selected.events {
            translator.event(event, &trace.tables, names);
        }
        if scope.filter().selects_all() {
            selected.folded.extend(batch.folded.iter().map(|&(event_type, count)| {
                (translator.event_type(event_type, &trace.tables, names), count)
            }));
        }
        names.flush(&mut selected.definitions);
        selected
            .losses
            .extend(batch.losses.iter().filter(|lost| lost.from <= to && lost.to >= from));
        selected.notes.clone_from(&batch.notes);
        selected.bytes.clone_from(&batch.bytes);
        selected.reached = trace.end.min(to);
        Ok(writer.write(selected)?)
    }

    fn finish(self, trace: &Trace, _: &Scope) -> Result<()> {
        self.writer.finish(trace.complete)?;
        Ok(())
    }
}
