//! What each of a recording's events means.

use anyhow::{Result, bail};
use stackloom_model::{EventType, Interner, Layout, Nanos, Tagged, TypeId};
use stackloom_perfevent::tracepoint_type;

use super::scheduler::Tracepoint;
use crate::PROVIDER;
use crate::attributes::{ARCH, ATTR, EVENT_IDS, EVENT_NAME};
use crate::format::attr::Attr;
use crate::format::recording::Recording;

/// How a sample's period turns into time.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Weight {
    Nanoseconds,
    Cycles {
        gigahertz: f64,
    },
    /// The kernel adjusts the period so that samples come at a steady rate.
    Steady(Nanos),
    /// Nothing ties the count to time.
    Count,
}

impl Weight {
    #[inline]
    pub fn duration(self, period: u64) -> Nanos {
        match self {
            Self::Nanoseconds | Self::Count => period,
            Self::Cycles { gigahertz } => (period as f64 / gigahertz) as Nanos,
            Self::Steady(interval) => interval,
        }
    }

    fn of(attr: &Attr, cpu: &str) -> Self {
        let rated = cpu.strip_suffix("GHz").and_then(|text| text.rsplit(' ').next()?.parse().ok());
        match (rated.filter(|&gigahertz| gigahertz > 0.0), attr.frequency()) {
            _ if attr.counts_nanoseconds() => Self::Nanoseconds,
            (Some(gigahertz), _) if attr.counts_cycles() => Self::Cycles { gigahertz },
            (_, Some(hertz)) => Self::Steady(1_000_000_000 / hertz),
            _ => Self::Count,
        }
    }
}

/// The index of the event whose samples stand for CPU time: the chosen one, else a clock or the
/// cycles, else the first that is sampled. Adding up several would count the same time twice.
pub(crate) fn cpu_event(recording: &Recording, chosen: Option<&str>) -> Result<Option<usize>> {
    let indexes = 0..recording.events.len();
    let Some(chosen) = chosen else {
        let attr = |index: &usize| &recording.events[*index].attr;
        let sampled =
            indexes.filter(|index| attr(index).takes_samples() && !attr(index).is_tracepoint());
        return Ok(sampled.min_by_key(|index| {
            !(attr(index).counts_nanoseconds() || attr(index).counts_cycles())
        }));
    };
    let names: Vec<_> = indexes.map(|index| recording.event_name(index)).collect();
    let without_modifiers =
        |name: &String| name.strip_prefix(chosen).is_some_and(|rest| rest.starts_with([':', '/']));
    match names
        .iter()
        .position(|name| name == chosen)
        .or_else(|| names.iter().position(without_modifiers))
    {
        None => bail!("it has no event {chosen}, but these: {}", names.join(", ")),
        found => Ok(found),
    }
}

pub(super) struct Meaning {
    pub event_type: TypeId,
    /// Set if its samples stand for CPU time.
    pub weight: Option<Weight>,
    pub tracepoint: Option<Tracepoint>,
    /// Samples that were counted but not passed on.
    pub folded: u64,
}

impl Meaning {
    pub fn new(
        recording: &Recording,
        index: usize,
        cpu_event: Option<usize>,
        is_sample: bool,
        names: &mut Interner,
    ) -> Self {
        let (attr, name) = (&recording.events[index].attr, recording.event_name(index));
        let format = recording.formats.get(&attr.config).filter(|_| attr.is_tracepoint());
        let tracepoint =
            format.and_then(|format| tracepoint_type(&format.subsystem, &format.text).ok());
        let mut event_type = tracepoint.unwrap_or_else(|| match name.split_once(':') {
            _ if !attr.is_tracepoint() => EventType::new(PROVIDER, &name),
            Some((subsystem, name)) => {
                EventType { layout: Layout::Opaque, ..EventType::new(subsystem, name) }
            }
            None => EventType { layout: Layout::Opaque, ..EventType::new(PROVIDER, &name) },
        });
        event_type.is_sample = is_sample;
        let mut attributes = Tagged(&mut event_type.attributes);
        attributes.bytes(ATTR, &attr.bytes);
        attributes.text(EVENT_NAME, &name);
        attributes.bytes(EVENT_IDS, &recording.events[index].ids);
        attributes.text(ARCH, &recording.arch);

        let is_cpu =
            |cpu: &usize| *cpu == index || attr.counts_the_same_as(&recording.events[*cpu].attr);
        Self {
            weight: cpu_event.filter(is_cpu).map(|_| Weight::of(attr, &recording.cpu)),
            tracepoint: Tracepoint::of(&event_type, recording.has_waking()),
            event_type: names.event_type(event_type),
            folded: 0,
        }
    }
}
