//! Reads what the kernel counts for the recorded processes, under either capture: the CPU time
//! that it charged them, their memory, and their cgroups' limits, throttling and OOM kills.

mod cgroups;
mod process;
mod readings;

use std::collections::BTreeMap;

use nix::time::ClockId;
use stackloom_linux::now;
use stackloom_model::*;
use stackloom_wprp::Economy;

use self::cgroups::Membership;
pub use self::cgroups::{Cgroups, cgroup_listings};
use self::process::Process;
use self::readings::{MachineTime, Stat};
use crate::Target;
use crate::recording::{Monitor, Wanted};

/// An idle recording polls every 50 ms, so this makes ten readings a second.
const SHORTEST_PERIOD: Nanos = 75_000_000;
const USUAL_PACE: Pace = Pace { cpu_share_divisor: 100, longest_period: 2_000_000_000 };
const LIGHT_PACE: Pace = Pace { cpu_share_divisor: 1000, longest_period: 10_000_000_000 };
const LIMITS_PERIOD: Nanos = 1_000_000_000;
/// The capture can tell of a process's end this long after the process is gone, and a large victim
/// of the OOM killer can take this long to end.
const LONGEST_ENDING: Nanos = 5_000_000_000;
const SIGKILL: u8 = libc::SIGKILL as u8;

/// With many busy processes the readings become rarer, to stay within a part of a CPU.
struct Pace {
    cpu_share_divisor: u64,
    longest_period: Nanos,
}

pub struct ProcMonitor {
    pace: Pace,
    processes: BTreeMap<u32, Process>,
    cgroups: Cgroups,
    wanted: Wanted,
    /// When sampling was last turned on, on `CLOCK_BOOTTIME`.
    sampling_since: Nanos,
    brief: BriefChildren,
    machine_time: MachineTime,
    /// Since `machine_time`.
    charged: Nanos,
    /// As for a cgroup: the kills that are accounted for, and the count at the last reading.
    known_oom_kills: u64,
    earlier_oom_kills: u64,
    next_reading: Nanos,
    next_limits: Nanos,
    next_expiry: Nanos,
    event_type: PerGeneration<TypeId>,
}

/// Finds the CPU time that no reading saw, of processes that were brief or ended between two. A
/// parent is told all the time of a child that it reaps, so it is that, less what was seen.
#[derive(Default)]
struct BriefChildren {
    /// Of the processes that are gone, and that no parent has been seen to reap.
    seen: Nanos,
    /// By parent. They wait for one more reading, by which each of the children is known to be gone.
    reaped: Vec<(u32, Nanos)>,
}

impl BriefChildren {
    fn unseen(&mut self, reaped: Nanos) -> Nanos {
        let seen = self.seen.min(reaped);
        self.seen -= seen;
        reaped - seen
    }
}

impl ProcMonitor {
    pub fn new(targets: &[Target], economy: Economy) -> Self {
        let cgroups = Cgroups::mounted();
        let time = now();
        let mut processes = BTreeMap::new();
        // Found apart from the capture, so that one that it overlooks makes a gap.
        for pid in families(targets) {
            let mut process = Process::new(pid, time, Membership::default());
            process.is_recorded = targets != [Target::System];
            processes.insert(pid, process);
        }
        let oom_kills = readings::machine_oom_kills().unwrap_or(0);
        Self {
            pace: if economy == Economy::Light { LIGHT_PACE } else { USUAL_PACE },
            processes,
            cgroups,
            wanted: Wanted::default(),
            sampling_since: Nanos::MAX,
            brief: BriefChildren::default(),
            machine_time: MachineTime::default(),
            charged: 0,
            known_oom_kills: oom_kills,
            earlier_oom_kills: oom_kills,
            next_reading: 0,
            next_limits: time + LIMITS_PERIOD,
            next_expiry: time + LONGEST_ENDING,
            event_type: PerGeneration::default(),
        }
    }

    fn store(
        &mut self,
        time: Nanos,
        thread: ThreadId,
        counter: Counter,
        value: u64,
        out: &mut Collector,
    ) {
        let event_type = self.event_type.get(&out.names);
        if event_type.is_none() {
            *event_type = out.names.event_type(EventType::new("System", "ProcessCounter"));
        }
        let kind = Kind::Counter { counter, value };
        out.push(Event { time, thread, event_type: *event_type, kind, ..Event::default() });
    }

    fn read_cpu(&mut self, time: Nanos, out: &mut Collector) {
        let reaped_earlier = std::mem::take(&mut self.brief.reaped);
        let mut charges = BTreeMap::<u32, Nanos>::new();
        for (&pid, process) in &mut self.processes {
            if process.gone_at.is_some() {
                continue;
            }
            let Some(usage) = process.read_usage(time, self.sampling_since) else {
                process.gone_at = Some(time);
                self.brief.seen += process.total_cpu();
                continue;
            };
            if process.is_recorded && usage.own > 0 {
                charges.insert(pid, usage.own);
            }
            if usage.reaped > 0 {
                self.brief.reaped.push((pid, usage.reaped));
            }
        }
        for (pid, reaped) in reaped_earlier {
            let unseen = self.brief.unseen(reaped);
            if unseen > 0 && self.processes.get(&pid).is_some_and(|parent| parent.is_recorded) {
                *charges.entry(pid).or_default() += unseen;
            }
        }
        self.processes
            .retain(|_, process| process.gone_at.is_none_or(|gone| time - gone < LONGEST_ENDING));
        if !self.wanted.audit {
            return;
        }
        for (pid, charge) in charges {
            let is_there = self.processes.get(&pid).is_some_and(|process| !process.has_ended);
            let thread = main_thread(pid, out).filter(|_| is_there).unwrap_or_default();
            self.store(time, thread, Counter::ChargedCpuTime, charge, out);
            self.charged += charge;
        }
    }

    fn read_counters(&mut self, time: Nanos, out: &mut Collector) {
        self.cgroups.read_throttling();
        let mut changes = Vec::new();
        for (&pid, process) in &mut self.processes {
            if process.is_recorded
                && !process.has_ended
                && process.gone_at.is_none()
                && let Some(thread) = main_thread(pid, out)
            {
                let store = |counter, value| changes.push((thread, counter, value));
                process.read_counters(time, &mut self.cgroups, store);
            }
        }
        for (thread, counter, value) in changes {
            self.store(time, thread, counter, value, out);
        }
    }

    fn read_stolen_time(&mut self, time: Nanos, out: &mut Collector) {
        let Some(machine_time) = MachineTime::now() else { return };
        let earlier = std::mem::replace(&mut self.machine_time, machine_time);
        let stolen = std::mem::take(&mut self.charged) as f64 * machine_time.stolen_share(earlier);
        if stolen >= 1.0 {
            self.store(time, ThreadId::NONE, Counter::StolenTime, stolen as Nanos, out);
        }
    }

    /// Brings the account of CPU time up to now.
    fn settle(&mut self, out: &mut Collector) {
        self.read_cpu(now(), out);
        if !self.brief.reaped.is_empty() {
            self.read_cpu(now(), out);
        }
        self.read_stolen_time(now(), out);
    }

    fn meet(&mut self, pid: u32, parent: u32) {
        match self.processes.get_mut(&pid) {
            Some(known) if known.gone_at.is_none() => known.is_recorded = true,
            _ if pid == 0 => {}
            _ => {
                let cgroups = self.processes.get(&parent).map(|parent| parent.cgroups.clone());
                self.processes.insert(pid, Process::new(pid, now(), cgroups.unwrap_or_default()));
            }
        }
    }

    /// Says in the pending event at `index`, which starts a process, where that runs.
    fn label(&mut self, pid: u32, index: usize, out: &mut Collector) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        process.read_cgroups(now(), &mut self.cgroups);
        if let Some(labels) = process.cgroups.path().map(ProcessLabels::of_cgroup) {
            out.extend_payload(index, |fields| labels.write(fields));
        }
    }

    /// The kernel counts its kills but does not name the victims. So a kill is put down to the
    /// next process of that cgroup to end by SIGKILL. If the capture does not know how a process
    /// ended, it must have been the largest, which is the one that the kernel chooses.
    fn was_oom_killed(&mut self, pid: u32, is_signal_known: bool) -> bool {
        let Some(process) = self.processes.get(&pid) else { return false };
        let is_killed = match process.cgroups.oom_kills() {
            Some((group, kills)) => {
                let is_larger = |other: &Process| {
                    !other.has_ended
                        && other.cgroups.contains(group)
                        && other.resident_bytes() > process.resident_bytes()
                };
                let is_killed = kills > group.known_oom_kills.get()
                    && (is_signal_known || !self.processes.values().any(is_larger));
                group.known_oom_kills.update(|known| known + u64::from(is_killed));
                is_killed
            }
            // It is in no cgroup that counts, or its container has been removed already.
            None => is_signal_known && readings::machine_oom_kills() > Some(self.known_oom_kills),
        };
        self.known_oom_kills += u64::from(is_killed);
        is_killed
    }

    fn end(&mut self, end: &Event, pid: u32, out: &mut Collector) {
        let Kind::ProcessEnd { status, signal } = end.kind else { return };
        let is_signal_known = signal == SIGKILL;
        if (is_signal_known || status == -1) && self.was_oom_killed(pid, is_signal_known) {
            self.store(end.time.saturating_sub(1), end.thread, Counter::OomKilled, 1, out);
        }
        if let Some(process) = self.processes.get_mut(&pid) {
            process.has_ended = true;
        }
    }
}

impl Monitor for ProcMonitor {
    fn set_wanted(&mut self, wanted: Wanted, out: &mut Collector) {
        if wanted.audit != self.wanted.audit {
            self.sampling_since = Nanos::MAX;
            self.settle(out);
            if wanted.audit {
                self.sampling_since =
                    readings::clock(ClockId::CLOCK_BOOTTIME).unwrap_or(Nanos::MAX);
                // Says that no later charge reaches back before now.
                self.store(now(), ThreadId::NONE, Counter::ChargedCpuTime, 0, out);
            }
        }
        self.wanted = wanted;
    }

    fn notice(&mut self, first_event: usize, out: &mut Collector) {
        for index in first_event..out.pending() {
            let (events, names) = out.pending_with_names();
            let event = &events[index];
            let pid = || names[event.thread].pid;
            match event.kind {
                Kind::ProcessStart { parent, .. } => {
                    let pid = pid();
                    self.meet(pid, parent);
                    self.label(pid, index, out);
                }
                Kind::Sample { .. }
                    if !self.processes.get(&pid()).is_some_and(|known| known.is_recorded) =>
                {
                    self.meet(pid(), 0);
                }
                Kind::ProcessEnd { .. } => self.end(&event.clone(), pid(), out),
                _ => {}
            }
        }
    }

    fn poll(&mut self, time: Nanos, out: &mut Collector) {
        if time < self.next_reading {
            return;
        }
        let own_cpu = || readings::clock(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap_or(0);
        let cpu_before = own_cpu();
        self.read_cpu(time, out);
        if self.wanted.counters {
            self.read_counters(time, out);
        }
        if time >= self.next_limits {
            self.next_limits = time + LIMITS_PERIOD;
            self.cgroups.read_limits();
            self.read_stolen_time(time, out);
        }
        if time >= self.next_expiry {
            self.next_expiry = time + LONGEST_ENDING;
            self.cgroups.expire_oom_kills();
            self.known_oom_kills = self.known_oom_kills.max(self.earlier_oom_kills);
            self.earlier_oom_kills = readings::machine_oom_kills().unwrap_or(0);
        }
        let cost = own_cpu().saturating_sub(cpu_before);
        let Pace { cpu_share_divisor, longest_period } = self.pace;
        self.next_reading =
            time + (cost * cpu_share_divisor).clamp(SHORTEST_PERIOD, longest_period);
    }

    fn finish(&mut self, out: &mut Collector) {
        self.settle(out);
        if self.wanted.counters {
            self.read_counters(now(), out);
        }
    }
}

/// As the capture names it, if it does.
fn main_thread(pid: u32, out: &Collector) -> Option<ThreadId> {
    out.threads.get(&pid).copied().filter(|&thread| out.names[thread].pid == pid)
}

/// Its parent first.
pub fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    let parent = |&pid: &u32| Stat::of(pid).map(|stat| stat.parent);
    std::iter::successors(parent(&pid), parent)
}

/// The targets and their descendants, but not the recorder and its helpers.
fn families(targets: &[Target]) -> Vec<u32> {
    if let [Target::Launched(pid)] = *targets {
        return vec![pid];
    }
    let mut children = BTreeMap::<u32, Vec<u32>>::new();
    for pid in readings::pids().filter(|&pid| pid != std::process::id()) {
        if let Some(stat) = Stat::of(pid) {
            children.entry(stat.parent).or_default().push(pid);
        }
    }
    let mut unvisited: Vec<u32> = targets.iter().map(|target| target.pid().unwrap_or(0)).collect();
    let mut found = Vec::new();
    while let Some(pid) = unvisited.pop() {
        unvisited.extend(children.remove(&pid).unwrap_or_default());
        found.extend((pid != 0).then_some(pid));
    }
    found
}
