//! Saves the ring when a rule matches, on a thread of its own.

use std::io::Seek;
use std::path::PathBuf;
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::Result;
use stackloom_model::Batch;
use stackloom_store::Ring;

use super::rules::Watch;
use super::{Snapshots, Status};
use crate::StagedFile;

pub struct Triggers {
    settings: Snapshots,
    pub watch: Watch,
    last: Option<Instant>,
    saving: Option<JoinHandle<Result<(PathBuf, u64)>>>,
    saved_bytes: u64,
    number: u32,
}

impl Triggers {
    pub fn new(settings: Snapshots) -> Self {
        let watch = Watch::new(settings.rules.clone());
        Self { settings, watch, last: None, saving: None, saved_bytes: 0, number: 0 }
    }

    pub fn check(&mut self, batch: &Batch, ring: &mut Ring, status: &mut Status) -> Result<()> {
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
            status.note("A snapshot was left out, since it would have passed --snapshot-limit.");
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
    pub fn collect(&mut self, status: &mut Status) {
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
