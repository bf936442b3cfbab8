//! Turns one thread's records into events.

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{
    Event, Frame, FrameId, Function, FunctionKind, Interner, Kind, Loss, Nanos, PerGeneration,
    Phase, Present, StackId, Task, TaskId, ThreadId, Value,
};

use super::output::{Opcode, Output};
use super::presents::{Begun, OpenPresents};
use crate::clock::Scale;
use crate::record::{Body, FUNCTION_ENTRIES, Head, tag};
use crate::{Events, PresentNews, os};

/// More than the longest stack that a process sends.
const MAX_STACK_WORDS: usize = 1 << 20;
/// More than any interpreter can nest. Ending the open calls must stay quick.
const MAX_DEPTH: u32 = 1 << 22;
const MAX_ANNOUNCED: usize = 1 << 16;
const MAX_NOTES: usize = 4;

/// What the streams of one process share.
pub struct ProcessState {
    pid: u32,
    identity: os::Identity,
    /// The keys of the functions that have had their `PythonFunction` event.
    announced: FxHashSet<u32>,
    notes: Vec<String>,
    pub presents: OpenPresents,
}

impl ProcessState {
    pub fn new(pid: u32, identity: os::Identity) -> Self {
        let presents = OpenPresents::new(pid, identity.name());
        Self { pid, identity, announced: FxHashSet::default(), notes: Vec::new(), presents }
    }

    pub fn note(&mut self, sentence: &str, output: &mut Output) {
        if self.notes.len() < MAX_NOTES && !self.notes.iter().any(|known| known == sentence) {
            self.notes.push(sentence.into());
            output.collector.note(format!("process {}: {sentence}", self.pid));
        }
    }
}

#[derive(Default)]
pub struct Stream {
    tid: u32,
    /// `thread` and `frames` are of this generation. It is checked once a poll, not for each call.
    ids: PerGeneration<()>,
    thread: ThreadId,
    /// The names that `thread` has, for when the thread is gone and the generation has changed.
    names: (Box<str>, Box<str>),
    /// By entry. `frames` is filled from `definitions` on demand.
    definitions: FxHashMap<usize, Definition>,
    frames: Vec<FrameId>,
    /// The records of the next event's stack, which may arrive in a later generation.
    stack: Vec<u64>,
    /// The name of the next mark's task, or nothing.
    task: String,
    depth: u32,
    has_started: bool,
    pub last: Nanos,
}

struct Definition {
    name: Box<str>,
    file: Box<str>,
    first_line: u32,
    is_python: bool,
}

impl Definition {
    fn of(body: &Body) -> Self {
        let (name, file) =
            (String::from_utf8_lossy(body.first), String::from_utf8_lossy(body.second));
        let is_python = body.large >> 32 != 0;
        Self { name: name.into(), file: file.into(), first_line: body.small, is_python }
    }

    fn frame(&self, line: u32, names: &mut Interner) -> FrameId {
        let named = Function { name: names.string(&self.name), ..Function::default() };
        let function = if self.is_python {
            let file = names.string(&self.file);
            Function { kind: FunctionKind::Python, file, first_line: self.first_line, ..named }
        } else {
            Function { module: names.module(&self.file, ""), ..named }
        };
        let function = names.intern(function);
        names.intern(Frame { function, line, ..Frame::default() })
    }
}

impl Stream {
    pub fn new(process: &ProcessState, inner_tid: u32) -> Self {
        let name = process.identity.name();
        Self {
            tid: process.identity.tid(inner_tid),
            names: (name.into(), name.into()),
            ..Self::default()
        }
    }

    /// As of the last [`Self::prepare`].
    pub fn thread(&self) -> ThreadId {
        self.thread
    }

    pub fn has_open_calls(&self) -> bool {
        self.depth > 0
    }

    /// Brings the ids up to date. It comes before anything else in a poll.
    pub fn prepare(&mut self, process: &ProcessState, output: &mut Output) {
        let collector = &mut *output.collector;
        self.ids.get_or_renew(&collector.names, |()| {
            self.thread = ThreadId::NONE;
            self.frames.clear();
        });
        let names = &mut collector.names;
        let living = collector.threads.get(&self.tid).copied();
        let known = living.filter(|&known| names[known].pid == process.pid).or_else(|| {
            self.thread.is_none().then(|| names.recent_thread(process.pid, self.tid)).flatten()
        });
        match known {
            Some(known) if known != self.thread => {
                let row = names[known];
                self.names = ((*names[row.process]).into(), (*names[row.name]).into());
                self.thread = known;
            }
            None if self.thread.is_none() => {
                self.thread = names.thread(process.pid, self.tid, &self.names.0, &self.names.1);
            }
            _ => {}
        }
        self.last = self.last.max(output.floor);
    }

    /// The returns that end the open calls may have been dropped.
    pub fn resume_after_gap(&mut self, output: &mut Output) {
        self.stack.clear();
        self.task.clear();
        self.end_calls(output);
    }

    pub fn end_calls(&mut self, output: &mut Output) {
        while self.depth > 0 {
            self.leave(output);
        }
    }

    pub fn end(&mut self, output: &mut Output) {
        self.end_calls(output);
        self.set_started(false, output);
    }

    /// Returns how many words it has used: all, or those up to the output's limit.
    pub fn decode(
        &mut self,
        words: &[u64],
        base: u64,
        scale: Scale,
        process: &mut ProcessState,
        output: &mut Output,
    ) -> usize {
        let mut rest = words;
        while let Some((&word, after)) = rest.split_first() {
            let head = Head(word);
            let time = scale.time(base.wrapping_add(head.elapsed()));
            if time > output.limit {
                break;
            }
            self.last = self.last.max(time);
            let after = match head.tag() {
                tag::CALL => self.call(head.argument(), output).map(|()| after),
                tag::RETURN => {
                    self.leave(output);
                    Some(after)
                }
                tag::THREAD_START | tag::THREAD_STOP => {
                    self.set_started(head.tag() == tag::THREAD_START, output);
                    Some(after)
                }
                _ => Body::split(head, after).and_then(|(body, after)| {
                    let record = &rest[..rest.len() - after.len()];
                    self.record_with_body(record, body, process, output).map(|()| after)
                }),
            };
            rest = after.unwrap_or_else(|| {
                output.collector.lose(Loss::Undecodable, 1, self.last, self.last);
                &[]
            });
        }
        output.words += words.len() - rest.len();
        words.len() - rest.len()
    }

    #[inline]
    fn call(&mut self, entry: usize, output: &mut Output) -> Option<()> {
        let frame = match self.frames.get(entry) {
            Some(&frame) if !frame.is_none() => frame,
            _ => self.intern(entry, output)?,
        };
        self.set_started(true, output);
        self.depth = Some(self.depth + 1).filter(|&depth| depth <= MAX_DEPTH)?;
        let stack = self.take_stack(output);
        if output.events.any_of(Events::PUSH) {
            let event = Event { stack, ..self.event(Events::PUSH, Opcode::Info, output) };
            match output.events.any_of(Events::POP) {
                true => output.collector.push(Event { kind: Kind::Call { frame }, ..event }),
                false => push_lone_call(event, frame, output),
            }
        }
        Some(())
    }

    #[cold]
    fn intern(&mut self, entry: usize, output: &mut Output) -> Option<FrameId> {
        let definition = self.definitions.get(&entry)?;
        self.frames.resize(self.frames.len().max(entry + 1), FrameId::NONE);
        self.frames[entry] = definition.frame(definition.first_line, &mut output.collector.names);
        Some(self.frames[entry])
    }

    /// A return from a call that began before the recording, or in a gap, is no event.
    #[inline]
    fn leave(&mut self, output: &mut Output) {
        let stack = self.take_stack(output);
        let Some(depth) = self.depth.checked_sub(1) else { return };
        self.depth = depth;
        if output.events.any_of(Events::POP) {
            let kind =
                if output.events.any_of(Events::PUSH) { Kind::Return } else { Kind::Generic };
            let event = Event { kind, stack, ..self.event(Events::POP, Opcode::Info, output) };
            output.collector.push(event);
        }
    }

    #[inline]
    fn set_started(&mut self, started: bool, output: &mut Output) {
        if self.has_started != started {
            self.has_started = started;
            self.push_thread_event(output);
        }
    }

    #[cold]
    fn push_thread_event(&mut self, output: &mut Output) {
        if output.events.any_of(Events::THREAD) {
            let opcode = if self.has_started { Opcode::Start } else { Opcode::Stop };
            let payload = output.collector.tagged(|out| out.unsigned("ThreadID", self.tid.into()));
            let event = Event { payload, ..self.event(Events::THREAD, opcode, output) };
            output.collector.push(event);
        }
    }

    fn record_with_body(
        &mut self,
        record: &[u64],
        body: Body,
        process: &mut ProcessState,
        output: &mut Output,
    ) -> Option<()> {
        match Head(record[0]).tag() {
            tag::FUNCTION => self.define(&body, process, output),
            tag::FRAME if self.stack.len() < MAX_STACK_WORDS => {
                self.stack.extend_from_slice(record)
            }
            tag::TASK => {
                self.task.clear();
                self.task.push_str(&String::from_utf8_lossy(body.first));
            }
            tag::MARK => self.mark(Events::MARK, &body, output),
            tag::STACK_SAMPLE => self.mark(Events::STACK_SAMPLE, &body, output),
            tag::PRESENT => {
                let begun = Begun {
                    time: self.last,
                    swapchain: body.large,
                    number: body.small,
                    present: Present::decode(body.first),
                    tid: self.tid,
                    thread: PerGeneration::new(&output.collector.names, self.thread),
                };
                process.presents.begin(begun, output);
            }
            tag::PRESENT_NEWS => {
                let news = PresentNews::decode(body.first)?;
                process.presents.hear((body.large, body.small), news, self.last, output);
            }
            tag::FILTER => {
                output.filters.hear(&String::from_utf8_lossy(body.first), body.small != 0);
            }
            tag::NOTE => process.note(&String::from_utf8_lossy(body.first), output),
            _ => return None,
        }
        Some(())
    }

    fn define(&mut self, body: &Body, process: &mut ProcessState, output: &mut Output) {
        let (key, definition) = (body.large as u32, Definition::of(body));
        self.set_started(true, output);
        if process.announced.len() == MAX_ANNOUNCED {
            process.announced.clear();
        }
        if output.events.any_of(Events::FUNCTION) && process.announced.insert(key) {
            let payload = output.collector.tagged(|out| {
                out.unsigned("FunctionID", key.into());
                out.put("BeginAddress", &Value::Hex(0)).put("EndAddress", &Value::Hex(0));
                out.unsigned("LineNumber", definition.first_line.into());
                out.text("SourceFile", &definition.file);
                out.text("Name", &definition.name);
                out.unsigned("IsPythonCode", definition.is_python.into());
            });
            let event = Event { payload, ..self.event(Events::FUNCTION, Opcode::Info, output) };
            output.collector.push(event);
        }
        let entry = key as usize % FUNCTION_ENTRIES;
        if let Some(stale) = self.frames.get_mut(entry) {
            *stale = FrameId::NONE;
        }
        self.definitions.insert(entry, definition);
    }

    fn mark(&mut self, which: Events, body: &Body, output: &mut Output) {
        let stack = self.take_stack(output);
        let task = self.take_task(output);
        if !output.events.any_of(which) {
            return;
        }
        self.set_started(true, output);
        let (phase, opcode) = match body.small {
            1 => (Phase::Begin, Opcode::Start),
            2 => (Phase::End, Opcode::Stop),
            _ => (Phase::Instant, Opcode::Info),
        };
        let text = String::from_utf8_lossy(body.first);
        let payload = output.collector.tagged(|out| {
            out.text("Mark", &text);
            out.0.extend_from_slice(body.second);
        });
        let kind = match which {
            Events::MARK => Kind::Mark {
                name: output.collector.names.string(&text),
                phase,
                range: body.large,
                task,
            },
            _ => Kind::Generic,
        };
        let event = Event { kind, stack, payload, ..self.event(which, opcode, output) };
        output.collector.push(event);
    }

    fn take_task(&mut self, output: &mut Output) -> TaskId {
        if self.task.is_empty() {
            return TaskId::NONE;
        }
        let name = output.collector.names.string(&self.task);
        self.task.clear();
        output.collector.names.intern(Task { name, ..Task::default() })
    }

    #[inline]
    fn take_stack(&mut self, output: &mut Output) -> StackId {
        if self.stack.is_empty() { StackId::NONE } else { self.intern_stack(output) }
    }

    #[cold]
    fn intern_stack(&mut self, output: &mut Output) -> StackId {
        let (mut frames, mut rest) = (Vec::new(), &self.stack[..]);
        while let Some((&head, words)) = rest.split_first()
            && let Some((body, after)) = Body::split(Head(head), words)
        {
            rest = after;
            frames.push(if body.first.is_empty() {
                output.collector.lose(Loss::CutStack, 1, self.last, self.last);
                output.collector.names.cut_frame()
            } else {
                Definition::of(&body).frame(body.large as u32, &mut output.collector.names)
            });
        }
        self.stack.clear();
        output.collector.names.stack(frames)
    }

    #[inline]
    fn event(&self, which: Events, opcode: Opcode, output: &mut Output) -> Event {
        let event_type = output.type_of(which, opcode);
        Event { time: self.last, thread: self.thread, event_type, ..Event::default() }
    }
}

/// Without returns it cannot be a [`Kind::Call`], which says that one follows.
#[cold]
fn push_lone_call(event: Event, frame: FrameId, output: &mut Output) {
    let names = &output.collector.names;
    let name = names[names[names[frame].function].name].clone();
    let payload = output.collector.tagged(|out| out.text("Name", &name));
    output.collector.push(Event { payload, ..event });
}
