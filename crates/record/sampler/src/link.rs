//! The way between the sampling side and the naming side.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::JoinHandle;

use anyhow::{Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use stackloom_model::Nanos;

use crate::facts::Dated;
use crate::options::Options;

/// With this much waiting to be named, ticks are left out, and the next samples weigh more.
pub const MAX_BACKLOG_BYTES: usize = 16 << 20;

/// What the naming side asks of the sampling side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Controls {
    pub samples: bool,
    pub waits: bool,
    /// When it changes, code must be defined anew.
    pub code_epoch: u32,
    pub is_ending: bool,
}

impl Controls {
    pub fn at_start(options: &Options) -> Self {
        Self { samples: options.samples, waits: options.waits, ..Self::default() }
    }
}

/// The sampling side's end. No call waits for the other side.
pub trait Link {
    /// Takes the facts. No later one has a time before `horizon`.
    fn send(&mut self, facts: &mut Vec<Dated>, horizon: Nanos);

    fn controls(&mut self) -> Controls;

    fn is_full(&self) -> bool;
}

/// A link within one process. Its clones share it.
#[derive(Clone, Default)]
pub struct Queue(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    facts: Vec<Dated>,
    bytes: usize,
    horizon: Nanos,
    controls: Controls,
}

impl Queue {
    fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Link for Queue {
    fn send(&mut self, facts: &mut Vec<Dated>, horizon: Nanos) {
        let mut contents = self.contents();
        contents.bytes += facts.iter().map(Dated::bytes).sum::<usize>();
        contents.facts.append(facts);
        contents.horizon = horizon;
    }

    fn controls(&mut self) -> Controls {
        self.contents().controls
    }

    fn is_full(&self) -> bool {
        self.contents().bytes >= MAX_BACKLOG_BYTES
    }
}

/// The naming side's end: the thread that fills a [`Queue`].
pub struct SamplingThread {
    queue: Queue,
    thread: Option<JoinHandle<Result<()>>>,
}

impl SamplingThread {
    /// Also the name of a process that samples. By it, one recording knows another.
    pub const NAME: &str = "loom-sampler";

    /// Runs `fill` on a new thread, and returns once that has either failed or called its second
    /// argument, to say that it has found the threads.
    pub fn start(
        options: &Options,
        fill: impl FnOnce(Queue, &dyn Fn()) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let queue = Queue::default();
        queue.contents().controls = Controls::at_start(options);
        let (announce, started) = mpsc::channel();
        let link = queue.clone();
        let run = move || fill(link, &|| announce.send(()).unwrap_or_default());
        let thread = std::thread::Builder::new().name(Self::NAME.into()).spawn(run)?;
        let mut sampling = Self { queue, thread: Some(thread) };
        if started.recv().is_err() {
            sampling.end()?;
            bail!("the sampler did not start");
        }
        Ok(sampling)
    }

    /// Moves the facts so far into the empty `facts`, and gives their horizon.
    pub(crate) fn take(&self, facts: &mut Vec<Dated>) -> Nanos {
        let mut contents = self.queue.contents();
        std::mem::swap(&mut contents.facts, facts);
        contents.bytes = 0;
        contents.horizon
    }

    pub(crate) fn control(&self, change: impl FnOnce(&mut Controls)) {
        change(&mut self.queue.contents().controls);
    }

    pub(crate) fn backlog_bytes(&self) -> usize {
        self.queue.contents().bytes
    }

    /// Fails if the thread has.
    pub(crate) fn check(&mut self) -> Result<()> {
        match self.thread.as_ref().is_some_and(JoinHandle::is_finished) {
            true => self.end(),
            false => Ok(()),
        }
    }

    pub(crate) fn end(&mut self) -> Result<()> {
        self.control(|controls| controls.is_ending = true);
        let Some(thread) = self.thread.take() else { return Ok(()) };
        thread.join().map_err(|_| anyhow!("the sampling thread failed"))?
    }
}

impl Drop for SamplingThread {
    /// If this process ended in the middle of a look, a thread could stay stopped.
    fn drop(&mut self) {
        let _ = self.end();
    }
}
