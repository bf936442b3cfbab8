//! Starts the captures of Linux.

use anyhow::{Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{getegid, geteuid, gethostname, setfsgid, setfsuid};
use stackloom_allocations::HeapCapture;
use stackloom_linux::{KernelCapture, cgroup_processes, start_portable};
use stackloom_model::{Capture, CaptureKind, FAULTS_PROVIDER, HEAP_PROVIDER, Header};
use stackloom_provider::FRAMES_PROVIDER;
use stackloom_wprp::{Collector, Economy, Plan, Provider};

use super::machine::Calibration;
use super::monitor::ProcMonitor;
use super::plan::{self, Compiled};
use crate::recording::{Captures, Monitor, Refusal, check_plan, start_in_process};
use crate::{Cgroup, Element, RecordOptions, Started, Support, Target};

pub const PRIVILEGED_CAPTURE: CaptureKind = CaptureKind::Kernel;

pub fn check_privileged() -> Result<(), Refusal> {
    KernelCapture::check().map_err(|obstacle| Refusal {
        reason: obstacle.reason,
        remedy: format!("Use --capture portable, or {}.", obstacle.remedy),
    })
}

/// Whether the profiles ask for events that the portable capture would silently lack.
pub fn needs_privileged(options: &RecordOptions) -> bool {
    let wanted = plan::compile(&options.profiles.plan, CaptureKind::Kernel, options.rate).system;
    wanted.tracepoints.len() + wanted.counters.len() > 0
}

pub fn monitor(options: &RecordOptions) -> Option<Box<dyn Monitor>> {
    let targets = match &options.cgroup {
        Some(cgroup) => cgroup_processes(&cgroup.folder).into_iter().map(Target::Running).collect(),
        None => options.targets(),
    };
    Some(Box::new(ProcMonitor::new(&targets, options.profiles.economy)))
}

/// What `capture` can record of `plan` on this machine, element by element.
pub fn support(plan: &Plan, capture: CaptureKind) -> Vec<Element> {
    plan::compile(plan, capture, RecordOptions::DEFAULT_RATE).elements
}

pub struct Machine(Calibration);

impl Machine {
    /// Readies this thread for the captures.
    pub fn prepare(_: &RecordOptions) -> Result<Self> {
        // Under sudo this thread alone acts as root on files.
        setfsuid(geteuid());
        setfsgid(getegid());
        // Each traced binary and thread can hold a descriptor. A command has been forked by now.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most).ok();
        Ok(Self(Calibration::take()))
    }

    /// The system's part of the header of a trace that starts now.
    pub fn header(self) -> Result<Header> {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(1);
        let facts = vec![
            ("system".into(), format!("Linux {} {}", release.trim(), std::env::consts::ARCH)),
            ("cpus".into(), cpus.to_string()),
        ];
        let host = gethostname()?.to_string_lossy().into();
        let (start, clock) = self.0.finish();
        Ok(Header { host, clock, start, announces_all: true, facts, ..Header::default() })
    }
}

pub fn start_captures(capture: CaptureKind, options: &RecordOptions) -> Result<Captures> {
    let plan = &options.profiles.plan;
    let Compiled { mut system, python, mut providers, mut elements, refusals } =
        plan::compile(plan, capture, options.rate);
    check_plan(
        &refusals,
        &elements,
        !providers.is_empty() || options.frames || options.wants_heap(),
    )?;
    system.economy = match options.profiles.economy {
        Economy::Off => stackloom_linux::Economy::Off,
        Economy::InStorms => stackloom_linux::Economy::InStorms,
        Economy::Light => stackloom_linux::Economy::Light,
    };
    // A launched command has the hooks instead.
    system.presents = options.frames && !matches!(options.target, Target::Launched(_));
    if system.presents && capture == CaptureKind::Portable {
        elements.push(Element {
            kind: "provider".into(),
            name: "GL and Vulkan frames".into(),
            support: Support::Unavailable,
            detail: "unless the program was launched with --frames; add --sudo to attach".into(),
        });
    }
    system.faults = options.wants_heap() && capture == CaptureKind::Kernel;
    providers.extend(system.faults.then(|| FAULTS_PROVIDER.into()));
    let first = start_system(capture, &options.targets(), options.cgroup.as_ref(), &system)?;
    let in_process = start_in_process(&python, options)?;
    providers.extend(options.frames.then(|| FRAMES_PROVIDER.into()));
    let started = Started { capture, fallback: None, elements };
    let mut captures = Captures::new(first, in_process, providers, started);
    captures.unwanted_stack = plan::unwanted_stack(plan);
    if options.wants_heap() {
        add_heap(&mut captures, options, options.token.clone())?;
    }
    Ok(captures)
}

fn add_heap(captures: &mut Captures, options: &RecordOptions, token: Option<String>) -> Result<()> {
    let targets = options.targets().iter().filter_map(|target| target.pid()).collect();
    let group = options.cgroup.clone().map(|cgroup| std::sync::Arc::new(cgroup) as _);
    let whose = stackloom_provider::Options { targets, token, group, ..Default::default() };
    captures.all.push(Box::new(HeapCapture::start(whose)?));
    captures.providers.insert(HEAP_PROVIDER.into(), true);
    Ok(())
}

fn start_system(
    capture: CaptureKind,
    targets: &[Target],
    cgroup: Option<&Cgroup>,
    options: &stackloom_linux::Options,
) -> Result<Box<dyn Capture>> {
    let targets = targets.iter().map(|target| match *target {
        Target::Launched(pid) => stackloom_linux::Target::Launched(pid),
        Target::Running(pid) => stackloom_linux::Target::Running(pid),
        Target::System => cgroup.map_or(stackloom_linux::Target::System, |cgroup| {
            stackloom_linux::Target::Cgroup(cgroup.folder.clone())
        }),
    });
    let targets: Vec<_> = targets.collect();
    Ok(match capture {
        CaptureKind::Kernel => Box::new(KernelCapture::start(&targets, options)?),
        CaptureKind::Portable => Box::new(start_portable(&targets, options)?),
        CaptureKind::Etw => bail!("only Windows has ETW"),
    })
}

/// Adds the heap, a keyword or tracepoints that the profiles lack. False if `name` is none of them.
pub fn add_provider(captures: &mut Captures, name: &str, options: &RecordOptions) -> Result<bool> {
    if name.eq_ignore_ascii_case(HEAP_PROVIDER) {
        return add_heap(captures, options, None).map(|()| true);
    }
    let keyword = stackloom_wprp::system_keyword(name);
    let Some(name) = keyword.or(name.contains(':').then_some(name)) else { return Ok(false) };
    // With those that are there already first, no tracepoint is recorded twice.
    let mut plan = options.profiles.plan.clone();
    let mut added = Collector::default();
    for name in captures.providers.keys().map(String::as_str).chain([name]) {
        match name.contains(':') {
            true => added.providers.push(Provider { name: name.into(), ..Provider::default() }),
            false => added.system.keywords.push(name.into()),
        }
    }
    plan.collectors.push(added);
    let capture = captures.started.capture;
    let Compiled { mut system, elements, .. } = plan::compile(&plan, capture, options.rate);
    if let Some(e) = elements.iter().find(|e| e.name == name && e.support == Support::Unavailable) {
        bail!("cannot enable {name}: {}", e.detail);
    }
    if !captures.all[0].set_enabled(name, true)? {
        system.tracepoints.retain(|tracepoints| tracepoints.provider == name);
        system.counters.retain(|counter| counter.name == name);
        let stackloom_linux::Options { tracepoints, counters, buffer_ceiling, .. } = system;
        ensure!(
            tracepoints.len() + counters.len() > 0,
            "{name} adds nothing that this session could record and does not"
        );
        let only = stackloom_linux::Options {
            tracepoints,
            counters,
            ..plan::nothing(options.rate, buffer_ceiling)
        };
        let running = |target: Target| target.pid().map_or(Target::System, Target::Running);
        let targets: Vec<_> = options.targets().into_iter().map(running).collect();
        captures.all.push(start_system(capture, &targets, options.cgroup.as_ref(), &only)?);
    }
    captures.providers.insert(name.into(), true);
    Ok(true)
}
