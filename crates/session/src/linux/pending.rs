//! Stands in for what `stackloom_linux` does not have yet.

use std::time::Duration;

use anyhow::{Result, bail};
use stackloom_linux::{Options, Target};
use stackloom_model::{Capture, Collector, Nanos};

pub enum Missing {}
pub type PortableCapture = Missing;

impl Missing {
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
