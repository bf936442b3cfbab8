//! The sampling thread's loop: ticks, and the threads and processes that come and go.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};

use rustc_hash::FxHashMap;
use stackloom_model::Nanos;
use stackloom_resolve::linux::Files;

use super::facts::{Fact, MAX_BACKLOG_BYTES, Outbox, Shared};
use super::family::Family;
use super::look::{Looker, Outcome};
use super::process::Process;
use super::thread::Thread;
use super::tracer::Tracer;
use crate::budget::{Budget, cpu_time};
use crate::procfs::{self, Stat, Status};
use crate::{Options, Target, now};

/// The least number of idle threads that are looked at in one tick, and the longest that a round
/// of them all may take.
const IDLE_LOOKS: usize = 3;
const IDLE_ROUND: Nanos = 100_000_000;
/// A thread that does not stop holds back the events of all others for no longer than this.
const MAX_DELAY: Nanos = 200_000_000;

pub struct Sampler {
    shared: Arc<Shared>,
    target: Target,
    family: Family,
    processes: FxHashMap<u32, Process>,
    threads: FxHashMap<u32, Thread>,
    looker: Looker,
    origin: Nanos,
    /// The sampler's own use of a core.
    budget: Budget<4, 20_000_000>,
    cpu_time: Nanos,
    ticks: usize,
    idle_threads: usize,
    /// Every thread has been counted up to here.
    horizon: Nanos,
    code_epoch: u32,
    ready: Vec<u32>,
    ended: Vec<u32>,
}

impl Sampler {
    /// Call it on the thread that will sample.
    pub fn new(
        target: Target,
        options: &Options,
        files: Files,
        shared: Arc<Shared>,
    ) -> Result<Self> {
        let launched = if let Target::Launched(pid) = target { Some(pid) } else { None };
        let (origin, period) = (now(), 1_000_000_000 / Nanos::from(options.rate.max(1)));
        let tracer = Tracer::new(launched).context("cannot make the sampling timer")?;
        let out = Outbox { facts: Vec::new(), time: origin, period };
        let looker = Looker::new(tracer, out, files, shared.clone(), options);
        let mut sampler = Self {
            shared,
            target,
            family: Family::new(target),
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            looker,
            origin,
            budget: Budget::default(),
            cpu_time: 0,
            ticks: 0,
            idle_threads: 0,
            horizon: origin,
            code_epoch: 0,
            ready: Vec::new(),
            ended: Vec::new(),
        };
        sampler.discover(origin, origin);
        Ok(sampler)
    }

    pub fn run(mut self) {
        let period = self.looker.out.period;
        let (mut random, mut phase) = (fastrand::Rng::new(), period / 2);
        while !self.shared.is_ending.load(Relaxed) {
            let (start, last_time) = (now(), self.looker.out.time);
            let period_end = self.enter_period(start);
            // The moment within the period wanders, so as not to fall into step with the program,
            // but slowly, so that whatever lasts a period is seen.
            phase = (phase + random.u64(..=period / 5)).abs_diff(period / 10).min(period * 3 / 4);
            let open_at = self.budget.open_at().max(self.looker.rest_until);
            let late = open_at.saturating_sub(period_end).next_multiple_of(period);
            let next = period_end + late + phase;
            self.looker.tracer.alarm.set(next);

            self.ticks = self.ticks.wrapping_add(1);
            self.looker.tracer.bury();
            self.family.reap_orphans(start);
            self.discover(start, last_time);
            self.follow_code_epoch();
            if self.shared.backlog_bytes.load(Relaxed) < MAX_BACKLOG_BYTES {
                self.look_at_threads();
            }
            self.take_stops();
            while !self.looker.tracer.alarm.has_rung() && !self.shared.is_ending.load(Relaxed) {
                self.take_stops();
            }
            self.publish();

            // The clock costs a system call.
            if self.ticks.is_multiple_of(8) {
                let used = cpu_time();
                self.budget.spend(used - std::mem::replace(&mut self.cpu_time, used), start);
            }
        }
        self.finish();
    }

    /// Dates what follows to the end of the period that `time` lies in.
    fn enter_period(&mut self, time: Nanos) -> Nanos {
        let out = &mut self.looker.out;
        out.time = time + out.period - (time - self.origin) % out.period;
        out.time
    }

    fn discover(&mut self, now: Nanos, since: Nanos) {
        for (tid, status) in self.family.candidates(now, |tid| self.threads.contains_key(&tid)) {
            if let Err(error) = self.add(tid, &status, since, now != self.origin)
                && error.raw_os_error() == Some(libc::EMFILE)
            {
                let remedy =
                    "Some threads are left out for lack of file descriptors; raise `ulimit -Hn`.";
                self.looker.tell(remedy.into());
            }
        }
    }

    fn add(
        &mut self,
        tid: u32,
        status: &Status,
        since: Nanos,
        is_new: bool,
    ) -> std::io::Result<()> {
        let (pid, out) = (status.pid, &mut self.looker.out);
        let is_known = self.processes.contains_key(&pid);
        if self.threads.contains_key(&tid)
            || !is_known && !self.family.admits(status, self.processes.contains_key(&status.parent))
        {
            return Ok(());
        }
        let mut thread = Thread::open(pid, tid, status.own_tid, since, is_new)?;
        // What has begun is dated to the start of the time that its first sample stands for.
        let time = std::mem::replace(&mut out.time, since);
        let process = match self.processes.remove(&pid) {
            Some(process) => Ok(process),
            None => Process::open(
                pid,
                status.parent,
                !is_new && self.target == Target::Launched(pid),
                out,
            ),
        };
        let added = process.map(|mut process| {
            process.threads += 1;
            if !process.is_held_back {
                thread.name = procfs::name(pid, tid).unwrap_or_default();
                out.push(pid, tid, Fact::ThreadStart { name: thread.name.clone() });
            }
            self.processes.insert(pid, process);
            self.threads.insert(tid, thread);
        });
        out.time = time;
        added
    }

    fn follow_code_epoch(&mut self) {
        let epoch = self.shared.code_epoch.load(Relaxed);
        if epoch != std::mem::replace(&mut self.code_epoch, epoch) {
            let inspectors = self.processes.values_mut().filter_map(|it| it.inspector.as_mut());
            inspectors.for_each(|inspector| inspector.forget_code());
        }
    }

    fn look_at_threads(&mut self) {
        let idle = std::mem::take(&mut self.idle_threads);
        let ticks_in_round = (IDLE_ROUND / self.looker.out.period).max(1) as usize;
        let stride = idle.div_ceil(IDLE_LOOKS).clamp(1, ticks_in_round);

        self.horizon = self.looker.out.time;
        for (index, thread) in self.threads.values_mut().enumerate() {
            self.horizon = self.horizon.min(thread.counted_to);
            self.idle_threads += usize::from(thread.is_idle());
            if (!thread.is_idle() || index.wrapping_add(self.ticks).is_multiple_of(stride))
                && let Some(process) = self.processes.get_mut(&thread.pid)
            {
                match self.looker.look(thread, process) {
                    Outcome::Counted => {}
                    Outcome::Ready => self.ready.push(thread.tid),
                    Outcome::Ended => self.ended.push(thread.tid),
                }
            }
        }
        while let Some(tid) = self.ended.pop() {
            self.remove(tid);
        }
        // Last of all, so that no thread stands still while others are looked at.
        while let Some(tid) = self.ready.pop() {
            if let Some(thread) = self.threads.get_mut(&tid)
                && let Some(process) = self.processes.get_mut(&thread.pid)
            {
                self.looker.interrupt(thread, process);
            }
        }
    }

    fn take_stops(&mut self) {
        while let Some(stop) = self.looker.tracer.next_stop() {
            let thread = self.threads.get_mut(&stop.tid);
            match thread.and_then(|thread| Some((self.processes.get_mut(&thread.pid)?, thread))) {
                Some((process, thread)) => self.looker.sample(stop, thread, process),
                None => self.looker.tracer.release(stop),
            }
        }
    }

    fn remove(&mut self, tid: u32) {
        let Some(mut thread) = self.threads.remove(&tid) else { return };
        let (pid, out) = (thread.pid, &mut self.looker.out);
        thread.end_wait(out);
        out.push(pid, tid, Fact::ThreadEnd);
        let Some(process) = self.processes.get_mut(&pid) else { return };
        process.threads -= 1;
        if process.threads == 0 {
            self.processes.remove(&pid);
            let zombie = Stat::read(pid, pid).filter(|stat| stat.state == b'Z');
            let status = zombie.map(|stat| stat.exit_status);
            out.push(pid, pid, Fact::ProcessEnd { status });
        }
    }

    fn publish(&mut self) {
        let out = &mut self.looker.out;
        let bytes = out.facts.iter().map(|dated| dated.fact.bytes()).sum();
        self.shared.backlog_bytes.fetch_add(bytes, Relaxed);
        let horizon = self.horizon.max(out.time.saturating_sub(MAX_DELAY));
        let mut queue = self.shared.queue();
        queue.facts.append(&mut out.facts);
        queue.horizon = horizon.min(now());
    }

    fn finish(mut self) {
        self.enter_period(now());
        let out = &mut self.looker.out;
        for thread in self.threads.values_mut() {
            if thread.still_waits(out) {
                thread.count_wait(out.time, out);
            }
            thread.end_wait(out);
            if Stat::read(thread.pid, thread.tid).is_none_or(|stat| stat.state == b'Z') {
                self.ended.push(thread.tid);
            }
        }
        while let Some(tid) = self.ended.pop() {
            self.remove(tid);
        }
        self.looker.tell_rate();
        self.publish();
    }
}
