//! The processes of a recording, and the way from a raw stack to a `StackId`.

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_cpython::{Code, CodeKey, Inspector, Interpreter, PythonFrame, RawTask};
use stackloom_model::{
    Collector, FrameId, Interner, Loss, Nanos, PerGeneration, Stack, StackId, Task, TaskId,
};
use stackloom_symbols::{Detail, Files, Symbols};

use crate::assemble::{Assembler, Namers};
use crate::classify::Classifier;
use crate::codes::Codes;
use crate::greenlets::Greenlets;
use crate::{Mapped, RawStack};

/// The bytes of DWARF that may be loaded for lines and inlined frames.
const DEBUG_BUDGET: u64 = 128 << 20;
/// The name of a task of which only the coroutine is known.
const UNKNOWN_TASK: &str = "[unknown]";
const UNNAMED_CODE_ADVICE: &str = "Code that was generated at run time has no names, and is shown \
    as [generated code]. For names, run Node with --perf-basic-prof; the JVM with \
    -XX:+PreserveFramePointer, and then `jcmd PID Compiler.perfmap` or with \
    -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit too; or numba with \
    NUMBA_ENABLE_PROFILING=1, if its LLVM supports perf.";

#[derive(Default)]
struct Process {
    /// Keeps the files open until they are needed.
    files: Vec<Mapped>,
    python: Option<Python>,
}

struct Python {
    code: Mapped,
    inspector: Box<Inspector>,
    greenlets: Greenlets,
}

impl Python {
    fn new(code: &Mapped) -> Option<Self> {
        let inspector = Box::new(Inspector::new(code.interpreter()?));
        Some(Self { inspector, code: code.clone(), greenlets: Greenlets::default() })
    }

    fn minor(&self) -> u32 {
        self.inspector.interpreter().offsets.layout.minor
    }
}

pub struct Resolver {
    symbols: Symbols,
    processes: FxHashMap<u32, Process>,
    codes: Codes,
    assembler: Assembler,
    /// The last stack, root first. The next one mostly begins alike. When it goes stale, so do the
    /// ids in `symbols`, `codes` and `assembler`.
    last: PerGeneration<Vec<(FrameId, StackId)>>,
    complaints: FxHashSet<String>,
    untold: Vec<String>,
    has_advised_on_names: bool,
}

impl Resolver {
    pub fn new(files: impl Files + 'static) -> Self {
        let detail = Detail { lines: true, debug_budget: DEBUG_BUDGET, ..Detail::default() };
        Self {
            symbols: Symbols::new(Box::new(files), detail),
            processes: FxHashMap::default(),
            codes: Codes::default(),
            assembler: Assembler::default(),
            last: PerGeneration::default(),
            complaints: FxHashSet::default(),
            untold: Vec::new(),
            has_advised_on_names: false,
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

    /// Whether it maps a file that the process is not known to have in that place.
    pub fn is_new_file(&self, pid: u32, mapped: &Mapped) -> bool {
        let is_same = |old: &Mapped| {
            old.contains(mapped.mapping.start) && old.mapping.inode == mapped.mapping.inode
        };
        mapped.file.is_some()
            && !self.processes.get(&pid).is_some_and(|process| process.files.iter().any(is_same))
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
        let python = self.processes.get(&raw.pid).and_then(|process| process.python.as_ref());
        let mut namers = Namers {
            symbols: &mut self.symbols,
            codes: &mut self.codes,
            names: &mut out.names,
            interpreter: python.map(|python| &python.code),
            minor: python.map_or(0, Python::minor),
        };
        let assembled = self.assembler.assemble(raw, &mut namers);
        if !assembled.is_whole || raw.python_cut {
            self.assembler.frames.push(out.names.cut_frame());
            out.lose(Loss::CutStack, 1, time, time);
        }
        if let Some(root) = raw.python.last().filter(|_| assembled.is_greenlet && !raw.python_cut) {
            self.add_greenlet(raw.pid, root.address, root.code);
        }
        if assembled.has_unnamed_generated_code
            && !self.has_advised_on_names
            && !self.symbols.awaits_late_names(raw.pid)
        {
            self.has_advised_on_names = true;
            out.note(UNNAMED_CODE_ADVICE);
        }
        self.intern_frames(&mut out.names)
    }

    /// Call it as the recording ends.
    pub fn finish(&mut self, out: &mut Collector) {
        for names in self.symbols.take_late_names() {
            if names.functions.is_empty() {
                out.note(format!(
                    "{} had not been written when the recording ended, so the JVM's code has no \
                     names. To get them sooner, run `jcmd PID Compiler.perfmap`.",
                    names.module
                ));
            }
            out.late_names.push(names);
        }
    }

    fn add_greenlet(&mut self, pid: u32, root: u64, code: CodeKey) -> Option<()> {
        let python = self.processes.get_mut(&pid)?.python.as_mut()?;
        python.greenlets.add(root, self.codes.get(code)?);
        Some(())
    }

    /// The task or greenlet that runs a thread's frames, which [`Self::resolve`] has just been
    /// given. `task` is what the inspector found for their outermost coroutine.
    pub fn running_task(
        &mut self,
        pid: u32,
        task: Option<&RawTask>,
        leaf_first: &[PythonFrame],
        out: &mut Collector,
    ) -> TaskId {
        let coroutine = self.outermost_coroutine(leaf_first);
        let Some(python) = self.processes.get_mut(&pid).and_then(|it| it.python.as_mut()) else {
            return TaskId::NONE;
        };
        if coroutine.is_some() {
            python.greenlets.saw_coroutine();
            return self.task(pid, task, coroutine, out);
        }
        let root = leaf_first.last().filter(|_| python.greenlets.are_tasks());
        match root.and_then(|root| Some((root.address, self.codes.get(root.code)?))) {
            Some((root, code)) if python.greenlets.has(root, code) => {
                let name = out.names.string(&Task::greenlet_name(root));
                let coroutine = out.names.string(&code.qualname);
                out.names.intern(Task { name, coroutine, ..Task::default() })
            }
            _ => TaskId::NONE,
        }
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
                if let Some((root, code)) = task.greenlet_root.zip(task.coroutine) {
                    self.add_greenlet(pid, root, code);
                }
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
        if self.last.current(&out.names).is_none() || self.codes.is_crowded() {
            self.last = PerGeneration::new(&out.names, Vec::new());
            self.symbols.forget_ids();
            self.assembler.classifier = Classifier::default();
            self.codes.start_epoch();
            let pythons = self.processes.values_mut().filter_map(|process| process.python.as_mut());
            pythons.for_each(|python| python.inspector.forget_code());
        }
    }

    fn intern_frames(&mut self, names: &mut Interner) -> StackId {
        let last = self.last.get(names);
        let root_first = self.assembler.frames.iter().rev();
        let shared = root_first.clone().zip(&*last).take_while(|(new, old)| **new == old.0);
        last.truncate(shared.count());
        let mut stack = last.last().map_or(StackId::NONE, |node| node.1);
        for &frame in root_first.skip(last.len()) {
            stack = names.intern(Stack { caller: stack, frame });
            last.push((frame, stack));
        }
        stack
    }
}
