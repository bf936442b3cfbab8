//! A real-time session as one of a recording's captures.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use stackloom_etl::providers::{EVENT_TRACE, Role};
use stackloom_etl::{Catalog, Decoder};
use stackloom_model::{Batch, Capture, Collector, Kind, Loss, Nanos, Needs, Tables, Translator};
use stackloom_symbols::pe::PeSearch;

use crate::backlog::Backlog;
use crate::family::Family;
use crate::images::Images;
use crate::join::Joiner;
use crate::session::Consumer;
use crate::{Etw, Session, SessionPlan, Statistics};

const FLUSH_PERIOD: Nanos = 100_000_000;
/// Each CPU has buffers of its own, so a record can come after others that are this much newer.
const DISORDER: Nanos = 3 * FLUSH_PERIOD;
/// In a quiet session, time goes on this far behind.
const QUIET_DELAY: Nanos = 3_000_000_000;
/// The user half of a stack comes when its thread leaves the kernel, which can be never.
const LONGEST_HOLD: Nanos = 2_000_000_000;
/// How long a stopped session may take to deliver its last records.
const LAST_RECORDS: Duration = Duration::from_secs(10);
const USUAL_SAMPLE_PERIOD: Nanos = 1_000_000;

pub struct EtwCapture {
    etw: Arc<dyn Etw>,
    // Dropped in this order: a stopped session is what ends its consumer.
    session: Session,
    consumer: Consumer,
    /// The consumer's thread fills the first, which a poll empties into the second.
    arrived: Arc<Mutex<Backlog>>,
    waiting: Backlog,
    statistics: Statistics,
    flushed: Nanos,
    family: Family,
    images: Images,
    decoder: Decoder,
    sampler: Option<(Box<dyn Capture>, Joiner)>,
    /// The decoder keeps ids, which a recording's own collector voids with each generation. So it
    /// gets one that lasts, and only what concerns the target is carried over.
    decoded: Collector,
    tables: Tables,
    batch: Batch,
    translator: (u32, Translator),
    /// No event before this time is still to come.
    promised: Nanos,
    has_events: bool,
}

impl EtwCapture {
    /// Records `target` and its descendants, or else the whole machine. The Python frames come
    /// from the samples of `sampler`, whose clock must be [`Etw::now`].
    pub fn start(
        etw: Arc<dyn Etw>,
        plan: SessionPlan,
        target: Option<u32>,
        sampler: Option<Box<dyn Capture>>,
        mut symbols: PeSearch,
    ) -> Result<Self> {
        let period = plan.sample_interval.map_or(USUAL_SAMPLE_PERIOD, |n| 100 * Nanos::from(n));
        let mut session = Session::start(etw.clone(), plan)?;
        let arrived = Arc::new(Mutex::new(Backlog::default()));
        let inbox = arrived.clone();
        let consumer = Consumer::start(&session, move |record| {
            // What the session says of itself need not be on its clock.
            if record.descriptor.provider != EVENT_TRACE {
                locked(&inbox).push(record);
            }
        })?;
        session.enable()?;
        let images = Images::supply(etw.clone(), &mut symbols);
        let needs = Needs { lines: true, ..Needs::FIELDS };
        Ok(Self {
            flushed: etw.now(),
            etw,
            session,
            consumer,
            arrived,
            waiting: Backlog::default(),
            statistics: Statistics::default(),
            family: Family::of(target),
            images,
            decoder: Decoder::new(Catalog::default(), needs, symbols),
            sampler: sampler.map(|sampler| (sampler, Joiner::new(period))),
            decoded: Collector::default(),
            tables: Tables::initial(),
            batch: Batch::default(),
            translator: Default::default(),
            promised: 0,
            has_events: false,
        })
    }

    fn count_losses(&mut self, statistics: Statistics, out: &mut Collector) {
        let (before, now) = (std::mem::replace(&mut self.statistics, statistics), self.etw.now());
        let events = statistics.events_lost.saturating_sub(before.events_lost);
        let buffers = statistics.buffers_lost.saturating_sub(before.buffers_lost);
        out.lose(Loss::KernelBufferFull, events.into(), self.flushed, now);
        out.lose(Loss::BuffersLost, buffers.into(), self.flushed, now);
        self.flushed = now;
    }

    fn take_arrivals(&mut self, out: &mut Collector) {
        let mut arrived = std::mem::take(&mut *locked(&self.arrived));
        arrived.drain(Nanos::MAX, |record| self.waiting.push(record));
        let dropped = arrived.dropped + std::mem::take(&mut self.waiting.dropped);
        out.lose(Loss::SlowReader, dropped, self.promised, self.etw.now());
    }

    fn decode(&mut self, until: Nanos) {
        let Self { waiting, family, images, decoder, decoded, .. } = self;
        waiting.drain(until, |record| {
            let role = Role::of(&record.descriptor);
            if let Role::Image(_) = role {
                images.learn(record, family);
            }
            if family.follow(role, record) {
                // The decoder counts a record that cannot be read.
                decoder.catalog.learn(record);
                decoder.push(record, decoded);
            }
        });
    }

    /// Carries the events up to `horizon` over to `out`.
    fn deliver(&mut self, horizon: Nanos, out: &mut Collector) {
        let Self { decoded, batch, tables, family, sampler, .. } = self;
        decoded.drain(horizon, batch);
        tables.extend(&batch.definitions);
        let names = &mut decoded.names;
        batch.events.retain_mut(|event| {
            let is_of_etw = names[event.event_type].guid.is_some()
                || matches!(event.kind, Kind::Present { .. });
            match sampler {
                Some((_, joiner)) if !is_of_etw => return joiner.take_sampled(event, names),
                _ if !family.admit(event, names) => return false,
                Some((_, joiner)) => {
                    let lacks_python = !joiner.complete(event, names);
                    out.lose(Loss::MissingStack, lacks_python.into(), event.time, event.time);
                }
                None => {}
            }
            self.has_events = true;
            true
        });
        names.flush(tables);

        if self.translator.0 != out.generation() {
            self.translator = (out.generation(), Translator::default());
        }
        for mut event in batch.events.drain(..) {
            let tid = tables[event.thread].tid;
            self.translator.1.event(&mut event, tables, &mut out.names);
            match event.kind {
                Kind::ThreadEnd | Kind::ProcessEnd { .. } => drop(out.threads.remove(&tid)),
                Kind::Wake { .. } => {}
                _ => drop(out.threads.insert(tid, event.thread)),
            }
            event.payload = out.bytes(event.payload.of(&batch.bytes));
            event.attributes = out.bytes(event.attributes.of(&batch.bytes));
            event.time = event.time.max(self.promised);
            out.push(event);
        }
        batch.losses.iter().for_each(|lost| out.lose(lost.cause, lost.count, lost.from, lost.to));
        batch.notes.drain(..).for_each(|note| out.note(note));
        self.promised = self.promised.max(horizon);
    }
}

impl Capture for EtwCapture {
    fn poll(&mut self, out: &mut Collector, patience: Duration) -> Result<Nanos> {
        let (sampled, patience) = match &mut self.sampler {
            Some((sampler, _)) => (sampler.poll(&mut self.decoded, patience)?, Duration::ZERO),
            None => (Nanos::MAX, patience),
        };
        let has_ended = self.consumer.has_ended(patience)?;
        ensure!(!has_ended, "another program stopped the ETW session {}", self.session.name());
        let now = self.etw.now();
        if now >= self.flushed + FLUSH_PERIOD {
            let statistics = self.session.flush()?;
            self.count_losses(statistics, out);
        }
        self.take_arrivals(out);

        let overdue = now.saturating_sub(QUIET_DELAY);
        let settled = self.waiting.newest.min(now).saturating_sub(DISORDER).max(overdue);
        self.decode(settled);
        self.decoder.release(settled, &mut self.decoded);
        while self.decoder.held_since().is_some_and(|held| held + LONGEST_HOLD < settled) {
            self.decoded.lose(Loss::CutStack, 1, settled - LONGEST_HOLD, settled);
            self.decoder.flush_one(&mut self.decoded);
            self.decoder.release(settled, &mut self.decoded);
        }
        let held = self.decoder.held_since().map_or(Nanos::MAX, |held| held.saturating_sub(1));
        self.deliver(settled.min(held).min(sampled), out);
        Ok(self.promised)
    }

    fn set_enabled(&mut self, provider: &str, enabled: bool) -> Result<bool> {
        self.session.set_enabled(provider, enabled)
    }

    fn buffer_use(&self) -> (u64, u64) {
        (self.statistics.bytes_in_use, self.statistics.bytes)
    }

    fn finish(&mut self, out: &mut Collector) -> Result<()> {
        let sampled = self.sampler.as_mut().map(|sampler| sampler.0.finish(&mut self.decoded));
        let stopped = self.session.stop().and_then(|statistics| {
            self.count_losses(statistics, out);
            let has_ended = self.consumer.has_ended(LAST_RECORDS)?;
            ensure!(has_ended, "ETW did not deliver the session's last records");
            Ok(())
        });
        self.take_arrivals(out);
        self.decode(Nanos::MAX);
        while self.decoder.flush_one(&mut self.decoded) {}
        self.decoder.finish(&mut self.decoded);
        self.deliver(Nanos::MAX, out);
        stopped.and(sampled.transpose())?;
        ensure!(self.has_events, "ETW delivered no event of the target\nTry --capture portable.");
        Ok(())
    }
}

fn locked(backlog: &Mutex<Backlog>) -> MutexGuard<'_, Backlog> {
    backlog.lock().unwrap_or_else(PoisonError::into_inner)
}
