//! Turns ids into the words of a result.

use std::cell::OnceCell;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::Serialize;
use stackloom_model::{
    FrameId, Function, FunctionKind, GC_FRAME, LibraryFile, StackId, StringId, Tables, Thread,
    ThreadId, import_path,
};

use crate::landmarks::Landmarks;
use crate::own_lines::is_system_code;
use crate::{FileLabels, PathId, Paths};

/// Frames as text, root first.
pub type StackText = Vec<Arc<str>>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, JsonSchema)]
pub struct ThreadName {
    pub thread: Arc<str>,
    pub process: Arc<str>,
    pub pid: u32,
    pub tid: u32,
}

/// A stack, and the gist of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Location {
    pub stack: StackText,
    /// The innermost frame of the program's own code, and what that called.
    pub place: String,
    /// The bare name of that frame.
    pub function: Arc<str>,
    /// False if the stack has no own code, so that `place` is a library's.
    pub is_own: bool,
    #[serde(skip)]
    pub(crate) landmarks: Landmarks,
}

const CALLED: &str = " › ";
const LOCAL: &str = ".<locals>.";
/// A place names the function that these stand in.
const COMPREHENSIONS: [&str; 4] = ["<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"];

impl Location {
    /// The place, without what it called.
    pub fn line(&self) -> &str {
        self.place.split_once(CALLED).map_or(&self.place, |(line, _)| line)
    }

    /// The place as a sentence names it. What a builtin such as `sleep` did, the verb says.
    pub fn subject(&self) -> &str {
        match self.place.split_once(CALLED) {
            Some((line, callee)) if !callee.contains(' ') => line,
            _ => &self.place,
        }
    }
}

/// By thread id: the last row of that thread in the same program. A thread often gets its proper
/// name only after its first events.
pub fn final_threads(tables: &Tables) -> Vec<ThreadId> {
    last_rows(tables, |row| row.process)
}

/// By thread id: the last row that has the same thread, and the same answer from `program`.
pub(crate) fn last_rows(tables: &Tables, program: impl Fn(&Thread) -> StringId) -> Vec<ThreadId> {
    let mut last = FxHashMap::default();
    let rows = tables.threads.iter().enumerate().rev();
    let mut ids: Vec<_> = rows
        .map(|(id, row)| {
            *last.entry((row.pid, row.tid, program(row))).or_insert(ThreadId(id as u32))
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
    final_threads: OnceCell<Vec<ThreadId>>,
    words: FrameWords<'a>,
}

impl<'a> Names<'a> {
    pub fn new(tables: &'a Tables, plumbing: bool) -> Self {
        Self {
            tables,
            paths: Paths::new(plumbing),
            final_threads: OnceCell::new(),
            words: FrameWords { tables, texts: FxHashMap::default(), labels: OnceCell::new() },
        }
    }

    pub fn path(&mut self, stack: StackId) -> PathId {
        self.paths.of(self.tables, stack)
    }

    pub fn final_thread(&self, thread: ThreadId) -> ThreadId {
        self.final_threads.get_or_init(|| final_threads(self.tables))[thread.index()]
    }

    pub fn thread(&self, thread: ThreadId) -> ThreadName {
        thread_name(self.tables, self.final_thread(thread))
    }

    pub fn location(&mut self, path: PathId) -> Location {
        self.words.location(&self.paths, path)
    }

    /// For a path of another tree than this one's.
    pub fn location_in(&mut self, paths: &Paths, path: PathId) -> Location {
        self.words.location(paths, path)
    }
}

struct FrameWords<'a> {
    tables: &'a Tables,
    texts: FxHashMap<FrameId, Arc<str>>,
    labels: OnceCell<FileLabels>,
}

impl FrameWords<'_> {
    fn location(&mut self, paths: &Paths, path: PathId) -> Location {
        if path == PathId::ROOT {
            return Location::default();
        }
        let tables = self.tables;
        let text = |frame| {
            self.texts.entry(frame).or_insert_with(|| tables.frame_text(frame).into()).clone()
        };
        let mut stack: StackText = paths.frames(path).map(text).collect();
        stack.reverse();
        let own = paths.own_code(tables, path);
        let frame = paths.leaf(own);
        let mut place = self.frame_label(frame);
        if let Some(callee) = self.callee(paths, path, own) {
            place = format!("{place}{CALLED}{callee}");
        }
        let function = tables.function_of(frame);
        Location {
            stack,
            place,
            function: tables[function.name].clone(),
            is_own: function.is_own(),
            landmarks: Landmarks::among(
                tables,
                paths.frames(path).map(|it| tables.function_of(it)),
            ),
        }
    }

    /// A frame with as much of its path as tells it from other files.
    fn frame_label(&self, frame: FrameId) -> String {
        let tables = self.tables;
        let function = tables.function_of(frame);
        if function.kind != FunctionKind::Python || function.file.is_none() {
            return tables.frame_text(frame);
        }
        let file = &*tables[function.file];
        let library =
            import_path(file).filter(|path| !function.is_own() && path.contains(['/', '\\']));
        let file = library.unwrap_or_else(|| {
            self.labels.get_or_init(|| FileLabels::new(tables)).of(tables, function)
        });
        let name = &*tables[function.name];
        let outer = name.rsplit_once(LOCAL).filter(|(_, inner)| COMPREHENSIONS.contains(inner));
        format!("{} ({file}:{})", outer.map_or(name, |(outer, _)| outer), tables[frame].line)
    }

    /// What the frame at `own` called, on the way to the leaf of `path`.
    fn callee(&self, paths: &Paths, path: PathId, own: PathId) -> Option<String> {
        let tables = self.tables;
        let function_at = |path| tables.function_of(paths.leaf(path));
        // Leaf first.
        let below = || paths.ancestors(path).take_while(|&inner| inner != own).map(function_at);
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
            let public = name.split(LOCAL).next().unwrap_or(name);
            return Some(format!("{} {public}", file.package()));
        }
        // An address, the kernel's entry code, or libc straight below Python would add nothing.
        let in_python = function_at(own).kind == FunctionKind::Python;
        let adds_nothing = callee.unnamed
            || callee.kind == FunctionKind::Kernel
            || in_python && is_system_code(tables, callee);
        (!adds_nothing).then(|| without_long_arguments(name))
    }
}

/// The arguments of a template can be longer than the sentence that it stands in.
fn without_long_arguments(name: &str) -> String {
    const LONGEST_ARGUMENTS: usize = 32;
    match (name.find('<'), name.rfind('>')) {
        (Some(open @ 1..), Some(close)) if close > open + LONGEST_ARGUMENTS => {
            format!("{}…{}", &name[..=open], &name[close..])
        }
        _ => name.into(),
    }
}

/// Packages that only put their callers to sleep, as the standard library does.
const SCHEDULERS: [&str; 5] = ["gevent", "eventlet", "anyio", "trio", "uvloop"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_long_template_arguments_are_left_out() {
        let long = "std::vector<std::pair<int, int>, std::allocator<std::pair<int, int> > >::at";
        assert_eq!(without_long_arguments(long), "std::vector<…>::at");
        for name in ["max<int>", "operator<=>", "<alloc::string::String as core::fmt::Debug>::fmt"]
        {
            assert_eq!(without_long_arguments(name), name);
        }
    }
}
