//! The naming side of a recording.

use std::time::Duration;

use anyhow::Result;
use stackloom_model::{Capture, Collector, Nanos};
use stackloom_resolve::Resolver;

use crate::clock::now;
use crate::events::Events;
use crate::facts::Dated;
use crate::link::{MAX_BACKLOG_BYTES, SamplingThread};
use crate::options::Options;
use crate::system::Processes;

pub struct PortableCapture<P> {
    sampling: SamplingThread,
    events: Events<P>,
    facts: Vec<Dated>,
}

impl<P: Processes> PortableCapture<P> {
    pub fn new(
        sampling: SamplingThread,
        processes: P,
        resolver: Resolver,
        options: Options,
    ) -> Self {
        Self { sampling, events: Events::new(processes, resolver, options), facts: Vec::new() }
    }

    /// Records what the sampler has handed over, and gives its horizon.
    fn record(&mut self, out: &mut Collector) -> Nanos {
        let horizon = self.sampling.take(&mut self.facts);
        self.facts.drain(..).for_each(|dated| self.events.record(dated, out));
        self.sampling.control(|controls| controls.code_epoch = self.events.resolver.code_epoch());
        horizon
    }
}

impl<P: Processes> Capture for PortableCapture<P> {
    fn poll(&mut self, out: &mut Collector, patience: Duration) -> Result<Nanos> {
        std::thread::sleep(patience);
        let horizon = self.record(out);
        self.sampling.check()?;
        self.events.processes.keep_up();
        if self.events.wanted.waits {
            self.events.sample_tasks(now(), out);
        }
        Ok(horizon)
    }

    fn set_enabled(&mut self, provider: &str, enabled: bool) -> Result<bool> {
        let wanted = &mut self.events.wanted;
        match provider.to_ascii_lowercase().as_str() {
            "sampledprofile" => wanted.samples = enabled,
            "cswitch" => wanted.waits = enabled,
            "processthread" => {
                wanted.processes = enabled;
                wanted.threads = enabled;
            }
            "loader" => wanted.modules = enabled,
            _ => return Ok(false),
        }
        self.sampling.control(|controls| {
            controls.samples = wanted.samples;
            controls.waits = wanted.waits;
        });
        Ok(true)
    }

    fn buffer_use(&self) -> (u64, u64) {
        (self.sampling.backlog_bytes() as u64, MAX_BACKLOG_BYTES as u64)
    }

    fn finish(&mut self, out: &mut Collector) -> Result<()> {
        let outcome = self.sampling.end();
        self.record(out);
        self.events.resolver.finish(out);
        outcome
    }
}
