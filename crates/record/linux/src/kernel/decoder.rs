//! Turns each record of the hooks into events.

use stackloom_model::{Collector, Event, Kind, Loss, Nanos, PerGeneration, StackId, TypeId, Waker};

use super::activity::{Cause, Preemption};
use super::blocked_files::BlockedFiles;
use super::family::Family;
use super::faults;
use super::presents::{self, Presents};
use super::probes::{Probe, ProbeKind};
use super::records::{Body, CopiedStack, Head, Record, SocketBody};
use super::request_events::Sender;
use super::request_tasks::RequestTasks;
use super::requests::{Requests, Traffic};
use super::scheduling::Scheduling;
use super::stacks::StackNamer;
use super::summing::Summing;
use crate::exit::process_end;
use crate::thread_copy::Position;
use crate::{Economy, Options, Stacks, SystemEvent};

const BRIEF_PROGRAM: Nanos = 40_000_000;
/// After one new thread or task, others are expected for this long.
const MORE_TO_COME: Nanos = 1_000_000_000;
/// A send that was preempted returns within this time of getting a CPU again.
const REST_OF_SEND: Nanos = 200_000;
/// The functions that run bytecode.
const EVALUATOR_PREFIXES: [&str; 2] = ["_PyEval_EvalFrameDefault", "_TAIL_CALL_"];

pub struct Decoder {
    pub family: Family,
    pub stacks: StackNamer,
    pub scheduling: Scheduling,
    pub summing: Summing,
    pub probes: Vec<Probe>,
    pub presents: Presents,
    pub requests: Requests,
    request_tasks: RequestTasks,
    blocked_files: BlockedFiles,
    /// With what `set_enabled` has changed.
    pub options: Options,
    /// Until when there may be things that must be read while they last: a brief program, a new
    /// thread or an asyncio task.
    pub attentive_until: Nanos,
    probe_types: PerGeneration<Vec<TypeId>>,
    payload: Vec<u8>,
}

impl Decoder {
    pub fn new(family: Family, stacks: StackNamer, probes: Vec<Probe>, options: Options) -> Self {
        Self {
            family,
            stacks,
            scheduling: Scheduling::default(),
            summing: Summing::new(options.economy),
            probes,
            presents: Presents::default(),
            requests: Requests::default(),
            request_tasks: RequestTasks::default(),
            blocked_files: BlockedFiles::default(),
            options,
            attentive_until: 0,
            probe_types: PerGeneration::default(),
            payload: Vec::new(),
        }
    }

    pub fn decode(&mut self, Record { head, body, stack }: Record, out: &mut Collector) {
        let (pid, tid, time) = (head.pid, head.tid, head.time);
        let follows_starts = self.options.economy != Economy::Light;
        match body {
            Body::Ledger(ledger) => {
                return self.summing.read(
                    head,
                    ledger,
                    &mut self.scheduling,
                    &mut self.family,
                    out,
                );
            }
            Body::Exit { .. } if !self.family.processes.contains_key(&pid) => return,
            Body::Exec { command } => {
                if follows_starts {
                    self.attentive_until = self.attentive_until.max(time + BRIEF_PROGRAM);
                }
                self.requests.end_process(pid, time, out);
                // The stack must be read against the new program, so its start is recorded after.
                let stack = stack
                    .map(|copied| self.stacks.position(head, &copied, &mut self.family, out).stack);
                return self.family.exec(pid, command, time, stack.unwrap_or_default(), out);
            }
            Body::Code(code, data) => {
                return self.stacks.define_code(head, code, data, &mut self.family);
            }
            // Unlike the others, this does not show that the thread is running.
            Body::File(path) => {
                let thread = self.family.thread(pid, tid, time, out).id;
                // That of a wait from a ledger comes when the wait has ended.
                let head = Head { time: time.max(self.summing.promised()), ..*head };
                return self.blocked_files.push(&head, path, thread, out);
            }
            _ => {}
        }
        if head.untraced == 0 && self.options.switches.is_some() {
            Scheduling::saw_running(head, &mut self.family, out);
        }
        let position = stack.as_ref().map_or_else(Position::default, |copied| {
            self.family.thread(pid, tid, time, out);
            self.stacks.position(head, copied, &mut self.family, out)
        });
        let lacks_python = stack
            .as_ref()
            .is_some_and(|copied| self.lacks_python(pid, copied, position.stack, out));
        // The frames of a wait can still be read.
        if lacks_python && !matches!(body, Body::Switch(_)) {
            out.lose(Loss::MissingPythonFrames, 1, time, time);
        }
        if !position.task.is_none() || follows_starts && matches!(body, Body::Fork(_)) {
            self.attentive_until = time + MORE_TO_COME;
        }
        let stack_for =
            |wanted| if wanted == Some(Stacks::With) { position.stack } else { StackId::NONE };
        match body {
            Body::Switch(switch) => {
                self.scheduling.switch(head, switch, position, lacks_python, &mut self.family, out)
            }
            Body::Wake(wake) => {
                self.scheduling.wake(head, wake, position.stack, &mut self.family, out)
            }
            Body::Sample { probe } => self.probe_event(head, probe as usize, &[], position, out),
            Body::Tracepoint { probe, payload } => {
                self.probe_event(head, probe as usize, payload, position, out)
            }
            Body::Fork(child) => {
                let stacks = [self.options.processes, self.options.threads].map(stack_for);
                self.family.fork((pid, tid), child.pid, child.tid, time, stacks, out);
                if let (Some(parent), Some(_)) = (self.family.threads.get(&tid), self.options.wakes)
                {
                    let cause = Cause {
                        by: Waker::Thread,
                        thread: parent.id,
                        stack: stack_for(self.options.wakes),
                        time,
                    };
                    Scheduling::make_runnable(head, child, cause, &mut self.family, out);
                }
            }
            Body::Exit { code } => {
                let thread = self.family.thread(pid, tid, time, out).id;
                if head.detail != 0 {
                    self.requests.end_process(pid, time, out);
                }
                self.family.end_thread(tid, time, stack_for(self.options.threads), out);
                if head.detail != 0 {
                    self.family.end_process(pid, time, out);
                    if self.options.processes.is_some() {
                        let event_type =
                            self.family.types.id(SystemEvent::ProcessDelete, &mut out.names);
                        let (stack, kind) =
                            (stack_for(self.options.processes), process_end(Some(code)));
                        out.push(Event {
                            time,
                            thread,
                            stack,
                            event_type,
                            kind,
                            ..Event::default()
                        });
                    }
                }
            }
            Body::Present { swapchain } => presents::push(head, swapchain, &mut self.family, out),
            Body::Socket(socket, bytes) => {
                let position = stack.map(|copied| Position { step: copied.head.step, ..position });
                self.socket(head, socket, bytes, position, out)
            }
            Body::Job(bytes) => {
                self.family.thread(pid, tid, time, out);
                self.requests.follow_job(head, bytes, out)
            }
            Body::LateStack => self.summing.add_late_stack(head, position, &mut self.family, out),
            Body::Exec { .. } | Body::Code(..) | Body::File(_) | Body::Ledger(_) => {}
        }
    }

    fn socket(
        &mut self,
        head: &Head,
        socket: &SocketBody,
        bytes: &[u8],
        position: Option<Position>,
        out: &mut Collector,
    ) {
        // The hook runs as the call ends. A server that it woke may have had the CPU meanwhile.
        let was_in_this_send = |preemption: &Preemption| {
            socket.is_send != 0
                && preemption.call == i64::from(socket.call)
                && preemption.first_argument as u32 == socket.descriptor
                && head.time < preemption.until + REST_OF_SEND
        };
        let preemption = self.family.thread(head.pid, head.tid, head.time, out).preemption.take();
        let began = preemption.filter(was_in_this_send).map_or(head.time, |it| it.from);

        let coroutine = position.and_then(|_| self.stacks.last_coroutine(&self.family));
        let sender = position.map(|Position { stack, task, step, .. }| {
            let task = coroutine.map_or(task, |frame| {
                self.request_tasks.task(head.pid, &frame, task, &mut out.names)
            });
            let step = if task.is_none() { step } else { 0 };
            Sender { stack, task, step, generation: out.names.generation(), ..Sender::of(head) }
        });
        if let (Some(frame), true) = (coroutine, socket.is_accepted != 0) {
            self.request_tasks.has_answered(head.pid, &frame, &out.names);
        }
        let is_python = self.family.resolver.interpreter(head.pid).is_some();
        self.requests.follow(Traffic { head, socket, bytes, began, sender, is_python }, out);
    }

    /// Whether the thread ran Python code of which the hook found no frame, as happens until the
    /// hooks have been told of a new interpreter.
    fn lacks_python(
        &self,
        pid: u32,
        copied: &CopiedStack,
        stack: StackId,
        out: &Collector,
    ) -> bool {
        if copied.head.thread_state != 0 || self.family.resolver.interpreter(pid).is_none() {
            return false;
        }
        let names = &out.names;
        let callers = std::iter::successors(Some(stack), |&stack| Some(names[stack].caller));
        callers.take_while(|stack| !stack.is_none()).any(|stack| {
            let function = names[names[stack].frame].function;
            let name = &names[names[function].name];
            EVALUATOR_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        })
    }

    fn probe_event(
        &mut self,
        head: &Head,
        index: usize,
        payload: &[u8],
        position: Position,
        out: &mut Collector,
    ) {
        let Some(probe) = self.probes.get(index) else { return };
        let Position { stack, task, step, gil } = position;
        if probe.settings.stack != 0 && stack.is_none() {
            out.lose(Loss::MissingStack, 1, head.time, head.time);
        }
        let thread = self.family.thread(head.pid, head.tid, head.time, out);
        let mut event = Event {
            time: head.time,
            thread: thread.id,
            stack,
            cpu: Some(head.cpu),
            ..Event::default()
        };
        let unknown = |types: &mut Vec<TypeId>| *types = vec![TypeId::NONE; self.probes.len()];
        let event_type = &mut self.probe_types.get_or_renew(&out.names, unknown)[index];
        match &probe.kind {
            ProbeKind::MapCall { .. } => return thread.map_call = stack,
            &ProbeKind::Timer { period } => {
                *event_type = self.family.types.id(SystemEvent::SampledProfile, &mut out.names);
                event.kind = Kind::Sample { duration: period, period, task, step, gil };
            }
            ProbeKind::Faults => {
                if event_type.is_none() {
                    *event_type = out.names.event_type(faults::event_type());
                }
                (event.kind, event.stack) =
                    (faults::kind(head.detail), faults::user_part(stack, &out.names));
            }
            ProbeKind::Counter { counter, .. } => {
                event.payload = out.tagged(|fields| fields.unsigned("count", counter.period))
            }
            ProbeKind::Tracepoint { id, .. } => {
                // The kernel lent the common fields' place to the hook. Its flags are not kept.
                self.payload.clear();
                self.payload
                    .extend(u32::from(*id).to_le_bytes().into_iter().chain(head.tid.to_le_bytes()));
                self.payload.extend_from_slice(payload.get(8..).unwrap_or_default());
                event.payload = out.bytes(&self.payload);
            }
        }
        if let (
            ProbeKind::Counter { event_type: row, .. }
            | ProbeKind::Tracepoint { event_type: row, .. },
            true,
        ) = (&probe.kind, event_type.is_none())
        {
            *event_type = out.names.intern(row.clone());
        }
        out.push(Event { event_type: *event_type, ..event });
    }
}
