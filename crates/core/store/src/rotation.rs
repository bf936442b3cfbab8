//! One recording as a series of whole traces. Each begins with what was open as the one before it
//! ended, which a reader of the whole series passes over.

use std::fs::File;
use std::io;
use std::path::Path;

use stackloom_model::*;
use uuid::Uuid;

use crate::chunk::{Chunk, HEAD_LEN, Head, Splitter, kind};
use crate::past::{Past, starting_at};
use crate::writer::Writer;

/// A file's place in its series.
#[derive(Clone, Copy)]
pub struct Part {
    pub recording: Uuid,
    pub number: u64,
}

impl Part {
    /// `None` for anything but a trace of a series.
    pub fn of(path: &Path) -> Option<(Self, Header)> {
        let file = path.is_file().then(|| File::open(path))?.ok()?;
        let (mut splitter, header) = Splitter::open(file).ok()?;
        splitter.next().ok()?.filter(|head| head.kind == kind::PART)?;
        let mut body = Cursor::new(&splitter.chunk[HEAD_LEN..]);
        Some((Self { recording: Uuid::from_bytes(body.array()?), number: body.u64()? }, header))
    }

    fn chunk(self) -> Chunk {
        let body = [&self.recording.as_bytes()[..], &self.number.to_le_bytes()].concat();
        Chunk::stored(Head::of(kind::PART), &body)
    }
}

/// Where the traces of a [`Rotation`] go.
pub trait PartFiles {
    /// A new, empty file.
    fn open(&mut self) -> io::Result<File>;

    /// The file that was opened last is whole.
    fn close(&mut self) -> io::Result<()>;
}

pub struct Rotation<F> {
    pub files: F,
    header: Header,
    period: Nanos,
    /// A file that has grown this large ends before its period does.
    max_bytes: u64,
    past: Past,
    current: Current,
    /// Each file has only the names that it uses, and so ids of its own.
    translated: Batch,
}

struct Current {
    writer: Writer<File>,
    names: Interner,
    translator: Translator,
    number: u64,
    ends: Nanos,
}

impl<F: PartFiles> Rotation<F> {
    pub fn new(mut files: F, header: &Header, period: Nanos, max_bytes: u64) -> io::Result<Self> {
        let (past, period) = (Past::default(), period.max(1));
        let times = (header.start, header.start.saturating_add(period));
        let current = Current::begin(files.open()?, header, 0, times, &past)?;
        Ok(Self {
            files,
            header: header.clone(),
            period,
            max_bytes,
            past,
            current,
            translated: Batch::default(),
        })
    }

    pub fn write(&mut self, batch: &Batch) -> io::Result<()> {
        self.past.define(batch);
        self.translated.bytes.clone_from(&batch.bytes);
        let mut rest = &batch.events[..];
        loop {
            let ends = self.current.ends;
            let (due, later) = rest
                .split_at(rest.iter().position(|event| event.time > ends).unwrap_or(rest.len()));
            let next_time = later.first().map_or(batch.reached, |event| event.time);
            if next_time <= ends {
                self.write_events(due, batch, batch.reached, true)?;
                break;
            }
            self.write_events(due, batch, ends, false)?;
            self.rotate(ends, next_time)?;
            rest = later;
        }
        if self.current.writer.bytes_written() >= self.max_bytes
            && batch.reached < self.current.ends
        {
            self.rotate(batch.reached, batch.reached)?;
        }
        Ok(())
    }

    /// The batch's losses and notes go with its last events.
    fn write_events(
        &mut self,
        events: &[Event],
        batch: &Batch,
        reached: Nanos,
        is_last: bool,
    ) -> io::Result<()> {
        let Current { writer, names, translator, .. } = &mut self.current;
        let out = &mut self.translated;
        let bytes = std::mem::take(&mut out.bytes);
        out.clear();
        (out.bytes, out.reached) = (bytes, reached);
        self.past.advance(batch, events);
        let tables = self.past.tables();
        out.events.extend_from_slice(events);
        out.events.iter_mut().for_each(|event| translator.event(event, tables, names));
        if is_last {
            out.losses.clone_from(&batch.losses);
            out.notes.clone_from(&batch.notes);
            let folded = batch.folded.iter();
            out.folded.extend(
                folded.map(|&(of, count)| (translator.event_type(of, tables, names), count)),
            );
            self.past.keep_notes(batch);
        }
        names.flush(&mut out.definitions);
        writer.write(out)
    }

    /// The new file runs from `time` to the end of the period that holds `next_time`, so that a
    /// recorder that was suspended leaves no run of empty files.
    fn rotate(&mut self, time: Nanos, next_time: Nanos) -> io::Result<()> {
        self.end(true)?;
        let periods = next_time.saturating_sub(self.header.start).div_ceil(self.period);
        let ends = self.header.start.saturating_add(periods.saturating_mul(self.period));
        let number = self.current.number + 1;
        self.current =
            Current::begin(self.files.open()?, &self.header, number, (time, ends), &self.past)?;
        Ok(())
    }

    /// The ids of later batches count from 1 again.
    pub fn start_generation(&mut self) -> io::Result<()> {
        self.past.start_generation();
        self.current.names = Interner::default();
        self.current.translator = Translator::default();
        self.current.writer.start_generation()
    }

    /// Of the file that is being written.
    pub fn bytes_written(&self) -> u64 {
        self.current.writer.bytes_written()
    }

    pub fn end(&mut self, complete: bool) -> io::Result<()> {
        self.current.writer.end(complete)?;
        self.files.close()
    }
}

impl Current {
    fn begin(
        file: File,
        recording: &Header,
        number: u64,
        (start, ends): (Nanos, Nanos),
        past: &Past,
    ) -> io::Result<Self> {
        let header = Header { id: Uuid::new_v4(), ..starting_at(recording, start) };
        let mut writer = Writer::new(file, &header)?;
        let mut names = Interner::default();
        let part = Part { recording: recording.id, number };
        writer.write_preamble(part.chunk(), &past.restated(start, &mut names))?;
        Ok(Self { writer, names, translator: Translator::default(), number, ends })
    }
}
