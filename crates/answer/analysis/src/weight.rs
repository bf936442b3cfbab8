//! What a profile weighs, and the unit of its amounts.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use stackloom_model::{EventType, Needs, Trace};

const EVENT_PREFIX: &str = "event:";
const MOST_NAMES_SHOWN: usize = 20;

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
}

impl Weight {
    pub fn needs(&self) -> Needs {
        if matches!(self, Self::Event(_)) { Needs::FIELDS } else { Needs::STACKS }
    }

    /// Whether each event counts alone, so that those outside a stretch of time can be skipped.
    pub fn is_stateless(&self) -> bool {
        matches!(self, Self::Cpu | Self::Event(_))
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

    /// Once the trace is read: fails if this names an event that it does not hold.
    pub fn check(&self, trace: &Trace) -> Result<()> {
        let types = &trace.tables.types[1..];
        let Self::Event(wanted) = self else { return Ok(()) };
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
            (_, Some(name)) if !name.is_empty() => Ok(Self::Event(name.into())),
            _ => Err(
                "the weights are cpu, off-cpu, wall, and event:NAME for an event that `info` lists",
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
            Weight::Event(name) => format!("{EVENT_PREFIX}{name}"),
        }
    }
}
