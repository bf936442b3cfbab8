//! Keeps the pace, and finds the target's processes and threads.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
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

/// A census lists the whole system, so it may take only one part in this many of the time.
const CENSUS_SHARE: Nanos = 20;
const CENSUS_PAUSES: (Nanos, Nanos) = (10_000_000, 250_000_000);
/// The sampler notices the end of the recording within this time.
const LONGEST_SLEEP: Nanos = 10_000_000;

pub struct Sampler {
    period: Nanos,
    files: Files,
    shared: Arc<Shared>,
    out: Outbox,
    /// The target, until it has been reported.
    newcomers: Vec<Traced>,
    processes: FxHashMap<u32, Traced>,
    /// Descendants that cannot be read. Theirs may be.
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
        ensure!(pid != std::process::id(), "a process cannot suspend its own threads");
        let target = Traced::open(pid).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied => anyhow!(
                "cannot read process {pid}: {error}\nRun this as its user, or as administrator."
            ),
            _ => anyhow!("cannot record process {pid}: {error}"),
        })?;
        let (processes, unreadable, threads, code_epoch) = Default::default();
        let (period, out, newcomers) =
            (1_000_000_000 / Nanos::from(rate), Outbox(out), vec![target]);
        Ok(Self {
            period,
            files,
            shared,
            out,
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
        let (mut census_due, mut round_due) = (0, 0);
        while !self.shared.is_ending.load(Relaxed) {
            let start = now();
            if start >= census_due {
                self.take_census(start);
                let pause = (now() - start) * CENSUS_SHARE;
                census_due = now() + pause.clamp(CENSUS_PAUSES.0, CENSUS_PAUSES.1);
            }
            let start = now();
            if start >= round_due {
                self.look_at_threads(start);
                // Jitter keeps the samples from locking on to a program's own rhythm. After a slow
                // round, threads get some time undisturbed.
                let period = fastrand::u64(self.period * 3 / 4..=self.period * 5 / 4);
                round_due = start + period.max((2 * (now() - start)).min(LONGEST_SLEEP));
            }
            let reported = self.threads.values().map(|thread| thread.looked_at).min();
            self.shared.horizon.store(reported.unwrap_or(start).saturating_sub(1), Release);
            let pause = round_due.min(census_due).saturating_sub(now()).min(LONGEST_SLEEP);
            std::thread::sleep(Duration::from_nanos(pause));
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

    fn take_census(&mut self, time: Nanos) {
        let Ok(census) = Census::take(true) else { return };
        loop {
            for process in std::mem::take(&mut self.newcomers) {
                self.admit(process, &census, time);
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
            process.refresh(time, &self.files, &self.out);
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
        for (_, process) in self.processes.extract_if(|pid, _| ended.contains(pid)) {
            let status = process.handle.exit_code().cast_signed();
            self.out.send(time, process.ids, Fact::ProcessEnd { status });
        }
        self.unreadable.retain(|_, process| !process.has_ended());
    }
}
