//! Turns the stacks and code objects that the hooks copied into the model's names.

use aya::maps::{Array, MapData};
use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_cpython::GcState;
use stackloom_model::{
    Collector, Frame, FrameId, Function, FunctionKind, Interner, Nanos, PerGeneration,
    RequestEntry, Stack, StackId, Task, TaskId,
};
use stackloom_resolve::{Code, CodeKey, PythonFrame, RawStack, RawStr};

use super::celery_tasks::is_pool_code;
use super::family::Family;
use super::program::KernelSymbols;
use super::records::{CodeBody, CopiedStack, Head, TaskName, stack_kind};
use crate::observer::Observer;
use crate::remote::Remote;
use crate::thread_copy::Position;

/// A thread's name is asked for again after twice as long each time, within these bounds.
const SHORTEST_NAME_INTERVAL: Nanos = 1_000_000;
const LONGEST_NAME_INTERVAL: Nanos = 1_000_000_000;

/// The kernel functions between a tracepoint and our hook.
const TRACER_PREFIXES: &[&str] = &[
    "bpf_prog_",
    "bpf_trace_run",
    "__bpf_trace_",
    "__traceiter_",
    "bpf_get_stack",
    "__bpf_get_stack",
];

pub struct StackNamer {
    pub observer: Observer,
    symbols: KernelSymbols,
    sent_code: Array<MapData, [u64; 4]>,
    /// With whether the frame is the tracer's own.
    kernel_frames: PerGeneration<FxHashMap<u64, (FrameId, bool)>>,
    python: Vec<PythonFrame>,
    /// The code in which servers spend each request.
    request_entries: FxHashSet<CodeKey>,
}

impl StackNamer {
    pub fn new(
        observer: Observer,
        symbols: KernelSymbols,
        sent_code: Array<MapData, [u64; 4]>,
    ) -> Self {
        Self {
            observer,
            symbols,
            sent_code,
            kernel_frames: PerGeneration::default(),
            python: Vec::new(),
            request_entries: FxHashSet::default(),
        }
    }

    /// Makes the hooks send again the code that the resolver has forgotten.
    pub fn forget_dropped_code(&mut self, family: &mut Family) {
        for key in family.resolver.take_dropped_code() {
            self.request_entries.remove(&key);
            let bucket = key.0 % u64::from(self.sent_code.len());
            let _ = self.sent_code.set(bucket as u32, [0; 4], 0);
        }
    }

    pub fn define_code(&mut self, head: &Head, body: &CodeBody, data: &[u8], family: &mut Family) {
        let mut rest = data;
        let mut part = |size: u32| rest.split_off(..size as usize).unwrap_or_default();
        let copied = Code {
            qualname: RawStr { kind: body.name_width, bytes: part(body.name_size) }.decode(),
            filename: RawStr { kind: body.file_width, bytes: part(body.file_size) }.decode(),
            first_line: body.first_line.max(0) as u32,
            flags: body.flags,
            line_table: part(body.table_size).to_vec(),
        };
        family.has_celery |= is_pool_code(&copied.filename);
        if RequestEntry::of(&copied.filename, &copied.qualname).is_some() {
            self.request_entries.insert(CodeKey(body.key));
        }
        // A hook cannot read a page that is not in memory, and has no room for huge line tables.
        let whole = (head.detail != 0)
            .then(|| {
                family.resolver.inspect(head.pid, |python| {
                    python.code_at(Remote::default().begin(head.pid), body.address)
                })?
            })
            .flatten()
            .filter(|code| {
                code.first_line == copied.first_line && code.qualname.starts_with(&copied.qualname)
            });
        if whole.is_some() || !copied.qualname.is_empty() {
            family.resolver.define_code(CodeKey(body.key), whole.unwrap_or(copied));
        }
    }

    pub fn position(
        &mut self,
        head: &Head,
        copied: &CopiedStack,
        family: &mut Family,
        out: &mut Collector,
    ) -> Position {
        self.python.clear();
        self.python.extend(copied.python.iter().map(|frame| PythonFrame {
            code: CodeKey(frame.code),
            offset: frame.offset,
            gc: GcState::from_number(frame.gc),
            address: frame.address,
            entry: frame.entry,
        }));
        let mut position = Position { gil: head.gil(), ..Position::default() };
        if copied.head.user_mode != stack_kind::NO_STACK {
            let raw = RawStack {
                pid: head.pid,
                registers: (copied.head.user_mode == stack_kind::WHOLE_STACK)
                    .then(|| copied.head.registers.into()),
                stack: copied.user,
                python: &self.python,
                python_cut: copied.head.python_cut != 0,
            };
            position.stack = family.resolver.resolve(&raw, head.time, out);
        }
        if !self.python.is_empty() {
            let TaskName { number, length, .. } = copied.head.task_name;
            // Nothing awaits a request's task, so the hook's name for it is all there is to read.
            let is_known = (number, length) != (0, 0)
                && self
                    .last_coroutine(family)
                    .is_some_and(|outermost| self.request_entries.contains(&outermost.code));
            let (resolver, thread) = (&mut family.resolver, (head.pid, head.tid));
            position.task = self.observer.task(resolver, out, thread, &self.python, is_known);
            position.task = with_name(position.task, &copied.head.task_name, &mut out.names);
            position.step = if position.task.is_none() { 0 } else { copied.head.step };
            self.learn_of_thread(head, copied, family, out);
        }
        position.stack = self.add_kernel_frames(position.stack, copied.kernel, &mut out.names);
        position
    }

    /// The outermost coroutine of the last position, if that had one.
    pub fn last_coroutine(&self, family: &Family) -> Option<PythonFrame> {
        family.resolver.outermost_coroutine(&self.python)
    }

    fn learn_of_thread(
        &mut self,
        head: &Head,
        copied: &CopiedStack,
        family: &mut Family,
        out: &mut Collector,
    ) {
        if let Some(process) = family.processes.get_mut(&head.pid)
            && !process.gils.contains(&copied.head.gil)
        {
            process.gils.push(copied.head.gil);
        }
        let Some(thread) = family.threads.get_mut(&head.tid) else { return };
        let (due, interval) = thread.name_due;
        if head.time < due {
            return;
        }
        let name = self.observer.thread_name(
            &mut family.resolver,
            head.pid,
            head.tid,
            copied.head.thread_state,
        );
        // A new thread may get its name and then block for good within a few microseconds.
        let (factor, least) = if name.is_some() { (16, SHORTEST_NAME_INTERVAL) } else { (2, 1000) };
        let interval = (interval * factor).clamp(least, LONGEST_NAME_INTERVAL);
        thread.name_due = (head.time + interval, interval);
        if name.is_some() && name != thread.python_name {
            thread.python_name = name;
            family.name_thread(head.tid, out);
        }
    }

    fn add_kernel_frames(
        &mut self,
        mut stack: StackId,
        addresses: &[u64],
        names: &mut Interner,
    ) -> StackId {
        let known = self.kernel_frames.get(names);
        for (depth, &address) in addresses.iter().enumerate().rev() {
            // A return address can be the first byte of the next function.
            let address = address - u64::from(depth > 0 && address > 0);
            let name = || kernel_frame(&self.symbols, address, names);
            let (frame, is_tracer) = *known.entry(address).or_insert_with(name);
            if is_tracer {
                break;
            }
            stack = names.intern(Stack { caller: stack, frame });
        }
        stack
    }
}

/// A task is read some time after its stack, when it may have ended or another have taken its
/// place. The name that the hook copied tells.
fn with_name(task: TaskId, copied: &TaskName, names: &mut Interner) -> TaskId {
    let row = names[task];
    let found = &*names[row.name];
    let text = &copied.text[..copied.text.len().min(copied.length as usize)];
    let is_cut = text.len() < copied.length as usize;
    let is_same = match copied.number {
        0 => {
            text.is_empty()
                || found.len() == copied.length as usize && found.as_bytes().starts_with(text)
        }
        number => {
            found.strip_prefix("Task-").and_then(|digits| digits.parse().ok()) == Some(number)
        }
    };
    if is_same || task.is_none() {
        return task;
    }
    let name = match copied.number {
        0 => format!("{}{}", String::from_utf8_lossy(text), if is_cut { "…" } else { "" }),
        number => format!("Task-{number}"),
    };
    let name = names.string(&name);
    names.intern(Task { name, coroutine: row.coroutine, ..Task::default() })
}

fn kernel_frame(symbols: &KernelSymbols, address: u64, names: &mut Interner) -> (FrameId, bool) {
    let text = symbols.name(address).unwrap_or_default();
    let (name, module) = text.split_once(' ').unwrap_or((&text, "[kernel.kallsyms]"));
    // An address would tell the trace's readers where the kernel lies.
    let unnamed = name.is_empty() || name.starts_with("0x");
    let function = Function {
        name: names.string(if unnamed { "[unknown]" } else { name }),
        kind: FunctionKind::Kernel,
        module: names.module(module, ""),
        unnamed,
        ..Function::default()
    };
    let function = names.intern(function);
    let is_tracer = TRACER_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    (names.intern(Frame { function, ..Frame::default() }), is_tracer)
}
