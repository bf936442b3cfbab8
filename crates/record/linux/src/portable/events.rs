//! Turns the sampler's facts into events.

use rustc_hash::FxHashMap;
use stackloom_model::{Collector, Event, Kind, Loss, Nanos, StackId, State, ThreadId, WaitReason};
use stackloom_resolve::Resolver;

use super::facts::{Dated, Fact};
use crate::observer::Observer;
use crate::thread_copy::{Position, ThreadCopy};
use crate::{Options, Stacks, SystemEvent, SystemTypes};

struct Wait {
    copy: Option<Box<ThreadCopy>>,
    reason: WaitReason,
    place: Position,
    era: (u32, u32),
}

/// Which events are recorded, of those that the sampler reports in any case.
pub struct Wanted {
    pub samples: bool,
    pub waits: bool,
    sample_stacks: bool,
    pub processes: bool,
    pub threads: bool,
    pub modules: bool,
}

pub struct Events {
    pub resolver: Resolver,
    pub wanted: Wanted,
    observer: Observer,
    types: SystemTypes,
    generation: u32,
    process_names: FxHashMap<u32, String>,
    waits: FxHashMap<u32, Wait>,
}

impl Events {
    pub fn new(resolver: Resolver, options: &Options) -> Self {
        let wanted = Wanted {
            samples: options.samples.is_some(),
            waits: options.switches.is_some(),
            sample_stacks: options.samples != Some(Stacks::Without),
            processes: options.processes.is_some(),
            threads: options.threads.is_some(),
            modules: options.modules.is_some(),
        };
        Self {
            resolver,
            wanted,
            observer: Observer::default(),
            types: SystemTypes::default(),
            generation: 0,
            process_names: FxHashMap::default(),
            waits: FxHashMap::default(),
        }
    }

    pub fn follow_generation(&mut self, out: &Collector) {
        if out.generation() != std::mem::replace(&mut self.generation, out.generation()) {
            self.types = SystemTypes::default();
        }
    }

    pub fn sample_tasks(&mut self, now: Nanos, out: &mut Collector) {
        let event_type = self.types.id(SystemEvent::SampledTask, &mut out.names);
        self.observer.sample_tasks(&mut self.resolver, out, event_type, now);
    }

    pub fn record(&mut self, Dated { time, pid, tid, fact }: Dated, out: &mut Collector) {
        let (event, kind) = match fact {
            Fact::Ran { copy, running, runnable } => {
                return self.record_ready(
                    copy.as_deref(),
                    (pid, tid),
                    time,
                    running,
                    runnable,
                    out,
                );
            }
            Fact::Waited { duration } => return self.record_wait((pid, tid), time, duration, out),
            Fact::Blocked { copy, reason } => {
                // By the time that it is reported, another thread may have run a new program.
                let place = self.place(copy.as_deref(), (pid, tid), time, out);
                self.waits.insert(tid, Wait { copy, reason, place, era: self.era(out) });
                return;
            }
            Fact::Code(key, code) => return self.resolver.define_code(key, code),
            Fact::Note(note) => return out.note(note),
            Fact::Renamed { name, is_pythons } => {
                if pid == tid && !is_pythons {
                    self.process_names.insert(pid, name.clone());
                }
                return self.name_thread(pid, tid, &name, out);
            }
            Fact::Program { parent, name, command } => {
                self.resolver.forget(pid);
                self.process_names.insert(pid, name.clone());
                self.name_thread(pid, pid, &name, out);
                let kind = Kind::ProcessStart { parent, command: out.names.string(&command) };
                (self.wanted.processes.then_some(SystemEvent::ProcessCreate), kind)
            }
            Fact::ProcessEnd { status } => (
                self.wanted.processes.then_some(SystemEvent::ProcessDelete),
                crate::exit::process_end(status),
            ),
            Fact::ThreadStart { name } => {
                self.name_thread(pid, tid, &name, out);
                (self.wanted.threads.then_some(SystemEvent::ThreadCreate), Kind::ThreadStart)
            }
            Fact::ThreadEnd => {
                (self.wanted.threads.then_some(SystemEvent::ThreadDelete), Kind::ThreadEnd)
            }
            Fact::Mapped(mapped) => {
                let (start, size) =
                    (mapped.mapping.start, mapped.mapping.end - mapped.mapping.start);
                let is_wanted = self.wanted.modules && !mapped.mapping.is_anonymous();
                let module =
                    if is_wanted { mapped.module(&mut out.names) } else { Default::default() };
                self.resolver.map(pid, mapped);
                (
                    is_wanted.then_some(SystemEvent::ImageLoad),
                    Kind::ModuleLoad { module, start, size },
                )
            }
        };
        if let Some(event) = event {
            self.push(event, time, tid, StackId::NONE, kind, out);
        }
        match kind {
            // The first thread's name stays for the events of its process.
            Kind::ThreadEnd if pid != tid => self.forget_thread(tid, out),
            Kind::ProcessEnd { .. } => {
                self.forget_thread(pid, out);
                self.process_names.remove(&pid);
                self.resolver.forget(pid);
            }
            _ => {}
        }
    }

    /// Changes when ids become void, and when code must be used again to be kept.
    fn era(&self, out: &Collector) -> (u32, u32) {
        (out.generation(), self.resolver.code_epoch())
    }

    fn forget_thread(&mut self, tid: u32, out: &mut Collector) {
        self.waits.remove(&tid);
        out.threads.remove(&tid);
    }

    fn name_thread(&mut self, pid: u32, tid: u32, name: &str, out: &mut Collector) {
        let process = self.process_names.get(&pid).map_or(name, String::as_str);
        let thread = out.names.thread(pid, tid, process, name);
        out.threads.insert(tid, thread);
    }

    fn place(
        &mut self,
        copy: Option<&ThreadCopy>,
        (pid, tid): (u32, u32),
        time: Nanos,
        out: &mut Collector,
    ) -> Position {
        let place = copy.map(|copy| copy.resolve(pid, time, &mut self.resolver, out));
        if place.is_some_and(|place| !place.task.is_none()) {
            self.observer.saw_task(pid, tid);
        }
        place.unwrap_or_default()
    }

    fn record_ready(
        &mut self,
        copy: Option<&ThreadCopy>,
        ids @ (_, tid): (u32, u32),
        time: Nanos,
        running: Nanos,
        runnable: Nanos,
        out: &mut Collector,
    ) {
        let Position { stack, task, step, gil } = self.place(copy, ids, time, out);
        if runnable > 0 && self.wanted.waits {
            let (state, reason) = (State::Runnable, WaitReason::Preempted);
            let kind = Kind::WaitSample { duration: runnable, state, reason, task, step, gil };
            self.push(SystemEvent::SampledWait, time - running, tid, stack, kind, out);
        }
        if running > 0 && self.wanted.samples {
            let kind = Kind::Sample { duration: running, period: running, task, step, gil };
            self.push(SystemEvent::SampledProfile, time, tid, stack, kind, out);
            if stack.is_none() && self.wanted.sample_stacks {
                out.lose(Loss::MissingStack, 1, time, time);
            }
        }
    }

    fn record_wait(
        &mut self,
        ids @ (_, tid): (u32, u32),
        time: Nanos,
        duration: Nanos,
        out: &mut Collector,
    ) {
        let Some(mut wait) = self.waits.remove(&tid) else { return };
        if wait.era != self.era(out) {
            wait.place = self.place(wait.copy.as_deref(), ids, time, out);
            wait.era = self.era(out);
        }
        let (Position { stack, task, step, gil }, reason) = (wait.place, wait.reason);
        if self.wanted.waits {
            let kind =
                Kind::WaitSample { duration, state: State::Blocked, reason, task, step, gil };
            self.push(SystemEvent::SampledWait, time, tid, stack, kind, out);
        }

        self.waits.insert(tid, wait);
    }

    fn push(
        &mut self,
        event: SystemEvent,
        time: Nanos,
        tid: u32,
        stack: StackId,
        kind: Kind,
        out: &mut Collector,
    ) {
        let thread = out.threads.get(&tid).copied().unwrap_or(ThreadId::NONE);
        let event_type = self.types.id(event, &mut out.names);
        out.push(Event { time, thread, stack, event_type, kind, ..Event::default() });
    }
}
