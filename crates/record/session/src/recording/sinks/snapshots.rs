//! Saves the ring when a rule matches, on a thread of its own.

use std::collections::BTreeSet;
use std::io::{self, Seek};
use std::path::PathBuf;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use stackloom_model::{Batch, Trigger};
use stackloom_store::Ring;

use crate::files::Destination;
use crate::recording::rules::Watch;
use crate::{Snapshots, Status};

pub struct Saver {
    pub watch: Watch,
    stem: Destination,
    interval: Duration,
    /// What later snapshots may still take, in bytes.
    room: u64,
    /// By rule. Each has its own interval, so that a slow request cannot cost the snapshot of the
    /// kill that follows it.
    turns: Vec<Turn>,
    saving: Option<JoinHandle<Result<(PathBuf, u64)>>>,
    number: u32,
    saved: Vec<PathBuf>,
    skipped: u64,
    notes: BTreeSet<String>,
}

#[derive(Clone, Default)]
struct Turn {
    last: Option<Instant>,
    /// A match that waits for the snapshot under way.
    waiting: Option<Trigger>,
}

impl Saver {
    pub fn new(settings: &Snapshots, stem: Destination) -> Self {
        Self {
            watch: Watch::new(&settings.rules),
            stem,
            interval: settings.interval,
            room: settings.limit,
            turns: vec![Turn::default(); settings.rules.len()],
            saving: None,
            number: 0,
            saved: Vec::new(),
            skipped: 0,
            notes: BTreeSet::new(),
        }
    }

    /// `ring` has taken `batch` already.
    pub fn check(&mut self, batch: &Batch, ring: &mut Ring) -> io::Result<()> {
        for (turn, matches) in self.turns.iter_mut().zip(self.watch.matches(batch)) {
            let count = matches.len() as u64;
            let is_soon = turn.last.is_some_and(|last| last.elapsed() < self.interval);
            if count == 0 || is_soon || turn.waiting.is_some() {
                self.skipped += count;
                continue;
            }
            self.skipped += count - 1;
            turn.last = Some(Instant::now());
            turn.waiting =
                matches.into_iter().max_by_key(|found| found.to.saturating_sub(found.from));
        }
        if self.saving.as_ref().is_none_or(JoinHandle::is_finished) {
            self.save_next(ring)?;
        }
        Ok(())
    }

    /// Waits for the snapshot under way, and starts the next that waits, if any does.
    fn save_next(&mut self, ring: &mut Ring) -> io::Result<()> {
        self.collect();
        let Some(trigger) = self.turns.iter_mut().find_map(|turn| turn.waiting.take()) else {
            return Ok(());
        };
        let mut snapshot = ring.snapshot()?;
        if ring.usage().0 > self.room {
            self.skip(
                "A snapshot was left out, since it would have passed --snapshot-limit.".into(),
            );
            return Ok(());
        }
        snapshot.set_trigger(trigger);
        let (destination, room) = (self.next_destination(), self.room);
        self.saving = Some(std::thread::spawn(move || {
            let mut size = 0;
            let path = destination.stage()?.fill(|file| {
                snapshot.write_to(&mut *file)?;
                size = file.stream_position()?;
                ensure!(size <= room, "it would pass --snapshot-limit");
                Ok(())
            })?;
            Ok((path, size))
        }));
        Ok(())
    }

    fn next_destination(&mut self) -> Destination {
        loop {
            self.number += 1;
            let destination = self.stem.with_suffix(&format!("-{:04}.loom", self.number));
            if destination.held().symlink_metadata().is_err() {
                return destination;
            }
        }
    }

    /// A snapshot's failure does not end the recording.
    fn collect(&mut self) {
        let Some(saving) = self.saving.take() else { return };
        match saving.join().unwrap_or_else(|_| Err(anyhow!("its thread crashed"))) {
            Ok((path, size)) => {
                self.room -= size;
                self.saved.push(path);
            }
            Err(error) => self.skip(format!("A snapshot failed: {error:#}")),
        }
    }

    fn skip(&mut self, why: String) {
        self.skipped += 1;
        if self.notes.len() < Status::MAX_NOTES {
            self.notes.insert(why);
        }
    }

    pub fn finish(&mut self, ring: &mut Ring) -> io::Result<()> {
        while self.saving.is_some() || self.turns.iter().any(|turn| turn.waiting.is_some()) {
            self.save_next(ring)?;
        }
        Ok(())
    }

    pub fn describe(&self, status: &mut Status) {
        status.snapshots.clone_from(&self.saved);
        status.snapshots_skipped = self.skipped;
        self.notes.iter().for_each(|note| status.note(note));
    }
}
