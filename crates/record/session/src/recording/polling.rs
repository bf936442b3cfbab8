//! The loop that polls the captures into one collector, and passes its batches on.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use anyhow::{Result, bail};
use stackloom_model::*;

use super::installed::Installations;
use super::recorder::{Shared, locked};
use super::{RecordOptions, Started, provider_name};
use crate::platform::{self, now};

/// Each poll starts with cold caches, which costs more than the samples that it brings.
const PATIENCE: Duration = Duration::from_millis(50);
/// While a program has a ring of its own, which cannot wake the recorder.
const RING_PATIENCE: Duration = Duration::from_millis(10);
/// While somebody waits for each event.
const LIVE_PATIENCE: Duration = Duration::from_millis(2);
/// Waking the output thread costs more than a poll, so an idle recording seldom does.
const DRAIN_PERIOD: Nanos = 190_000_000;
const WATCH_PERIOD: Nanos = 20_000_000;
const BATCH_EVENTS: usize = 8192;
/// Beyond this the loop waits for the outputs, and the captures count what they lose meanwhile.
const MAX_PENDING_EVENTS: usize = 256 << 10;
/// Tables of this many rows are started afresh, which keeps an endless recording's memory flat.
const MAX_ROWS: usize = 256 << 10;
/// A ring starts them afresh sooner, but not so often that definitions crowd out the events.
const SHORTEST_GENERATION: Nanos = 5_000_000_000;

pub type KindFilter = Box<dyn Fn(&Kind) -> bool>;

/// The captures of one recording. Dropping them undoes all that they started.
pub struct Captures {
    /// The first one is given the time to wait.
    pub all: Vec<Box<dyn Capture>>,
    /// Takes what the traced processes themselves send.
    pub in_process: Option<stackloom_provider::Recorder>,
    /// Whether each is on, by the name that its capture knows.
    pub providers: BTreeMap<String, bool>,
    /// Events that have a stack only because they share a setting with events that should.
    pub unwanted_stack: Option<KindFilter>,
    pub started: Started,
}

/// Without these, the events of the others could not be told apart.
const LIFETIME_PROVIDERS: [&str; 2] = ["ProcessThread", "Loader"];

impl Captures {
    fn each(&mut self) -> impl Iterator<Item = &mut dyn Capture> {
        let in_process = self.in_process.iter_mut().map(|capture| capture as &mut dyn Capture);
        self.all.iter_mut().map(|capture| &mut **capture as &mut dyn Capture).chain(in_process)
    }

    /// At the end, a backlog of calls still goes out in batches of the usual size.
    fn has_last_events(&mut self, collector: &mut Collector) -> bool {
        self.in_process.as_mut().is_some_and(|in_process| {
            in_process.shut(collector);
            in_process.backlog()
        })
    }

    fn set_enabled(&mut self, provider: &str, enabled: bool) -> Result<()> {
        for capture in self.each() {
            capture.set_enabled(provider, enabled)?;
        }
        self.providers.insert(provider.into(), enabled);
        Ok(())
    }

    pub fn set_all(&mut self, enabled: bool) -> Result<()> {
        let mut names: Vec<_> = self.providers.keys().cloned().collect();
        names.retain(|name| enabled || !LIFETIME_PROVIDERS.contains(&name.as_str()));
        names.iter().try_for_each(|name| self.set_enabled(name, enabled))
    }

    /// A provider that the profiles lack is added, if it can be.
    fn switch(&mut self, name: &str, enabled: bool, options: &RecordOptions) -> Result<()> {
        if name == "all" {
            return self.set_all(enabled);
        }
        let name = provider_name(name, &options.profiles.plan);
        let known = self.providers.keys().find(|known| known.eq_ignore_ascii_case(&name));
        if let Some(known) = known.cloned() {
            return self.set_enabled(&known, enabled);
        }
        if enabled && platform::add_provider(self, &name, options)? {
            return Ok(());
        }
        let names: Vec<_> = self.providers.keys().map(String::as_str).collect();
        let hint = stackloom_wprp::suggestion(&name, names.iter().copied());
        bail!("the session has no provider {name}{hint}\nIt has {}.", names.join(", "))
    }
}

pub enum Order {
    Enable(String, bool),
    Mark(String),
}

pub struct Delivery {
    pub batch: Batch,
    /// The ids of the next batch count from 1 again.
    pub ends_generation: bool,
}

pub struct Poller<'a> {
    pub captures: &'a mut Captures,
    pub options: &'a RecordOptions,
    pub shared: &'a Shared,
    pub start: Nanos,
    pub orders: Receiver<(Order, Sender<Result<()>>)>,
    pub filled: Sender<Delivery>,
    /// Batches that the outputs are done with. Their number bounds what is under way.
    pub spare: Receiver<Batch>,
}

impl Poller<'_> {
    /// Records until the end, whose reason it leaves in `shared`. Even after an error the captures
    /// have let go of their processes, and what they had has been delivered.
    pub fn run(mut self, watch: Option<platform::ProcessWatch>) -> Result<()> {
        let mut collector = Collector::default();
        let mut installations = Installations::default();
        let mut result = self.poll_until_end(&mut collector, &mut installations, watch);
        let end = now();
        for capture in self.captures.each() {
            result = result.and(capture.finish(&mut collector));
        }
        let mut batch = Batch::default();
        collector.drain(Nanos::MAX, &mut batch);
        installations.label(&mut batch, &collector.names);
        batch.reached = batch.reached.max(end);
        self.deliver(batch, false);
        result
    }

    fn poll_until_end(
        &mut self,
        collector: &mut Collector,
        installations: &mut Installations,
        watch: Option<platform::ProcessWatch>,
    ) -> Result<()> {
        let length = self.options.duration.and_then(|length| length.as_nanos().try_into().ok());
        let deadline = self.start.saturating_add(length.unwrap_or(Nanos::MAX));
        let ring_rows = self.options.memory.then(|| super::outputs::ring_size(self.options) / 64);
        let (mut drained, mut watched, mut generation_began) = (self.start, self.start, self.start);
        let mut patience = Duration::ZERO;

        while self.shared.ending.get().is_none() || self.captures.has_last_events(collector) {
            if self.shared.ending.get().is_some() {
                patience = Duration::ZERO;
            }
            while let Ok((order, reply)) = self.orders.try_recv() {
                // Whoever asked may have left.
                let _ = reply.send(self.obey(order, collector));
            }
            let (horizon, is_busy) = self.poll(collector, patience)?;
            let (time, is_live) = (now(), self.shared.listeners.load(Relaxed) > 0);
            let is_flushing = self.shared.awaited.load(Relaxed) > drained;
            patience = match (is_busy, is_live || is_flushing) {
                (true, _) => Duration::ZERO,
                (false, true) => LIVE_PATIENCE,
                _ if self.captures.each().skip(1).any(|capture| capture.buffer_use().1 > 0) => {
                    RING_PATIENCE
                }
                (false, false) => PATIENCE,
            };
            if time >= deadline {
                self.shared.end("the time was up");
            }
            if time - watched >= WATCH_PERIOD {
                watched = time;
                if watch.as_ref().is_some_and(platform::ProcessWatch::has_ended) {
                    self.shared.end("the target ended");
                }
            }

            let pending = collector.pending();
            let is_awaited = is_live && pending > 0 || is_flushing;
            if !(is_awaited || pending >= BATCH_EVENTS || time - drained >= DRAIN_PERIOD) {
                continue;
            }
            // A flood of calls takes a tenth of the memory while it stays in its ring.
            let is_flooded = self.captures.in_process.as_ref().is_some_and(|ring| ring.backlog());
            let spare = match is_flooded || pending >= MAX_PENDING_EVENTS {
                true => self.spare.recv().ok(),
                false => self.spare.try_recv().ok(),
            };
            let Some(mut batch) = spare else { continue };
            collector.drain(horizon.min(time), &mut batch);
            installations.label(&mut batch, &collector.names);
            drained = batch.reached.max(drained);

            let rows = collector.names.rows();
            let outgrows_ring = ring_rows.is_some_and(|most| rows as u64 >= most)
                && time - generation_began >= SHORTEST_GENERATION;
            let is_wanted = self.shared.wanted_generation.load(Relaxed) > collector.generation();
            let ends_generation = rows >= MAX_ROWS || outgrows_ring || is_wanted;
            if ends_generation {
                collector.start_generation();
                generation_began = time;
            }
            self.deliver(batch, ends_generation);
            let uses = self.captures.each().map(|capture| capture.buffer_use());
            *locked(&self.shared.buffer_use) = uses.fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
        }
        Ok(())
    }

    /// Gives the lowest horizon, and whether a capture that cannot wait has much to say.
    fn poll(&mut self, collector: &mut Collector, patience: Duration) -> Result<(Nanos, bool)> {
        const MANY_EVENTS: usize = 512;
        let (first, others) = self.captures.all.split_first_mut().expect("there is a capture");
        let mut horizon = first.poll(collector, patience)?;
        let before = collector.pending();
        for capture in others {
            horizon = horizon.min(capture.poll(collector, Duration::ZERO)?);
        }
        let mut is_busy = collector.pending() - before >= MANY_EVENTS;
        if let Some(in_process) = &mut self.captures.in_process {
            horizon = horizon.min(in_process.poll_until(collector, horizon));
            is_busy |= in_process.backlog();
        }
        Ok((horizon, is_busy))
    }

    fn obey(&mut self, order: Order, collector: &mut Collector) -> Result<()> {
        match order {
            Order::Enable(provider, enabled) => {
                let result = self.captures.switch(&provider, enabled, self.options);
                locked(&self.shared.providers).clone_from(&self.captures.providers);
                result
            }
            Order::Mark(text) => {
                let name = collector.names.string(&text);
                let event = Event {
                    time: now(),
                    event_type: collector.names.event_type(EventType::new("stackloom", "Mark")),
                    payload: collector.tagged(|fields| fields.text("Mark", &text)),
                    kind: Kind::Mark { name, phase: Phase::Instant, range: 0, task: TaskId::NONE },
                    ..Event::default()
                };
                collector.push(event);
                Ok(())
            }
        }
    }

    fn deliver(&self, mut batch: Batch, ends_generation: bool) {
        // While the captures were starting, the trace had not begun and providers were not yet off.
        if batch.events.first().is_some_and(|event| event.time < self.start) {
            batch.events.retain_mut(|event| {
                let is_early = event.time < self.start;
                event.time = event.time.max(self.start);
                match event.kind {
                    Kind::Sample { .. } | Kind::WaitSample { .. } | Kind::Generic => !is_early,
                    Kind::ProcessStart { .. } | Kind::ThreadStart | Kind::ModuleLoad { .. } => true,
                    _ => !(is_early && self.options.providers_off),
                }
            });
        }
        if let Some(is_unwanted) = &self.captures.unwanted_stack {
            let unwanted = batch.events.iter_mut().filter(|event| is_unwanted(&event.kind));
            unwanted.for_each(|event| event.stack = StackId::NONE);
        }
        // Outputs that have failed have also ended the recording.
        let _ = self.filled.send(Delivery { batch, ends_generation });
    }
}
