//! Reading event by event, on a chosen clock.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result};
use stackloom_model::{Batch, Event, Fields, Header, Nanos, Reader, Source, Trace};

use crate::OpenOptions;

const NANOS_PER_SECOND: u64 = 1_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TimeBase {
    /// Nanoseconds on the trace's own clock: `CLOCK_MONOTONIC` for a Linux recording.
    #[default]
    Monotonic,
    /// Nanoseconds since the Unix epoch.
    Wall,
    /// The CPU's cycle counter.
    Cycles,
    /// The counter that stamped the source's records, such as an `.etl` file's QPC.
    Raw,
}

/// Converts between a trace's clock and a [`TimeBase`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timestamps {
    start: Nanos,
    /// The timestamp of the trace's start.
    pub origin: u64,
    /// Ticks a second.
    pub frequency: u64,
}

impl Timestamps {
    pub fn new(header: &Header, base: TimeBase) -> Result<Self> {
        let own = (header.start, NANOS_PER_SECOND);
        let reading = match base {
            TimeBase::Monotonic => Some(own),
            TimeBase::Wall => header.clock.wall.map(|wall| (wall, NANOS_PER_SECOND)),
            TimeBase::Cycles => header.clock.cycles,
            TimeBase::Raw => header.clock.raw.or(Some(own)),
        };
        let (origin, frequency) = reading
            .filter(|&(_, frequency)| frequency > 0)
            .with_context(|| format!("the trace has no {base:?} clock; choose Monotonic"))?;
        Ok(Self { start: header.start, origin, frequency })
    }

    pub fn from_trace_time(&self, time: Nanos) -> u64 {
        rescale(time, (self.start, NANOS_PER_SECOND), (self.origin, self.frequency))
    }

    pub fn to_trace_time(&self, timestamp: u64) -> Nanos {
        rescale(timestamp, (self.origin, self.frequency), (self.start, NANOS_PER_SECOND))
    }
}

/// Each clock is an origin and a rate.
fn rescale(reading: u64, from: (u64, u64), to: (u64, u64)) -> u64 {
    let (distance, rate) = (u128::from(reading.abs_diff(from.0)), u128::from(from.1));
    let distance = (distance * u128::from(to.1) + rate / 2) / rate;
    let distance = u64::try_from(distance).unwrap_or(u64::MAX);
    if reading < from.0 { to.0.saturating_sub(distance) } else { to.0.saturating_add(distance) }
}

/// An event, with all that is needed to read it.
pub struct Record<'a> {
    /// On the session's [`TimeBase`].
    pub timestamp: u64,
    pub event: &'a Event,
    pub trace: &'a Trace,
    batch: &'a Batch,
}

impl<'a> Record<'a> {
    pub fn fields(&self) -> Fields<'a> {
        self.batch.fields(self.event, &self.trace.tables)
    }
}

/// A live session or a file, read alike.
///
/// ```no_run
/// use std::ops::ControlFlow;
/// use stackloom_model::{Kind, Needs};
/// use stackloom_session::{OpenOptions, TimeBase, TraceSession};
///
/// let session = TraceSession::open("live:web", &OpenOptions::new(Needs::ALL), TimeBase::Wall)?;
/// let trace = session.process(|record| match record.event.kind {
///     Kind::Mark { name, .. } if &*record.trace.tables[name] == "done" => ControlFlow::Break(()),
///     _ => ControlFlow::Continue(()),
/// })?;
/// println!("{} events were lost", trace.lost_events());
/// # anyhow::Ok(())
/// ```
pub struct TraceSession {
    reader: Reader,
    timestamps: Timestamps,
}

impl TraceSession {
    /// Takes whatever [`crate::open`] does.
    pub fn open(source: impl AsRef<Path>, options: &OpenOptions, base: TimeBase) -> Result<Self> {
        Self::new(crate::open(source, options)?, base)
    }

    pub fn new(source: Box<dyn Source>, base: TimeBase) -> Result<Self> {
        let timestamps = Timestamps::new(source.header(), base)?;
        Ok(Self { reader: Reader::new(source), timestamps })
    }

    pub fn header(&self) -> &Header {
        &self.reader.trace().header
    }

    pub fn timestamps(&self) -> Timestamps {
        self.timestamps
    }

    /// Gives `consume` each event in time order, until the source ends or `consume` breaks.
    /// Breaking ends only this reading: a live session records on.
    pub fn process(self, mut consume: impl FnMut(Record) -> ControlFlow<()>) -> Result<Trace> {
        self.reader.run(|trace, batch| {
            Ok(batch.events.iter().try_for_each(|event| {
                let timestamp = self.timestamps.from_trace_time(event.time);
                consume(Record { timestamp, event, trace, batch })
            }))
        })
    }
}
