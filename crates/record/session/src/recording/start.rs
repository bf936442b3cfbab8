//! Chooses a capture and starts all that a recording polls, in the same way on every system.

use anyhow::{Result, bail, ensure};
use stackloom_model::{CaptureKind, Header};

use super::{Captures, Element, RecordOptions};
use crate::platform::{self, Machine, PRIVILEGED_CAPTURE, ProcessWatch};

/// The best capture that this process may use.
pub fn available_capture() -> CaptureKind {
    platform::check_privileged().map_or(CaptureKind::Portable, |()| PRIVILEGED_CAPTURE)
}

/// Why a capture cannot be used here.
pub struct Refusal {
    pub reason: String,
    /// Whole sentences.
    pub remedy: String,
}

/// Call it on the thread that will poll.
pub fn start(options: &RecordOptions) -> Result<(Captures, Header)> {
    ensure!(options.rate > 0, "the sampling rate must be at least 1");
    ensure!(!options.heap || options.wants_heap(), "only Linux has --heap");
    let machine = Machine::prepare(options)?;
    let watches: Vec<_> = options.pids().map(ProcessWatch::new).collect::<Result<_>>()?;
    let mut captures = match options.capture {
        None => start_best(options)?,
        Some(capture) => start_chosen(capture, options)?,
    };
    if options.providers_off {
        captures.set_all(false)?;
    }
    let command = match options.command.is_empty() {
        true => watches.iter().map(ProcessWatch::command_line).collect::<Vec<_>>().join("; "),
        false => options.command.clone(),
    };
    captures.watches = watches;
    captures.monitor = platform::monitor(options);

    let mut header = Header {
        capture: Some(captures.started.capture),
        id: uuid::Uuid::new_v4(),
        command,
        sample_period: Some(1_000_000_000 / u64::from(options.rate)),
        ..machine.header()?
    };
    header.facts.push(("profile".into(), options.profiles.ids.join(", ")));
    header.facts.push(("recorder".into(), concat!("stackloom ", env!("CARGO_PKG_VERSION")).into()));
    Ok((captures, header))
}

fn start_chosen(capture: CaptureKind, options: &RecordOptions) -> Result<Captures> {
    let (name, system) = match capture {
        CaptureKind::Portable => return platform::start_captures(capture, options),
        CaptureKind::Kernel => ("the kernel capture", "Linux"),
        CaptureKind::Etw => ("the ETW capture", "Windows"),
    };
    ensure!(capture == PRIVILEGED_CAPTURE, "only {system} has {name}");
    if let Err(Refusal { reason, remedy }) = platform::check_privileged() {
        bail!("cannot use {name}: {reason}\n{remedy}");
    }
    platform::start_captures(capture, options)
}

fn start_best(options: &RecordOptions) -> Result<Captures> {
    let fall_back = |reason: String| {
        let mut captures = platform::start_captures(CaptureKind::Portable, options)?;
        captures.started.fallback = Some(reason);
        anyhow::Ok(captures)
    };
    if let Err(refusal) = platform::check_privileged() {
        return fall_back(refusal.reason);
    }
    // The check cannot foresee every refusal. But the failure of a provider that only this capture
    // has must not pass for a success without it.
    platform::start_captures(PRIVILEGED_CAPTURE, options).or_else(|error| {
        if platform::needs_privileged(options) {
            return Err(error);
        }
        fall_back(format!("it failed: {error:#}")).map_err(|_| error)
    })
}

/// Fails if a profile insists on something that is unavailable, or would record nothing.
pub fn check_plan(
    refusals: &[String],
    elements: &[Element],
    records_something: bool,
) -> Result<()> {
    if let Some(refusal) = refusals.first() {
        bail!("{refusal}\nThe profile marks it Strict; remove that to record without it.");
    }
    if !records_something {
        let reasons = elements.iter().take(8).map(|e| format!("\n{}: {}", e.name, e.detail));
        bail!("nothing in the profile can be recorded here{}", reasons.collect::<String>());
    }
    Ok(())
}
