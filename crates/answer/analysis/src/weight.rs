//! What a profile weighs, and the unit of its amounts.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use stackloom_model::{EventType, FAULTS_PROVIDER, HEAP_PROVIDER, Kind, Needs, Trace};

const EVENT_PREFIX: &str = "event:";
const MOST_NAMES_SHOWN: usize = 20;
const NO_ALLOCATIONS: &str = "the trace has no sampled allocations\n\
    Record with --heap. A running process must have been started by `stackloom preload`.";
const NO_FAULTS: &str = "the trace has no sampled page faults\n\
    Record with --heap and the kernel capture, which needs root or --sudo.";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(into = "String", try_from = "String")]
pub enum Weight {
    #[default]
    Cpu,
    /// Time blocked or runnable.
    OffCpu,
    /// Both.
    Wall,
    /// The events of this name, such as page faults, cache misses or a tracepoint.
    Event(Arc<str>),
    /// Bytes on each process's heap at its end, or at the trace's.
    Live,
    /// Bytes on each process's heap when that was largest.
    Peak,
    /// Bytes that were ever allocated.
    Allocated,
    /// Bytes of pages that were touched for the first time.
    Touched,
    /// Bytes of pages that a write made the kernel copy, because another process shared them.
    Copied,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    #[default]
    #[serde(rename = "ns")]
    Nanoseconds,
    /// CPU samples that stand for no known time, such as those of a counter.
    Samples,
    Events,
    Bytes,
}

impl Weight {
    pub fn needs(&self) -> Needs {
        if matches!(self, Self::Event(_)) { Needs::FIELDS } else { Needs::STACKS }
    }

    /// Whether each event counts alone, so that those outside a stretch of time can be skipped.
    pub fn is_stateless(&self) -> bool {
        matches!(self, Self::Cpu | Self::Event(_) | Self::Allocated | Self::Touched | Self::Copied)
    }

    /// Whether its unit is [`Unit::Bytes`].
    pub fn is_memory(&self) -> bool {
        matches!(self, Self::Live | Self::Peak | Self::Allocated | Self::Touched | Self::Copied)
    }

    /// What it weighs, for a heading.
    pub fn title(&self) -> &str {
        match self {
            Self::Cpu => "CPU time",
            Self::OffCpu => "Off-CPU time",
            Self::Wall => "Wall time",
            Self::Event(name) => name,
            Self::Live => "Live heap",
            Self::Peak => "Peak heap",
            Self::Allocated => "Allocated memory",
            Self::Touched => "First-touched memory",
            Self::Copied => "Copied memory",
        }
    }

    /// What an event adds, for the weights of memory in which each counts alone.
    #[inline]
    pub fn bytes_of(&self, kind: &Kind) -> Option<u64> {
        match (self, *kind) {
            (Self::Allocated, Kind::Allocation { bytes, is_earlier: false, .. })
            | (Self::Touched, Kind::Fault { bytes, is_copy: false })
            | (Self::Copied, Kind::Fault { bytes, is_copy: true }) => Some(bytes),
            _ => None,
        }
    }

    /// An event goes by its name, with or without its provider and perf's modifiers.
    pub(crate) fn selects(&self, event_type: &EventType) -> bool {
        let Self::Event(wanted) = self else { return false };
        let EventType { provider, name, .. } = event_type;
        let unqualified = wanted.strip_prefix(&**provider);
        let unqualified = unqualified.and_then(|rest| rest.strip_prefix([':', '/']));
        **name == **wanted
            || unqualified == Some(name)
            || name.split([':', '/']).next() == Some(wanted)
    }

    /// Once the trace is read: fails if it lacks the events that this weighs.
    pub fn check(&self, trace: &Trace) -> Result<()> {
        let types = &trace.tables.types[1..];
        let lacks =
            |provider: &str| types.iter().all(|event_type| *event_type.provider != *provider);
        let wanted = match self {
            Self::Event(wanted) => wanted,
            Self::Live | Self::Peak | Self::Allocated if lacks(HEAP_PROVIDER) => {
                bail!(NO_ALLOCATIONS)
            }
            Self::Touched | Self::Copied if lacks(FAULTS_PROVIDER) => bail!(NO_FAULTS),
            _ => return Ok(()),
        };
        if types.iter().any(|event_type| self.selects(event_type)) {
            return Ok(());
        }
        let names: BTreeSet<_> = types.iter().map(|event_type| &*event_type.name).collect();
        let shown: Vec<_> = names.iter().copied().take(MOST_NAMES_SHOWN).collect();
        let more = if names.len() > shown.len() { " and more: see `stackloom info`" } else { "" };
        bail!("no event is named {wanted:?}; the trace has {}{more}", shown.join(", "))
    }
}

impl std::str::FromStr for Weight {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.strip_prefix(EVENT_PREFIX)) {
            ("cpu", _) => Ok(Self::Cpu),
            ("off-cpu", _) => Ok(Self::OffCpu),
            ("wall", _) => Ok(Self::Wall),
            ("live", _) => Ok(Self::Live),
            ("peak", _) => Ok(Self::Peak),
            ("allocated", _) => Ok(Self::Allocated),
            ("touched", _) => Ok(Self::Touched),
            ("copied", _) => Ok(Self::Copied),
            (_, Some(name)) if !name.is_empty() => Ok(Self::Event(name.into())),
            _ => Err(
                "the weights are cpu, off-cpu, wall, live, peak, allocated, touched, copied, and \
                 event:NAME for an event that `info` lists",
            ),
        }
    }
}

impl TryFrom<String> for Weight {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Weight> for String {
    fn from(weight: Weight) -> Self {
        match weight {
            Weight::Cpu => "cpu".into(),
            Weight::OffCpu => "off-cpu".into(),
            Weight::Wall => "wall".into(),
            Weight::Live => "live".into(),
            Weight::Peak => "peak".into(),
            Weight::Allocated => "allocated".into(),
            Weight::Touched => "touched".into(),
            Weight::Copied => "copied".into(),
            Weight::Event(name) => format!("{EVENT_PREFIX}{name}"),
        }
    }
}
