//! Where the batches go: a file or a ring, and the live readers.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::PathBuf;
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use stackloom_model::{Batch, Header, Loss, Nanos};
use stackloom_store::{CircularFile, Ring, Snapshot, Writer};

use super::live::LiveReaders;
use super::triggers::Watch;
use super::{RecordOptions, SessionMode, Snapshots, Status};
use crate::platform;
use crate::trace_file::{Committed, StagedFile, cannot_write};

#[expect(clippy::large_enum_variant, reason = "a recording has just one")]
enum Store {
    Nothing,
    /// With the size at which the recording ends.
    File(Writer<File>, u64),
    Circular(CircularFile),
    Finished(File),
    Ring(Ring),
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
                    limit => Writer::new(file, header)
                        .map(|writer| Store::File(writer, limit.map_or(u64::MAX, |l| l.bytes))),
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
        matches!(&self.store, Store::File(writer, limit) if writer.bytes_written() >= *limit)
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
            Store::File(writer, _) => writer.finish(complete),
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

/// Saves the ring when a rule matches, on a thread of its own.
struct Triggers {
    settings: Snapshots,
    watch: Watch,
    last: Option<Instant>,
    saving: Option<JoinHandle<Result<(PathBuf, u64)>>>,
    saved_bytes: u64,
    number: u32,
}

impl Triggers {
    fn new(settings: Snapshots) -> Self {
        let watch = Watch::new(settings.rules.clone());
        Self { settings, watch, last: None, saving: None, saved_bytes: 0, number: 0 }
    }

    fn check(&mut self, batch: &Batch, ring: &mut Ring, status: &mut Status) -> Result<()> {
        if self.saving.as_ref().is_some_and(JoinHandle::is_finished) {
            self.collect(status);
        }
        let matches = self.watch.matches(batch);
        let is_soon = self.last.is_some_and(|last| last.elapsed() < self.settings.interval);
        if matches == 0 || is_soon || self.saving.is_some() {
            status.snapshots_skipped += matches;
            return Ok(());
        }
        self.last = Some(Instant::now());
        let snapshot = ring.snapshot()?;
        let room = self.settings.limit.saturating_sub(self.saved_bytes);
        if ring.usage().0 > room {
            status.snapshots_skipped += matches;
            status.note("The snapshots have reached --snapshot-limit, so no more are saved.");
            return Ok(());
        }
        let path = self.next_path();
        self.saving = Some(std::thread::spawn(move || {
            let mut size = 0;
            let path = StagedFile::create(&path)?.fill(|file| {
                snapshot.write_to(&mut *file)?;
                size = file.stream_position()?;
                anyhow::ensure!(size <= room, "it would pass --snapshot-limit");
                Ok(())
            })?;
            Ok((path, size))
        }));
        Ok(())
    }

    fn next_path(&mut self) -> PathBuf {
        loop {
            self.number += 1;
            let mut name = self.settings.stem.clone().into_os_string();
            name.push(format!("-{:04}.loom", self.number));
            if std::fs::symlink_metadata(&name).is_err() {
                return name.into();
            }
        }
    }

    /// Waits for the snapshot under way. Its failure does not end the recording.
    fn collect(&mut self, status: &mut Status) {
        match self.saving.take().map(super::recorder::joined) {
            Some(Ok((path, size))) => {
                self.saved_bytes += size;
                status.snapshots.push(path);
            }
            Some(Err(error)) => {
                status.snapshots_skipped += 1;
                status.note(&format!("A snapshot failed: {error:#}"));
            }
            None => {}
        }
    }
}
