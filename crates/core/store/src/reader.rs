//! Reads a file, a pipe or a live session's socket.

use std::io::{self, BufReader, ErrorKind, Read};

use anyhow::{Context, Result};
use stackloom_model::*;

use crate::chunk::{Head, Splitter, Unpacker, kind};
use crate::{definitions, events, old_tasks, remarks};

/// Small chunks that have already arrived are joined into batches of about this many events.
const BATCH_EVENTS: usize = 8192;
const BATCH_BYTES: usize = 4 << 20;

const DEFINED_TWICE: &str = "a name is defined twice";

/// A [`Source`] over a chunk stream. If `R` has a read timeout, it gives a batch when that passes.
pub struct Loom<R> {
    header: Header,
    splitter: Splitter<BufReader<R>>,
    unpacker: Unpacker,
    size: Option<u64>,
    window: (Nanos, Nanos),
    /// The present generation's.
    tables: Tables,
    /// Once the consumer's ids differ from the file's, as from the second generation on: those
    /// ids, and the way into them.
    rejoined: Option<(Interner, Translator)>,
    /// Whether the present segment's own events have come, so that its digest is not needed.
    has_segment: bool,
    audit: CpuAudit,
    /// What the trace itself counts as [`Loss::UnaccountedCpu`].
    stated_gap: u64,
    reached: Nanos,
}

impl<R: Read> Loom<R> {
    /// Reads the header. `size` is the stream's length in bytes, where known, to tell progress by.
    pub fn open(input: R, size: Option<u64>) -> Result<Self> {
        let (splitter, header) = Splitter::open(BufReader::with_capacity(128 << 10, input))?;
        Ok(Self {
            header: Header { format: Format::Loom, ..header },
            splitter,
            unpacker: Unpacker::default(),
            size,
            window: (0, Nanos::MAX),
            tables: Tables::initial(),
            rejoined: None,
            has_segment: false,
            audit: CpuAudit::default(),
            stated_gap: 0,
            reached: 0,
        })
    }

    fn gather(&mut self, batch: &mut Batch) -> Result<Progress> {
        while let Some(head) = self.splitter.next()? {
            if head.kind == kind::END {
                let complete = self.unpacker.unpack(head, &self.splitter.chunk)?.starts_with(&[1]);
                return Ok(Progress::End { complete });
            }
            let (events, folded) = (batch.events.len(), batch.folded.len());
            let first_byte = batch.bytes.len();
            let decoded = self.decode(head, batch);
            let has_old_tasks =
                old_tasks::are_among(&batch.events[events..], &batch.bytes, first_byte);
            if has_old_tasks && self.rejoined.is_none() {
                let names = definitions::continued(self.tables.clone()).context(DEFINED_TWICE)?;
                self.rejoined = Some((names, Translator::default()));
            }
            if let Some((names, translator)) = &mut self.rejoined {
                for event in &mut batch.events[events..] {
                    translator.event(event, &self.tables, names);
                }
                for (event_type, _) in &mut batch.folded[folded..] {
                    *event_type = translator.event_type(*event_type, &self.tables, names);
                }
                if has_old_tasks {
                    old_tasks::move_into_marks(&mut batch.events[events..], &batch.bytes, names);
                }
            }
            decoded?;
            let full = batch.events.len() >= BATCH_EVENTS || batch.bytes.len() >= BATCH_BYTES;
            if full || self.splitter.input.buffer().is_empty() {
                return Ok(self.more());
            }
        }
        batch.notes.push("The trace has no end: its recording was cut short, or goes on.".into());
        Ok(Progress::End { complete: false })
    }

    /// After the last batch, counts the CPU time that the kernel charged and the samples lack.
    fn report_gap(&mut self, batch: &mut Batch, progress: Progress) {
        let stated = batch.losses.iter().filter(|lost| lost.cause == Loss::UnaccountedCpu);
        self.stated_gap = stated.fold(self.stated_gap, |sum, lost| sum.saturating_add(lost.count));
        self.reached = self.reached.max(batch.reached);
        let Progress::End { .. } = progress else { return };
        let count = self.audit.missing_milliseconds(&self.header).saturating_sub(self.stated_gap);
        if count > 0 {
            let (from, to) = (self.header.start, self.reached);
            batch.losses.push(Lost { cause: Loss::UnaccountedCpu, count, from, to });
        }
    }

    fn more(&self) -> Progress {
        Progress::More(self.size.map(|size| (self.splitter.position as f32 / size as f32).min(1.0)))
    }

    fn decode(&mut self, head: Head, batch: &mut Batch) -> Result<()> {
        let (unpacker, chunk, tables) =
            (&mut self.unpacker, &self.splitter.chunk, &mut self.tables);
        match head.kind {
            kind::DEFINITIONS if self.rejoined.is_some() => {
                definitions::decode(unpacker.unpack(head, chunk)?, tables)?;
            }
            kind::DEFINITIONS => {
                let body = unpacker.unpack(head, chunk)?;
                definitions::decode_news(body, tables, &mut batch.definitions)?;
            }
            kind::REMARKS => remarks::decode(unpacker.unpack(head, chunk)?, tables, batch)?,
            kind::DIGEST if !std::mem::take(&mut self.has_segment) => {
                events::decode(unpacker.unpack(head, chunk)?, tables, batch)?;
                batch.reached = batch.reached.max(head.reached);
            }
            kind::EVENTS => {
                self.has_segment |= head.is_of_segment();
                let is_wanted = head.first <= self.window.1 && head.reached >= self.window.0;
                let first_event = batch.events.len();
                if is_wanted || head.lasting {
                    events::decode(unpacker.unpack(head, chunk)?, tables, batch)?;
                }
                if is_wanted && self.header.capture.is_some() {
                    self.audit.absorb(&batch.events[first_event..]);
                }
                batch.reached = batch.reached.max(head.reached);
            }
            kind::GENERATION => {
                self.has_segment = false;
                let old = std::mem::replace(tables, Tables::initial());
                let names = match self.rejoined.take() {
                    Some((names, _)) => names,
                    None => definitions::continued(old).context(DEFINED_TWICE)?,
                };
                self.rejoined = Some((names, Translator::default()));
            }
            _ => {}
        }
        Ok(())
    }
}

impl<R: Read + Send> Source for Loom<R> {
    fn header(&self) -> &Header {
        &self.header
    }

    fn read(&mut self, batch: &mut Batch) -> Result<Progress> {
        batch.clear();
        let progress = self.gather(batch).unwrap_or_else(|error| {
            let problem = match error.downcast_ref::<io::Error>().map(io::Error::kind) {
                Some(ErrorKind::WouldBlock | ErrorKind::TimedOut) => return self.more(),
                Some(_) => "cannot be read",
                None => "is damaged",
            };
            let position = self.splitter.position;
            batch.notes.push(format!(
                "The trace {problem} near byte {position} ({error}); the rest is left out."
            ));
            Progress::End { complete: false }
        });
        if let Some((names, _)) = &mut self.rejoined {
            names.flush(&mut batch.definitions);
        }
        self.report_gap(batch, progress);
        Ok(progress)
    }

    fn narrow(&mut self, from: Nanos, to: Nanos) {
        self.window = (from, to);
    }
}
