//! What a capture is asked to record, in Linux's terms.

/// A capture takes several. A process that belongs to more than one is recorded once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// A process that is held just before its exec, and all that it becomes. Recording begins at
    /// that exec. No capture reaps it.
    Launched(u32),
    /// A running process, with its present and future descendants.
    Running(u32),
    /// Every process of this pid namespace.
    System,
    /// The processes that are in the cgroup at this folder or join it, with their descendants.
    Cgroup(std::path::PathBuf),
}

impl Target {
    pub(crate) fn members(&self) -> Option<crate::cgroup::Members> {
        let Self::Cgroup(folder) = self else { return None };
        Some(crate::cgroup::Members::new(folder))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stacks {
    Without,
    With,
}

/// What a capture may leave out to cost less.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Economy {
    Off,
    /// In a storm of switches, the briefest waits may be summed.
    InStorms,
    /// Only waits of 5 ms or more need events of their own, and the recorder should seldom run.
    Light,
}

/// `None` leaves a kind of event out.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// Samples a second, for each running thread.
    pub rate: u32,
    pub economy: Economy,
    pub samples: Option<Stacks>,
    pub switches: Option<Stacks>,
    pub wakes: Option<Stacks>,
    pub processes: Option<Stacks>,
    pub threads: Option<Stacks>,
    pub modules: Option<Stacks>,
    pub tracepoints: Vec<Tracepoints>,
    pub counters: Vec<Counter>,
    /// Probe the present calls of GL and Vulkan programs. Only the kernel capture can.
    pub presents: bool,
    /// Find served requests and outbound calls in the traffic of sockets. Only the kernel capture can.
    pub requests: bool,
    /// Sample the page faults that touch or copy a page. Only the kernel capture can.
    pub faults: bool,
    /// The most that the kernel's buffers may take, in bytes.
    pub buffer_ceiling: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tracepoints {
    /// `subsystem:name`, where either part may be `*`.
    pub pattern: String,
    /// The keyword or provider that turns these on and off.
    pub provider: String,
    pub stacks: Stacks,
}

/// A perf_event counter that is sampled once in `period` counts.
#[derive(Clone, Debug, PartialEq)]
pub struct Counter {
    /// The name of its events, and of the provider that turns them on and off.
    pub name: String,
    /// `perf_event_attr`'s `type` and `config`.
    pub kind: u32,
    pub config: u64,
    pub period: u64,
    pub stacks: Stacks,
}
