//! The recorded threads and processes, which come and go, and the order of the looks at them.

use std::num::NonZero;

use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use stackloom_cpython::Inspector;
use stackloom_model::{Loss, Nanos};
use stackloom_resolve::linux::Files;
use stackloom_sampler::clock::{MICROSECOND, MILLISECOND, cpu_time, now};
use stackloom_sampler::{Allowance, Budget, Controls, Fact, Options, Outbox, Threads};

use super::discovery::{Discovery, Scope};
use super::look::{Look, Outcome, Readiness, Tools};
use super::notes::Notes;
use super::process::Process;
use super::recent_stops::RecentStops;
use super::scheduling;
use super::thread::{State, Thread};
use super::tracer::{PARTING_PATIENCE, Tracer};
use crate::procfs::{self, ProcFile, Status};
use crate::remote::Remote;

/// The least number of idle threads that are looked at in one tick, and the longest that a round
/// of them all may take.
const IDLE_LOOKS: usize = 3;
const IDLE_ROUND: Nanos = 100 * MILLISECOND;
/// How long one tick may spend on reading idle threads for the first time, as a part of its period.
const READING_SHARE: u64 = 2;
/// The sampler's own use of a core.
const OWN_CPU: Allowance =
    Allowance { one_part_in: 4, burst: 20 * MILLISECOND, longest_pause: 50 * MILLISECOND };
/// The clock of CPU time costs a system call, so it is read no more often than this.
const CHARGE_INTERVAL: Nanos = 4 * MILLISECOND;
/// A sampler that wakes later than this has had to wait for some thread to give up its CPU.
const PUNCTUAL: Nanos = 60 * MICROSECOND;

/// The process that the sampling runs in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Host {
    Recorder,
    Sampler,
}

pub struct LinuxThreads {
    discovery: Discovery,
    processes: FxHashMap<u32, Process>,
    threads: FxHashMap<u32, Thread>,
    tools: Tools,
    own_sched: Option<ProcFile>,
    cpus: u64,
    budget: Budget,
    cpu_time: Nanos,
    charge_at: Nanos,
    ticks: usize,
    idle_threads: usize,
    is_contended: bool,
    is_short_of_cpus: bool,
    /// Every thread has been counted up to here.
    horizon: Nanos,
    ready: Vec<(u32, Readiness)>,
    ended: Vec<u32>,
}

impl LinuxThreads {
    /// Call it on the thread that will sample.
    pub fn open(
        scope: Scope,
        options: Options,
        files: Files,
        host: Host,
    ) -> Result<(Self, Outbox)> {
        scheduling::be_punctual();
        let own_child = scope.launched().filter(|_| scope.recorder == std::process::id());
        let tools = Tools {
            tracer: Tracer::new(own_child).context("cannot make the sampling timer")?,
            options,
            controls: Controls::at_start(&options),
            notes: Notes::default(),
            files,
            memory: Remote::default(),
            targets: Default::default(),
            recent_stops: RecentStops::default(),
            is_in_recorder: host == Host::Recorder,
            woke_at: None,
            ticks_without_sample: 0,
            reading_time: 0,
        };
        let mut out = Outbox::new(now(), options.period());
        let mut threads = Self {
            discovery: Discovery::new(scope),
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            tools,
            own_sched: ProcFile::open("/proc/thread-self/sched").ok(),
            cpus: std::thread::available_parallelism().map_or(1, NonZero::get) as u64,
            budget: Budget::new(OWN_CPU),
            cpu_time: 0,
            charge_at: 0,
            ticks: 0,
            idle_threads: 0,
            is_contended: false,
            is_short_of_cpus: false,
            horizon: out.time,
            ready: Vec::new(),
            ended: Vec::new(),
        };
        threads.add_candidates(out.time, false, &mut out);
        threads.cpu_time = cpu_time();
        Ok((threads, out))
    }

    /// Stays until no thread depends on the tracer any more.
    pub fn complete_repairs(&mut self, deadline: Nanos) -> bool {
        self.tools.tracer.release_until(deadline);
        !self.tools.tracer.holds_any()
    }

    fn add_candidates(&mut self, since: Nanos, are_new: bool, out: &mut Outbox) {
        // What has begun is dated to the start of the time that its first sample stands for.
        let time = std::mem::replace(&mut out.time, since);
        for (tid, status) in self.discovery.candidates(now(), |tid| self.threads.contains_key(&tid))
        {
            let is_new = are_new && !self.discovery.newcomers.contains(&status.pid);
            if let Err(error) = self.add(tid, &status, is_new, out)
                && matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
            {
                out.push(status.pid, tid, Fact::Lost(Loss::TooManyThreads));
                let note =
                    "Some threads are left out for lack of file descriptors; raise `ulimit -Hn`.";
                self.tools.notes.tell(note.into(), out);
            }
        }
        out.time = time;
    }

    fn add(
        &mut self,
        tid: u32,
        status: &Status,
        is_new: bool,
        out: &mut Outbox,
    ) -> std::io::Result<()> {
        let pid = status.pid;
        let scope = &self.discovery.scope;
        let is_wanted = self.processes.contains_key(&pid)
            || scope.admits(status, self.processes.contains_key(&status.parent));
        if !is_wanted || self.threads.contains_key(&tid) {
            return Ok(());
        }
        let mut thread = Thread::open(tid, status, out.time, is_new)?;
        let mut process = match self.processes.remove(&pid) {
            Some(process) => process,
            None => Process::open(
                pid,
                tid,
                status.parent,
                !is_new && scope.launched() == Some(pid),
                out,
            )?,
        };
        process.threads += 1;
        if !process.is_held_back {
            thread.name = procfs::name(pid, tid).filter(|_| pid != tid);
            out.push(pid, tid, Fact::ThreadStart(thread.name.clone()));
        }
        self.processes.insert(pid, process);
        self.threads.insert(tid, thread);
        Ok(())
    }

    fn look_at<'a>(&'a mut self, tid: u32, out: &'a mut Outbox) -> Option<Look<'a>> {
        let thread = self.threads.get_mut(&tid)?;
        let process = self.processes.get_mut(&thread.pid)?;
        Some(Look { thread, process, tools: &mut self.tools, out })
    }

    fn remove_ended(&mut self, out: &mut Outbox) {
        while let Some(tid) = self.ended.pop() {
            let Some(mut thread) = self.threads.remove(&tid) else { continue };
            thread.account.end_wait(out);
            thread.read_schedule();
            thread.account.settle(out);
            out.push(thread.pid, tid, Fact::ThreadEnd);
            let Some(process) = self.processes.get_mut(&thread.pid) else { continue };
            process.threads -= 1;
            if process.threads == 0
                && let Some(process) = self.processes.remove(&thread.pid)
            {
                process.end(thread.has_full_proc(), out);
            }
        }
    }

    fn take_stops(&mut self, out: &mut Outbox) {
        while let Some(stop) = self.tools.tracer.next_stop() {
            match self.look_at(stop.tid, out) {
                Some(mut look) => look.see_stop(stop),
                None => drop(self.tools.tracer.release(stop)),
            }
        }
    }
}

impl Threads for LinuxThreads {
    fn discover(&mut self, since: Nanos, out: &mut Outbox) {
        self.tools.tracer.reap_ended();
        if !self.tools.options.is_dump {
            self.add_candidates(since, true, out);
        }
    }

    fn look(&mut self, controls: Controls, out: &mut Outbox) {
        let ticks_in_round = (IDLE_ROUND / out.period).max(1) as usize;
        let stride = self.idle_threads.div_ceil(IDLE_LOOKS).clamp(1, ticks_in_round);
        let tools = &mut self.tools;
        tools.controls = controls;
        tools.ticks_without_sample = tools.ticks_without_sample.saturating_add(1);
        tools.reading_time =
            if tools.options.is_dump { Nanos::MAX } else { out.period / READING_SHARE };

        self.ticks = self.ticks.wrapping_add(1);
        self.horizon = out.time;
        self.idle_threads = 0;
        self.is_contended = false;
        self.is_short_of_cpus = false;
        for (index, thread) in self.threads.values_mut().enumerate() {
            let is_idle = thread.account.is_idle();
            self.horizon = self.horizon.min(thread.account.counted_to);
            self.idle_threads += usize::from(is_idle);
            self.is_contended |= !is_idle && thread.account.is_contended();
            self.is_short_of_cpus |= !is_idle && thread.account.is_short_of_cpus();
            if (!is_idle || index.wrapping_add(self.ticks).is_multiple_of(stride))
                && let Some(process) = self.processes.get_mut(&thread.pid)
            {
                let tid = thread.tid;
                match (Look { thread, process, tools, out }).begin() {
                    Outcome::Counted => {}
                    Outcome::Ready(readiness) => self.ready.push((tid, readiness)),
                    Outcome::Ended => self.ended.push(tid),
                }
            }
        }
        self.remove_ended(out);
        // Last of all, so that no thread stands still while others are looked at.
        while let Some((tid, readiness)) = self.ready.pop() {
            if let Some(mut look) = self.look_at(tid, out) {
                look.sample(readiness);
            }
        }
    }

    fn wait_until(&mut self, deadline: Nanos, out: &mut Outbox) {
        self.tools.tracer.alarm.set(deadline);
        loop {
            self.take_stops(out);
            if self.tools.tracer.alarm.has_rung() {
                break;
            }
        }
        let is_useful = self.is_contended && now() < deadline + PUNCTUAL;
        let own = self.own_sched.as_ref().filter(|_| is_useful).and_then(ProcFile::switches);
        self.tools.woke_at = own.map(|switches| switches.counted_at);
    }

    fn horizon(&self) -> Nanos {
        self.horizon
    }

    fn rest_until(&mut self) -> Nanos {
        if now() >= self.charge_at && !self.tools.options.is_dump {
            self.charge_at = now() + CHARGE_INTERVAL;
            let total = cpu_time();
            let used = total - std::mem::replace(&mut self.cpu_time, total);
            let of_all_cpus =
                used * self.tools.options.contended_share / (self.cpus * OWN_CPU.one_part_in);
            let cost = if self.is_short_of_cpus { used.max(of_all_cpus) } else { used };
            self.budget.spend(cost, now());
        }
        self.budget.open_at()
    }

    fn inspectors(&mut self) -> impl Iterator<Item = &mut Inspector> {
        self.processes.values_mut().filter_map(|process| process.inspector.as_mut())
    }

    fn finish(&mut self, out: &mut Outbox) {
        self.tools.tracer.release_until(now() + PARTING_PATIENCE);
        self.tools.reading_time = Nanos::MAX;
        for thread in self.threads.values_mut() {
            let Some(process) = self.processes.get_mut(&thread.pid) else { continue };
            let mut look = Look { thread, process, tools: &mut self.tools, out };
            look.goes_on_waiting();
            match look.thread.state() {
                State::Ended => self.ended.push(look.thread.tid),
                State::Blocked(None) => look.see_blocked(None),
                State::Ready if look.tools.options.is_dump && !look.thread.has_been_seen => {
                    look.sample_unstopped();
                }
                _ => {}
            }
            thread.account.end_wait(out);
        }
        self.remove_ended(out);
        self.tools.notes.rate(out);
    }
}
