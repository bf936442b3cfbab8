//! Turns the sampler's facts into events.

use rustc_hash::FxHashMap;
use stackloom_model::{
    Collector, Event, EventType, Kind, Nanos, Position, StackId, State, WaitReason,
};
use stackloom_resolve::Resolver;
use stackloom_resolve::windows::Files;

use crate::Options;
use crate::facts::{Dated, Fact, Spent, ThreadCopy};

const SAMPLE: &str = "SampledProfile";
const WAIT: &str = "SampledWait";

pub struct Events {
    pub resolver: Resolver,
    pub wanted: Options,
    files: Files,
    /// By pid: its name, and the thread that stands for it.
    processes: FxHashMap<u32, (String, u32)>,
}

impl Events {
    pub fn new(files: Files, wanted: Options) -> Self {
        Self {
            resolver: Resolver::new(files.clone()),
            wanted,
            files,
            processes: FxHashMap::default(),
        }
    }

    pub fn record(&mut self, Dated { time, pid, tid, fact }: Dated, out: &mut Collector) {
        let Options { lifetimes, modules, .. } = self.wanted;
        let (is_wanted, name, kind) = match fact {
            Fact::Seen(copy, spent) => {
                return self.record_look(&copy, spent, (pid, tid), time, out);
            }
            Fact::Code(key, code) => return self.resolver.define_code(key, code),
            Fact::Note(note) => return out.note(note),
            Fact::Renamed(name) => return self.name_thread(pid, tid, Some(&name), out),
            Fact::ProcessStart { parent, name, command } => {
                self.processes.insert(pid, (name, tid));
                self.name_thread(pid, tid, None, out);
                let command = out.names.string(&command);
                (lifetimes, "ProcessCreate", Kind::ProcessStart { parent, command })
            }
            Fact::ProcessEnd { status } => {
                (lifetimes, "ProcessDelete", Kind::ProcessEnd { status, signal: 0 })
            }
            Fact::ThreadStart => {
                self.name_thread(pid, tid, None, out);
                (lifetimes, "ThreadCreate", Kind::ThreadStart)
            }
            Fact::ThreadEnd => (lifetimes, "ThreadDelete", Kind::ThreadEnd),
            Fact::Mapped(mapped) => {
                let mapped = self.files.open(&mapped);
                let (start, end) = (mapped.mapping.start, mapped.mapping.end);
                let module = mapped.module(&mut out.names);
                self.resolver.map(pid, mapped);
                (modules, "ImageLoad", Kind::ModuleLoad { module, start, size: end - start })
            }
        };
        if is_wanted {
            push(name, time, tid, StackId::NONE, kind, out);
        }
        match kind {
            // The first thread's name stays for the events of its process.
            Kind::ThreadEnd if self.processes.get(&pid).is_some_and(|it| it.1 != tid) => {
                out.threads.remove(&tid);
            }
            Kind::ProcessEnd { .. } => {
                out.threads.remove(&tid);
                self.processes.remove(&pid);
                self.resolver.forget(pid);
            }
            _ => {}
        }
    }

    fn name_thread(&self, pid: u32, tid: u32, name: Option<&str>, out: &mut Collector) {
        let process = self.processes.get(&pid).map_or("", |process| &process.0);
        let thread = out.names.thread(pid, tid, process, name.unwrap_or(process));
        out.threads.insert(tid, thread);
    }

    fn record_look(
        &mut self,
        copy: &ThreadCopy,
        Spent { running, runnable, blocked }: Spent,
        (pid, tid): (u32, u32),
        time: Nanos,
        out: &mut Collector,
    ) {
        let Position { stack, task, step, gil } = copy.resolve(pid, time, &mut self.resolver, out);
        let stack_if = |is_wanted| if is_wanted { stack } else { StackId::NONE };
        // The analysis reads the reason for a block from its stack.
        let waits = [
            (blocked, State::Blocked, WaitReason::Other),
            (runnable, State::Runnable, WaitReason::Preempted),
        ];
        for (duration, state, reason) in waits {
            if duration > 0 && self.wanted.waits {
                let kind = Kind::WaitSample { duration, state, reason, task, step, gil };
                push(WAIT, time - running, tid, stack_if(self.wanted.wait_stacks), kind, out);
            }
        }
        if running > 0 && self.wanted.samples {
            let kind = Kind::Sample { duration: running, period: running, task, step, gil };
            push(SAMPLE, time, tid, stack_if(self.wanted.sample_stacks), kind, out);
        }
    }
}

fn push(name: &str, time: Nanos, tid: u32, stack: StackId, kind: Kind, out: &mut Collector) {
    let thread = out.threads.get(&tid).copied().unwrap_or_default();
    let named = EventType { is_sample: name == SAMPLE, ..EventType::new("System", name) };
    let event_type = out.names.event_type(named);
    out.push(Event { time, thread, stack, event_type, kind, ..Event::default() });
}
