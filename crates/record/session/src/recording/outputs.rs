//! Where the batches go: a file or a ring, and the live readers.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, anyhow, bail};
use stackloom_model::{Batch, Header, Loss, Nanos};
use stackloom_store::{Chunk, CircularFile, Ring, Snapshot, Writer};

use super::live::LiveReaders;
use super::triggers::Triggers;
use super::{RecordOptions, SessionMode, Status};
use crate::platform;
use crate::trace_file::{Committed, StagedFile, cannot_write};

#[expect(clippy::large_enum_variant, reason = "a recording has just one")]
enum Store {
    Nothing,
    /// With whether it has reached its limit.
    File(Writer<Limited>, Arc<AtomicBool>),
    Circular(CircularFile),
    Finished(File),
    Ring(Ring),
}

/// Takes whole chunks, until one would leave no room for the end.
struct Limited {
    file: File,
    room: u64,
    is_full: Arc<AtomicBool>,
}

impl Write for Limited {
    fn write(&mut self, chunk: &[u8]) -> io::Result<usize> {
        const END_BYTES: u64 = 256;
        let len = chunk.len() as u64;
        if len + END_BYTES > self.room {
            self.is_full.store(true, Relaxed);
        }
        if !self.is_full.load(Relaxed) {
            self.file.write_all(chunk)?;
            self.room -= len;
        }
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Limited {
    fn close(mut self, complete: bool) -> io::Result<File> {
        if self.is_full.load(Relaxed) {
            self.file.write_all(Chunk::end(complete).bytes())?;
        }
        Ok(self.file)
    }
}

/// What a session holds, ready to be copied without holding up the recording.
pub enum Contents {
    Ring(Box<Snapshot>),
    File(File),
}

impl Contents {
    pub fn write_to(self, mut out: impl Write) -> io::Result<()> {
        match self {
            Self::Ring(snapshot) => snapshot.write_to(out),
            Self::File(mut file) => {
                file.rewind()?;
                io::copy(&mut file, &mut out).map(drop)
            }
        }
    }
}

pub struct Outputs {
    store: Store,
    pub readers: LiveReaders,
    pub committed: Option<Committed>,
    triggers: Option<Triggers>,
    pub status: Status,
    start: Nanos,
    /// Every event up to here has arrived.
    pub reached: Nanos,
}

impl Outputs {
    /// Writes the header to `file`, which has yet to be committed.
    pub fn new(
        options: &RecordOptions,
        header: &Header,
        file: Option<&StagedFile>,
    ) -> Result<Self> {
        let plan = &options.profiles.plan;
        let (mode, store) = match file {
            _ if options.memory => {
                (SessionMode::Memory, Store::Ring(Ring::new(header, ring_size(options))?))
            }
            Some(staged) => {
                let (file, path) = (staged.file.try_clone()?, staged.path());
                let store = match plan.file_limit() {
                    Some(limit) if limit.circular && file.metadata()?.is_file() => {
                        CircularFile::new(file, path, header, limit.bytes).map(Store::Circular)
                    }
                    limit => {
                        let (room, is_full) =
                            (limit.map_or(u64::MAX, |limit| limit.bytes), Arc::default());
                        let file = Limited { file, room, is_full: Arc::clone(&is_full) };
                        Writer::new(file, header).map(|writer| Store::File(writer, is_full))
                    }
                };
                (SessionMode::File, store.with_context(|| cannot_write(path))?)
            }
            None => (SessionMode::Live, Store::Nothing),
        };
        let buffer_kb = plan.collectors.first().map_or(1024, |collector| collector.buffer_kb);
        let status = Status {
            mode,
            pid: std::process::id(),
            target_pid: options.target.pid(),
            capture: header.capture,
            profiles: options.profiles.ids.clone(),
            buffer_bytes: buffer_kb.max(1) * 1024,
            file: file.map(|staged| staged.path().into()),
            ..Status::default()
        };
        let (readers, start) = (LiveReaders::new(header)?, header.start);
        let triggers = options.snapshots.clone().map(Triggers::new);
        Ok(Self { store, readers, committed: None, triggers, status, start, reached: start })
    }

    pub fn write(&mut self, batch: &Batch) -> Result<()> {
        self.readers.write(batch)?;
        self.count(batch);
        let written = match &mut self.store {
            Store::File(writer, _) => writer.write(batch),
            Store::Circular(file) => file.write(batch),
            Store::Ring(ring) => ring.write(batch),
            Store::Nothing | Store::Finished(_) => Ok(()),
        };
        written.map_err(|error| self.failure(error))?;
        if let (Some(triggers), Store::Ring(ring)) = (&mut self.triggers, &mut self.store) {
            triggers.check(batch, ring, &mut self.status)?;
        }
        Ok(())
    }

    fn count(&mut self, batch: &Batch) {
        let status = &mut self.status;
        self.reached = self.reached.max(batch.reached);
        status.duration_ns = self.reached - self.start;
        status.events += batch.events.len() as u64;
        for lost in &batch.losses {
            let add = |total: &mut u64| *total = total.saturating_add(lost.count);
            add(status.losses.entry(lost.cause).or_default());
            match lost.cause {
                Loss::BuffersLost => add(&mut status.lost_buffers),
                cause if cause.is_event() => add(&mut status.lost_events),
                _ => {}
            }
        }
        batch.notes.iter().for_each(|note| status.note(note));
    }

    fn failure(&self, error: io::Error) -> anyhow::Error {
        let Some(path) = &self.status.file else { return error.into() };
        anyhow!(
            "{}: {error}\nThe recording has ended, and the file holds what came before. \
             Make room, or choose another place with -o.",
            cannot_write(path)
        )
    }

    /// Whether a file that must not wrap has reached its profile's `MaximumFileSize`.
    pub fn is_full(&self) -> bool {
        matches!(&self.store, Store::File(_, is_full) if is_full.load(Relaxed))
    }

    pub fn wants_generation(&self) -> bool {
        matches!(&self.store, Store::Circular(file) if file.wants_generation())
    }

    pub fn start_generation(&mut self) -> Result<()> {
        self.readers.start_generation();
        self.triggers.iter_mut().for_each(|triggers| triggers.watch.start_generation());
        let started = match &mut self.store {
            Store::File(writer, _) => writer.start_generation(),
            Store::Circular(file) => file.start_generation(),
            Store::Ring(ring) => ring.start_generation(),
            Store::Nothing | Store::Finished(_) => Ok(()),
        };
        started.map_err(|error| self.failure(error))
    }

    /// A ring stays, to be saved.
    pub fn finish(&mut self, complete: bool) -> Result<()> {
        self.readers.end(complete);
        self.triggers.iter_mut().for_each(|triggers| triggers.collect(&mut self.status));
        let file = match std::mem::replace(&mut self.store, Store::Nothing) {
            Store::File(writer, _) => writer.finish(complete).and_then(|file| file.close(complete)),
            Store::Circular(file) => file.finish(complete),
            other => {
                self.store = other;
                return Ok(());
            }
        };
        let file = file.map_err(|error| self.failure(error))?;
        self.status.file_bytes = file.metadata()?.len();
        self.store = Store::Finished(file);
        Ok(())
    }

    /// Gives up on a file that failed: more bytes after a partial chunk would only be damage.
    pub fn abandon(&mut self) {
        self.readers.end(false);
        if !matches!(self.store, Store::Ring(_)) {
            self.store = Store::Nothing;
        }
    }

    pub fn contents(&mut self) -> Result<Contents> {
        match (&mut self.store, &self.status.file) {
            (Store::Ring(ring), _) => Ok(Contents::Ring(ring.snapshot()?.into())),
            (Store::Finished(file), _) => Ok(Contents::File(file.try_clone()?)),
            (_, Some(path)) => bail!(
                "the session keeps no ring: its events are in {}, which can be read at any time",
                path.display()
            ),
            (_, None) => bail!("the session keeps no events; start it with --memory or -o FILE"),
        }
    }

    /// Removes a finished file.
    pub fn discard(&mut self) -> Result<()> {
        if let (Store::Finished(file), Some(committed)) = (&self.store, &self.committed) {
            let path = committed.path.display();
            committed.undo(file).with_context(|| format!("cannot remove {path}"))?;
        }
        Ok(())
    }

    /// `captures` is the use of their buffers.
    pub fn describe(&self, captures: (u64, u64)) -> Status {
        let mut status = self.status.clone();
        let (mut used, mut size) = captures;
        match &self.store {
            Store::File(writer, _) => status.file_bytes = writer.bytes_written(),
            Store::Circular(file) => status.file_bytes = file.bytes_written(),
            Store::Ring(ring) => (used, size) = ring.usage(),
            Store::Nothing | Store::Finished(_) => {}
        }
        status.buffers_in_use = used.div_ceil(status.buffer_bytes);
        status.buffers_total = size.div_ceil(status.buffer_bytes);
        self.readers.describe(&mut status);
        status
    }
}

pub fn ring_size(options: &RecordOptions) -> u64 {
    const SMALLEST: u64 = 64 << 10;
    let planned = || options.profiles.plan.buffer_bytes(platform::total_memory());
    options.ring_size.unwrap_or_else(planned).max(SMALLEST)
}
