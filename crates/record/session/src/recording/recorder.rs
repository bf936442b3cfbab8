//! Starts a recording's threads, and controls them.

use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use stackloom_model::{Batch, Header, Source};
use stackloom_store::Loom;

use super::outputs::Outputs;
use super::polling::{Delivery, Order, Poller};
use super::shared::{Shared, locked};
use super::sinks::{Contents, Places};
use super::{PeriodReader, RecordOptions, Started, Status};
use crate::platform;

const BATCHES_UNDER_WAY: usize = 4;

/// A recording in this process. Dropping it stops it.
///
/// ```no_run
/// use stackloom_session::{RecordOptions, Recorder, Target};
/// use stackloom_wprp::{Mode, select};
///
/// let mut options = RecordOptions::new(Target::Running(1234), select(&[], Mode::File)?);
/// options.output = Some("trace.loom".into());
/// options.providers_off = true;
/// let recorder = Recorder::start(options)?;
/// recorder.control().set_enabled("SampledProfile", true)?;
/// std::thread::sleep(std::time::Duration::from_secs(1));
/// recorder.control().stop();
/// println!("{} events", recorder.wait()?.events);
/// # anyhow::Ok(())
/// ```
pub struct Recorder {
    control: Control,
    started: Started,
}

impl Recorder {
    /// Returns once it is recording. On failure nothing is left running, and no file has changed.
    pub fn start(options: RecordOptions) -> Result<Self> {
        Self::start_with(options, |_| Ok(()))
    }

    /// As [`Self::start`]. `release` lets a launched command run, once the captures are ready.
    pub fn start_with(
        options: RecordOptions,
        release: impl FnOnce(&Started) -> Result<()>,
    ) -> Result<Self> {
        Self::start_with_reader(options, None, release)
    }

    /// As [`Self::start_with`]. `reader` gets each period of the recording.
    pub fn start_with_reader(
        options: RecordOptions,
        reader: Option<Box<dyn PeriodReader>>,
        release: impl FnOnce(&Started) -> Result<()>,
    ) -> Result<Self> {
        let reader = reader.map(Arc::from);
        let places = Places::open(&options)?;
        let (shared, options) = (Arc::<Shared>::default(), Arc::new(options));
        let (polling, header, started) = Polling::start(&shared, &options)?;

        let outputs = Outputs::new(&options, header, places, reader).and_then(|mut outputs| {
            release(&started)?;
            outputs.commit()?;
            Ok(outputs)
        });
        let outputs = match outputs {
            Ok(outputs) => Arc::new((Mutex::new(outputs), Condvar::new())),
            Err(error) => {
                shared.end("it failed to start");
                let Polling { thread, spare, .. } = polling;
                drop(spare);
                let _ = thread.join();
                return Err(error);
            }
        };
        let control = Control { shared, outputs, orders: polling.orders.clone() };
        let writer = control.clone();
        thread::Builder::new().name("outputs".into()).spawn(move || writer.write_all(polling))?;
        Ok(Self { control, started })
    }

    pub fn started(&self) -> &Started {
        &self.started
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    /// Waits until the target ends, the time is up or [`Control::stop`] is called, and the file is
    /// ready.
    pub fn wait(self) -> Result<Status> {
        self.control.wait().into_result()
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.control.stop();
        self.control.wait();
    }
}

impl Status {
    /// Fails if the recording did.
    pub fn into_result(self) -> Result<Self> {
        self.error.clone().map_or(Ok(self), |error| Err(anyhow!(error)))
    }
}

/// The other ends of the polling thread's channels.
struct Polling {
    thread: JoinHandle<()>,
    orders: Sender<(Order, Sender<Result<()>>)>,
    filled: Receiver<Delivery>,
    spare: Sender<Batch>,
    outcome: Receiver<Result<()>>,
}

impl Polling {
    fn start(
        shared: &Arc<Shared>,
        options: &Arc<RecordOptions>,
    ) -> Result<(Self, Header, Started)> {
        let (shared, options) = (shared.clone(), options.clone());
        let (give_order, orders) = channel();
        let (deliver, filled) = channel();
        let (give_back, spare) = channel();
        let (report, outcome) = channel();
        let (announce, announced) = channel();
        for _ in 0..BATCHES_UNDER_WAY {
            give_back.send(Batch::default())?;
        }
        // A capture stays on the thread that made it, as ptrace demands.
        let thread = thread::Builder::new().name("captures".into()).spawn(move || {
            let (mut captures, header) = match super::start::start(&options) {
                Ok(started) => started,
                Err(error) => return drop(announce.send(Err(error))),
            };
            locked(&shared.providers).clone_from(&captures.providers);
            let start = header.start;
            drop(announce.send(Ok((header, captures.started.clone()))));
            let (captures, options, shared) = (&mut captures, &*options, &*shared);
            let poller =
                Poller { captures, options, shared, start, orders, filled: deliver, spare };
            // Closing tracepoints is slow, so the file is finished before the captures are dropped.
            drop(report.send(poller.run()));
        })?;
        let (header, started) = announced.recv().context("the capture crashed")??;
        let polling = Self { thread, orders: give_order, filled, spare: give_back, outcome };
        Ok((polling, header, started))
    }
}

/// Controls a [`Recorder`] from any thread.
#[derive(Clone)]
pub struct Control {
    shared: Arc<Shared>,
    /// The condition is signalled at each batch, and at the end.
    outputs: Arc<(Mutex<Outputs>, Condvar)>,
    orders: Sender<(Order, Sender<Result<()>>)>,
}

impl Control {
    /// Asks the recording to end.
    pub fn stop(&self) {
        self.shared.end("it was stopped");
    }

    /// `provider` is a system keyword, an event provider, a pattern of tracepoints, or `all`.
    pub fn set_enabled(&self, provider: &str, enabled: bool) -> Result<()> {
        self.order(Order::Enable(provider.into(), enabled))
    }

    pub fn mark(&self, text: &str) -> Result<()> {
        self.order(Order::Mark(text.into()))
    }

    pub fn status(&self) -> Status {
        let buffer_use = *locked(&self.shared.buffer_use);
        let providers = locked(&self.shared.providers).clone();
        Status { providers, ..self.outputs().describe(buffer_use) }
    }

    /// Writes the ring as it is now, or the file of a recording that has ended.
    pub fn save(&self, out: impl Write) -> Result<()> {
        Ok(self.contents()?.write_to(out)?)
    }

    /// The events from now on.
    pub fn follow(&self) -> Result<Box<dyn Source>> {
        let (input, output) = std::io::pipe()?;
        let pour = self.subscribe(std::process::id())?;
        thread::spawn(move || pour(Box::new(output)));
        Ok(Box::new(Loom::open(input, None)?))
    }

    /// The result writes the stream for the reader in process `pid`, until either side ends.
    pub(crate) fn subscribe(&self, pid: u32) -> Result<impl FnOnce(Box<dyn Write>) + use<>> {
        let mut outputs = self.outputs();
        ensure!(outputs.status.ended.is_none(), ENDED);
        let (subscription, shared) = (outputs.readers.join(pid)?, self.shared.clone());
        Ok(move |out| {
            shared.listeners.fetch_add(1, Relaxed);
            // Readers leave by closing their end.
            let _ = subscription.pour(out);
            shared.listeners.fetch_sub(1, Relaxed);
        })
    }

    pub(crate) fn has_listeners(&self) -> bool {
        self.shared.listeners.load(Relaxed) > 0
    }

    pub(crate) fn contents(&self) -> Result<Contents> {
        const PATIENCE: Duration = Duration::from_secs(2);
        let now = platform::now();
        self.shared.awaited.fetch_max(now, Relaxed);
        let is_behind =
            |outputs: &mut Outputs| outputs.reached < now && outputs.status.ended.is_none();
        let waited = self.outputs.1.wait_timeout_while(self.outputs(), PATIENCE, is_behind);
        waited.unwrap_or_else(PoisonError::into_inner).0.contents()
    }

    /// Saves the ring in the file that the recording was started with, and gives its size. `None`
    /// if there is no such ring or file.
    pub(crate) fn save_ring(&self) -> Result<Option<u64>> {
        let Some(staged) = self.outputs().staged.take() else { return Ok(None) };
        let mut size = 0;
        staged.fill(|file| {
            self.save(&mut *file)?;
            size = file.metadata()?.len();
            Ok(())
        })?;
        Ok(Some(size))
    }

    pub(crate) fn discard(&self) -> Result<()> {
        self.outputs().discard()
    }

    /// Waits for the end.
    pub(crate) fn wait(&self) -> Status {
        drop(self.outputs.1.wait_while(self.outputs(), |outputs| outputs.status.ended.is_none()));
        self.status()
    }

    fn outputs(&self) -> MutexGuard<'_, Outputs> {
        locked(&self.outputs.0)
    }

    fn order(&self, order: Order) -> Result<()> {
        let (reply, replied) = channel();
        self.orders.send((order, reply)).ok().and_then(|()| replied.recv().ok()).context(ENDED)?
    }

    /// The output thread.
    fn write_all(&self, polling: Polling) {
        let Polling { filled, spare, outcome, .. } = polling;
        let writing = std::panic::AssertUnwindSafe(|| self.write_batches(filled, spare));
        let written = std::panic::catch_unwind(writing).unwrap_or_else(|_| Err(anyhow!(CRASHED)));
        if written.is_err() {
            self.shared.end("it failed");
            self.outputs().abandon();
        }
        let polled = outcome.recv().unwrap_or_else(|_| Err(anyhow!(CRASHED)));
        // The reader may take a while, and `status` must answer meanwhile.
        let periods = self.outputs().periods.take();
        if let Some(periods) = periods {
            periods.finish(polled.is_ok());
        }
        let mut outputs = self.outputs();
        let finished = outputs.finish(polled.is_ok());
        outputs.add_late_names(&locked(&self.shared.late_names));
        let error = written.and(polled).and(finished).err();
        let reason = self.shared.ending.get().filter(|_| error.is_none());
        outputs.status.ended = Some(reason.unwrap_or(&"it failed").to_string());
        outputs.status.error = error.map(|error| format!("{error:#}"));
        self.outputs.1.notify_all();
    }

    fn write_batches(&self, filled: Receiver<Delivery>, spare: Sender<Batch>) -> Result<()> {
        let mut generation = 0;
        for Delivery { batch, ends_generation } in filled {
            let mut outputs = self.outputs();
            outputs.write(&batch)?;
            if ends_generation {
                outputs.start_generation()?;
                generation += 1;
            } else if outputs.wants_generation() {
                self.shared.wanted_generation.store(generation + 1, Relaxed);
            }
            if outputs.is_full() {
                self.shared.end("the file reached the profile's MaximumFileSize");
            }
            drop(outputs);
            if self.shared.awaited.load(Relaxed) > 0 {
                self.outputs.1.notify_all();
            }
            // After the last batch nobody is left to reuse this one.
            let _ = spare.send(batch);
        }
        Ok(())
    }
}

const ENDED: &str = "the recording has ended";
const CRASHED: &str = "the recorder crashed; the trace holds what came before";
