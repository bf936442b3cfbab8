//! Gives each period of a recording to a reader, as a whole trace that is read while it is made.

use std::fs::File;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use stackloom_model::{Batch, Header, Source};
use stackloom_store::{Loom, PartFiles, Rotation};

use super::Status;

/// Takes a recording period by period, beside whatever else keeps it.
pub trait PeriodReader: Send + Sync {
    fn period(&self) -> Duration;

    /// Called on a thread of its own for each period. The recording waits while the source is not
    /// read, so anything slow must come after its end.
    fn read(&self, period: Box<dyn Source>) -> Result<()>;

    /// A period could not be read. The recording goes on.
    fn failed(&self, error: anyhow::Error);

    /// Every period has been read.
    fn finish(&self);

    fn describe(&self, status: &mut Status);
}

/// A pipe for each period, with a thread at its other end.
struct Pipes {
    reader: Arc<dyn PeriodReader>,
    threads: Vec<JoinHandle<()>>,
}

impl PartFiles for Pipes {
    fn open(&mut self) -> io::Result<File> {
        let (mut rest, output) = io::pipe()?;
        let input = rest.try_clone()?;
        let reader = self.reader.clone();
        let thread = thread::Builder::new().name("period".into()).spawn(move || {
            let read = AssertUnwindSafe(|| reader.read(Box::new(Loom::open(input, None)?)));
            if let Err(error) = catch_unwind(read).unwrap_or_else(|_| Err(anyhow!("it crashed"))) {
                reader.failed(error);
                let _ = io::copy(&mut rest, &mut io::sink());
            }
        })?;
        self.threads.retain(|thread| !thread.is_finished());
        self.threads.push(thread);
        #[cfg(unix)]
        return Ok(std::os::fd::OwnedFd::from(output).into());
        #[cfg(windows)]
        return Ok(std::os::windows::io::OwnedHandle::from(output).into());
    }

    fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Periods(Rotation<Pipes>);

impl Periods {
    pub fn new(reader: Arc<dyn PeriodReader>, header: &Header) -> io::Result<Self> {
        let period = reader.period().as_nanos().try_into().unwrap_or(u64::MAX);
        let pipes = Pipes { reader, threads: Vec::new() };
        Rotation::new(pipes, header, period, u64::MAX).map(Self)
    }

    pub fn write(&mut self, batch: &Batch) -> io::Result<()> {
        self.0.write(batch)
    }

    pub fn start_generation(&mut self) -> io::Result<()> {
        self.0.start_generation()
    }

    /// Returns when the reader has finished.
    pub fn finish(mut self, complete: bool) {
        let ended = self.0.end(complete);
        let reader = self.0.files.reader.clone();
        let threads = std::mem::take(&mut self.0.files.threads);
        drop(self);
        if let Err(error) = ended {
            reader.failed(error.into());
        }
        threads.into_iter().for_each(|thread| drop(thread.join()));
        reader.finish();
    }
}
