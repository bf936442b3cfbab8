//! A system on which traces can be read, but not recorded.

use std::process::{Command, ExitStatus};

use anyhow::{Result, bail};
use stackloom_model::{CaptureKind, Header, Nanos};
use stackloom_wprp::Plan;

use crate::recording::{Captures, Monitor, Refusal};
use crate::{Element, RecordOptions, Support};

const REFUSAL: &str = "stackloom records on Linux and on x64 Windows; here it only reads traces";

pub const PRIVILEGED_CAPTURE: CaptureKind = CaptureKind::Kernel;

pub enum Machine {}

impl Machine {
    pub fn prepare(_: &RecordOptions) -> Result<Self> {
        bail!(REFUSAL)
    }

    pub fn header(self) -> Result<Header> {
        match self {}
    }
}

pub fn check_privileged() -> Result<(), Refusal> {
    Err(Refusal { reason: REFUSAL.into(), remedy: String::new() })
}

pub fn needs_privileged(_: &RecordOptions) -> bool {
    false
}

pub fn start_captures(_: CaptureKind, _: &RecordOptions) -> Result<Captures> {
    bail!(REFUSAL)
}

pub fn monitor(_: &RecordOptions) -> Option<Box<dyn Monitor>> {
    None
}

pub fn ancestors(_: u32) -> impl Iterator<Item = u32> {
    std::iter::empty()
}

pub fn add_provider(_: &mut Captures, _: &str, _: &RecordOptions) -> Result<bool> {
    bail!(REFUSAL)
}

pub fn support(plan: &Plan, _: CaptureKind) -> Vec<Element> {
    let keywords = plan.system_keywords().into_iter().map(|name| ("keyword", name));
    let providers = plan.providers().into_iter().map(|provider| ("provider", &*provider.name));
    let element = |(kind, name): (&str, &str)| Element {
        kind: kind.into(),
        name: name.into(),
        support: Support::Unavailable,
        detail: REFUSAL.into(),
    };
    keywords.chain(providers).map(element).collect()
}

/// Only a recording's buffers depend on it.
pub fn total_memory() -> u64 {
    0
}

pub fn now() -> Nanos {
    unreachable!("no recording can start")
}

pub enum ProcessWatch {}

impl ProcessWatch {
    pub fn new(_: u32) -> Result<Self> {
        bail!(REFUSAL)
    }

    pub fn command_line(&self) -> String {
        match *self {}
    }

    pub fn has_ended(&self) -> bool {
        match *self {}
    }
}

pub enum HeldCommand {}

impl HeldCommand {
    pub fn spawn(_: Command, _: bool) -> Result<Self> {
        bail!(REFUSAL)
    }

    pub fn pid(&self) -> u32 {
        match *self {}
    }

    pub fn release(&mut self) -> Result<()> {
        match *self {}
    }

    pub fn is_running(&mut self) -> bool {
        match *self {}
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        match *self {}
    }

    pub fn kill(&mut self) {}
}
