//! Stands in for what `stackloom_linux` does not have yet.

use std::time::Duration;

use anyhow::{Result, bail};
use stackloom_linux::{Counter, Options, Target};
use stackloom_model::{Capture, Collector, Nanos};

pub enum Missing {}
pub type KernelCapture = Missing;
pub type PortableCapture = Missing;

impl Missing {
    pub fn check() -> Result<()> {
        bail!("this build lacks it")
    }

    pub fn start(_: Target, _: &Options) -> Result<Self> {
        bail!("this build lacks the capture")
    }
}

impl Capture for Missing {
    fn poll(&mut self, _: &mut Collector, _: Duration) -> Result<Nanos> {
        match *self {}
    }
    fn set_enabled(&mut self, _: &str, _: bool) -> Result<bool> {
        match *self {}
    }
    fn buffer_use(&self) -> (u64, u64) {
        match *self {}
    }
    fn finish(&mut self, _: &mut Collector) -> Result<()> {
        match *self {}
    }
}

pub fn tracepoints_matching(_: &str) -> Result<Vec<String>> {
    bail!("this build lacks tracepoints")
}

pub trait Check {
    fn check(&self) -> Result<()> {
        bail!("this build lacks counters")
    }
}

impl Check for Counter {}
