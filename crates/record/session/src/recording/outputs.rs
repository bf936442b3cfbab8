//! Where the batches go: a sink, a reader of periods, and the live readers.

use std::fs::File;
use std::io;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use stackloom_model::{Batch, CpuAudit, Header, LateNames, Loss, Nanos};

use super::live::LiveReaders;
use super::periods::{PeriodReader, Periods};
use super::renaming::add_late_names;
use super::sinks::{Contents, Places, Sink};
use super::{RecordOptions, SessionMode, Status};
use crate::files::{Committed, StagedFile, cannot_write};

pub struct Outputs {
    sink: Option<Box<dyn Sink>>,
    /// Until the end, when the output thread takes them.
    pub periods: Option<Periods>,
    period_reader: Option<Arc<dyn PeriodReader>>,
    pub readers: LiveReaders,
    /// Until it is committed, which for a ring's file is at the end.
    pub staged: Option<StagedFile>,
    committed: Option<Committed>,
    pub status: Status,
    header: Header,
    audit: CpuAudit,
    /// Every event up to here has arrived.
    pub reached: Nanos,
}

impl Outputs {
    pub fn new(
        options: &RecordOptions,
        header: Header,
        places: Places,
        period_reader: Option<Arc<dyn PeriodReader>>,
    ) -> Result<Self> {
        let sink = places.sink(options, &header)?;
        let collectors = &options.profiles.plan.collectors;
        let buffer_kb = collectors.first().map_or(1024, |collector| collector.buffer_kb);
        let status = Status {
            mode: match (options.memory, &sink) {
                (true, _) => SessionMode::Memory,
                (false, Some(_)) => SessionMode::File,
                (false, None) => SessionMode::Live,
            },
            pid: std::process::id(),
            target_pid: options.target.pid(),
            more_target_pids: options.more_pids.clone(),
            target_cgroup: options.cgroup.as_ref().map(|cgroup| cgroup.folder.clone()),
            capture: header.capture,
            profiles: options.profiles.ids.clone(),
            buffer_bytes: buffer_kb.max(1) * 1024,
            file: places
                .output
                .as_ref()
                .map(|staged| staged.path().into())
                .or(options.rotate.as_ref().map(|rotate| rotate.folder.clone())),
            ..Status::default()
        };
        Ok(Self {
            sink,
            periods: period_reader
                .clone()
                .map(|reader| Periods::new(reader, &header))
                .transpose()?,
            period_reader,
            readers: LiveReaders::new(&header)?,
            staged: places.output,
            committed: None,
            status,
            reached: header.start,
            header,
            audit: CpuAudit::default(),
        })
    }

    /// Gives a file that is being recorded into its name.
    pub fn commit(&mut self) -> Result<()> {
        let staged = self.staged.take_if(|_| self.status.mode == SessionMode::File);
        self.committed = staged.map(StagedFile::commit).transpose()?;
        Ok(())
    }

    pub fn write(&mut self, batch: &Batch) -> Result<()> {
        self.readers.write(batch)?;
        self.count(batch);
        self.periods.iter_mut().try_for_each(|periods| periods.write(batch))?;
        self.with_sink(|sink| sink.write(batch))
    }

    fn count(&mut self, batch: &Batch) {
        let status = &mut self.status;
        self.reached = self.reached.max(batch.reached);
        self.audit.absorb(&batch.events);
        status.duration_ns = self.reached - self.header.start;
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

    fn with_sink(&mut self, act: impl FnOnce(&mut dyn Sink) -> io::Result<()>) -> Result<()> {
        let Some(sink) = &mut self.sink else { return Ok(()) };
        let Err(error) = act(&mut **sink) else { return Ok(()) };
        let Some(path) = &self.status.file else { return Err(error.into()) };
        Err(anyhow!(
            "{}: {error}\nThe recording has ended, and the file holds what came before. \
             Make room, or choose another place with -o.",
            cannot_write(path)
        ))
    }

    /// Whether a file that must not wrap has reached its profile's `MaximumFileSize`.
    pub fn is_full(&self) -> bool {
        self.sink.as_ref().is_some_and(|sink| sink.is_full())
    }

    pub fn wants_generation(&self) -> bool {
        self.sink.as_ref().is_some_and(|sink| sink.wants_generation())
    }

    pub fn start_generation(&mut self) -> Result<()> {
        self.readers.start_generation();
        self.periods.iter_mut().try_for_each(Periods::start_generation)?;
        self.with_sink(|sink| sink.start_generation())
    }

    pub fn finish(&mut self, complete: bool) -> Result<()> {
        self.readers.end(complete);
        self.with_sink(|sink| sink.finish(complete))
    }

    /// Call it after [`Self::finish`]. Only a single file can be written again.
    pub fn add_late_names(&mut self, names: &[LateNames]) {
        if names.is_empty() || self.status.mode == SessionMode::Live {
            return;
        }
        let is_regular = |file: &File| file.metadata().is_ok_and(|entry| entry.is_file());
        let outcome = match self.kept() {
            Ok(Some(Contents::File(file))) if is_regular(&file) => add_late_names(&file, names),
            _ => Err(anyhow!("only a recording into one file can get them")),
        };
        if let Err(error) = outcome {
            self.status.note(&format!("the names that the JVM wrote at exit are missing: {error}"));
        }
    }

    /// Gives up on a file that failed: more bytes after a partial chunk would only be damage.
    pub fn abandon(&mut self) {
        self.readers.end(false);
        self.sink.take_if(|sink| !sink.survives_failure());
    }

    fn kept(&mut self) -> io::Result<Option<Contents>> {
        self.sink.as_mut().map_or(Ok(None), |sink| sink.contents())
    }

    pub fn contents(&mut self) -> Result<Contents> {
        match (self.kept()?, &self.status.file) {
            (Some(contents), _) => Ok(contents),
            (None, Some(path)) => bail!(
                "the session keeps no ring: its events are in {}, which can be read at any time",
                path.display()
            ),
            (None, None) => bail!("the session keeps no events; start it with --memory or -o FILE"),
        }
    }

    /// Removes the finished files.
    pub fn discard(&mut self) -> Result<()> {
        match (self.kept()?, &self.committed) {
            (Some(Contents::File(file)), Some(committed)) => committed.undo(&file),
            _ => Ok(self.sink.iter_mut().try_for_each(|sink| sink.discard())?),
        }
    }

    /// `captures` is the use of their buffers.
    pub fn describe(&self, captures: (u64, u64)) -> Status {
        let mut status = self.status.clone();
        status.set_buffer_use(captures);
        if let missing @ 1.. = self.audit.missing_milliseconds(&self.header) {
            status.losses.insert(Loss::UnaccountedCpu, missing);
        }
        self.sink.iter().for_each(|sink| sink.describe(&mut status));
        self.period_reader.iter().for_each(|reader| reader.describe(&mut status));
        self.readers.describe(&mut status);
        status
    }
}
