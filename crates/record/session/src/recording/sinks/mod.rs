//! What keeps a recording's batches: a file, a folder of them, a ring, or nothing.

mod file;
mod folder;
mod ring;
mod snapshots;

use std::fs::File;
use std::io::{self, Seek, Write};

use anyhow::{Context, Result};
use stackloom_model::{Batch, Header};
use stackloom_store::Snapshot;

use super::{RecordOptions, Status};
use crate::files::{Destination, StagedFile, cannot_write};

pub trait Sink: Send {
    fn write(&mut self, batch: &Batch) -> io::Result<()>;

    /// The ids of later batches count from 1 again.
    fn start_generation(&mut self) -> io::Result<()>;

    /// Whether names that are no longer used take too much of its room.
    fn wants_generation(&self) -> bool {
        false
    }

    /// Whether it can take no more, which ends the recording.
    fn is_full(&self) -> bool {
        false
    }

    /// `complete` is false if the recording failed.
    fn finish(&mut self, complete: bool) -> io::Result<()>;

    /// Whether what it holds is still whole after one of its calls has failed.
    fn survives_failure(&self) -> bool {
        false
    }

    /// `None` if it has nothing to give now.
    fn contents(&mut self) -> io::Result<Option<Contents>>;

    /// Removes what it has finished, unless that is its [`Self::contents`].
    fn discard(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn describe(&self, status: &mut Status);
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

/// The places that a recording will write to. They are opened before anything is recorded, so
/// that a wrong one is refused at once.
pub struct Places {
    pub output: Option<StagedFile>,
    snapshot_stem: Option<Destination>,
    folder_stem: Option<Destination>,
}

impl Places {
    pub fn open(options: &RecordOptions) -> Result<Self> {
        let writable = |stem: &std::path::Path| {
            let stem = Destination::new(stem)?;
            stem.stage().map(|_| stem)
        };
        let stem = options.snapshots.as_ref().map(|snapshots| &snapshots.stem);
        let stem = stem.map(|stem| {
            writable(stem).with_context(|| cannot_write(&stem.with_added_extension("loom")))
        });
        let output = options.output.as_deref().map(StagedFile::create).transpose()?;
        let folder_stem = options.rotate.as_ref().map(folder::open).transpose()?;
        Ok(Self { output, folder_stem, snapshot_stem: stem.transpose()? })
    }

    /// `None` if the recording only serves live readers. A file gets its header, but has yet to be
    /// committed.
    pub fn sink(&self, options: &RecordOptions, header: &Header) -> Result<Option<Box<dyn Sink>>> {
        if options.memory {
            let settings = options.snapshots.clone().zip(self.snapshot_stem.clone());
            let saver = settings.map(|(settings, stem)| snapshots::Saver::new(&settings, stem));
            return Ok(Some(Box::new(ring::RingSink::new(header, options.ring_bytes(), saver)?)));
        }
        if let (Some(settings), Some(stem)) = (&options.rotate, &self.folder_stem) {
            let sink = folder::FolderSink::new(settings, stem.clone(), header);
            return Ok(Some(Box::new(sink.with_context(|| cannot_write(&settings.folder))?)));
        }
        let Some(staged) = &self.output else { return Ok(None) };
        let sink = file::sink(staged, header, &options.profiles.plan);
        sink.map(Some).with_context(|| cannot_write(staged.path()))
    }
}
