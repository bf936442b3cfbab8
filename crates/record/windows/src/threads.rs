//! Finds the target's processes and threads, and looks at each in turn.

use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_cpython::Inspector;
use stackloom_model::Nanos;
use stackloom_resolve::windows::Files;
use stackloom_sampler::clock::{MILLISECOND, now};
use stackloom_sampler::{Controls, Fact, Options, Outbox, Threads};
use stackloom_win32::{Listing, Process, ProcessEntry};
use windows_sys::Win32::System::Threading::{
    GetCurrentThread, SetThreadPriority, THREAD_PRIORITY_TIME_CRITICAL,
};

use crate::process::Traced;
use crate::suspension::ThreadHandle;
use crate::thread::Thread;

const LONGEST_REST: Nanos = 10 * MILLISECOND;
const FIRST_LISTING: Duration = Duration::from_secs(5);

pub struct WindowsThreads {
    options: Options,
    files: Files,
    listings: Receiver<Listing>,
    /// Processes that have yet to be reported.
    newcomers: Vec<Traced>,
    processes: FxHashMap<u32, Traced>,
    /// Descendants that cannot be read, or have just ended. Theirs may be read.
    unreadable: FxHashMap<u32, Process>,
    threads: FxHashMap<u32, Thread>,
    /// How long the last rounds of looks took.
    round_lengths: [Nanos; 3],
}

impl Threads for WindowsThreads {
    fn discover(&mut self, _since: Nanos, out: &mut Outbox) {
        if let Ok(listing) = self.listings.try_recv() {
            self.follow(&listing, now(), out);
        }
    }

    fn look(&mut self, controls: Controls, out: &mut Outbox) {
        let start = now();
        let is_sampling = controls.samples || controls.waits;
        let is_wanted = |thread: &Thread| !(self.options.is_dump && thread.has_been_seen);
        for thread in self.threads.values_mut().filter(|it| it.is_due(start) && is_wanted(it)) {
            match self.processes.get_mut(&thread.pid).filter(|_| is_sampling) {
                Some(process) => thread.look(process, self.options.is_dump, &self.files, out),
                None => thread.skip(start),
            }
        }
        self.round_lengths.rotate_left(1);
        self.round_lengths[0] = now() - start;
    }

    fn wait_until(&mut self, deadline: Nanos, _: &mut Outbox) {
        std::thread::sleep(Duration::from_nanos(deadline.saturating_sub(now())));
    }

    fn horizon(&self) -> Nanos {
        let reported = self.threads.values().map(|thread| thread.looked_at).min();
        reported.unwrap_or_else(now).saturating_sub(1)
    }

    /// While rounds are slow, threads get as much time undisturbed. One stall leaves no such gap.
    fn rest_until(&mut self) -> Nanos {
        let length = self.round_lengths.into_iter().min().unwrap_or(0);
        (now() + (2 * length).min(LONGEST_REST)).saturating_sub(self.options.period())
    }

    fn inspectors(&mut self) -> impl Iterator<Item = &mut Inspector> {
        self.processes.values_mut().filter_map(|process| process.inspector.as_mut())
    }

    fn finish(&mut self, out: &mut Outbox) {
        self.report_ends(now(), out);
    }
}

impl WindowsThreads {
    /// Call it on the thread that will sample.
    pub fn open(pid: u32, options: Options, files: Files) -> Result<(Self, Outbox)> {
        let mut threads = Self {
            options,
            files,
            newcomers: vec![Traced::open_target(pid)?],
            listings: crate::listings::start()?,
            processes: FxHashMap::default(),
            unreadable: FxHashMap::default(),
            threads: FxHashMap::default(),
            round_lengths: [0; 3],
        };
        // SAFETY: the calls take no pointers.
        unsafe { SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_TIME_CRITICAL) };
        let mut out = Outbox::new(now(), options.period());
        // Even the briefest recording has its target.
        if let Ok(listing) = threads.listings.recv_timeout(FIRST_LISTING) {
            threads.follow(&listing, now(), &mut out);
        }
        Ok((threads, out))
    }

    fn follow(&mut self, listing: &Listing, time: Nanos, out: &mut Outbox) {
        loop {
            for process in std::mem::take(&mut self.newcomers) {
                self.admit(process, listing, time, out);
            }
            let known = self.unreadable.len();
            listing.processes.iter().for_each(|&entry| self.consider(entry, time, out));
            if self.newcomers.is_empty() && self.unreadable.len() == known {
                break;
            }
        }
        for &(pid, tid) in &listing.threads {
            if self.processes.contains_key(&pid)
                && !self.threads.contains_key(&tid)
                && let Ok(handle) = ThreadHandle::open(pid, tid)
                && !handle.has_ended()
            {
                out.push_at(time, pid, tid, Fact::ThreadStart(None));
                self.threads.insert(tid, Thread::new(handle, pid, tid, time));
            }
        }
        for process in self.processes.values_mut() {
            process.refresh(time, &self.files, out);
        }
        // Only now, so that the children of a process that has just ended are still found.
        self.report_ends(time, out);
    }

    /// Makes a newcomer of a child of a known process.
    fn consider(
        &mut self,
        ProcessEntry { pid, parent }: ProcessEntry,
        time: Nanos,
        out: &mut Outbox,
    ) {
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
                out.push_at(time, pid, pid, Fact::Note(note));
                self.unreadable.insert(pid, child);
            }
        }
    }

    fn admit(&mut self, mut process: Traced, listing: &Listing, time: Nanos, out: &mut Outbox) {
        let pid = process.pid;
        let first = listing.threads.iter().find(|&&(owner, _)| owner == pid);
        process.first_thread = first.map_or(pid, |&(_, tid)| tid);
        let entry = listing.processes.iter().find(|entry| entry.pid == pid);
        let (name, command) = (process.handle.name(), process.handle.command_line());
        let parent = entry.map_or(0, |entry| entry.parent);
        out.push_at(time, pid, process.first_thread, Fact::ProcessStart { parent, name, command });
        self.processes.insert(pid, process);
    }

    fn report_ends(&mut self, time: Nanos, out: &mut Outbox) {
        let has_ended =
            |(&pid, process): (&u32, &Traced)| process.handle.has_ended().then_some(pid);
        let ended: FxHashSet<_> = self.processes.iter().filter_map(has_ended).collect();
        let is_gone = |_: &u32, it: &mut Thread| ended.contains(&it.pid) || it.handle.has_ended();
        for (_, thread) in self.threads.extract_if(is_gone) {
            out.push_at(time, thread.pid, thread.tid, Fact::ThreadEnd);
        }
        self.unreadable.retain(|_, process| !process.has_ended());
        for (pid, process) in self.processes.extract_if(|pid, _| ended.contains(pid)) {
            let status = process.handle.exit_code().cast_signed();
            out.push_at(time, pid, process.first_thread, Fact::ProcessEnd { status, signal: 0 });
            // It may have started a child since the listing, so it counts for one more.
            self.unreadable.insert(pid, process.handle);
        }
    }
}
