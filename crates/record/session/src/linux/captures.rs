//! Chooses a capture, and starts all that a recording polls.

use anyhow::{Result, anyhow, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{getegid, geteuid, gethostname, setfsgid, setfsuid};
use stackloom_linux::{KernelCapture, PortableCapture};
use stackloom_model::{Capture, CaptureKind, Header};
use stackloom_provider::FRAMES_PROVIDER;
use stackloom_wprp::{Collector, Plan, Provider};

use super::ProcessWatch;
use super::machine::Calibration;
use super::plan::{self, Compiled};
use crate::recording::{Captures, start_in_process};
use crate::{Element, RecordOptions, Started, Support, Target};

/// The best capture that this process may use.
pub fn available_capture() -> CaptureKind {
    match KernelCapture::check() {
        Ok(()) => CaptureKind::Kernel,
        Err(_) => CaptureKind::Portable,
    }
}

/// What `capture` can record of `plan` on this machine, element by element.
pub fn support(plan: &Plan, capture: CaptureKind) -> Vec<Element> {
    plan::compile(plan, capture, RecordOptions::DEFAULT_RATE).elements
}

/// Call it on the thread that will poll.
pub fn start(options: &RecordOptions) -> Result<(Captures, Header, Option<ProcessWatch>)> {
    // Under sudo this thread alone acts as root on files.
    setfsuid(geteuid());
    setfsgid(getegid());
    // Each traced binary and thread can hold a descriptor. A command has been forked by now.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most).ok();
    let calibration = Calibration::take();
    let watch = options.target.pid().map(ProcessWatch::new).transpose()?;
    let mut captures = match options.capture {
        Some(capture) => start_captures(capture, options)?,
        None => start_best(options)?,
    };
    if options.providers_off {
        captures.set_all(false)?;
    }

    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let cpus = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(1);
    let facts = [
        ("system", format!("Linux {} {}", release.trim(), std::env::consts::ARCH)),
        ("cpus", cpus.to_string()),
        ("profile", options.profiles.ids.join(", ")),
        ("recorder", concat!("stackloom ", env!("CARGO_PKG_VERSION")).into()),
    ];
    let (host, command) = (gethostname()?.to_string_lossy().into(), command_line(options));
    let (start, clock) = calibration.finish();
    let header = Header {
        capture: Some(captures.started.capture),
        id: uuid::Uuid::new_v4(),
        host,
        command,
        clock,
        start,
        sample_period: Some(1_000_000_000 / u64::from(options.rate)),
        announces_all: true,
        facts: facts.map(|(name, fact)| (name.into(), fact)).into(),
        ..Header::default()
    };
    Ok((captures, header, watch))
}

fn command_line(options: &RecordOptions) -> String {
    match options.target {
        Target::Running(pid) if options.command.is_empty() => {
            let line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            String::from_utf8_lossy(&line).trim_end_matches('\0').replace('\0', " ")
        }
        _ => options.command.clone(),
    }
}

fn start_best(options: &RecordOptions) -> Result<Captures> {
    let fall_back = |reason: String| {
        let mut captures = start_captures(CaptureKind::Portable, options)?;
        captures.started.fallback = Some(reason);
        Ok(captures)
    };
    if let Err(refusal) = KernelCapture::check() {
        return fall_back(refusal.to_string());
    }
    // The check cannot foresee every refusal. But the failure of a provider that only this capture
    // has must not pass for a success without it.
    start_captures(CaptureKind::Kernel, options).or_else(|error| {
        let wanted =
            plan::compile(&options.profiles.plan, CaptureKind::Kernel, options.rate).system;
        if wanted.tracepoints.len() + wanted.counters.len() > 0 {
            return Err(error);
        }
        fall_back(format!("it failed: {error:#}")).map_err(|_: anyhow::Error| error)
    })
}

fn start_captures(capture: CaptureKind, options: &RecordOptions) -> Result<Captures> {
    ensure!(options.rate > 0, "the sampling rate must be at least 1");
    if capture == CaptureKind::Kernel {
        KernelCapture::check().map_err(|error| {
            let remedy = if geteuid().is_root() { "See `stackloom doctor`" } else { "Add --sudo" };
            anyhow!("cannot use the kernel capture: {error}\n{remedy}, or use --capture portable.")
        })?;
    }
    let plan = &options.profiles.plan;
    let Compiled { mut system, python, mut providers, mut elements, refusals } =
        plan::compile(plan, capture, options.rate);
    if let Some(refusal) = refusals.first() {
        bail!("{refusal}\nThe profile marks it Strict; remove that to record without it.");
    }
    if providers.is_empty() && !options.frames {
        let reasons = elements.iter().take(8).map(|e| format!("\n{}: {}", e.name, e.detail));
        bail!("nothing in the profile can be recorded here{}", reasons.collect::<String>());
    }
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
    let all = vec![start_system(capture, options.target, &system)?];
    let in_process = start_in_process(&python, options)?;
    providers.extend(options.frames.then(|| FRAMES_PROVIDER.into()));
    Ok(Captures {
        all,
        in_process,
        providers: providers.into_iter().map(|name| (name, true)).collect(),
        unwanted_stack: plan::unwanted_stack(plan),
        started: Started { capture, fallback: None, elements },
    })
}

fn start_system(
    capture: CaptureKind,
    target: Target,
    options: &stackloom_linux::Options,
) -> Result<Box<dyn Capture>> {
    let target = match target {
        Target::Launched(pid) => stackloom_linux::Target::Launched(pid),
        Target::Running(pid) => stackloom_linux::Target::Running(pid),
        Target::System => stackloom_linux::Target::System,
    };
    Ok(match capture {
        CaptureKind::Kernel => Box::new(KernelCapture::start(&[target], options)?),
        CaptureKind::Portable => Box::new(PortableCapture::start(target, options)?),
        CaptureKind::Etw => bail!("only Windows has ETW"),
    })
}

/// Adds a keyword or tracepoints that the profiles lack. False if `name` is neither.
pub fn add_provider(captures: &mut Captures, name: &str, options: &RecordOptions) -> Result<bool> {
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
        let target = options.target.pid().map_or(Target::System, Target::Running);
        captures.all.push(start_system(capture, target, &only)?);
    }
    captures.providers.insert(name.into(), true);
    Ok(true)
}
