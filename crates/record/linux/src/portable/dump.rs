//! Every thread of a process, as it is now.

use anyhow::{Context, Result};
use stackloom_model::{Collector, Dump, DumpedThread, Nanos, Position};
use stackloom_resolve::Resolver;
use stackloom_resolve::linux::Files;

use super::check_access;
use super::tracer::Tracer;
use crate::now;
use crate::observer::Observer;
use crate::procfs::{self, Stat, Status};
use crate::thread_copy::{ThreadCopy, Trail};

/// How often a thread may change between running and waiting before its stack is given up.
const TRIES: usize = 5;
const STOP_PATIENCE: Nanos = 200_000_000;

struct Dumper {
    pid: u32,
    resolver: Resolver,
    observer: Observer,
    tracer: Tracer,
    out: Collector,
}

/// Reads blocked threads as they are, and stops running ones for a moment, one at a time.
pub fn dump(pid: u32) -> Result<Dump> {
    check_access(pid)?;
    let (files, tids) = (Files::default(), procfs::threads(pid));
    let mut resolver = Resolver::new(files.clone());
    let maps = tids.iter().find_map(|&tid| files.read_maps(tid).ok().filter(|it| !it.is_empty()));
    resolver.set_mappings(pid, maps.with_context(|| format!("process {pid} has ended"))?);
    let python = resolver.interpreter(pid).map(|interpreter| interpreter.version());

    let (observer, tracer) = (Observer::default(), Tracer::new(None)?);
    let mut dumper = Dumper { pid, resolver, observer, tracer, out: Collector::default() };
    let threads = tids.into_iter().filter_map(|tid| dumper.thread(tid)).collect();
    let Dumper { mut resolver, mut observer, mut out, .. } = dumper;
    let tasks = observer.suspended_tasks(&mut resolver, &mut out, pid);

    let (tables, notes) = out.into_tables_and_notes();
    Ok(Dump {
        name: procfs::name(pid, pid).unwrap_or_default(),
        command: procfs::command_line(pid),
        python,
        threads,
        tasks,
        tables,
        notes,
    })
}

impl Dumper {
    /// `None` for a thread that has ended.
    fn thread(&mut self, tid: u32) -> Option<DumpedThread> {
        let pid = self.pid;
        let status = Status::read(tid).ok().filter(|status| status.has_memory)?;
        let mut thread = DumpedThread {
            tid,
            name: procfs::name(pid, tid)?,
            is_stopped: matches!(Stat::read(pid, tid)?.state, b'T' | b't'),
            wait: None,
            place: Position::default(),
        };
        let mut trail = Trail::new(pid, tid, status.own_tid);
        let mut running = None;
        for _ in 0..TRIES {
            let seen = self.observer.waiting(&mut self.resolver, &mut self.out, pid, tid, None, 0);
            if let Some(seen) = seen {
                let place =
                    Position { stack: seen.stack, task: seen.task, step: seen.step, gil: seen.gil };
                let name = seen.name.unwrap_or(thread.name);
                return Some(DumpedThread { name, wait: Some(seen.reason), place, ..thread });
            }
            running = self.stop_and_copy(tid, &mut trail);
            if running.is_some() {
                break;
            }
        }
        let (copy, name) = running.unwrap_or_else(|| {
            self.out.note(format!(
                "Thread {tid} could not be stopped, as under a debugger, and has Python frames alone."
            ));
            self.observer.copy(&mut self.resolver, pid, &mut trail, None)
        });
        thread.place = copy.resolve(pid, 0, &mut self.resolver, &mut self.out);
        Some(DumpedThread { name: name.unwrap_or(thread.name), ..thread })
    }

    fn stop_and_copy(
        &mut self,
        tid: u32,
        trail: &mut Trail,
    ) -> Option<(ThreadCopy, Option<String>)> {
        if !self.tracer.holds(tid) {
            self.tracer.interrupt(tid).ok()?;
        }
        self.tracer.alarm.set(now() + STOP_PATIENCE);
        loop {
            let stop = self.tracer.next_stop()?;
            trail.clues.pointer = stop.context.thread_pointer().filter(|_| stop.tid == tid);
            let registers = (stop.tid == tid).then(|| stop.context.registers());
            let copy = registers
                .map(|_| self.observer.copy(&mut self.resolver, self.pid, trail, registers));
            self.tracer.release(stop);
            if copy.is_some() {
                return copy;
            }
        }
    }
}
