//! A `.loom` trace of the selected events, with only the names that they use.

use std::io::Write;

use anyhow::Result;
use stackloom_analysis::{Filter, Scope};
use stackloom_model::*;
use stackloom_store::{Writer, starting_at};

use crate::{Exporter, trace_id};

pub struct Loom<W> {
    writer: Writer<W>,
    names: Interner,
    translator: Translator,
    /// Until the first selected time is reached.
    open: Option<Checkpoint>,
    selected: Batch,
    /// Whether it is cut by time alone.
    has_all_samples: bool,
}

impl<W: Write> Loom<W> {
    pub fn new(out: W, header: &Header, filter: &Filter) -> Result<Self> {
        let shifted = starting_at(header, filter.bounds(header).0);
        Ok(Self {
            writer: Writer::new(out, &Header { id: trace_id(header, filter), ..shifted })?,
            names: Interner::default(),
            translator: Translator::default(),
            open: Some(Checkpoint::default()),
            selected: Batch::default(),
            has_all_samples: Filter { from: None, to: None, ..filter.clone() }.selects_all(),
        })
    }
}

/// The event, if it is of a selected thread. One that is half of a pair stays whatever the marks,
/// or its other half would mean something else.
fn of_selected_thread(event: &Event, scope: &Scope, has_all_samples: bool) -> Option<Event> {
    let is_own = scope.admits_thread(event.thread);
    match event.kind {
        Kind::Switch { from, to, .. } if !is_own => {
            let thread = [from, to]
                .into_iter()
                .find(|&side| !side.is_none() && scope.admits_thread(side))?;
            Some(Event { thread, stack: StackId::NONE, ..*event })
        }
        // Any thread may free a block, and a free of an unknown one means nothing.
        Kind::Free { .. } => Some(*event),
        Kind::Wake { target, .. } => scope.admits_thread(target).then_some(*event),
        Kind::Counter { counter, .. } if counter.is_audit() => has_all_samples.then_some(*event),
        Kind::Generic
        | Kind::Sample { .. }
        | Kind::WaitSample { .. }
        | Kind::TaskSample { .. }
        | Kind::Outbound { .. }
        | Kind::Fault { .. }
        | Kind::Present { .. } => scope.admits(event).then_some(*event),
        _ => is_own.then_some(*event),
    }
}

impl<W: Write> Exporter for Loom<W> {
    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) -> Result<()> {
        let Self { writer, names, translator, open, selected, has_all_samples } = self;
        let (from, to) = scope.bounds();
        selected.clear();
        selected.bytes.clone_from(&batch.bytes);
        let mut events = batch
            .events
            .iter()
            .filter_map(|event| of_selected_thread(event, scope, *has_all_samples))
            .peekable();
        if let Some(open) = open {
            while let Some(event) = events.next_if(|event| event.time < from) {
                open.absorb(&trace.tables, batch, &event);
            }
        }
        if let Some(open) = open.take_if(|_| trace.end >= from || events.peek().is_some()) {
            open.restate(&trace.tables, from, names, selected);
        }
        for mut event in events.filter(|event| (from..=to).contains(&event.time)) {
            translator.event(&mut event, &trace.tables, names);
            selected.events.push(event);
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
        // Its reader compares the charges with the samples that are kept.
        selected.losses.retain(|lost| lost.cause != Loss::UnaccountedCpu || !*has_all_samples);
        selected.notes.clone_from(&batch.notes);
        selected.reached = trace.end.min(to);
        Ok(writer.write(selected)?)
    }

    fn finish(self, trace: &Trace, _: &Scope) -> Result<()> {
        self.writer.finish(trace.complete)?;
        Ok(())
    }
}
