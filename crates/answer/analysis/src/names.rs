//! Turns ids into the words of a result.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;
use stackloom_model::{CUT_FRAME, FrameId, Function, FunctionKind, StackId, Tables, ThreadId};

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
        let own = self.paths.own_code(tables, path);
        let Some(depth) = self.paths.ancestors(path).position(|outer| outer == own) else {
            return Location::default();
        };
        let name_at = |path| &tables[tables.function_of(self.paths.leaf(path)).name];
        let mut place = stack[depth].to_string();
        let callee = self.paths.ancestors(path).take(depth).last();
        // An address, the kernel's entry code, or libc straight below Python would add nothing.
        let in_python = tables.function_of(self.paths.leaf(own)).kind == FunctionKind::Python;
        if let Some(callee) = callee.filter(|&callee| {
            let function = tables.function_of(self.paths.leaf(callee));
            !(function.unnamed
                || function.kind == FunctionKind::Kernel
                || in_python && is_system_code(tables, function))
        }) {
            place = format!("{place} › {}", name_at(callee));
        }
        stack.reverse();
        Location { stack, place, function: name_at(own).clone() }
    }
}

impl Paths {
    /// The part of a stack down to the frame that a programmer would look at first: Python outside
    /// the standard library, any Python, native code outside the system's libraries, or any.
    pub fn own_code(&self, tables: &Tables, path: PathId) -> PathId {
        let mut best = (0, path);
        for outer in self.ancestors(path) {
            let function = tables.function_of(self.leaf(outer));
            let rank = match function.kind {
                FunctionKind::Python if !is_standard_library(&tables[function.file]) => {
                    return outer;
                }
                FunctionKind::Python => 5 - u8::from(is_primitive(&tables[function.file])),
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

fn is_standard_library(file: &str) -> bool {
    let in_library = file.contains("/lib/python3")
        || file.contains("/lib64/python3")
        || file.contains("\\Lib\\");
    file.starts_with("<frozen ")
        || in_library && !file.contains("-packages")
        || file.contains("-packages/stackloom/")
}

/// Python that is neither the standard library, an installed package, such a package's launcher
/// nor made at run time.
pub(crate) fn is_own_python(kind: FunctionKind, file: &str) -> bool {
    let is_launcher = file.contains("/bin/") && !file.ends_with(".py");
    kind == FunctionKind::Python
        && !(file.is_empty() || is_standard_library(file) || file.contains("-packages"))
        && !(is_launcher || file.starts_with('<') && !file.starts_with("<ipython"))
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
