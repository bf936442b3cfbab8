//! The timers, counters and tracepoints that a recording asks for.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use perf_event_open_sys::bindings as sys;
use stackloom_model::{EventType, FAULTS_PROVIDER, Layout, Nanos, Placement};

use super::perf::{PerfEvent, errno_of, online_cpus};
use super::program::Program;
use super::records;
use super::sideband::Sideband;
use super::tracefs::Tracefs;
use crate::{Counter, Options, SYSTEM_PROVIDER, Stacks};

/// A probe's place in the recording's list is its attach cookie.
#[derive(Clone)]
pub struct Probe {
    pub provider: String,
    pub kind: ProbeKind,
    pub settings: records::Probe,
}

#[derive(Clone)]
pub enum ProbeKind {
    Timer {
        period: Nanos,
    },
    Counter {
        counter: Counter,
        event_type: Arc<EventType>,
    },
    Tracepoint {
        id: u16,
        event_type: Arc<EventType>,
    },
    /// Notes each page fault, for the hook that samples the pages which they allocate.
    Faults,
    /// Gives the stack for the image load that follows.
    MapCall {
        id: u16,
    },
}

/// The first probe is the sampling timer, even if that starts turned off.
pub const TIMER: usize = 0;

/// A probe's events and their links to the hook. Dropping them ends the probe.
#[derive(Default)]
pub struct Attached {
    pub by_cpu: BTreeMap<u32, (OwnedFd, PerfEvent)>,
    /// A hook on a tracepoint runs on every CPU, even while its one event is turned off.
    everywhere: Option<(OwnedFd, PerfEvent)>,
}

pub fn plan(options: &Options) -> Result<Vec<Probe>> {
    let probe = |provider: &str, kind, stacks| {
        let stack = u16::from(stacks == Stacks::With);
        let settings = records::Probe { enabled: 1, stack, ..bytemuck::Zeroable::zeroed() };
        Probe { provider: provider.into(), kind, settings }
    };
    let period = 1_000_000_000 / Nanos::from(options.rate.max(1));
    let mut probes = vec![probe(
        "SampledProfile",
        ProbeKind::Timer { period },
        options.samples.unwrap_or(Stacks::With),
    )];
    probes[TIMER].settings.enabled = options.samples.is_some().into();
    for counter in &options.counters {
        let event_type = EventType::new(SYSTEM_PROVIDER, &counter.name).into();
        probes.push(probe(
            &counter.name,
            ProbeKind::Counter { counter: counter.clone(), event_type },
            counter.stacks,
        ));
    }
    if options.faults {
        probes.push(probe(FAULTS_PROVIDER, ProbeKind::Faults, Stacks::With));
    }
    if options.tracepoints.is_empty() && options.modules != Some(Stacks::With) {
        return Ok(probes);
    }

    let tracefs = Tracefs::open()?;
    for wanted in &options.tracepoints {
        let found = tracefs.matching(&wanted.pattern);
        ensure!(!found.is_empty(), "this kernel has no tracepoint that matches {}", wanted.pattern);
        for (subsystem, name) in found {
            let (id, format) = tracefs.describe(&subsystem, &name)?;
            let is_same = |probe: &&mut Probe| matches!(probe.kind, ProbeKind::Tracepoint { id: other, .. } if other == id);
            if let Some(earlier) = probes.iter_mut().find(is_same) {
                earlier.settings.stack |= u16::from(wanted.stacks == Stacks::With);
                continue;
            }
            let event_type = stackloom_perfevent::tracepoint_type(&subsystem, &format)?;
            let event_type = Arc::new(EventType { is_sample: false, ..event_type });
            let kind = ProbeKind::Tracepoint { id, event_type: event_type.clone() };
            let mut probe = probe(&wanted.provider, kind, wanted.stacks);
            measure(&event_type.layout, &mut probe.settings);
            probes.push(probe);
        }
    }
    if options.modules == Some(Stacks::With) {
        let (id, _) = tracefs
            .describe("syscalls", "sys_enter_mmap")
            .context("cannot take stacks of image loads")?;
        let mut probe = probe("Loader", ProbeKind::MapCall { id }, Stacks::With);
        measure(&Layout::Opaque, &mut probe.settings);
        probes.push(probe);
    }
    Ok(probes)
}

/// Tells the hook how to find the end of a tracepoint's record.
fn measure(layout: &Layout, settings: &mut records::Probe) {
    const COMMON_FIELDS: u32 = 8;
    let fields = if let Layout::Record(fields) = layout { &fields[..] } else { &[] };
    settings.size =
        fields.iter().map(|field| field.offset + field.size).fold(COMMON_FIELDS, u32::max) as u16;
    let dynamic = fields.iter().filter(|field| field.placement != Placement::Inline);
    for (number, (slot, field)) in settings.dynamic_fields.iter_mut().zip(dynamic).enumerate() {
        *slot = field.offset as u16;
        settings.relative_fields |= u16::from(field.placement == Placement::RelLoc) << number;
    }
}

impl Probe {
    /// Opens the events that `attached` lacks.
    pub fn attach(
        &self,
        attached: &mut Attached,
        cookie: usize,
        program: &mut Program,
        sideband: &Sideband,
    ) -> Result<()> {
        let attributes = match &self.kind {
            ProbeKind::Timer { period } => PerfEvent::attributes(
                sys::PERF_TYPE_SOFTWARE,
                sys::PERF_COUNT_SW_CPU_CLOCK.into(),
                *period,
            ),
            ProbeKind::Counter { counter, .. } => counter.attributes(),
            ProbeKind::Faults => {
                program.follow_pages()?;
                let config = sys::PERF_COUNT_SW_PAGE_FAULTS.into();
                PerfEvent::attributes(sys::PERF_TYPE_SOFTWARE, config, 1)
            }
            ProbeKind::Tracepoint { id, .. } | ProbeKind::MapCall { id } => {
                if attached.everywhere.is_none() {
                    let attributes =
                        PerfEvent::attributes(sys::PERF_TYPE_TRACEPOINT, (*id).into(), 1);
                    let event = PerfEvent::open(attributes, online_cpus()?[0])?;
                    let link = program.attach("on_tracepoint", &event, cookie)?;
                    attached.everywhere = Some((link, event));
                }
                return Ok(());
            }
        };
        let hook = if let ProbeKind::Faults = self.kind { "on_fault" } else { "on_sample" };
        let mut open = |cpu| {
            let event = PerfEvent::open(attributes, cpu)?;
            sideband.listen_to(&event, cpu)?;
            let link = program.attach(hook, &event, cookie)?;
            event.set_enabled(true)?;
            Ok((link, event))
        };
        // A timer for each CPU, rather than each thread, has nothing to reprogram at a switch.
        for cpu in sideband.cpus() {
            if attached.by_cpu.contains_key(&cpu) {
                continue;
            }
            match open(cpu) {
                Ok(opened) => _ = attached.by_cpu.insert(cpu, opened),
                // It has just gone offline.
                Err(error) if errno_of(&error) == Some(libc::ENODEV) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

impl Counter {
    fn attributes(&self) -> sys::perf_event_attr {
        PerfEvent::attributes(self.kind, self.config, self.period)
    }

    /// Whether this machine can sample it.
    pub fn check(&self) -> Result<()> {
        PerfEvent::open(self.attributes(), online_cpus()?[0])
            .map(drop)
            .context("this machine has no such counter")
    }
}
