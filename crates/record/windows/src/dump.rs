//! Every thread of a process, as it is now.

use anyhow::{Result, ensure};
use stackloom_model::{Collector, Dump, DumpedThread, WaitReason};
use stackloom_resolve::Resolver;
use stackloom_resolve::windows::Files;
use stackloom_win32::{Census, now};

use crate::memory::Cached;
use crate::process::{Call, Traced};
use crate::suspension::{ThreadHandle, Uninterrupted};
use crate::thread::Thread;

/// Suspends each thread for a moment, one at a time.
pub fn dump(pid: u32) -> Result<Dump> {
    let (mut process, files) = (Traced::open_target(pid)?, Files::default());
    let (mut resolver, mut out) = (Resolver::new(files.clone()), Collector::default());
    process.refresh(now(), &files, |mapped| resolver.map(pid, files.open(&mapped)));
    ensure!(process.has_started(), "process {pid} has ended, or has yet to start");

    let ids = Census::take(true)?.threads.into_iter().filter(|ids| ids.0 == pid);
    let uninterrupted = Uninterrupted::begin();
    let copies = Vec::from_iter(ids.filter_map(|ids| {
        let mut thread = Thread::new(ThreadHandle::open(pid, ids.1).ok()?, ids, now());
        let copy = thread.copy(&mut process)?;
        Some((ids.1, thread.python_name(&mut process), copy))
    }));
    drop(uninterrupted);
    let mut suspended = Vec::new();
    if let Some(inspector) = &mut process.inspector {
        suspended = inspector.suspended_tasks(&Cached::new(&process.handle, (0, &[])));
        inspector.take_new_code().for_each(|(key, code)| resolver.define_code(key, code));
    }

    let name = process.handle.name();
    let threads = copies.into_iter().map(|(tid, own_name, copy)| DumpedThread {
        tid,
        name: own_name.unwrap_or_else(|| name.clone()),
        is_stopped: copy.was_suspended,
        wait: (process.call_at(copy.registers.ip) != Call::None).then_some(WaitReason::Other),
        place: copy.resolve(pid, 0, &mut resolver, &mut out),
    });
    let threads = threads.collect();
    let tasks = suspended.iter().map(|(task, frames)| {
        (
            resolver.task(pid, Some(task), None, &mut out),
            resolver.python_stack(pid, frames, &mut out),
        )
    });
    let tasks = tasks.collect();
    let python = resolver.interpreter(pid).map(|interpreter| interpreter.version());
    let (tables, notes) = out.into_tables_and_notes();
    Ok(Dump { name, command: process.handle.command_line(), python, threads, tasks, tables, notes })
}
