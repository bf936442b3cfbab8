//! A real-time session as one of a recording's captures.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Error, Result, ensure};
use stackloom_etl::providers::{EVENT_TRACE, PERF_INFO, RecordKind};
use stackloom_etl::{Catalog, Clock, Decoder, Descriptor, Record};
use stackloom_model::{
    Batch, Capture, Collector, Event, Interner, Kind, Loss, Nanos, Needs, PerGeneration, Tables,
    Translator,
};
use stackloom_symbols::pe::PeSearch;
use uuid::{Uuid, uuid};

use crate::backlog::Backlog;
use crate::constants::{EVENT_TRACE_FLAG_CSWITCH, EVENT_TRACE_FLAG_PROFILE};
use crate::fallback::Fallback;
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
/// When the decoder's tables have grown by this many rows, it starts them afresh.
const GENERATION_ROWS: usize = 64 << 10;
/// What has ended is remembered this long, for the records that are out of order.
const MEMORY: Nanos = 1_000_000_000;
/// The class of the notices of a loss, which the session's counters have too.
const LOST_EVENT: Uuid = uuid!("6a399ae0-4bc6-4de9-870b-3657f8947e7e");

/// The portable capture of the target, which runs beside ETW.
struct Sampler {
    capture: Box<dyn Capture>,
    joiner: Joiner,
    fallback: Fallback,
}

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
    sampler: Option<Sampler>,
    /// Why the session can no longer be read.
    breakage: Option<Error>,
    /// Has the whole machine's events. Only what concerns the target is carried over.
    decoded: Collector,
    tables: Tables,
    batch: Batch,
    /// From `tables` into the recording's names.
    translator: PerGeneration<Translator>,
    rows_at_generation_start: usize,
    /// No event before this time is still to come.
    promised: Nanos,
    has_events: bool,
    /// The session has taken samples throughout, and delivered none yet.
    owes_samples: bool,
}

impl EtwCapture {
    /// Records `target` and its descendants, or else the whole machine. The Python frames come
    /// from the samples of `sampler`, whose clock must be [`Etw::now`]. If ETW fails, that records
    /// the rest.
    pub fn start(
        etw: Arc<dyn Etw>,
        plan: SessionPlan,
        target: Option<u32>,
        sampler: Option<Box<dyn Capture>>,
        mut symbols: PeSearch,
    ) -> Result<Self> {
        let period = plan.sample_interval.map_or(USUAL_SAMPLE_PERIOD, |n| 100 * Nanos::from(n));
        let catalog = plan.sample_interval.map(catalog_with_interval).unwrap_or_default();
        let mut session = Session::start(etw.clone(), plan)?;
        let arrived = Arc::new(Mutex::new(Backlog::default()));
        let inbox = arrived.clone();
        let consumer = Consumer::start(&session, move |record| {
            // What the session says of itself need not be on its clock.
            if ![EVENT_TRACE, LOST_EVENT].contains(&record.descriptor.provider) {
                locked(&inbox).push(record);
            }
        })?;
        session.enable()?;
        let images = Images::supply(etw.clone(), &mut symbols);
        let needs = Needs { lines: true, ..Needs::FIELDS };
        let (now, is_sampling) = (etw.now(), session.has_flag(EVENT_TRACE_FLAG_PROFILE));
        let mut fallback = Fallback::new(period, now);
        fallback.sampling_since = is_sampling.then_some(now);
        let joiner = Joiner::new(period);
        Ok(Self {
            flushed: now,
            etw,
            session,
            consumer,
            arrived,
            waiting: Backlog::default(),
            statistics: Statistics::default(),
            family: Family::of(target),
            images,
            decoder: Decoder::new(catalog, needs, symbols),
            sampler: sampler.map(|capture| Sampler { capture, joiner, fallback }),
            breakage: None,
            decoded: Collector::default(),
            tables: Tables::initial(),
            batch: Batch::default(),
            translator: PerGeneration::default(),
            rows_at_generation_start: 0,
            promised: 0,
            has_events: false,
            owes_samples: is_sampling,
        })
    }

    /// Waits for up to `patience`, and has the session's buffers delivered when that is due.
    fn attend(&mut self, patience: Duration, out: &mut Collector) -> Result<()> {
        let has_ended = self.consumer.has_ended(patience)?;
        ensure!(!has_ended, "another program stopped the ETW session {}", self.session.name());
        if self.etw.now() >= self.flushed + FLUSH_PERIOD {
            let statistics = self.session.flush()?;
            self.count_losses(statistics, out);
        }
        Ok(())
    }

    fn stop(&mut self, out: &mut Collector) -> Result<()> {
        let statistics = self.session.stop()?;
        self.count_losses(statistics, out);
        let has_ended = self.consumer.has_ended(LAST_RECORDS)?;
        ensure!(has_ended, "ETW did not deliver the session's last records");
        Ok(())
    }

    /// Lets the sampler record the rest, and says so in the trace.
    fn fall_back(&mut self, cause: &str, out: &mut Collector) {
        let Some(Sampler { fallback, .. }) = &mut self.sampler else { return };
        let Some(time) = fallback.take_over(self.promised) else { return };
        let part = match time.saturating_sub(fallback.start) {
            ..50_000_000 => "all of the recording".into(),
            since => format!("the recording from {:.1} s on", since as f64 / 1e9),
        };
        let mut note = format!(
            "{cause}, so {part} is the portable capture's: sampled waits, and no kernel frames."
        );
        if fallback.missed > 0 {
            let missed = fallback.missed as f64 / 1e6;
            note += &format!(" {missed:.0} ms of CPU time before that have no samples.");
        }
        out.note(note);
    }

    /// How far events may be delivered, if they are whole up to `horizon`.
    fn review(&mut self, horizon: Nanos, out: &mut Collector) -> Nanos {
        let Some(Sampler { fallback, .. }) = &mut self.sampler else { return horizon };
        let (events, names) = self.decoded.pending_with_names();
        let own = events.iter().filter(|event| is_of_etw(event, names));
        own.filter(|event| self.family.owns(event.thread, event.time, names))
            .for_each(|event| fallback.observe(event));
        let sampled = events.iter().filter(|event| !is_of_etw(event, names));
        let verdict = match &self.breakage {
            Some(error) => Err(format!("{error:#}")),
            None => fallback.review(sampled, horizon).map_err(String::from),
        };
        verdict.map_err(|cause| self.fall_back(&cause, out)).unwrap_or(horizon)
    }

    /// The size of the tables that grow with the recording.
    pub(crate) fn rows(&self) -> usize {
        self.decoded.names.rows() + self.decoder.catalog.rows()
    }

    /// Call it when `tables` has all the rows of `decoded`.
    fn start_generation(&mut self, out: &Collector) {
        self.decoded.start_generation();
        let old = std::mem::replace(&mut self.tables, Tables::initial());
        let names = &mut self.decoded.names;
        self.decoder.start_generation(self.promised.saturating_sub(MEMORY), &old, names);
        self.sampler.iter_mut().for_each(|sampler| sampler.joiner.start_generation(&old, names));
        self.translator = PerGeneration::new(&out.names, Translator::default());
        self.rows_at_generation_start = self.rows();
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
        let Self { waiting, family, images, decoder, decoded, owes_samples, .. } = self;
        waiting.drain(until, |record| {
            let kind = RecordKind::of(&record.descriptor);
            match kind {
                RecordKind::Image(_) => images.learn(record, family),
                RecordKind::Sample => *owes_samples = false,
                _ => {}
            }
            if family.follow(kind, record) {
                // The decoder counts a record that cannot be read.
                decoder.catalog.learn(record);
                decoder.push(record, decoded);
            }
        });
    }

    /// Carries the events up to `horizon` over to `out`.
    fn deliver(&mut self, horizon: Nanos, out: &mut Collector) {
        let horizon = self.review(horizon, out);
        let Self { decoded, batch, tables, family, sampler, session, .. } = self;
        decoded.drain(horizon, batch);
        tables.extend(&batch.definitions);
        let names = &mut decoded.names;
        batch.events.retain_mut(|event| {
            let is_of_etw = is_of_etw(event, names);
            match sampler {
                Some(Sampler { fallback, .. }) if fallback.replaces(event) => {
                    let stands_in = !is_of_etw && is_wanted(event, session);
                    self.has_events |= stands_in;
                    return stands_in;
                }
                Some(Sampler { joiner, .. }) if !is_of_etw => {
                    return joiner.take_sampled(event, names);
                }
                _ if !family.admit(event, names) => return false,
                Some(Sampler { joiner, .. }) => {
                    let lacks_python = !joiner.complete(event, names);
                    out.lose(Loss::MissingStack, lacks_python.into(), event.time, event.time);
                }
                None => {}
            }
            self.has_events = true;
            true
        });
        names.flush(tables);

        let is_outdated = self.translator.current(&out.names).is_none();
        let translator = self.translator.get(&out.names);
        for mut event in batch.events.drain(..) {
            let tid = tables[event.thread].tid;
            translator.event(&mut event, tables, &mut out.names);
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
        if is_outdated || self.rows() > self.rows_at_generation_start + GENERATION_ROWS {
            self.start_generation(out);
        }
    }
}

impl Capture for EtwCapture {
    fn poll(&mut self, out: &mut Collector, patience: Duration) -> Result<Nanos> {
        let (sampled, patience) = match &mut self.sampler {
            Some(sampler) => (sampler.capture.poll(&mut self.decoded, patience)?, Duration::ZERO),
            None => (Nanos::MAX, patience),
        };
        if self.breakage.is_none() {
            match self.attend(patience, out) {
                Err(error) if self.sampler.is_none() => return Err(error),
                attended => self.breakage = attended.err(),
            }
        }
        self.take_arrivals(out);

        let now = self.etw.now();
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
        let is_known = self.session.set_enabled(provider, enabled)?;
        let is_sampling = self.session.has_flag(EVENT_TRACE_FLAG_PROFILE);
        self.owes_samples &= is_sampling;
        if let Some(Sampler { fallback, .. }) = &mut self.sampler {
            let since = &mut fallback.sampling_since;
            *since = is_sampling.then(|| since.unwrap_or(self.etw.now()));
        }
        Ok(is_known)
    }

    fn buffer_use(&self) -> (u64, u64) {
        (self.statistics.bytes_in_use, self.statistics.bytes)
    }

    fn finish(&mut self, out: &mut Collector) -> Result<()> {
        let sampled = self.sampler.as_mut().map(|it| it.capture.finish(&mut self.decoded));
        let stopped = self.stop(out);
        self.breakage = self.breakage.take().or(stopped.err());
        self.take_arrivals(out);
        self.decode(Nanos::MAX);
        while self.decoder.flush_one(&mut self.decoded) {}
        self.decoder.finish(&mut self.decoded);
        self.deliver(Nanos::MAX, out);
        sampled.transpose()?;
        // The sampler makes up for the kernel's events, but not for a provider's.
        let is_made_up_for = self.sampler.is_some() && !self.session.has_providers();
        self.breakage.take().filter(|_| !is_made_up_for).map_or(Ok(()), Err)?;
        const REMEDY: &str = "Try --capture portable.";
        ensure!(self.has_events, "ETW delivered no event of the target\n{REMEDY}");
        ensure!(!self.owes_samples || self.sampler.is_some(), "ETW delivered no samples\n{REMEDY}");
        Ok(())
    }
}

fn is_of_etw(event: &Event, names: &Interner) -> bool {
    names[event.event_type].guid.is_some() || matches!(event.kind, Kind::Present { .. })
}

/// The sampler takes samples and waits, whichever of them the session has.
fn is_wanted(sampled: &Event, session: &Session) -> bool {
    match sampled.kind {
        Kind::Sample { .. } => session.has_flag(EVENT_TRACE_FLAG_PROFILE),
        Kind::WaitSample { .. } => session.has_flag(EVENT_TRACE_FLAG_CSWITCH),
        _ => true,
    }
}

/// No documentation promises that a real-time session reports its sampling interval.
fn catalog_with_interval(interval: u32) -> Catalog {
    const COLLECTION_START: u8 = 73;
    let descriptor =
        Descriptor { provider: PERF_INFO, opcode: COLLECTION_START, ..Descriptor::default() };
    let (mut catalog, timer) = (Catalog::default(), [0, interval].map(u32::to_le_bytes).concat());
    catalog.learn(&Record::bare(&Clock::new(0, 0, 1), 0, descriptor, &timer));
    catalog
}

fn locked(backlog: &Mutex<Backlog>) -> MutexGuard<'_, Backlog> {
    backlog.lock().unwrap_or_else(PoisonError::into_inner)
}
