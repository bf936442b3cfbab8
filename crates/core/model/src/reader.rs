//! The consumer's side: decodes a source on its own thread, and keeps what its batches define.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::mpsc::{Receiver, Sender, channel, sync_channel};

use anyhow::{Context, Result};

use crate::{Batch, Header, Loss, Nanos, OwnCode, Progress, Source, Tables};

/// All that has been read of a trace, but for its events.
#[derive(Clone, Debug)]
pub struct Trace {
    pub header: Header,
    pub tables: Tables,
    /// The latest time reached.
    pub end: Nanos,
    pub losses: BTreeMap<Loss, u64>,
    pub notes: Vec<String>,
    /// How many events had a stack.
    stacks: u64,
    /// True once the source has ended as it should.
    pub complete: bool,
    pub own_code: OwnCode,
}

impl Trace {
    pub fn new(header: Header) -> Self {
        Self {
            end: header.start,
            header,
            tables: Tables::initial(),
            losses: BTreeMap::new(),
            notes: Vec::new(),
            stacks: 0,
            complete: false,
            own_code: OwnCode::default(),
        }
    }

    pub fn absorb(&mut self, batch: &Batch) {
        let known_functions = self.tables.functions.len();
        self.tables.extend(&batch.definitions);
        self.own_code.settle(&mut self.tables, known_functions);
        self.end =
            self.end.max(batch.reached).max(batch.events.last().map_or(0, |event| event.time));
        for lost in &batch.losses {
            let total = self.losses.entry(lost.cause).or_default();
            *total = total.saturating_add(lost.count);
        }
        self.notes.extend_from_slice(&batch.notes);
        self.stacks += batch.events.iter().filter(|event| !event.stack.is_none()).count() as u64;
    }

    /// The losses to warn of. Nearly every trace has a few cut stacks, which the user can do nothing
    /// about, so under 1% of all they are left to `info`.
    pub fn notable_losses(&self) -> impl Iterator<Item = (&Loss, &u64)> {
        self.losses.iter().filter(|&(&loss, &count)| {
            loss != Loss::CutStack || count.saturating_mul(100) >= self.stacks
        })
    }

    /// A time on the trace's clock, as people are shown it.
    pub fn since_start(&self, time: Nanos) -> Nanos {
        time.saturating_sub(self.header.start)
    }

    pub fn duration(&self) -> Nanos {
        self.since_start(self.end)
    }

    pub fn lost_events(&self) -> u64 {
        let events = self.losses.iter().filter(|(cause, _)| cause.is_event());
        events.fold(0, |total, (_, &count)| total.saturating_add(count))
    }
}

/// Dropping a reader stops its source.
pub struct Reader {
    trace: Trace,
    batch: Batch,
    progress: Progress,
    filled: Receiver<Result<(Batch, Progress)>>,
    used: Sender<Batch>,
}

impl Reader {
    pub fn new(mut source: Box<dyn Source>) -> Self {
        let trace = Trace::new(source.header().clone());
        let (deliver, filled) = sync_channel(2);
        let (used, reusable) = channel();
        std::thread::spawn(move || {
            loop {
                let mut batch: Batch = reusable.try_recv().unwrap_or_default();
                let read = source.read(&mut batch);
                let more = matches!(read, Ok(Progress::More(_)));
                if deliver.send(read.map(|progress| (batch, progress))).is_err() || !more {
                    break;
                }
            }
        });
        Self { trace, batch: Batch::default(), progress: Progress::More(None), filled, used }
    }

    /// Takes these packages, folders and files, and no others, for the user's own code.
    pub fn with_own(mut self, chosen: &[String]) -> Self {
        self.trace.own_code = OwnCode::new(chosen);
        self
    }

    /// The next batch, and the trace with that batch's definitions in it.
    pub fn next_batch(&mut self) -> Result<Option<(&Trace, &mut Batch)>> {
        if let Progress::End { .. } = self.progress {
            return Ok(None);
        }
        let (batch, progress) = self.filled.recv().context("the source stopped unexpectedly")??;
        // After the last batch nobody is left to reuse this one.
        let _ = self.used.send(std::mem::replace(&mut self.batch, batch));
        self.progress = progress;
        self.trace.absorb(&self.batch);
        self.trace.complete = progress == Progress::End { complete: true };
        Ok(Some((&self.trace, &mut self.batch)))
    }

    /// Gives each batch to `consume`, until the source ends or `consume` breaks.
    pub fn run(
        mut self,
        mut consume: impl FnMut(&Trace, &Batch) -> Result<ControlFlow<()>>,
    ) -> Result<Trace> {
        while let Some((trace, batch)) = self.next_batch()? {
            if consume(trace, batch)?.is_break() {
                break;
            }
        }
        Ok(self.trace)
    }

    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    pub fn into_trace(self) -> Trace {
        self.trace
    }

    pub fn progress(&self) -> Progress {
        self.progress
    }
}
