//! What to record, and where to.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use stackloom_model::CaptureKind;
use stackloom_provider::Instrument;
use stackloom_wprp::{CollectorKind, Economy, Selection};

use super::Rule;
use crate::platform;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    /// A [`crate::HeldCommand`], with all its descendants.
    Launched(u32),
    /// A running process, with its descendants.
    Running(u32),
    System,
}

impl Target {
    pub fn pid(self) -> Option<u32> {
        match self {
            Self::Launched(pid) | Self::Running(pid) => Some(pid),
            Self::System => None,
        }
    }
}

/// A cgroup of Linux, with the groups below it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cgroup {
    pub folder: PathBuf,
    /// The id of the container that it stands for. The recording then ends with the container.
    pub container: Option<String>,
}

#[cfg(not(target_os = "linux"))]
impl Cgroup {
    pub fn at(_path: &std::path::Path) -> anyhow::Result<Self> {
        anyhow::bail!("only Linux has cgroups")
    }

    pub fn of_container(_id: &str) -> anyhow::Result<Self> {
        anyhow::bail!("containers can only be recorded on Linux")
    }
}

impl Cgroup {
    /// A service's group goes and comes back when the service restarts, but a container's does not.
    pub(crate) fn has_ended(&self) -> bool {
        self.container.is_some() && !self.folder.exists()
    }
}

/// With none of `output`, `rotate` and `memory`, the recording only serves live readers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordOptions {
    pub target: Target,
    /// More running processes, each with its descendants, beside a [`Target::Running`].
    pub more_pids: Vec<u32>,
    /// Narrows a [`Target::System`] to the processes that are in it or join it, with their descendants.
    pub cgroup: Option<Cgroup>,
    /// Shown as what was recorded. Empty takes a running process's command line.
    pub command: String,
    pub profiles: Selection,
    /// `None` takes the best that this process may use.
    pub capture: Option<CaptureKind>,
    /// Samples a second.
    pub rate: u32,
    pub duration: Option<Duration>,
    /// With `memory`, the ring is saved here at the end.
    pub output: Option<PathBuf>,
    /// In place of `output`.
    pub rotate: Option<Rotate>,
    pub memory: bool,
    /// In bytes, in place of the profiles' buffer sizes.
    pub ring_size: Option<u64>,
    pub snapshots: Option<Snapshots>,
    /// Only processes and modules are recorded until providers are enabled.
    pub providers_off: bool,
    pub instrument: bool,
    /// Which calls a launched command traces, with `instrument`.
    pub calls: Instrument,
    pub frames: bool,
    /// Samples allocations and, with the kernel capture, page faults. So does a profile's heap
    /// collector.
    pub heap: bool,
    /// What to call source files that have no telling path, such as a notebook's cells, by that path.
    pub file_names: HashMap<String, String>,
    /// Set by [`crate::launch_environment`].
    pub token: Option<String>,
}

impl RecordOptions {
    pub const DEFAULT_RATE: u32 = 1000;
    /// That of `Default.Light`. It is odd, so that samples keep no step with a program's timers.
    pub const LIGHT_RATE: u32 = 99;

    pub fn new(target: Target, profiles: Selection) -> Self {
        let is_light = profiles.economy == Economy::Light;
        Self {
            target,
            more_pids: Vec::new(),
            cgroup: None,
            command: String::new(),
            profiles,
            capture: None,
            rate: if is_light { Self::LIGHT_RATE } else { Self::DEFAULT_RATE },
            duration: None,
            output: None,
            rotate: None,
            memory: false,
            ring_size: None,
            snapshots: None,
            providers_off: false,
            instrument: false,
            calls: Instrument::default(),
            frames: false,
            heap: false,
            file_names: HashMap::new(),
            token: None,
        }
    }

    pub(crate) fn wants_heap(&self) -> bool {
        let mut collectors = self.profiles.plan.collectors.iter();
        let is_planned = collectors.any(|collector| collector.kind == CollectorKind::Heap);
        cfg!(target_os = "linux") && (self.heap || is_planned)
    }

    /// Those of the targets. The whole system has none.
    pub(crate) fn pids(&self) -> impl Iterator<Item = u32> {
        self.target.pid().into_iter().chain(self.more_pids.iter().copied())
    }

    /// Without those that descend from another, so that no process is recorded twice.
    pub(crate) fn targets(&self) -> Vec<Target> {
        let Target::Running(_) = self.target else { return vec![self.target] };
        let pids: BTreeSet<u32> = self.pids().collect();
        let is_root = |&&pid: &&u32| {
            pids.len() == 1 || !platform::ancestors(pid).any(|ancestor| pids.contains(&ancestor))
        };
        pids.iter().filter(is_root).map(|&pid| Target::Running(pid)).collect()
    }

    pub(crate) fn ring_bytes(&self) -> u64 {
        const SMALLEST: u64 = 64 << 10;
        let planned = || self.profiles.plan.buffer_bytes(platform::total_memory());
        self.ring_size.unwrap_or_else(planned).max(SMALLEST)
    }
}

/// When the ring is saved without being asked.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshots {
    pub rules: Vec<Rule>,
    /// The files are named `STEM-0001.loom` and so on.
    pub stem: PathBuf,
    /// The least time between two.
    pub interval: Duration,
    /// The most that all of them may take, in bytes.
    pub limit: u64,
}

/// One whole trace for each period.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rotate {
    /// An absolute path. It is made if need be.
    pub folder: PathBuf,
    /// The files are named `NAME-000001.loom` and so on.
    pub name: String,
    pub period: Duration,
    /// The most that all of them may take, in bytes. The oldest are removed.
    pub keep: Option<u64>,
}
