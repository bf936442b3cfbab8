//! The loop that polls the captures into one collector, and passes its batches on.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use anyhow::Result;
use stackloom_model::*;
use stackloom_wprp::Economy;

use super::RecordOptions;
use super::captures::{Captures, Polled};
use super::installed::Installations;
use super::shared::{Shared, locked};
use crate::platform::now;

/// Each poll starts with cold caches, which costs more than the samples that it brings.
const PATIENCE: Duration = Duration::from_millis(50);
const LIGHT_PATIENCE: Duration = Duration::from_millis(100);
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
const RING_BYTES_PER_ROW: u64 = 64;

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
    pub fn run(mut self) -> Result<()> {
        let mut collector = Collector::default();
        let mut installations = Installations::default();
        self.captures.update_monitor(&mut collector);
        let polled = self.poll_until_end(&mut collector, &mut installations);
        let end = now();
        let finished = self.captures.finish(&mut collector);
        *locked(&self.shared.late_names) = std::mem::take(&mut collector.late_names);
        let mut batch = Batch::default();
        collector.drain(Nanos::MAX, &mut batch);
        installations.label(&mut batch, &collector.names);
        batch.reached = batch.reached.max(end);
        self.deliver(batch, false);
        polled.and(finished)
    }

    fn poll_until_end(
        &mut self,
        collector: &mut Collector,
        installations: &mut Installations,
    ) -> Result<()> {
        let length = self.options.duration.and_then(|length| length.as_nanos().try_into().ok());
        let deadline = self.start.saturating_add(length.unwrap_or(Nanos::MAX));
        let ring_rows = self.options.memory.then(|| self.options.ring_bytes() / RING_BYTES_PER_ROW);
        let mut drained = self.start;
        let mut watched = self.start;
        let mut generation_began = self.start;
        let mut generations_ended = 0;
        let mut patience = Duration::ZERO;

        while self.shared.ending.get().is_none() || self.captures.has_last_events(collector) {
            if self.shared.ending.get().is_some() {
                patience = Duration::ZERO;
            }
            while let Ok((order, reply)) = self.orders.try_recv() {
                // Whoever asked may have left.
                let _ = reply.send(self.obey(order, collector));
            }
            let Polled { horizon, is_busy } = self.captures.poll(collector, patience)?;
            let time = now();
            let is_live = self.shared.listeners.load(Relaxed) > 0;
            let is_flushing = self.shared.awaited.load(Relaxed) > drained;
            patience = match (is_busy, is_live || is_flushing) {
                (true, _) => Duration::ZERO,
                (false, true) => LIVE_PATIENCE,
                _ if self.captures.each().skip(1).any(|capture| capture.buffer_use().1 > 0) => {
                    RING_PATIENCE
                }
                _ if self.options.profiles.economy == Economy::Light => LIGHT_PATIENCE,
                (false, false) => PATIENCE,
            };
            if time >= deadline {
                self.shared.end("the time was up");
            }
            if time - watched >= WATCH_PERIOD {
                watched = time;
                let has_container_ended = self.options.cgroup.iter().any(|it| it.has_ended());
                if self.captures.have_targets_ended() || has_container_ended {
                    self.shared.end("the target ended");
                }
            }

            let pending = collector.pending();
            let is_awaited = is_live && pending > 0 || is_flushing;
            if !(is_awaited || pending >= BATCH_EVENTS || time - drained >= DRAIN_PERIOD) {
                continue;
            }
            // A flood of calls takes a tenth of the memory while it stays in its ring.
            let is_flooded = self.captures.has_backlog();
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
            let is_wanted = self.shared.wanted_generation.load(Relaxed) > generations_ended;
            let ends_generation = rows >= MAX_ROWS || outgrows_ring || is_wanted;
            if ends_generation {
                collector.start_generation();
                generation_began = time;
                generations_ended += 1;
            }
            self.deliver(batch, ends_generation);
            let uses = self.captures.each().map(|capture| capture.buffer_use());
            *locked(&self.shared.buffer_use) = uses.fold((0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
        }
        Ok(())
    }

    fn obey(&mut self, order: Order, collector: &mut Collector) -> Result<()> {
        match order {
            Order::Enable(provider, enabled) => {
                let result = self.captures.switch(&provider, enabled, self.options);
                self.captures.update_monitor(collector);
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
        for text in &mut batch.definitions.strings {
            if let Some(name) = self.options.file_names.get(&**text) {
                *text = name.as_str().into();
            }
        }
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
