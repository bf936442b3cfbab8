//! The traced processes and their threads: names, mappings, beginnings and ends.

use std::io::ErrorKind;

use anyhow::Result;
use rustc_hash::FxHashMap;
use stackloom_model::{Collector, Event, Kind, Nanos, PerGeneration, StackId, ThreadId};
use stackloom_resolve::linux::Files;
use stackloom_resolve::{Mapped, Resolver};

use super::activity::{Activity, Preemption};
use super::celery_tasks::may_be_worker;
use super::sideband::Notice;
use super::targets::Targets;
use crate::{SystemEvent, SystemTypes, procfs};

#[derive(Default)]
pub struct Process {
    parent: u32,
    name: String,
    command: String,
    /// As the hooks know it.
    image: u64,
    /// The mappings of the new program, while an exec is under way.
    exec: Option<Vec<Mapped>>,
    adopted_at: Nanos,
    started: bool,
    knows_python: bool,
    threads: Vec<u32>,
    /// Where its interpreters' GILs lie.
    pub gils: Vec<u64>,
}

#[derive(Default)]
pub struct Thread {
    pub pid: u32,
    pub id: ThreadId,
    system_name: String,
    pub python_name: Option<String>,
    /// When to ask Python for its name next, and how long ago that was last asked.
    pub name_due: (Nanos, Nanos),
    pub activity: Activity,
    pub preemption: Option<Preemption>,
    pub map_call: StackId,
    /// The start of the last stretch that was read from its ledger.
    pub ledger_stretch: Nanos,
    /// The waits that its ledger has held up to this time have been read.
    pub ledger_wait: Nanos,
}

/// Which of the events that this module knows of are recorded.
#[derive(Clone, Copy)]
pub struct Shown {
    pub processes: bool,
    pub threads: bool,
    pub modules: bool,
}

pub struct Family {
    pub processes: FxHashMap<u32, Process>,
    pub threads: FxHashMap<u32, Thread>,
    pub resolver: Resolver,
    pub types: SystemTypes,
    pub shown: Shown,
    targets: Targets,
    pub files: Files,
    /// Some process has looked like a worker of Celery's.
    pub has_celery: bool,
    /// Stands for the ids in `threads` and `types`.
    ids: PerGeneration<()>,
}

impl Family {
    pub fn new(targets: Targets, shown: Shown) -> Self {
        let files = Files::default();
        Self {
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            resolver: Resolver::new(files.clone()),
            types: SystemTypes::default(),
            shown,
            targets,
            files,
            has_celery: false,
            ids: PerGeneration::default(),
        }
    }

    /// A first thread that has ended before the others shows no mappings.
    fn read_maps(&self, pid: u32) -> std::io::Result<Vec<Mapped>> {
        self.files.read_maps(procfs::live_thread(pid).unwrap_or(pid))
    }

    /// Has the hooks trace a process from now on or, if `awaits_exec`, from its next exec.
    pub fn adopt(&mut self, pid: u32, awaits_exec: bool) -> Result<()> {
        // The hooks must know the interpreter before they take their first stack.
        let mappings = if awaits_exec { Ok(Vec::new()) } else { self.read_maps(pid) };
        let python = mappings.iter().flatten().find_map(Mapped::interpreter);
        self.targets.add(pid, awaits_exec, python.as_ref())?;
        let adopted_at = crate::now();
        let parent = procfs::Stat::read(pid, pid).map_or(0, |stat| stat.parent);
        let name = procfs::name(pid, pid).unwrap_or_default();
        let command = procfs::command_line(pid);
        self.has_celery |= may_be_worker(&command);
        let exec = awaits_exec.then(Vec::new);
        self.processes
            .insert(pid, Process { parent, name, command, exec, adopted_at, ..Process::default() });
        Ok(())
    }

    /// Records what the adopted processes already have.
    pub fn run_down(&mut self, time: Nanos, out: &mut Collector) {
        let running = self.processes.iter().filter(|(_, process)| process.exec.is_none());
        let mut pids: Vec<u32> = running.map(|(pid, _)| *pid).collect();
        pids.sort_unstable();
        self.describe(pids, time, out);
    }

    /// Adopts a process while recording, unless a hook has seen it forked, and gives its threads.
    pub fn adopt_late(&mut self, pid: u32, out: &mut Collector) -> Vec<u32> {
        let is_known = self.processes.contains_key(&pid) || self.targets.process(pid).is_some();
        if is_known || pid == std::process::id() {
            return Vec::new();
        }
        let time = crate::now();
        if let Err(error) = self.adopt(pid, false) {
            out.note(format!("process {pid} joined the cgroup, but is not recorded: {error:#}"));
        } else if procfs::live_thread(pid).is_some() {
            self.describe(vec![pid], time, out);
        } else {
            // No hook will tell of its end.
            self.end_process(pid, time, out);
        }
        self.processes.get(&pid).map(|process| process.threads.clone()).unwrap_or_default()
    }

    fn describe(&mut self, pids: Vec<u32>, time: Nanos, out: &mut Collector) {
        let mut unreadable = 0;
        for pid in pids {
            for tid in procfs::threads(pid) {
                self.start_thread(pid, tid, procfs::name(pid, tid), time, [StackId::NONE; 2], out);
            }
            let mappings = self.read_maps(pid);
            if mappings.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
                unreadable += 1;
            }
            for mapped in mappings.unwrap_or_default() {
                self.announce_module(pid, pid, &mapped, time, out);
                self.resolver.map(pid, mapped);
            }
            self.publish_python(pid);
        }
        if unreadable > 0 {
            out.note(format!(
                "the recorder may not read {unreadable} of the processes, so their stacks have \
                 kernel frames only; in a container, add --cap-add SYS_PTRACE"
            ));
        }
    }

    /// Catches up from `/proc` and the hooks' map, after records were lost.
    pub fn catch_up(&mut self, time: Nanos, out: &mut Collector) {
        for pid in self.processes.keys().copied().collect::<Vec<_>>() {
            let Some(entry) = self.targets.process(pid) else {
                self.end_process(pid, time, out);
                continue;
            };
            if let (Some(process), 0) = (self.processes.get_mut(&pid), entry.awaits_exec) {
                process.image = entry.image;
                process.exec = None;
                process.knows_python = false;
                for mapped in self.read_maps(pid).unwrap_or_default() {
                    if self.threads.contains_key(&pid) && self.resolver.is_new_file(pid, &mapped) {
                        self.announce_module(pid, pid, &mapped, time, out);
                    }
                    self.resolver.map(pid, mapped);
                }
                self.publish_python(pid);
            }
        }
    }

    /// Call it at each poll: the recording may have started its tables afresh.
    pub fn renew_ids(&mut self, out: &Collector) {
        self.ids.get_or_renew(&out.names, |()| {
            self.types = SystemTypes::default();
            for (tid, thread) in &mut self.threads {
                thread.id = out.threads.get(tid).copied().unwrap_or_default();
                thread.map_call = StackId::NONE;
                thread.activity.forget_ids();
            }
        });
    }

    pub fn apply(&mut self, notice: Notice, time: Nanos, out: &mut Collector) {
        // What happened before an adoption is read from `/proc`.
        if let Notice::Map { pid, .. } | Notice::Exec { pid, .. } | Notice::Fork { pid, .. } =
            notice
            && self.processes.get(&pid).is_some_and(|process| time <= process.adopted_at)
        {
            return;
        }
        match notice {
            Notice::Map { pid, tid, mapping } => {
                let Some(process) = self.processes.get_mut(&pid) else { return };
                let mapped = self.files.open(pid, &mapping);
                match &mut process.exec {
                    Some(modules) => modules.push(mapped.clone()),
                    None => self.announce_module(pid, tid, &mapped, time, out),
                }
                self.resolver.map(pid, mapped);
                self.publish_python(pid);
            }
            Notice::Exec { pid, name } => {
                let Some(process) = self.processes.get_mut(&pid) else { return };
                (process.name, process.exec) = (name, Some(Vec::new()));
                self.resolver.forget(pid);
            }
            Notice::Rename { pid, tid, name } => self.rename(pid, tid, name, out),
            // The fork hook does this too, but the kernel skips a hook that is already running.
            Notice::Fork { parent, pid }
                if self.processes.contains_key(&parent) && pid != std::process::id() =>
            {
                self.end_process(pid, time, out);
                let _ = self.targets.add(pid, false, None);
                self.inherit(parent, pid);
            }
            _ => {}
        }
    }

    fn inherit(&mut self, parent: u32, pid: u32) {
        let process = match self.processes.get(&parent) {
            Some(Process { name, command, gils, .. }) => {
                self.resolver.fork(parent, pid);
                Process {
                    name: name.clone(),
                    command: command.clone(),
                    gils: gils.clone(),
                    ..Process::default()
                }
            }
            None => {
                self.resolver.set_mappings(pid, self.read_maps(pid).unwrap_or_default());
                let name = procfs::name(pid, pid).unwrap_or_default();
                Process { name, command: procfs::command_line(pid), ..Process::default() }
            }
        };
        self.processes.insert(pid, Process { parent, ..process });
    }

    /// `stacks` are those for the start of the process and of the thread.
    pub fn fork(
        &mut self,
        creator: (u32, u32),
        pid: u32,
        tid: u32,
        time: Nanos,
        stacks: [StackId; 2],
        out: &mut Collector,
    ) {
        if pid == tid {
            if !self.processes.contains_key(&pid) {
                self.inherit(creator.0, pid);
            }
            self.processes.entry(pid).or_default().image = time;
            self.publish_python(pid);
        }
        let name = self.threads.get(&creator.1).map(|thread| thread.system_name.clone());
        self.start_thread(pid, tid, name, time, stacks, out);
    }

    pub fn exec(
        &mut self,
        pid: u32,
        command: &[u8],
        time: Nanos,
        stack: StackId,
        out: &mut Collector,
    ) {
        let process = self.processes.entry(pid).or_default();
        let modules = process.exec.take().unwrap_or_default();
        process.command = procfs::join_arguments(command);
        self.has_celery |= may_be_worker(&process.command);
        process.image = time;
        process.started = false;
        process.knows_python = false;
        process.gils.clear();
        let (name, others) = (process.name.clone(), process.threads.clone());
        for tid in others.into_iter().filter(|&tid| tid != pid) {
            self.end_thread(tid, time, StackId::NONE, out);
        }
        if let Some(thread) = self.threads.get_mut(&pid) {
            (thread.python_name, thread.name_due) = (None, (0, 0));
            self.rename(pid, pid, name.clone(), out);
        }
        self.start_thread(pid, pid, Some(name), time, [stack, StackId::NONE], out);
        for mapped in &modules {
            self.announce_module(pid, pid, mapped, time, out);
        }
        self.publish_python(pid);
    }

    /// Tells the hooks where the process's interpreter is, once that is known.
    fn publish_python(&mut self, pid: u32) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        if let (Some(python), None, false) =
            (self.resolver.interpreter(pid), &process.exec, process.knows_python)
        {
            process.knows_python = self.targets.set_python(pid, process.image, python);
        }
    }

    /// A traced thread, which is started here if its start was not seen.
    #[inline]
    pub fn thread(&mut self, pid: u32, tid: u32, time: Nanos, out: &mut Collector) -> &mut Thread {
        if self.threads.get(&tid).is_none_or(|thread| thread.pid != pid) {
            self.start_thread(pid, tid, procfs::name(pid, tid), time, [StackId::NONE; 2], out);
            self.publish_python(pid);
        }
        self.threads.entry(tid).or_default()
    }

    fn start_thread(
        &mut self,
        pid: u32,
        tid: u32,
        name: Option<String>,
        time: Nanos,
        stacks: [StackId; 2],
        out: &mut Collector,
    ) {
        if self.threads.get(&tid).is_some_and(|thread| thread.pid != pid) {
            self.end_thread(tid, time, StackId::NONE, out);
        }
        if !self.processes.contains_key(&pid) {
            self.inherit(0, pid);
        }
        let process = self.processes.entry(pid).or_default();
        let process_start =
            (!std::mem::replace(&mut process.started, true)).then(|| Kind::ProcessStart {
                parent: process.parent,
                command: out.names.string(&process.command),
            });
        let is_new = !self.threads.contains_key(&tid);
        if is_new {
            process.threads.push(tid);
            let system_name = name.unwrap_or_else(|| process.name.clone());
            self.threads.insert(tid, Thread { pid, system_name, ..Thread::default() });
            self.name_thread(tid, out);
        }
        if let Some(kind) = process_start.filter(|_| self.shown.processes) {
            self.push(SystemEvent::ProcessCreate, tid, time, stacks[0], kind, out);
        }
        if is_new && self.shown.threads {
            self.push(SystemEvent::ThreadCreate, tid, time, stacks[1], Kind::ThreadStart, out);
        }
    }

    pub fn end_thread(&mut self, tid: u32, time: Nanos, stack: StackId, out: &mut Collector) {
        let Some(pid) = self.threads.get(&tid).map(|thread| thread.pid) else { return };
        if self.shown.threads {
            self.push(SystemEvent::ThreadDelete, tid, time, stack, Kind::ThreadEnd, out);
        }
        self.threads.remove(&tid);
        out.threads.remove(&tid);
        if let Some(process) = self.processes.get_mut(&pid) {
            process.threads.retain(|&other| other != tid);
        }
    }

    pub fn end_process(&mut self, pid: u32, time: Nanos, out: &mut Collector) {
        let Some(process) = self.processes.remove(&pid) else { return };
        for &tid in &process.threads {
            self.end_thread(tid, time, StackId::NONE, out);
        }
        self.resolver.forget(pid);
        self.targets.remove(pid, process.image);
    }

    fn rename(&mut self, pid: u32, tid: u32, name: String, out: &mut Collector) {
        let (Some(process), Some(thread)) =
            (self.processes.get_mut(&pid), self.threads.get_mut(&tid))
        else {
            return;
        };
        thread.system_name.clone_from(&name);
        let mut affected = vec![tid];
        if pid == tid {
            process.name = name;
            affected.clone_from(&process.threads);
        }
        for tid in affected {
            self.name_thread(tid, out);
        }
    }

    /// Gives the thread's later events its present names.
    pub fn name_thread(&mut self, tid: u32, out: &mut Collector) {
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let process = self.processes.get(&thread.pid).map_or("", |process| &process.name);
        let name = thread.python_name.as_ref().unwrap_or(&thread.system_name);
        thread.id = out.names.thread(thread.pid, tid, process, name);
        out.threads.insert(tid, thread.id);
    }

    fn announce_module(
        &mut self,
        pid: u32,
        tid: u32,
        mapped: &Mapped,
        time: Nanos,
        out: &mut Collector,
    ) {
        let stack = std::mem::take(&mut self.thread(pid, tid, time, out).map_call);
        if self.shown.modules && !mapped.mapping.is_anonymous() {
            let (start, size) = (mapped.mapping.start, mapped.mapping.end - mapped.mapping.start);
            let kind = Kind::ModuleLoad { module: mapped.module(&mut out.names), start, size };
            self.push(SystemEvent::ImageLoad, tid, time, stack, kind, out);
        }
    }

    pub fn push(
        &mut self,
        event: SystemEvent,
        tid: u32,
        time: Nanos,
        stack: StackId,
        kind: Kind,
        out: &mut Collector,
    ) {
        let thread = self.threads.get(&tid).map_or(ThreadId::NONE, |thread| thread.id);
        let event_type = self.types.id(event, &mut out.names);
        out.push(Event { time, thread, stack, event_type, kind, ..Event::default() });
    }
}
