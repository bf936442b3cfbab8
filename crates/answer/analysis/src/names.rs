//! Turns ids into the words of a result.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;
use stackloom_model::{
    CUT_FRAME, FrameId, Function, FunctionKind, GC_FRAME, LibraryFile, StackId, Tables, ThreadId,
    import_path,
};

use crate::{PathId, Paths};

/// Frames as text, root first.
pub type StackText = Vec<Arc<str>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct ThreadName {
    pub thread: Arc<str>,
    pub process: Arc<str>,
    pub pid: u32,
    pub tid: u32,
}

/// A stack, and the gist of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Location {
    pub stack: StackText,
    /// The innermost frame of the program's own code, and what that called.
    pub place: String,
    /// The bare name of that frame.
    pub function: Arc<str>,
    /// False if the stack has no own code, so that `place` is a library's.
    pub is_own: bool,
}

/// By thread id: the last row of that thread in the same program. A thread often gets its proper
/// name only after its first events.
pub fn final_threads(tables: &Tables) -> Vec<ThreadId> {
    let mut last = FxHashMap::default();
    let rows = tables.threads.iter().enumerate().rev();
    let mut ids: Vec<_> = rows
        .map(|(id, row)| {
            *last.entry((row.pid, row.tid, row.process)).or_insert(ThreadId(id as u32))
        })
        .collect();
    ids.reverse();
    ids
}

pub fn thread_name(tables: &Tables, thread: ThreadId) -> ThreadName {
    let row = tables[thread];
    let named = [row.name, row.process].into_iter().find(|name| !name.is_none());
    let thread = match named {
        Some(name) => tables[name].clone(),
        None if thread.is_none() => "[other threads]".into(),
        None => format!("[{}]", row.tid).into(),
    };
    ThreadName { thread, process: tables[row.process].clone(), pid: row.pid, tid: row.tid }
}

/// A library's name, or a Python function's file, with its package if the name says too little.
pub fn module_name<'a>(tables: &'a Tables, function: &Function) -> &'a str {
    if function.kind != FunctionKind::Python || function.file.is_none() {
        return &tables[tables[function.module].name];
    }
    let file = &*tables[function.file];
    let skipped = usize::from(file.ends_with("__init__.py") || file.ends_with("__main__.py"));
    file.rmatch_indices(['/', '\\']).nth(skipped).map_or(file, |(slash, _)| &file[slash + 1..])
}

pub(crate) struct Names<'a> {
    pub tables: &'a Tables,
    pub paths: Paths,
    final_threads: Vec<ThreadId>,
    frames: FxHashMap<FrameId, Arc<str>>,
}

impl<'a> Names<'a> {
    pub fn new(tables: &'a Tables, plumbing: bool) -> Self {
        let (paths, final_threads) = (Paths::new(plumbing), final_threads(tables));
        Self { tables, paths, final_threads, frames: FxHashMap::default() }
    }

    pub fn path(&mut self, stack: StackId) -> PathId {
        self.paths.of(self.tables, stack)
    }

    pub fn final_thread(&self, thread: ThreadId) -> ThreadId {
        self.final_threads[thread.index()]
    }

    pub fn thread(&self, thread: ThreadId) -> ThreadName {
        thread_name(self.tables, self.final_thread(thread))
    }

    pub fn location(&mut self, path: PathId) -> Location {
        let tables = self.tables;
        let mut text = |frame| {
            self.frames.entry(frame).or_insert_with(|| tables.frame_text(frame).into()).clone()
        };
        let mut stack: StackText = self.paths.frames(path).map(&mut text).collect();
        stack.reverse();
        let own = self.paths.own_code(tables, path);
        if own == PathId::ROOT {
            return Location::default();
        }
        let frame = self.paths.leaf(own);
        let mut place = self.frame_label(frame);
        if let Some(callee) = self.callee(path, own) {
            place = format!("{place} › {callee}");
        }
        let function = tables.function_of(frame);
        Location {
            stack,
            place,
            function: tables[function.name].clone(),
            is_own: function.is_own(),
        }
    }

    /// A frame with as much of its path as tells it from other files.
    pub fn frame_label(&self, frame: FrameId) -> String {
        let tables = self.tables;
        let function = tables.function_of(frame);
        if function.kind != FunctionKind::Python || function.file.is_none() {
            return tables.frame_text(frame);
        }
        let file = &*tables[function.file];
        let library = import_path(file).filter(|_| !function.is_own());
        let file = library.unwrap_or_else(|| module_name(tables, function));
        format!("{} ({file}:{})", tables[function.name], tables[frame].line)
    }

    /// What the frame at `own` called, on the way to the leaf of `path`.
    fn callee(&self, path: PathId, own: PathId) -> Option<String> {
        let tables = self.tables;
        let function_at = |path| tables.function_of(self.paths.leaf(path));
        // Leaf first.
        let below =
            || self.paths.ancestors(path).take_while(|&inner| inner != own).map(function_at);
        if below().any(|function| *tables[function.name] == *GC_FRAME) {
            return Some(GC_FRAME.into());
        }
        let library = |function: &Function| {
            LibraryFile::of(&tables[function.file])
                .filter(|_| function.kind == FunctionKind::Python)
        };
        // A package's innermost frame says most: the driver below an ORM, or the pool below an
        // engine. The standard library's says least, as all its waits end alike.
        let innermost = below().find(|function| match library(function) {
            Some(file @ LibraryFile::Installed(_)) => !SCHEDULERS.contains(&file.package()),
            _ => false,
        });
        let callee = innermost.or_else(|| below().last())?;
        let name = &tables[callee.name];
        if let Some(file) = library(callee).filter(|_| function_at(own).is_own()) {
            return Some(format!("{} {name}", file.package()));
        }
        // An address, the kernel's entry code, or libc straight below Python would add nothing.
        let in_python = function_at(own).kind == FunctionKind::Python;
        let adds_nothing = callee.unnamed
            || callee.kind == FunctionKind::Kernel
            || in_python && is_system_code(tables, callee);
        (!adds_nothing).then(|| name.to_string())
    }
}

/// Packages that only put their callers to sleep, as the standard library does.
const SCHEDULERS: [&str; 5] = ["gevent", "eventlet", "anyio", "trio", "uvloop"];

impl Paths {
    /// The part of a stack down to the frame that a programmer would look at first: the user's
    /// Python, a package's, any Python, native code outside the system's libraries, or any.
    pub fn own_code(&self, tables: &Tables, path: PathId) -> PathId {
        let mut best = (0, path);
        for outer in self.ancestors(path) {
            let function = tables.function_of(self.leaf(outer));
            let rank = match function.kind {
                FunctionKind::Python if function.is_own() => return outer,
                FunctionKind::Python => library_rank(&tables[function.file]),
                FunctionKind::Native if is_system_code(tables, function) => {
                    2 - function.unnamed as u8
                }
                FunctionKind::Native => 3,
                FunctionKind::Kernel => 0,
            };
            if rank > best.0 && *tables[function.name] != *CUT_FRAME {
                best = (rank, outer);
            }
        }
        best.1
    }
}

/// How much a frame of this Python file says about a stack that has no own code.
fn library_rank(file: &str) -> u8 {
    match LibraryFile::of(file) {
        Some(LibraryFile::Standard(_)) if is_primitive(file) => 4,
        Some(LibraryFile::Standard(_)) => 5,
        Some(file) if file.package() == "stackloom" => 5,
        _ => 6,
    }
}

/// Whether a Python file is one of those that all waiting and waking passes through.
pub(crate) fn is_primitive(file: &str) -> bool {
    const FILES: &[&str] = &[
        "threading.py",
        "queue.py",
        "queues.py",
        "connection.py",
        "synchronize.py",
        "selectors.py",
    ];
    file.rsplit(['/', '\\']).next().is_some_and(|name| FILES.contains(&name))
}

fn is_system_code(tables: &Tables, function: &Function) -> bool {
    const MODULES: &[&str] = &[
        "libc.",
        "libc-",
        "libpthread",
        "ld-",
        "libstdc++",
        "[vdso]",
        "ntdll.",
        "kernel32.",
        "kernelbase.",
        "win32u.",
        "ucrtbase.",
        "wow64",
    ];
    const NAMESPACES: &[&str] = &["std::", "<std::", "core::", "<core::", "alloc::", "<alloc::"];
    let (module, name) = (&tables[tables[function.module].name], &tables[function.name]);
    let starts = |prefix: &&str| {
        module.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    };
    MODULES.iter().any(starts) || NAMESPACES.iter().any(|prefix| name.starts_with(prefix))
}
