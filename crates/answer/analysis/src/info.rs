//! Header facts and event counts.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{
    Batch, CaptureKind, CpuAudit, Format, Kind, Loss, Nanos, Needs, ProcessLabels, ThreadId, Trace,
};
use uuid::Uuid;

use crate::{Analysis, Filter, OrderedMap, Scope};

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Info {
    pub format: Format,
    pub capture: Option<CaptureKind>,
    pub complete: bool,
    pub duration_ns: Nanos,
    pub events: u64,
    pub samples: u64,
    pub lost_events: u64,
    pub processes: Vec<ProcessInfo>,
    /// The most frequent first.
    pub event_types: Vec<EventTypeCount>,
    pub id: Uuid,
    pub host: String,
    pub command: String,
    /// Since the Unix epoch.
    pub start_time_ns: Option<u64>,
    pub sample_period_ns: Option<Nanos>,
    /// The CPU time that the samples stand for, and the kernel's own account of the same processes.
    /// Only a recording that audited itself has them, and only if it is read whole.
    pub sampled_cpu_ns: Option<Nanos>,
    pub charged_cpu_ns: Option<Nanos>,
    /// What made the flight recorder save this snapshot.
    pub trigger: Option<TriggerInfo>,
    pub losses: BTreeMap<Loss, u64>,
    pub notes: Vec<String>,
    pub facts: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct TriggerInfo {
    pub rule: String,
    pub pid: u32,
    pub tid: u32,
    /// When it ended, from the trace's start.
    pub time_ns: Nanos,
    /// It can reach back before the trace's start.
    pub duration_ns: Nanos,
}

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct ProcessInfo {
    pub pid: u32,
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub command: String,
    /// Each is empty if it has none.
    pub cgroup: String,
    pub container_id: String,
    pub systemd_unit: String,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct EventTypeCount {
    pub provider: String,
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guid: Option<Uuid>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub opcode: Option<u8>,
    pub count: u64,
}

/// Makes an [`Info`].
#[derive(Clone, Debug, Default)]
pub struct Counter {
    /// By type id.
    counts: Vec<u64>,
    processes: BTreeMap<u32, ProcessInfo>,
    has_announced: bool,
    audit: CpuAudit,
}

impl Counter {
    /// Counts alone cannot be filtered.
    pub fn needs(filter: &Filter) -> Needs {
        let events = !filter.selects_all();
        Needs { events, generic: events, ..Needs::COUNTS }
    }
}

impl Analysis for Counter {
    type Output = Info;

    fn feed(&mut self, trace: &Trace, batch: &Batch, scope: &Scope) {
        let tables = &trace.tables;
        self.counts.resize(tables.types.len(), 0);
        if scope.filter().selects_all() {
            self.audit.absorb(&batch.events);
            for &(event_type, count) in &batch.folded {
                let total = &mut self.counts[event_type.index()];
                *total = total.saturating_add(count);
            }
        }
        for event in &batch.events {
            self.counts[event.event_type.index()] += u64::from(scope.admits(event));
            let Kind::ProcessStart { command, .. } = event.kind else { continue };
            self.has_announced = true;
            if !event.thread.is_none() && scope.admits_thread(event.thread) {
                let (pid, name) = (tables[event.thread].pid, &tables[tables[event.thread].process]);
                let command = tables[command].to_string();
                let ProcessLabels { cgroup, container_id, systemd_unit } =
                    ProcessLabels::read(batch.fields(event, tables));
                let name = name.to_string();
                self.processes.insert(
                    pid,
                    ProcessInfo { pid, name, command, cgroup, container_id, systemd_unit },
                );
            }
        }
    }

    fn finish(mut self, trace: &Trace, scope: &Scope) -> Info {
        let (header, tables) = (&trace.header, &trace.tables);
        let knows_all = self.has_announced && header.announces_all;
        let mut titled = BTreeSet::new();
        for (index, thread) in tables.threads.iter().enumerate().skip(1).rev() {
            if scope.admits_thread(ThreadId(index as u32))
                && (!knows_all || self.processes.contains_key(&thread.pid))
            {
                let process = self
                    .processes
                    .entry(thread.pid)
                    .or_insert_with(|| ProcessInfo { pid: thread.pid, ..ProcessInfo::default() });
                // The main thread's last row has the title that the process gave itself, if any.
                let is_latest = thread.tid == thread.pid
                    && !thread.process.is_none()
                    && titled.insert(thread.pid);
                if is_latest || process.name.is_empty() {
                    process.name = tables[thread.process].to_string();
                }
            }
        }

        let (mut events, mut samples) = (0u64, 0u64);
        let mut by_name = OrderedMap::<_, u64>::default();
        for (of, &count) in tables.types.iter().zip(&self.counts).filter(|(_, count)| **count > 0) {
            events = events.saturating_add(count);
            samples = samples.saturating_add(if of.is_sample { count } else { 0 });
            let total = by_name.entry((&of.provider, &of.name, of.guid, of.id, of.opcode));
            let total = total.or_default();
            *total = total.saturating_add(count);
        }
        by_name.sort_by(|_, a, _, b| b.cmp(a));
        let event_types =
            by_name.into_iter().map(|((provider, name, guid, id, opcode), count)| EventTypeCount {
                provider: provider.clone(),
                name: name.clone(),
                guid,
                id,
                opcode,
                count,
            });

        Info {
            format: header.format,
            capture: header.capture,
            complete: trace.complete,
            duration_ns: trace.duration(),
            events,
            samples,
            lost_events: trace.lost_events(),
            processes: self.processes.into_values().collect(),
            event_types: event_types.collect(),
            id: header.id,
            host: header.host.clone(),
            command: header.command.clone(),
            start_time_ns: header.clock.wall,
            sample_period_ns: header.sample_period,
            sampled_cpu_ns: self.audit.charged().map(|_| self.audit.sampled()),
            charged_cpu_ns: self.audit.charged(),
            trigger: header.trigger.as_ref().map(|trigger| TriggerInfo {
                rule: trigger.rule.clone(),
                pid: trigger.pid,
                tid: trigger.tid,
                time_ns: trace.since_start(trigger.to),
                duration_ns: trigger.to.saturating_sub(trigger.from),
            }),
            losses: trace.losses.clone(),
            notes: trace.notes.clone(),
            facts: header.facts.clone(),
        }
    }
}
