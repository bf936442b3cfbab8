//! Chooses a capture, and starts all that a recording polls.

use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail, ensure};
use stackloom_model::{CaptureKind, Clock, Header};
use stackloom_windows::PortableCapture;
use stackloom_wprp::Plan;

use super::plan::{self, Compiled};
use super::{ProcessWatch, etw, now};
use crate::recording::{Captures, start_in_process};
use crate::{Element, RecordOptions, Started};

/// The best capture that this process may use.
pub fn available_capture() -> CaptureKind {
    etw::self_test().map_or(CaptureKind::Portable, |()| CaptureKind::Etw)
}

/// What `capture` can record of `plan` on this machine, element by element.
pub fn support(plan: &Plan, capture: CaptureKind) -> Vec<Element> {
    let portable = plan::compile(plan, RecordOptions::DEFAULT_RATE).elements;
    match capture {
        CaptureKind::Etw => {
            etw::elements(&etw::compile(plan, RecordOptions::DEFAULT_RATE), portable)
        }
        _ => portable,
    }
}

/// Call it on the thread that will poll.
pub fn start(options: &RecordOptions) -> Result<(Captures, Header, Option<ProcessWatch>)> {
    ensure!(options.rate > 0, "the sampling rate must be at least 1");
    ensure!(!options.frames, "--frames records on Linux only; PresentMon's logs can be read here");
    let watch = options.target.pid().map(ProcessWatch::new).transpose()?;
    let mut captures = match options.capture {
        None => start_best(options)?,
        Some(CaptureKind::Portable) => start_portable(options)?,
        Some(CaptureKind::Kernel) => bail!("only Linux has the kernel capture"),
        Some(CaptureKind::Etw) => {
            etw::self_test().map_err(|error| {
                anyhow!("cannot use the ETW capture: {error:#}\nUse --capture portable.")
            })?;
            etw::start(etw::compile(&options.profiles.plan, options.rate), options)?
        }
    };
    if options.providers_off {
        captures.set_all(false)?;
    }

    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let facts = [
        ("system", format!("Windows {}", std::env::consts::ARCH)),
        ("cpus", cpus.to_string()),
        ("profile", options.profiles.ids.join(", ")),
        ("recorder", concat!("stackloom ", env!("CARGO_PKG_VERSION")).into()),
    ];
    let command = match &watch {
        Some(watch) if options.command.is_empty() => watch.0.command_line(),
        _ => options.command.clone(),
    };
    let wall = SystemTime::UNIX_EPOCH.elapsed().ok().map(|wall| wall.as_nanos() as u64);
    let header = Header {
        capture: Some(captures.started.capture),
        start: now(),
        clock: Clock { wall, ..Clock::default() },
        id: uuid::Uuid::new_v4(),
        host: std::env::var("COMPUTERNAME").unwrap_or_default(),
        command,
        sample_period: Some(1_000_000_000 / u64::from(options.rate)),
        facts: facts.map(|(name, fact)| (name.into(), fact)).into(),
        ..Header::default()
    };
    Ok((captures, header, watch))
}

fn start_best(options: &RecordOptions) -> Result<Captures> {
    let mut needs_etw = false;
    let started = etw::self_test().and_then(|()| {
        let session = etw::compile(&options.profiles.plan, options.rate);
        needs_etw = !session.providers.is_empty();
        etw::start(session, options)
    });
    match started {
        // The failure of a provider that only ETW has must not pass for a success without it.
        Err(refusal) if !needs_etw => {
            let mut captures = start_portable(options)?;
            captures.started.fallback = Some(format!("{refusal:#}"));
            Ok(captures)
        }
        started => started,
    }
}

fn start_portable(options: &RecordOptions) -> Result<Captures> {
    let pid = options.target.pid().context(
        "the portable capture cannot record the whole system on Windows; give a command or --pid",
    )?;
    let Compiled { system, python, providers, elements, refusals } =
        plan::compile(&options.profiles.plan, options.rate);
    if let Some(refusal) = refusals.first() {
        bail!("{refusal}\nThe profile marks it Strict; remove that to record without it.");
    }
    if providers.is_empty() {
        let reasons = elements.iter().take(8).map(|e| format!("\n{}: {}", e.name, e.detail));
        bail!("nothing in the profile can be recorded here{}", reasons.collect::<String>());
    }
    Ok(Captures {
        all: vec![Box::new(PortableCapture::start(pid, &system)?)],
        in_process: start_in_process(&python, options)?,
        providers: providers.into_iter().map(|name| (name, true)).collect(),
        unwanted_stack: None,
        started: Started { capture: CaptureKind::Portable, fallback: None, elements },
    })
}

/// A running recording can only switch what its profiles have.
pub fn add_provider(_: &mut Captures, _: &str, _: &RecordOptions) -> Result<bool> {
    Ok(false)
}
