//! A folder with one whole trace for each period, within a budget.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use stackloom_model::{Batch, Header};
use stackloom_store::{Part, PartFiles, Rotation};

use super::{Contents, Sink};
use crate::files::{Destination, cannot_write};
use crate::{Rotate, Status};

/// Follows the name of the trace that is still being written, so that nothing ships it too soon.
const UNFINISHED: &str = ".part";
/// No one file takes more than this part of the budget.
const FILES_IN_BUDGET: u64 = 4;

/// Makes the folder if need be, and gives the stem of the traces' names in it.
pub fn open(settings: &Rotate) -> Result<Destination> {
    let open = |folder: &Path| {
        ensure!(!folder.is_file(), "it is a file, and --rotate needs a folder");
        if !folder.exists() {
            let mut builder = fs::DirBuilder::new();
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
            builder.recursive(false).create(Destination::new(folder)?.held())?;
        }
        let stem = Destination::new(&folder.join(&settings.name))?;
        stem.stage().map(|_| stem)
    };
    open(&settings.folder).with_context(|| cannot_write(&settings.folder))
}

struct Finished {
    destination: Destination,
    bytes: u64,
    /// Whether this recording wrote it, and not an earlier one of the same name.
    is_own: bool,
}

struct Files {
    stem: Destination,
    number: u64,
    /// The oldest first.
    finished: VecDeque<Finished>,
    finished_bytes: u64,
}

impl Files {
    /// Goes on from the traces that sessions of this name have left. No other file is ever removed.
    fn new(stem: Destination, name: &str) -> io::Result<Self> {
        let mut numbered = Vec::new();
        for entry in fs::read_dir(stem.held().with_file_name(""))? {
            let file_name = entry?.file_name();
            let Some(suffix) = file_name.to_str().and_then(|file| file.strip_prefix(name)) else {
                continue;
            };
            let number = suffix
                .trim_end_matches(UNFINISHED)
                .strip_prefix('-')
                .and_then(|rest| rest.strip_suffix(".loom"));
            let number = number.and_then(|number| number.parse::<u32>().ok());
            numbered.extend(number.map(|number| (u64::from(number), stem.with_suffix(suffix))));
        }
        numbered.sort_by_key(|(number, _)| *number);
        let number = numbered.last().map_or(0, |(number, _)| *number);
        let mut files = Self { stem, number, finished: VecDeque::new(), finished_bytes: 0 };
        for (_, destination) in numbered {
            if Part::of(&destination.held()).is_some() {
                files.add(destination, false)?;
            }
        }
        Ok(files)
    }

    fn present(&self) -> Destination {
        self.stem.with_suffix(&format!("-{:06}.loom", self.number))
    }

    fn add(&mut self, destination: Destination, is_own: bool) -> io::Result<()> {
        let bytes = destination.held().symlink_metadata()?.len();
        self.finished_bytes += bytes;
        self.finished.push_back(Finished { destination, bytes, is_own });
        Ok(())
    }

    fn shrink_to(&mut self, bytes: u64) -> io::Result<()> {
        while let Some(oldest) = self.finished.pop_front_if(|_| self.finished_bytes > bytes) {
            self.finished_bytes -= oldest.bytes;
            oldest.remove()?;
        }
        Ok(())
    }
}

impl Finished {
    /// Somebody may have shipped it, or put something else in its place.
    fn remove(&self) -> io::Result<()> {
        let path = self.destination.held();
        if Part::of(&path).is_some() { fs::remove_file(path) } else { Ok(()) }
    }
}

impl PartFiles for Files {
    fn open(&mut self) -> io::Result<File> {
        let is_taken = |destination: &Destination| destination.held().symlink_metadata().is_ok();
        self.number += 1;
        while is_taken(&self.present()) || is_taken(&self.present().with_suffix(UNFINISHED)) {
            self.number += 1;
        }
        let mut options = File::options();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        options.write(true).create_new(true).open(self.present().with_suffix(UNFINISHED).held())
    }

    fn close(&mut self) -> io::Result<()> {
        let (whole, unfinished) = (self.present(), self.present().with_suffix(UNFINISHED));
        // A file that has been removed meanwhile is not missed, and one that has come is left alone.
        if unfinished.held().symlink_metadata().is_err() {
            return Ok(());
        } else if whole.held().symlink_metadata().is_ok() {
            return self.add(unfinished, true);
        }
        fs::rename(unfinished.held(), whole.held())?;
        self.add(whole, true)
    }
}

pub struct FolderSink {
    rotation: Rotation<Files>,
    budget: u64,
    /// The most that one batch has added, which is left free for the next.
    largest_step: u64,
}

impl FolderSink {
    pub fn new(settings: &Rotate, stem: Destination, header: &Header) -> io::Result<Self> {
        let budget = settings.keep.unwrap_or(u64::MAX);
        let period = settings.period.as_nanos().try_into().unwrap_or(u64::MAX);
        let rotation = Rotation::new(
            Files::new(stem, &settings.name)?,
            header,
            period,
            budget / FILES_IN_BUDGET,
        )?;
        Ok(Self { rotation, budget, largest_step: 0 })
    }

    fn bytes(&self) -> u64 {
        let is_open = self.rotation.files.present().with_suffix(UNFINISHED).held().exists();
        self.rotation.files.finished_bytes + if is_open { self.rotation.bytes_written() } else { 0 }
    }
}

impl Sink for FolderSink {
    fn write(&mut self, batch: &Batch) -> io::Result<()> {
        let total =
            |rotation: &Rotation<Files>| rotation.files.finished_bytes + rotation.bytes_written();
        let before = total(&self.rotation);
        self.rotation.write(batch)?;
        let step = total(&self.rotation).saturating_sub(before);
        self.largest_step = self.largest_step.max(step).min(self.budget / FILES_IN_BUDGET);
        let reserved = self.rotation.bytes_written() + self.largest_step;
        self.rotation.files.shrink_to(self.budget.saturating_sub(reserved))
    }

    fn start_generation(&mut self) -> io::Result<()> {
        self.rotation.start_generation()
    }

    fn finish(&mut self, complete: bool) -> io::Result<()> {
        self.rotation.end(complete)?;
        let files = &mut self.rotation.files;
        files.shrink_to(self.budget.max(files.finished.back().map_or(0, |last| last.bytes)))
    }

    fn contents(&mut self) -> io::Result<Option<Contents>> {
        Ok(None)
    }

    fn discard(&mut self) -> io::Result<()> {
        let finished = std::mem::take(&mut self.rotation.files.finished);
        finished.iter().filter(|file| file.is_own).try_for_each(Finished::remove)
    }

    fn describe(&self, status: &mut Status) {
        status.file_bytes = self.bytes();
    }
}

/// A recording that failed to start leaves no file.
impl Drop for FolderSink {
    fn drop(&mut self) {
        if self.largest_step == 0 {
            let _ = fs::remove_file(self.rotation.files.present().with_suffix(UNFINISHED).held());
        }
    }
}
