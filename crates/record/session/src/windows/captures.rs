//! Starts the captures of Windows.

use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use stackloom_model::{CaptureKind, Clock, Header};
use stackloom_windows::start_portable as start_sampler;
use stackloom_wprp::Plan;

use super::plan::{self, Compiled};
use super::{etw, now};
use crate::recording::{Captures, Monitor, Refusal, check_plan, start_in_process};
use crate::{Element, RecordOptions, Started};

pub const PRIVILEGED_CAPTURE: CaptureKind = CaptureKind::Etw;

pub fn check_privileged() -> Result<(), Refusal> {
    let remedy = "Use --capture portable.".into();
    etw::self_test().map_err(|error| Refusal { reason: format!("{error:#}"), remedy })
}

/// Whether the profiles ask for events that the portable capture would silently lack.
pub fn needs_privileged(options: &RecordOptions) -> bool {
    !etw::compile(&options.profiles.plan, options.rate).providers.is_empty()
}

pub fn monitor(_: &RecordOptions) -> Option<Box<dyn Monitor>> {
    None
}

/// Only several targets need them, and [`Machine::prepare`] refuses those.
pub fn ancestors(_: u32) -> impl Iterator<Item = u32> {
    std::iter::empty()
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

pub struct Machine;

impl Machine {
    pub fn prepare(options: &RecordOptions) -> Result<Self> {
        ensure!(
            !options.frames,
            "--frames records on Linux only; PresentMon's logs can be read here"
        );
        ensure!(options.more_pids.is_empty(), "only Linux records several --pid at once");
        Ok(Self)
    }

    /// The system's part of the header of a trace that starts now.
    pub fn header(self) -> Result<Header> {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        let facts = vec![
            ("system".into(), format!("Windows {}", std::env::consts::ARCH)),
            ("cpus".into(), cpus.to_string()),
        ];
        let wall = SystemTime::UNIX_EPOCH.elapsed().ok().map(|wall| wall.as_nanos() as u64);
        Ok(Header {
            start: now(),
            clock: Clock { wall, ..Clock::default() },
            host: std::env::var("COMPUTERNAME").unwrap_or_default(),
            facts,
            ..Header::default()
        })
    }
}

pub fn start_captures(capture: CaptureKind, options: &RecordOptions) -> Result<Captures> {
    if capture == CaptureKind::Etw {
        return etw::start(etw::compile(&options.profiles.plan, options.rate), options);
    }
    let pid = options.target.pid().context(
        "the portable capture cannot record the whole system on Windows; give a command or --pid",
    )?;
    let Compiled { system, python, providers, elements, refusals } =
        plan::compile(&options.profiles.plan, options.rate);
    check_plan(&refusals, &elements, !providers.is_empty())?;
    let sampler = start_sampler(pid, system)?;
    let started = Started { capture, fallback: None, elements };
    Ok(Captures::new(sampler, start_in_process(&python, options)?, providers, started))
}

/// A running recording can only switch what its profiles have.
pub fn add_provider(_: &mut Captures, _: &str, _: &RecordOptions) -> Result<bool> {
    Ok(false)
}
