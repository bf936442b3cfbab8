//! Keeps the pace, and finds the target's processes and threads.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::Duration;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::Nanos;
use stackloom_resolve::windows::Files;
use stackloom_win32::{Census, Process, ProcessEntry, now};
use windows_sys::Win32::System::Threading::{
    GetCurrentThread, SetThreadPriority, THREAD_PRIORITY_TIME_CRITICAL,
};

use crate::facts::{Dated, Fact, Outbox, Shared};
use crate::process::Traced;
use crate::suspension::ThreadHandle;
use crate::thread::Thread;

/// The sampler notices the end of the recording within this time.
const LONGEST_SLEEP: Nanos = 10_000_000;
const FIRST_CENSUS: Duration = Duration::from_secs(5);

pub struct Sampler {
    period: Nanos,
    files: Files,
    shared: Arc<Shared>,
    out: Outbox,
    censuses: Receiver<Census>,
    /// The target, until it has been reported.
    newcomers: Vec<Traced>,
    processes: FxHashMap<u32, Traced>,
    /// Descendants that cannot be read, or have just ended. Theirs may be read.
    unreadable: FxHashMap<u32, Process>,
    threads: FxHashMap<u32, Thread>,
    code_epoch: u32,
}

impl Sampler {
    pub fn new(
        pid: u32,
        rate: u32,
        files: Files,
        shared: Arc<Shared>,
        out: SyncSender<Dated>,
    ) -> Result<Self> {
        let target = Traced::open_target(pid)?;
        let (processes, unreadable, threads, code_epoch) = Default::default();
        let (period, out, newcomers) =
            (1_000_000_000 / Nanos::from(rate), Outbox(out), vec![target]);
        Ok(Self {
            period,
            files,
            shared,
            out,
            censuses: crate::censuses::start()?,
            newcomers,
            processes,
            unreadable,
            threads,
            code_epoch,
        })
    }

    pub fn run(mut self) {
        // SAFETY: the calls take no pointers.
        unsafe { SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_TIME_CRITICAL) };
        let (mut round_due, mut lengths) = (0, [0; 3]);
        // Even the briefest recording has its target.
        let mut census = self.censuses.recv_timeout(FIRST_CENSUS).ok();
        while !self.shared.is_ending.load(Relaxed) {
            if let Some(census) = census.take().or_else(|| self.censuses.try_recv().ok()) {
                self.follow(&census, now());
            }
            let start = now();
            if start >= round_due {
                self.look_at_threads(start);
                lengths = [lengths[1], lengths[2], now() - start];
                // Jitter keeps the samples from locking on to a program's own rhythm. While rounds
                // are slow, threads get as much time undisturbed; one stall leaves no such gap.
                let length = lengths.into_iter().min().unwrap_or(0);
                let period = fastrand::u64(self.period * 3 / 4..=self.period * 5 / 4);
                round_due = start + period.max((2 * length).min(LONGEST_SLEEP));
            }
            let reported = self.threads.values().map(|thread| thread.looked_at).min();
            self.shared.horizon.store(reported.unwrap_or(start).saturating_sub(1), Release);
            let pause = round_due.saturating_sub(now()).min(LONGEST_SLEEP);
            if pause > 0 {
                std::thread::sleep(Duration::from_nanos(pause));
            }
        }
        self.report_ends(now());
    }

    fn look_at_threads(&mut self, time: Nanos) {
        let epoch = self.shared.code_epoch.load(Relaxed);
        if epoch != std::mem::replace(&mut self.code_epoch, epoch) {
            let inspectors = self.processes.values_mut().filter_map(|it| it.inspector.as_mut());
            inspectors.for_each(|inspector| inspector.forget_code());
        }
        let is_sampling = self.shared.is_sampling.load(Relaxed);
        for thread in self.threads.values_mut().filter(|thread| thread.is_due(time)) {
            match self.processes.get_mut(&thread.ids.0).filter(|_| is_sampling) {
                Some(process) => thread.look(process, self.period, &self.files, &self.out),
                None => thread.skip(time),
            }
        }
    }

    fn follow(&mut self, census: &Census, time: Nanos) {
        loop {
            for process in std::mem::take(&mut self.newcomers) {
                self.admit(process, census, time);
            }
            let known = self.unreadable.len();
            census.processes.iter().for_each(|&entry| self.consider(entry, time));
            if self.newcomers.is_empty() && self.unreadable.len() == known {
                break;
            }
        }
        for &(pid, tid) in &census.threads {
            if self.processes.contains_key(&pid)
                && !self.threads.contains_key(&tid)
                && let Ok(handle) = ThreadHandle::open(pid, tid)
                && !handle.has_ended()
            {
                self.out.send(time, (pid, tid), Fact::ThreadStart);
                self.threads.insert(tid, Thread::new(handle, (pid, tid), time));
            }
        }
        for process in self.processes.values_mut() {
            let ids = process.ids;
            process.refresh(time, &self.files, |it| self.out.send(time, ids, Fact::Mapped(it)));
        }
        // Only now, so that the children of a process that has just ended are still found.
        self.report_ends(time);
    }

    /// Makes a newcomer of a child of a known process.
    fn consider(&mut self, ProcessEntry { pid, parent }: ProcessEntry, time: Nanos) {
        let known =
            |pid| self.processes.get(&pid).map(|it| &it.handle).or(self.unreadable.get(&pid));
        let Some(elder) = known(parent).filter(|_| known(pid).is_none()) else { return };
        // A program can start its own recorder.
        let child = Process::open(pid, 0).ok().filter(|_| pid != std::process::id());
        let Some(child) = child.filter(|it| elder.is_no_younger_than(it) && !it.has_ended()) else {
            return;
        };
        match Traced::open(pid) {
            Ok(process) => self.newcomers.push(process),
            Err(error) => {
                let note = format!("process {pid} ({}) has no samples: {error}", child.name());
                self.out.send(time, (pid, pid), Fact::Note(note));
                self.unreadable.insert(pid, child);
            }
        }
    }

    fn admit(&mut self, mut process: Traced, census: &Census, time: Nanos) {
        let pid = process.ids.0;
        process.ids =
            census.threads.iter().copied().find(|ids| ids.0 == pid).unwrap_or(process.ids);
        let entry = census.processes.iter().find(|entry| entry.pid == pid);
        let (name, command) = (process.handle.name(), process.handle.command_line());
        let parent = entry.map_or(0, |entry| entry.parent);
        self.out.send(time, process.ids, Fact::ProcessStart { parent, name, command });
        self.processes.insert(pid, process);
    }

    fn report_ends(&mut self, time: Nanos) {
        let has_ended =
            |(&pid, process): (&u32, &Traced)| process.handle.has_ended().then_some(pid);
        let ended: FxHashSet<_> = self.processes.iter().filter_map(has_ended).collect();
        let is_gone = |_: &u32, it: &mut Thread| ended.contains(&it.ids.0) || it.handle.has_ended();
        for (_, thread) in self.threads.extract_if(is_gone) {
            self.out.send(time, thread.ids, Fact::ThreadEnd);
        }
        self.unreadable.retain(|_, process| !process.has_ended());
        for (pid, process) in self.processes.extract_if(|pid, _| ended.contains(pid)) {
            let status = process.handle.exit_code().cast_signed();
            self.out.send(time, process.ids, Fact::ProcessEnd { status });
            // It may have started a child since the census, so it counts for one more.
            self.unreadable.insert(pid, process.handle);
        }
    }
}
