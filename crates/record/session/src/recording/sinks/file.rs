//! One file, which either grows up to its profile's limit or wraps there.

use std::fs::File;
use std::io::{self, Write};

use anyhow::ensure;
use stackloom_model::{Batch, Header};
use stackloom_store::{Chunk, CircularFile, Replace, Writer};
use stackloom_wprp::Plan;

use super::{Contents, Sink};
use crate::Status;
use crate::files::{Destination, StagedFile};

pub fn sink(staged: &StagedFile, header: &Header, plan: &Plan) -> io::Result<Box<dyn Sink>> {
    let file = staged.file.try_clone()?;
    Ok(match plan.file_limit() {
        Some(limit) if limit.circular && file.metadata()?.is_file() => {
            let replace = replacing(staged.destination().clone());
            let file = CircularFile::new(file, replace, header, limit.bytes)?;
            Box::new(CircularSink { file, is_finished: false })
        }
        limit => {
            let room = limit.map_or(u64::MAX, |limit| limit.bytes);
            let writer = Writer::new(Limited { file, room, is_full: false }, header)?;
            Box::new(FileSink { writer, is_finished: false })
        }
    })
}

/// Takes whole chunks, until one would leave no room for the end.
struct Limited {
    file: File,
    room: u64,
    is_full: bool,
}

impl Write for Limited {
    fn write(&mut self, chunk: &[u8]) -> io::Result<usize> {
        const END_BYTES: u64 = 256;
        let len = chunk.len() as u64;
        self.is_full |= len + END_BYTES > self.room;
        if !self.is_full {
            self.file.write_all(chunk)?;
            self.room -= len;
        }
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct FileSink {
    writer: Writer<Limited>,
    is_finished: bool,
}

impl Sink for FileSink {
    fn write(&mut self, batch: &Batch) -> io::Result<()> {
        self.writer.write(batch)
    }

    fn start_generation(&mut self) -> io::Result<()> {
        self.writer.start_generation()
    }

    fn is_full(&self) -> bool {
        self.writer.get_ref().is_full
    }

    fn finish(&mut self, complete: bool) -> io::Result<()> {
        self.writer.end(complete)?;
        if self.is_full() {
            (&self.writer.get_ref().file).write_all(Chunk::end(complete).bytes())?;
        }
        self.is_finished = true;
        Ok(())
    }

    fn contents(&mut self) -> io::Result<Option<Contents>> {
        copy_if(self.is_finished, &self.writer.get_ref().file)
    }

    fn describe(&self, status: &mut Status) {
        let entry = self.writer.get_ref().file.metadata().ok().filter(|entry| entry.is_file());
        status.file_bytes = entry.map_or(self.writer.bytes_written(), |entry| entry.len());
    }
}

struct CircularSink {
    file: CircularFile,
    is_finished: bool,
}

impl Sink for CircularSink {
    fn write(&mut self, batch: &Batch) -> io::Result<()> {
        self.file.write(batch)
    }

    fn start_generation(&mut self) -> io::Result<()> {
        self.file.start_generation()
    }

    fn wants_generation(&self) -> bool {
        self.file.wants_generation()
    }

    fn finish(&mut self, complete: bool) -> io::Result<()> {
        self.file.end(complete)?;
        self.is_finished = true;
        Ok(())
    }

    fn contents(&mut self) -> io::Result<Option<Contents>> {
        copy_if(self.is_finished, self.file.get_ref())
    }

    fn describe(&self, status: &mut Status) {
        status.file_bytes = self.file.bytes_written();
    }
}

fn copy_if(is_finished: bool, file: &File) -> io::Result<Option<Contents>> {
    is_finished.then(|| file.try_clone().map(Contents::File)).transpose()
}

fn replacing(destination: Destination) -> Replace {
    Box::new(move |old, fill| {
        let mut staged = destination.stage()?;
        fill(&mut staged.file)?;
        let is_free = destination.is_name_of(old) || destination.held().symlink_metadata().is_err();
        ensure!(is_free, "its name has passed to another file");
        let file = staged.file.try_clone()?;
        staged.replace()?;
        Ok(file)
    })
}
