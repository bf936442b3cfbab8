//! Turns the sampler's facts into events.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stackloom_model::{
    Collector, Event, Generation, Kind, Loss, Nanos, PerGeneration, Position, StackId, State,
    WaitReason,
};
use stackloom_resolve::{Mapped, Resolver};

use crate::facts::{Dated, Fact};
use crate::options::Options;
use crate::system::Processes;
use crate::system_events::{SystemEvent, SystemTypes};
use crate::tasks::TaskSampler;
use crate::thread_copy::ThreadCopy;

/// When and on which thread something happened.
#[derive(Clone, Copy)]
struct Moment {
    time: Nanos,
    pid: u32,
    tid: u32,
}

/// A copy that may stand for many events, with its frames named.
#[derive(Clone, Default)]
struct NamedCopy {
    copy: Option<Arc<ThreadCopy>>,
    position: Position,
    /// The collector's generation and the resolver's code epoch. With the first, ids become void.
    /// With the second, code must be used again to be kept.
    named_in: (Generation, u32),
}

#[derive(Default)]
struct Thread {
    name: Option<String>,
    running: NamedCopy,
    waiting: NamedCopy,
    reason: WaitReason,
    /// What its wait is for, until that has been told.
    target: Option<String>,
    next_target: Option<String>,
}

#[derive(Default)]
struct Process {
    name: String,
    /// It stands for the process in events, even after its own end.
    first_thread: u32,
    threads: FxHashMap<u32, Thread>,
}

pub struct Events<P> {
    pub processes: P,
    pub resolver: Resolver,
    /// Which events are recorded, of those that the sampler reports in any case.
    pub wanted: Options,
    tasks: TaskSampler,
    types: PerGeneration<SystemTypes>,
    known: FxHashMap<u32, Process>,
}

impl<P: Processes> Events<P> {
    pub fn new(processes: P, resolver: Resolver, wanted: Options) -> Self {
        Self {
            processes,
            resolver,
            wanted,
            tasks: TaskSampler::default(),
            types: PerGeneration::default(),
            known: FxHashMap::default(),
        }
    }

    pub fn sample_tasks(&mut self, now: Nanos, out: &mut Collector) {
        let event_type = self.types.get(&out.names).id(SystemEvent::SampledTask, &mut out.names);
        self.tasks.sample(&mut self.processes, &mut self.resolver, out, event_type, now);
    }

    pub fn record(&mut self, Dated { time, pid, tid, fact }: Dated, out: &mut Collector) {
        let at = Moment { time, pid, tid };
        match fact {
            Fact::ProcessStart { parent, name, command } => {
                self.start_process(at, name, out);
                if self.wanted.processes {
                    let kind = Kind::ProcessStart { parent, command: out.names.string(&command) };
                    self.push(SystemEvent::ProcessCreate, at, StackId::NONE, kind, out);
                }
            }
            Fact::ProcessRenamed(name) => self.rename_process(pid, name, out),
            Fact::ProcessEnd { status, signal } => {
                self.end_process(at, Kind::ProcessEnd { status, signal }, out);
            }
            Fact::ThreadStart(name) => {
                self.rename_thread(at, name, out);
                if self.wanted.threads {
                    self.push(SystemEvent::ThreadCreate, at, StackId::NONE, Kind::ThreadStart, out);
                }
            }
            Fact::ThreadRenamed(name) => self.rename_thread(at, Some(name), out),
            Fact::ThreadEnd => self.end_thread(at, out),
            Fact::Mapped(mapped) => self.map(at, mapped, out),
            Fact::Code(key, code) => self.resolver.define_code(key, code),
            // These are named at once. By the time that a wait is reported, another thread may
            // have run a new program.
            Fact::Running(copy) => self.thread(at).running = self.name(copy, at, out),
            Fact::Waiting { copy, reason, .. } => {
                let waiting = match copy {
                    None if reason == WaitReason::Preempted => self.thread(at).running.clone(),
                    _ => self.name(copy, at, out),
                };
                let thread = self.thread(at);
                thread.waiting = waiting;
                thread.reason = reason;
                thread.target = thread.next_target.take();
            }
            Fact::NextWaitIsFor(name) => self.thread(at).next_target = Some(name),
            Fact::Ran { running, runnable } => self.record_run(at, running, runnable, out),
            Fact::Waited(duration) => {
                let position = self.position(at, |thread| &mut thread.waiting, out);
                let reason = self.thread(at).reason;
                self.push_wait(at, duration, reason, position, out);
                if let Some(name) = self.thread(at).target.take().filter(|_| self.wanted.waits) {
                    let kind = Kind::WaitTarget { name: out.names.string(&name) };
                    self.push(SystemEvent::WaitTarget, at, StackId::NONE, kind, out);
                }
            }
            Fact::Lost(cause) => out.lose(cause, 1, time, time),
            Fact::Note(note) => out.note(note),
        }
    }

    fn thread(&mut self, at: Moment) -> &mut Thread {
        self.known.entry(at.pid).or_default().threads.entry(at.tid).or_default()
    }

    fn start_process(&mut self, at: Moment, name: String, out: &mut Collector) {
        self.resolver.forget(at.pid);
        *self.thread(at) = Thread::default();
        let process = self.known.entry(at.pid).or_default();
        process.name = name;
        process.first_thread = at.tid;
        process.intern_thread(at.pid, at.tid, out);
    }

    fn rename_process(&mut self, pid: u32, name: String, out: &mut Collector) {
        let Some(process) = self.known.get_mut(&pid) else { return };
        process.name = name;
        process.threads.keys().for_each(|&tid| process.intern_thread(pid, tid, out));
    }

    fn end_process(&mut self, at: Moment, kind: Kind, out: &mut Collector) {
        if self.wanted.processes {
            self.push(SystemEvent::ProcessDelete, at, StackId::NONE, kind, out);
        }
        out.threads.remove(&at.tid);
        self.known.remove(&at.pid);
        self.resolver.forget(at.pid);
    }

    fn rename_thread(&mut self, at: Moment, name: Option<String>, out: &mut Collector) {
        self.thread(at).name = name;
        self.known[&at.pid].intern_thread(at.pid, at.tid, out);
    }

    fn end_thread(&mut self, at: Moment, out: &mut Collector) {
        if self.wanted.threads {
            self.push(SystemEvent::ThreadDelete, at, StackId::NONE, Kind::ThreadEnd, out);
        }
        if let Some(process) = self.known.get_mut(&at.pid).filter(|it| it.first_thread != at.tid) {
            process.threads.remove(&at.tid);
            out.threads.remove(&at.tid);
        }
    }

    fn map(&mut self, at: Moment, mapped: Mapped, out: &mut Collector) {
        let mapped = self.processes.open(mapped);
        let mapping = &mapped.mapping;
        if self.wanted.modules && !mapping.is_anonymous() {
            let module = mapped.module(&mut out.names);
            let size = mapping.end - mapping.start;
            let kind = Kind::ModuleLoad { module, start: mapping.start, size };
            self.push(SystemEvent::ImageLoad, at, StackId::NONE, kind, out);
        }
        if let Some(process) = self.known.get(&at.pid).filter(|_| mapped.interpreter().is_some()) {
            // Until a task is seen running, suspended ones are taken to be the first thread's.
            self.tasks.saw_task(at.pid, process.first_thread);
        }
        self.resolver.map(at.pid, mapped);
    }

    fn name(
        &mut self,
        copy: Option<Arc<ThreadCopy>>,
        at: Moment,
        out: &mut Collector,
    ) -> NamedCopy {
        let resolve = |copy: &ThreadCopy| copy.resolve(at.pid, at.time, &mut self.resolver, out);
        let position = copy.as_deref().map(resolve).unwrap_or_default();
        if !position.task.is_none() {
            self.tasks.saw_task(at.pid, at.tid);
        }
        NamedCopy { copy, position, named_in: (out.names.generation(), self.resolver.code_epoch()) }
    }

    /// That of one of the thread's copies, which is named again if its names are out of date.
    fn position(
        &mut self,
        at: Moment,
        which: fn(&mut Thread) -> &mut NamedCopy,
        out: &mut Collector,
    ) -> Position {
        let present = (out.names.generation(), self.resolver.code_epoch());
        let named = which(self.thread(at));
        if named.named_in == present {
            return named.position;
        }
        let copy = named.copy.take();
        let renamed = self.name(copy, at, out);
        let position = renamed.position;
        *which(self.thread(at)) = renamed;
        position
    }

    fn record_run(&mut self, at: Moment, running: Nanos, runnable: Nanos, out: &mut Collector) {
        let position = self.position(at, |thread| &mut thread.running, out);
        if runnable > 0 {
            let before = Moment { time: at.time - running, ..at };
            self.push_wait(before, runnable, WaitReason::Preempted, position, out);
        }
        if running == 0 || !self.wanted.samples {
            return;
        }
        let Position { stack, task, step, gil } = position;
        let stack = if self.wanted.sample_stacks { stack } else { StackId::NONE };
        let kind = Kind::Sample { duration: running, period: running, task, step, gil };
        self.push(SystemEvent::SampledProfile, at, stack, kind, out);
        let lack = match &self.thread(at).running.copy {
            Some(copy) if copy.registers.is_none() => Some(Loss::MissingNativeFrames),
            _ => stack.is_none().then_some(Loss::MissingStack),
        };
        if let Some(lack) = lack.filter(|_| self.wanted.sample_stacks) {
            out.lose(lack, 1, at.time, at.time);
        }
    }

    fn push_wait(
        &mut self,
        at: Moment,
        duration: Nanos,
        reason: WaitReason,
        Position { stack, task, step, gil }: Position,
        out: &mut Collector,
    ) {
        if self.wanted.waits {
            let stack = if self.wanted.wait_stacks { stack } else { StackId::NONE };
            let state =
                if reason == WaitReason::Preempted { State::Runnable } else { State::Blocked };
            let kind = Kind::WaitSample { duration, state, reason, task, step, gil };
            self.push(SystemEvent::SampledWait, at, stack, kind, out);
        }
    }

    fn push(
        &mut self,
        event: SystemEvent,
        at: Moment,
        stack: StackId,
        kind: Kind,
        out: &mut Collector,
    ) {
        let thread = out.threads.get(&at.tid).copied().unwrap_or_default();
        let event_type = self.types.get(&out.names).id(event, &mut out.names);
        out.push(Event { time: at.time, thread, stack, event_type, kind, ..Event::default() });
    }
}

impl Process {
    fn intern_thread(&self, pid: u32, tid: u32, out: &mut Collector) {
        let name = self.threads.get(&tid).and_then(|thread| thread.name.as_ref());
        let thread = out.names.thread(pid, tid, &self.name, name.unwrap_or(&self.name));
        out.threads.insert(tid, thread);
    }
}
