//! The processes of a recording, and the way from a raw stack to a `StackId`.

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_cpython::{Code, CodeKey, Inspector, Interpreter, PythonFrame, RawTask};
use stackloom_model::{Collector, FrameId, Interner, Loss, Nanos, Stack, StackId, Task, TaskId};
use stackloom_symbols::{Arch, Detail, Files, NativeFrame, Symbols};

use crate::codes::Codes;
use crate::join::{greenlet_depth, join};
use crate::roles::{Cast, Role, Roles, plumbing};
use crate::{Mapped, RawStack};

/// The bytes of DWARF that may be loaded to name inlined frames.
const DEBUG_BUDGET: u64 = 32 << 20;
/// The name of a task of which only the coroutine is known.
const UNKNOWN_TASK: &str = "[unknown]";

#[derive(Default)]
struct Process {
    /// Keeps the files open until they are needed.
    files: Vec<Mapped>,
    python: Option<Python>,
}

struct Python {
    code: Mapped,
    inspector: Box<Inspector>,
}

impl Python {
    fn new(code: &Mapped) -> Option<Self> {
        Some(Self { inspector: Box::new(Inspector::new(code.interpreter()?)), code: code.clone() })
    }

    fn minor(&self) -> u32 {
        self.inspector.interpreter().offsets.layout.minor
    }
}

/// Working space that is kept from one stack to the next. All of it is leaf first.
#[derive(Default)]
struct Scratch {
    native: Vec<NativeFrame>,
    casts: Vec<Cast>,
    roles: Vec<Role>,
    inner: Vec<usize>,
    frames: Vec<FrameId>,
}

pub struct Resolver {
    symbols: Symbols,
    processes: FxHashMap<u32, Process>,
    codes: Codes,
    roles: Roles,
    generation: u32,
    scratch: Scratch,
    /// The last stack, root first. The next one mostly begins alike.
    last: Vec<(FrameId, StackId)>,
    complaints: FxHashSet<String>,
    untold: Vec<String>,
}

impl Resolver {
    pub fn new(files: impl Files + 'static) -> Self {
        let detail = Detail { debug_budget: DEBUG_BUDGET, ..Detail::default() };
        Self {
            symbols: Symbols::new(Box::new(files), detail),
            processes: FxHashMap::default(),
            codes: Codes::default(),
            roles: Roles::default(),
            generation: 0,
            scratch: Scratch::default(),
            last: Vec::new(),
            complaints: FxHashSet::default(),
            untold: Vec::new(),
        }
    }

    /// Adds a mapping over whatever lay in its range.
    pub fn map(&mut self, pid: u32, mapped: Mapped) {
        self.symbols.map(pid, mapped.mapping.clone());
        let process = self.processes.entry(pid).or_default();
        if let Some(complaint) = mapped.complaint().filter(|it| self.complaints.insert(it.clone()))
        {
            self.untold.push(complaint);
        }
        let start = mapped.mapping.start;
        process
            .python
            .take_if(|old| old.code.contains(start) && old.code.mapping != mapped.mapping);
        if process.python.is_none() {
            process.python = Python::new(&mapped);
        }
        if mapped.file.is_some() {
            process.files.retain(|old| !old.contains(start));
            process.files.push(mapped);
        }
    }

    pub fn set_mappings(&mut self, pid: u32, mappings: Vec<Mapped>) {
        mappings.into_iter().for_each(|mapped| self.map(pid, mapped));
    }

    pub fn fork(&mut self, parent: u32, child: u32) {
        self.symbols.fork(parent, child);
        let process = self.processes.get(&parent).map(|parent| Process {
            files: parent.files.clone(),
            python: parent.python.as_ref().and_then(|python| Python::new(&python.code)),
        });
        self.processes.insert(child, process.unwrap_or_default());
    }

    /// For an exec or an exit.
    pub fn forget(&mut self, pid: u32) {
        self.symbols.clear(pid);
        self.processes.remove(&pid);
    }

    fn python(&self, pid: u32) -> Option<&Python> {
        self.processes.get(&pid)?.python.as_ref()
    }

    pub fn interpreter(&self, pid: u32) -> Option<&Interpreter> {
        Some(self.python(pid)?.inspector.interpreter())
    }

    pub fn python_processes(&self) -> Vec<u32> {
        self.processes.keys().copied().filter(|&pid| self.python(pid).is_some()).collect()
    }

    /// Lets `read` use the process's inspector, if it has an interpreter, and keeps the code that
    /// this comes across.
    pub fn inspect<T>(&mut self, pid: u32, read: impl FnOnce(&mut Inspector) -> T) -> Option<T> {
        let inspector = &mut self.processes.get_mut(&pid)?.python.as_mut()?.inspector;
        let answer = read(inspector);
        inspector.take_new_code().for_each(|(key, code)| self.codes.define(key, code));
        Some(answer)
    }

    pub fn define_code(&mut self, key: CodeKey, code: Code) {
        self.codes.define(key, code);
    }

    /// Code that is neither defined nor used for a whole epoch is dropped at its end.
    pub fn code_epoch(&self) -> u32 {
        self.codes.epoch
    }

    /// What was dropped as the last epoch ended, and must be defined again before it is used.
    pub fn take_dropped_code(&mut self) -> Vec<CodeKey> {
        std::mem::take(&mut self.codes.dropped)
    }

    pub fn outermost_coroutine(&self, leaf_first: &[PythonFrame]) -> Option<PythonFrame> {
        self.codes.outermost_coroutine(leaf_first)
    }

    /// Counts the stack as lost at `time` if it is cut.
    pub fn resolve(&mut self, raw: &RawStack, time: Nanos, out: &mut Collector) -> StackId {
        self.keep_up(out);
        self.symbols.follow_jit(raw.pid, time);
        self.symbols.advance(time);
        let names = &mut out.names;
        self.scratch.frames.clear();
        self.scratch.native.clear();
        let unwound = raw.registers.is_none_or(|registers| {
            self.symbols.unwind(Arch::HOST, raw.pid, registers, raw.stack, &mut self.scratch.native)
        });
        let is_whole = self.add_frames(raw, unwound, names);
        if !is_whole || raw.python_cut {
            self.scratch.frames.push(names.cut_frame());
            out.lose(Loss::CutStack, 1, time, time);
        }
        self.intern_frames(&mut out.names)
    }

    /// Says whether the native frames reach the root, which for a greenlet is its own.
    fn add_frames(&mut self, raw: &RawStack, unwound: bool, names: &mut Interner) -> bool {
        let Scratch { native, casts, roles, inner, frames } = &mut self.scratch;
        let python = self.processes.get(&raw.pid).and_then(|process| process.python.as_ref());
        let minor = python.map_or(0, Python::minor);
        let interpreter_at =
            |ip| python.map(|python| &python.code).filter(|code| code.contains(ip));

        casts.clear();
        for &NativeFrame { ip, .. } in native.iter() {
            let interpreter = interpreter_at(ip);
            let frame = self.symbols.frames(raw.pid, ip, false, names)[0];
            casts.push(self.roles.cast(
                frame,
                (raw.pid, ip),
                interpreter,
                &mut self.symbols,
                names,
            ));
        }
        roles.clear();
        roles.extend(casts.iter().map(|cast| cast.role));
        let greenlet = greenlet_depth(roles);
        roles.truncate(greenlet.unwrap_or(usize::MAX));
        // A thread that has yet to run is at the end of `clone`, where glibc has no unwind entry.
        let name = |cast: &Cast| &names[names[names[cast.shown].function].name];
        let is_unborn = matches!(&casts[..], [only] if only.role == Role::CLibrary && name(only).contains("clone"));
        let is_whole = unwound || is_unborn || greenlet.is_some();
        join(native, roles, raw.python, is_whole && !raw.python_cut, inner);

        let mut last = None;
        let mut add_python =
            |frames: &mut Vec<FrameId>, run: &[PythonFrame], names: &mut Interner| {
                frames.extend(run.iter().map(|frame| {
                    match last {
                        Some((same, id)) if same == (frame.code, frame.offset) => id,
                        _ => {
                            last.insert((
                                (frame.code, frame.offset),
                                self.codes.frame(frame, minor, names),
                            ))
                            .1
                        }
                    }
                }));
            };
        let mut placed = 0;
        let leaves = inner.partition_point(|&count| count == 0);
        for (index, is_hidden) in plumbing(roles, leaves).enumerate() {
            add_python(frames, &raw.python[placed..inner[index]], names);
            placed = inner[index];
            let (cast, ip) = (casts[index], native[index].ip);
            match cast.role {
                // With no Python frame, as while it starts, the interpreter is all there is to see.
                _ if is_hidden && !raw.python.is_empty() => frames.push(cast.hidden),
                // The debug information of the interpreter and the C library is slow to load.
                Role::Foreign => {
                    frames.extend(self.symbols.frames(raw.pid, ip, true, names).iter().rev());
                }
                _ => frames.push(cast.shown),
            }
        }
        add_python(frames, &raw.python[placed..], names);
        is_whole
    }

    /// The stack of frames that are on no thread, such as a suspended task's.
    pub fn python_stack(
        &mut self,
        pid: u32,
        leaf_first: &[PythonFrame],
        out: &mut Collector,
    ) -> StackId {
        self.keep_up(out);
        let minor = self.python(pid).map_or(0, Python::minor);
        leaf_first.iter().rev().fold(StackId::NONE, |caller, frame| {
            let frame = self.codes.frame(frame, minor, &mut out.names);
            out.names.intern(Stack { caller, frame })
        })
    }

    /// An outermost `coroutine` that is not the `task`'s gives a task that has no name.
    pub fn task(
        &mut self,
        pid: u32,
        task: Option<&RawTask>,
        coroutine: Option<PythonFrame>,
        out: &mut Collector,
    ) -> TaskId {
        let runs = |task: &RawTask, frame: PythonFrame| {
            task.coroutine.is_some_and(|code| self.codes.are_same(code, frame.code))
        };
        let task = task.filter(|task| coroutine.is_none_or(|frame| runs(task, frame)));
        let (mut row, code) = match (task, coroutine) {
            (Some(task), _) => {
                let row = Task {
                    name: out.names.string(&task.name),
                    awaited_by: self.task(pid, task.awaited_by.as_deref(), None, out),
                    awaited_at: self.python_stack(pid, &task.awaited_at, out),
                    ..Task::default()
                };
                (row, task.coroutine)
            }
            (None, Some(frame)) => {
                (Task { name: out.names.string(UNKNOWN_TASK), ..Task::default() }, Some(frame.code))
            }
            (None, None) => return TaskId::NONE,
        };
        row.coroutine = out.names.string(code.map_or("", |code| self.codes.qualname(code)));
        out.names.intern(row)
    }

    #[inline]
    fn keep_up(&mut self, out: &mut Collector) {
        self.untold.drain(..).for_each(|complaint| out.note(complaint));
        if self.generation != out.generation() || self.codes.is_crowded() {
            self.generation = out.generation();
            self.symbols.forget_ids();
            self.roles = Roles::default();
            self.last.clear();
            self.codes.start_epoch();
            let pythons = self.processes.values_mut().filter_map(|process| process.python.as_mut());
            pythons.for_each(|python| python.inspector.forget_code());
        }
    }

    fn intern_frames(&mut self, names: &mut Interner) -> StackId {
        let root_first = self.scratch.frames.iter().rev();
        let shared = root_first.clone().zip(&self.last).take_while(|(new, old)| **new == old.0);
        self.last.truncate(shared.count());
        let mut stack = self.last.last().map_or(StackId::NONE, |node| node.1);
        for &frame in root_first.skip(self.last.len()) {
            stack = names.intern(Stack { caller: stack, frame });
            self.last.push((frame, stack));
        }
        stack
    }
}
