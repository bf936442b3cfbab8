//! A `.loom` trace of the selected events, with only the names that they use.

use std::io::Write;

use anyhow::Result;
use stackloom_analysis::{Filter, Scope};
use stackloom_model::*;
use stackloom_store::Writer;

use crate::{Exporter, trace_id};

pub struct Loom<W> {
    writer: Writer<W>,
    names: Interner,
    translator: Translator,
    selected: Batch,
}

impl<W: Write> Loom<W> {
    pub fn new(out: W, header: &Header, filter: &Filter) -> Result<Self> {
        Ok(Self {
            writer: Writer::new(out, &Header { id: trace_id(header, filter), ..header.clone() })?,
            names: Interner::default(),
            translator: Translator::default(),
            selected: Batch::default(),
        })
    }
}

fn is_selected(event: &Event, scope: &Scope) -> bool {
    match event.kind {
        Kind::Switch { from, to, .. } => {
            scope.contains(from, event.time) || scope.contains(to, event.time)
        }
        Kind::Wake { target, .. } => scope.contains(target, event.time),
        Kind::ProcessStart { .. } | Kind::ModuleLoad { .. } => {
            scope.admits_thread(event.thread) && event.time <= scope.bounds().1
        }
        _ => scope.admits(event),
    }
}

impl<W: Write> Exporter for Loom<W> {
    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) -> Result<()> {
        let Self { writer, names, translator, selected } = self;
        selected.clear();
        selected.events.extend(batch.events.iter().filter(|event| is_selected(event, scope)));
        for event in &mut selected.events {
            translator.event(event, &trace.tables, names);
        }
        if scope.filter().selects_all() {
            selected.folded.extend(batch.folded.iter().map(|&(event_type, count)| {
                (translator.event_type(event_type, &trace.tables, names), count)
            }));
        }
        names.flush(&mut selected.definitions);
        let (from, to) = scope.bounds();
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
