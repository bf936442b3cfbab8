//! Every thread of a process and of its descendants, as it is now: the first look at each.

use std::time::Duration;

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use stackloom_model::{Collector, Dump, DumpedProcess, DumpedThread, Nanos, Position};
use stackloom_resolve::Resolver;

use crate::clock::{MILLISECOND, now};
use crate::facts::{Dated, Fact};
use crate::link::SamplingThread;
use crate::system::Processes;
use crate::tasks::suspended_tasks;

/// How long after the last stack another is waited for.
const PATIENCE: Nanos = 500 * MILLISECOND;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

struct Process {
    described: DumpedProcess,
    threads: IndexMap<u32, Thread>,
}

struct Thread {
    described: DumpedThread,
    has_stack: bool,
}

struct Dumper<P> {
    processes: P,
    resolver: Resolver,
    out: Collector,
    found: IndexMap<u32, Process>,
    /// What begins after the first tick is left out, or a busy program's dump would never end.
    is_complete_list: bool,
    progress_at: Nanos,
}

/// `sampling` has been started on `pid` with [`crate::Options::DUMP`].
pub fn dump(
    pid: u32,
    mut sampling: SamplingThread,
    processes: impl Processes,
    resolver: Resolver,
) -> Result<Dump> {
    let mut dumper = Dumper {
        processes,
        resolver,
        out: Collector::default(),
        found: IndexMap::new(),
        is_complete_list: false,
        progress_at: now(),
    };
    while dumper.awaits_stacks() {
        std::thread::sleep(POLL_INTERVAL);
        dumper.take_facts(&sampling);
        sampling.check()?;
    }
    sampling.end()?;
    dumper.take_facts(&sampling);
    let has_threads = dumper.found.get(&pid).is_some_and(|process| !process.threads.is_empty());
    ensure!(has_threads, "process {pid} has ended");
    dumper.found.sort_by_key(|&found, _| found != pid);
    Ok(dumper.finish())
}

impl<P: Processes> Dumper<P> {
    fn awaits_stacks(&self) -> bool {
        let mut threads = self.found.values().flat_map(|process| process.threads.values());
        !self.is_complete_list
            || now() < self.progress_at + PATIENCE && threads.any(|thread| !thread.has_stack)
    }

    fn take_facts(&mut self, sampling: &SamplingThread) {
        let mut facts = Vec::new();
        let horizon = sampling.take(&mut facts);
        facts.into_iter().for_each(|dated| self.take_fact(dated));
        if horizon > 0 && !std::mem::replace(&mut self.is_complete_list, true) {
            self.progress_at = now();
        }
    }

    fn take_fact(&mut self, Dated { pid, tid, fact, .. }: Dated) {
        match fact {
            Fact::ProcessStart { parent, name, command } => {
                self.resolver.forget(pid);
                if !self.is_complete_list {
                    let described =
                        DumpedProcess { pid, parent, name, command, ..Default::default() };
                    self.found
                        .entry(pid)
                        .or_insert(Process { described, threads: IndexMap::new() });
                }
            }
            Fact::Mapped(mapped) => self.resolver.map(pid, self.processes.open(mapped)),
            Fact::Code(key, code) => self.resolver.define_code(key, code),
            Fact::Note(note) => self.out.note(note),
            Fact::ThreadStart(name) if !self.is_complete_list => {
                let Some(process) = self.found.get_mut(&pid) else { return };
                let name = name.unwrap_or_else(|| process.described.name.clone());
                let place = Position::default();
                let described = DumpedThread { tid, name, is_stopped: false, wait: None, place };
                process.threads.insert(tid, Thread { described, has_stack: false });
            }
            fact => drop(self.take_thread_fact(pid, tid, fact)),
        }
    }

    fn take_thread_fact(&mut self, pid: u32, tid: u32, fact: Fact) -> Option<()> {
        let threads = &mut self.found.get_mut(&pid)?.threads;
        let thread = threads.get_mut(&tid).filter(|thread| !thread.has_stack)?;
        let copy = match fact {
            Fact::ThreadRenamed(name) => {
                thread.described.name = name;
                return None;
            }
            Fact::ThreadEnd => return threads.shift_remove(&tid).map(drop),
            Fact::Running(copy) => copy,
            Fact::Waiting { copy, reason, is_stopped } => {
                thread.described.wait = Some(reason);
                thread.described.is_stopped = is_stopped;
                copy
            }
            _ => return None,
        };
        thread.has_stack = true;
        if let Some(copy) = copy {
            thread.described.place = copy.resolve(pid, 0, &mut self.resolver, &mut self.out);
        }
        self.progress_at = now();
        Some(())
    }

    fn finish(self) -> Dump {
        let Self { mut processes, mut resolver, mut out, found, .. } = self;
        for &pid in found.keys() {
            resolver.inspect(pid, |inspector| {
                processes.memory(pid).map(|memory| inspector.find_all_greenlets(&memory))
            });
        }
        let living = found.into_values().filter(|process| !process.threads.is_empty());
        let complete = |Process { described, threads }| DumpedProcess {
            python: resolver.interpreter(described.pid).map(|interpreter| interpreter.version()),
            threads: threads.into_values().map(|thread| thread.described).collect(),
            tasks: suspended_tasks(&mut processes, &mut resolver, &mut out, described.pid),
            ..described
        };
        let processes = living.map(complete).collect();
        let (tables, notes) = out.into_tables_and_notes();
        Dump { processes, tables, notes }
    }
}
