//! Marks and their ranges.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Serialize, Serializer};
use stackloom_model::{
    Batch, Event, Fields, Kind, Nanos, OpenRanges, Phase, StringId, Tables, Tagged, Trace, Value,
};

use crate::{Analysis, Durations, OrderedMap, Scope};

/// The fields that a mark was given, kept beyond their batch. It serializes as a map.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MarkFields(pub(crate) Vec<u8>);

impl MarkFields {
    pub fn of(tables: &Tables, batch: &Batch, event: &Event) -> Self {
        let mut bytes = Vec::new();
        // These repeat its name, as python-etwtrace does, and in older traces its task.
        let is_given = |field: &(&str, Value)| !matches!(field.0, "Mark" | "AsyncioTask");
        for (name, value) in batch.fields(event, tables).filter(is_given) {
            Tagged(&mut bytes).put(name, &value);
        }
        Self(bytes)
    }

    /// A request's status is known only at its end.
    pub(crate) fn add_those_of_end(&mut self, tables: &Tables, batch: &Batch, end: &Event) {
        if end.kind.is_request() {
            self.0.append(&mut Self::of(tables, batch, end).0);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn values(&self) -> Vec<(&str, Value<'_>)> {
        Fields::tagged(&self.0).collect()
    }
}

impl JsonSchema for MarkFields {
    fn schema_name() -> Cow<'static, str> {
        "MarkFields".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({ "type": "object" })
    }
}

impl Serialize for MarkFields {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        crate::events::serialize_fields(&self.values(), out)
    }
}

/// A field's value as the user would type it: text as it is, and the rest as `events` shows it.
pub fn value_text<'a>(value: &'a Value) -> Cow<'a, str> {
    match value {
        Value::Text(text) => Cow::Borrowed(text),
        _ => {
            let mut bytes = Vec::new();
            // Writing to memory cannot fail.
            let _ = crate::text::write_value(&mut bytes, value);
            String::from_utf8_lossy(&bytes).into_owned().into()
        }
    }
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Marks {
    /// The greatest total first.
    pub marks: Vec<MarkTime>,
}

/// The times are those of the ranges that ended; a percentile is the one of nearest rank.
#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct MarkTime {
    pub name: Arc<str>,
    /// Where marks are grouped by a field and these have it: its name, and their value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub value: Option<String>,
    /// Ranges that ended, and instants.
    pub count: u64,
    pub total_ns: Nanos,
    pub p50_ns: Nanos,
    pub p99_ns: Nanos,
    pub max_ns: Nanos,
    pub instants: u64,
    pub unfinished: u64,
}

/// Makes [`Marks`]. A range counts, whole, if it begins within the scope.
#[derive(Clone, Debug, Default)]
pub struct MarksAnalysis {
    by_field: Option<String>,
    /// With the place of each in `tallies`.
    open: OpenRanges<usize>,
    /// By name, and by the place of the field's value in `values`.
    tallies: OrderedMap<(StringId, Option<usize>), Tally>,
    values: OrderedMap<String, ()>,
}

#[derive(Clone, Debug, Default)]
struct Tally {
    durations: Durations,
    instants: u64,
    unfinished: u64,
}

impl MarksAnalysis {
    /// Each value of the field gets a row of its own.
    pub fn by_field(by_field: Option<String>) -> Self {
        Self { by_field, ..Self::default() }
    }

    fn tally_of(&mut self, tables: &Tables, batch: &Batch, event: &Event, name: StringId) -> usize {
        let value = self.by_field.as_ref().and_then(|field| batch.fields(event, tables).get(field));
        let value = value.map(|value| {
            let text = value_text(&value);
            self.values
                .get_index_of(&*text)
                .unwrap_or_else(|| self.values.insert_full(text.into(), ()).0)
        });
        let entry = self.tallies.entry((name, value));
        let index = entry.index();
        entry.or_default();
        index
    }
}

impl Analysis for MarksAnalysis {
    type Output = Marks;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        let tables = &trace.tables;
        for event in &batch.events {
            let Kind::Mark { name, phase, .. } = event.kind else { continue };
            let is_counted = match phase {
                Phase::Instant => scope.admits(event),
                _ if event.kind.is_request() => false,
                Phase::Begin => {
                    scope.contains(event.thread, event.time)
                        && !scope.rejects_range(tables, batch, event)
                }
                Phase::End => false,
            };
            let tally = is_counted.then(|| self.tally_of(tables, batch, event, name));
            if let (Phase::Instant, Some(tally)) = (phase, tally) {
                self.tallies[tally].instants += 1;
            } else if let Some((range, tally)) = self.open.step_with(tables, event, |_| tally) {
                self.tallies[tally].durations.push(range.duration());
            }
        }
    }

    fn finish(mut self, trace: &Trace, _: &Scope) -> Marks {
        for &(_, tally) in self.open.entries() {
            self.tallies[tally].unfinished += 1;
        }
        let mark_time = |((name, value), tally): ((StringId, Option<usize>), Tally)| {
            let Tally { durations, instants, unfinished } = tally;
            MarkTime {
                name: trace.tables[name].clone(),
                field: value.and(self.by_field.clone()),
                value: value.map(|value| self.values.keys()[value].clone()),
                p50_ns: durations.percentile(50),
                p99_ns: durations.percentile(99),
                max_ns: durations.longest,
                count: durations.count + instants,
                total_ns: durations.total,
                instants,
                unfinished,
            }
        };
        let mut marks: Vec<_> = self.tallies.into_iter().map(mark_time).collect();
        marks.sort_by_key(|mark| Reverse((mark.total_ns, mark.count)));
        Marks { marks }
    }
}
