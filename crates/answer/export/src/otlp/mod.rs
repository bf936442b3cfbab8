//! OpenTelemetry's profiles, as one `ExportProfilesServiceRequest`.
//!
//! It holds the names of code, processes and threads, and nothing of command lines or marks.

mod dictionary;
mod proto;
mod resource;

use std::collections::BTreeMap;

use indexmap::IndexMap;
use prost::Message;
pub use resource::{Attributes, attributes_from_environment, parse_pairs};
use rustc_hash::{FxBuildHasher, FxHashMap};
use stackloom_analysis::requests::{SpanContext, TracedPart, TracedRequests};
use stackloom_analysis::{Analysis, PathId, Profile, Profiler, Scope, Unit, Weight};
use stackloom_model::{Batch, Kind, Nanos, Needs, ProcessLabels, ThreadId, Trace};
use uuid::Uuid;

use self::dictionary::Dictionary;
use crate::{digest, measure, trace_id};

/// What is sent unless a weight is chosen, as far as the trace has it.
const USUAL_WEIGHTS: [Weight; 4] = [Weight::Cpu, Weight::OffCpu, Weight::Allocated, Weight::Live];

pub struct Otlp {
    attributes: Attributes,
    profilers: Vec<Profiler>,
    traced: TracedRequests,
    /// By pid.
    labels: FxHashMap<u32, ProcessLabels>,
}

pub struct Request {
    pub bytes: Vec<u8>,
    /// One for each resource and weight that has samples.
    pub profiles: u64,
}

/// What tells the samples of a profile apart.
type SampleKey = (ThreadId, PathId, Option<SpanContext>);

impl Otlp {
    /// `attributes` go on every resource.
    pub fn new(weight: Option<Weight>, attributes: Attributes) -> Self {
        let weights = weight.map_or(USUAL_WEIGHTS.into(), |weight| vec![weight]);
        Self {
            attributes,
            profilers: weights.into_iter().map(Profiler::new).collect(),
            traced: TracedRequests::default(),
            labels: FxHashMap::default(),
        }
    }

    pub fn needs(weight: &Weight) -> Needs {
        Needs { fields: true, ..weight.needs() }
    }
}

impl Analysis for Otlp {
    type Output = Request;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        self.profilers.iter_mut().for_each(|profiler| profiler.feed(trace, batch, scope));
        self.traced.feed(trace, batch, scope);
        for event in &batch.events {
            if let Kind::ProcessStart { .. } = event.kind {
                let labels = ProcessLabels::read(batch.fields(event, &trace.tables));
                self.labels.insert(trace.tables[event.thread].pid, labels);
            }
        }
    }

    fn finish(self, trace: &Trace, scope: &Scope) -> Request {
        let tables = &trace.tables;
        let traced = self.traced.finish(trace, scope);
        let no_labels = ProcessLabels::default();
        let resource_of = |thread: ThreadId| {
            let thread = tables[thread];
            let labels = self.labels.get(&thread.pid).unwrap_or(&no_labels);
            resource::describe(
                &trace.header.host,
                &tables[thread.process],
                labels,
                &self.attributes,
            )
        };
        let mut writer = Writer {
            trace,
            scope,
            id: trace_id(&trace.header, scope.filter()),
            dictionary: Dictionary::default(),
            resources: BTreeMap::new(),
        };
        for profiler in self.profilers {
            let mut profile = profiler.finish(trace, scope);
            let amounts = amounts(&mut profile, &traced, trace);
            writer.add(&profile, amounts, resource_of);
        }
        writer.finish()
    }
}

/// The profile's rows, with each traced request's part taken out as a row of its own.
fn amounts(
    profile: &mut Profile,
    traced: &[(TracedPart, Nanos)],
    trace: &Trace,
) -> IndexMap<SampleKey, u64, FxBuildHasher> {
    let rows = profile.rows.iter().map(|row| ((row.thread, row.path, None), row.cost.amount));
    let mut amounts: IndexMap<_, _, _> = rows.collect();
    let threads = profile.commands.final_threads(&trace.tables);
    for (part, duration) in traced {
        let weight = if part.is_wait { Weight::OffCpu } else { Weight::Cpu };
        if profile.weight != weight && profile.weight != Weight::Wall {
            continue;
        }
        let thread = threads[part.thread.index()];
        let path = profile.paths.of(&trace.tables, part.stack);
        if let Some(rest) = amounts.get_mut(&(thread, path, None)) {
            let taken = u64::min(*duration, *rest);
            *rest -= taken;
            *amounts.entry((thread, path, Some(part.context))).or_default() += taken;
        }
    }
    amounts.retain(|_, amount| *amount > 0);
    amounts
}

struct Writer<'a> {
    trace: &'a Trace,
    scope: &'a Scope,
    id: Uuid,
    dictionary: Dictionary,
    /// A server's workers share one. Pyroscope would take profiles with equal labels and times for
    /// copies of each other.
    resources: BTreeMap<Attributes, Vec<proto::Profile>>,
}

impl Writer<'_> {
    fn add(
        &mut self,
        profile: &Profile,
        amounts: IndexMap<SampleKey, u64, FxBuildHasher>,
        resource_of: impl Fn(ThreadId) -> Attributes,
    ) {
        let tables = &self.trace.tables;
        let mut by_thread = BTreeMap::<ThreadId, Vec<_>>::new();
        for ((thread, path, context), amount) in amounts {
            by_thread.entry(thread).or_default().push((path, context, amount));
        }
        let mut by_resource = BTreeMap::<Attributes, Vec<proto::Sample>>::new();
        for (thread, rows) in by_thread {
            let attributes = self.dictionary.thread_attributes(tables, thread);
            let samples = rows.into_iter().map(|(path, context, amount)| proto::Sample {
                stack: self.dictionary.stack(tables, profile.paths.frames(path)),
                attributes: attributes.clone(),
                link: context.map_or(0, |context| self.dictionary.link(context)),
                values: vec![amount.try_into().unwrap_or(i64::MAX)],
            });
            by_resource.entry(resource_of(thread)).or_default().extend(samples);
        }
        for (resource, samples) in by_resource {
            let message = proto::Profile { samples, ..self.describe(profile, &resource) };
            self.resources.entry(resource).or_default().push(message);
        }
    }

    /// A profile without its samples.
    fn describe(&mut self, profile: &Profile, resource: &Attributes) -> proto::Profile {
        let header = &self.trace.header;
        let (from, to) = self.scope.bounds();
        let start = from.max(header.start);
        let measure = match profile.unit {
            Unit::Samples => ("samples", "count"),
            _ => measure(&profile.weight),
        };
        // Pyroscope knows a profile of waits by its having no period.
        let is_sampled = profile.weight == Weight::Cpu && profile.unit == Unit::Nanoseconds;
        let period = header.sample_period.filter(|_| is_sampled);
        let lost_events = Some(self.trace.lost_events()).filter(|&count| count > 0);
        let lost_events =
            lost_events.map(|count| self.dictionary.attribute("stackloom.lost_events", count));
        // The same each time, so that a receiver can tell a request that was sent twice.
        let profile_id = digest::<16>(serde_json::json!([self.id, measure, resource]).to_string());
        let wall = header.clock.wall.map(|wall| wall.saturating_add(start - header.start));
        proto::Profile {
            sample_type: self.dictionary.value_type(measure),
            samples: Vec::new(),
            time_unix_nano: wall.unwrap_or(0),
            duration_nano: to.min(self.trace.end).saturating_sub(start),
            period_type: period.map(|_| self.dictionary.value_type(measure)),
            period: period.unwrap_or(0),
            profile_id: profile_id.into(),
            attributes: Vec::from_iter(lost_events),
        }
    }

    fn finish(self) -> Request {
        let profiles = self.resources.values().map(|profiles| profiles.len() as u64).sum();
        let resources = self.resources.into_iter().map(|(attributes, profiles)| {
            let attributes = attributes
                .into_iter()
                .map(|(key, value)| proto::KeyValue { key, value: value.as_str().into() });
            let scope = proto::InstrumentationScope {
                name: "stackloom".into(),
                version: env!("CARGO_PKG_VERSION").into(),
            };
            proto::ResourceProfiles {
                resource: proto::Resource { attributes: attributes.collect() },
                scope_profiles: vec![proto::ScopeProfiles { scope, profiles }],
            }
        });
        let request = proto::ExportProfilesServiceRequest {
            resource_profiles: resources.collect(),
            dictionary: self.dictionary.finish(),
        };
        Request { bytes: request.encode_to_vec(), profiles }
    }
}
