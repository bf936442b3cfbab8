//! All that produces the events of one recording.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use stackloom_model::{Capture, Collector, Kind, Nanos};
use stackloom_provider::Recorder as InProcess;

use super::monitor::{Monitor, Wanted};
use super::{RecordOptions, Started, provider_name};
use crate::platform::{self, ProcessWatch, now};

pub type KindFilter = Box<dyn Fn(&Kind) -> bool>;

/// Without these, the events of the others could not be told apart.
const LIFETIME_PROVIDERS: [&str; 2] = ["ProcessThread", "Loader"];
const SAMPLING_PROVIDER: &str = "SampledProfile";

/// Dropping the captures undoes all that they started.
pub struct Captures {
    /// The first one is given the time to wait.
    pub all: Vec<Box<dyn Capture>>,
    /// Takes what the traced processes themselves send.
    in_process: Option<InProcess>,
    pub monitor: Option<Box<dyn Monitor>>,
    pub watches: Vec<ProcessWatch>,
    /// Whether each is on, by the name that its capture knows.
    pub providers: BTreeMap<String, bool>,
    /// Events that have a stack only because they share a setting with events that should.
    pub unwanted_stack: Option<KindFilter>,
    pub started: Started,
}

pub struct Polled {
    /// No more events will come from before this time.
    pub horizon: Nanos,
    /// Whether a capture that cannot wait has much to say.
    pub is_busy: bool,
}

impl Captures {
    pub fn new(
        capture: Box<dyn Capture>,
        in_process: Option<InProcess>,
        providers: impl IntoIterator<Item = String>,
        started: Started,
    ) -> Self {
        Self {
            all: vec![capture],
            in_process,
            monitor: None,
            watches: Vec::new(),
            providers: providers.into_iter().map(|name| (name, true)).collect(),
            unwanted_stack: None,
            started,
        }
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut dyn Capture> {
        let in_process = self.in_process.iter_mut().map(|capture| capture as &mut dyn Capture);
        self.all.iter_mut().map(|capture| &mut **capture as &mut dyn Capture).chain(in_process)
    }

    pub fn poll(&mut self, out: &mut Collector, patience: Duration) -> Result<Polled> {
        const MANY_EVENTS: usize = 512;
        let (first, others) = self.all.split_first_mut().expect("there is a capture");
        let first_event = out.pending();
        let mut horizon = first.poll(out, patience)?;
        if let Some(monitor) = &mut self.monitor {
            monitor.notice(first_event, out);
            monitor.poll(now(), out);
        }
        let before = out.pending();
        for capture in others {
            horizon = horizon.min(capture.poll(out, Duration::ZERO)?);
        }
        let is_busy = out.pending() - before >= MANY_EVENTS;
        if let Some(in_process) = &mut self.in_process {
            horizon = horizon.min(in_process.poll_until(out, horizon));
        }
        Ok(Polled { horizon, is_busy: is_busy || self.has_backlog() })
    }

    /// Whether a program has sent more than the last poll took.
    pub fn has_backlog(&self) -> bool {
        self.in_process.iter().any(InProcess::backlog)
    }

    /// At the end, a backlog of calls still goes out in batches of the usual size.
    pub fn has_last_events(&mut self, out: &mut Collector) -> bool {
        self.in_process.iter_mut().for_each(|in_process| in_process.shut(out));
        self.has_backlog()
    }

    pub fn have_targets_ended(&self) -> bool {
        !self.watches.is_empty() && self.watches.iter().all(ProcessWatch::has_ended)
    }

    /// Every capture lets go of its processes, even if one fails.
    pub fn finish(&mut self, out: &mut Collector) -> Result<()> {
        self.monitor.iter_mut().for_each(|monitor| monitor.finish(out));
        let first_event = out.pending();
        let results: Vec<_> = self.each().map(|capture| capture.finish(out)).collect();
        self.monitor.iter_mut().for_each(|monitor| monitor.notice(first_event, out));
        results.into_iter().collect()
    }

    /// Call it at the start, and after a provider has been turned on or off.
    pub fn update_monitor(&mut self, out: &mut Collector) {
        let mut enabled =
            self.providers.iter().filter(|(_, on)| **on).map(|(name, _)| name.as_str());
        let wanted = Wanted {
            audit: enabled.clone().any(|name| name == SAMPLING_PROVIDER),
            counters: enabled.any(|name| !LIFETIME_PROVIDERS.contains(&name)),
        };
        self.monitor.iter_mut().for_each(|monitor| monitor.set_wanted(wanted, out));
    }

    fn set_enabled(&mut self, provider: &str, enabled: bool) -> Result<()> {
        for capture in self.each() {
            capture.set_enabled(provider, enabled)?;
        }
        self.providers.insert(provider.into(), enabled);
        Ok(())
    }

    pub fn set_all(&mut self, enabled: bool) -> Result<()> {
        let mut names: Vec<_> = self.providers.keys().cloned().collect();
        names.retain(|name| enabled || !LIFETIME_PROVIDERS.contains(&name.as_str()));
        names.iter().try_for_each(|name| self.set_enabled(name, enabled))
    }

    /// A provider that the profiles lack is added, if it can be.
    pub fn switch(&mut self, name: &str, enabled: bool, options: &RecordOptions) -> Result<()> {
        if name == "all" {
            return self.set_all(enabled);
        }
        let name = provider_name(name, &options.profiles.plan);
        let known = self.providers.keys().find(|known| known.eq_ignore_ascii_case(&name));
        if let Some(known) = known.cloned() {
            return self.set_enabled(&known, enabled);
        }
        if enabled && platform::add_provider(self, &name, options)? {
            return Ok(());
        }
        let names: Vec<_> = self.providers.keys().map(String::as_str).collect();
        let hint = stackloom_wprp::suggestion(&name, names.iter().copied());
        bail!("the session has no provider {name}{hint}\nIt has {}.", names.join(", "))
    }
}
