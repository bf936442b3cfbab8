//! Finds in each stack the frame that a programmer would look at first, and sums time by its line.

use std::cmp::Reverse;

use stackloom_model::{
    CUT_FRAME, FrameId, Function, FunctionId, FunctionKind, LibraryFile, Nanos, StringId, Tables,
    base_name,
};

use crate::paths::Gist;
use crate::{OrderedMap, PathId, Paths};

/// How much a frame tells a programmer, from least to most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Interest {
    #[default]
    Kernel,
    UnnamedSystemCode,
    SystemCode,
    Native,
    Primitive,
    StandardLibrary,
    Package,
    Own,
}

fn interest(tables: &Tables, function: &Function) -> Interest {
    let file = &*tables[function.file];
    match function.kind {
        FunctionKind::Python if function.is_own() => Interest::Own,
        FunctionKind::Python => match LibraryFile::of(file) {
            Some(LibraryFile::Standard(_)) if is_primitive(file) => Interest::Primitive,
            Some(LibraryFile::Standard(_)) => Interest::StandardLibrary,
            Some(file) if file.package() == "stackloom" => Interest::StandardLibrary,
            _ => Interest::Package,
        },
        FunctionKind::Kernel => Interest::Kernel,
        FunctionKind::Native if *tables[function.name] == *CUT_FRAME => Interest::Kernel,
        FunctionKind::Native if !is_system_code(tables, function) => Interest::Native,
        FunctionKind::Native if function.unnamed => Interest::UnnamedSystemCode,
        FunctionKind::Native => Interest::SystemCode,
    }
}

/// A native function, or a file and a line of Python.
pub(crate) type LineKey = (FunctionId, StringId, u32);

pub(crate) fn line_key(tables: &Tables, frame: FrameId) -> LineKey {
    // A comprehension is a function of its own, on the line of another.
    let function = tables.function_of(frame);
    match function.kind {
        FunctionKind::Python => (FunctionId::NONE, function.file, tables[frame].line),
        _ => (tables[frame].function, StringId::NONE, 0),
    }
}

#[derive(Clone, Debug)]
pub(crate) struct OwnLine {
    pub frame: FrameId,
    pub total: Nanos,
    /// The heaviest of its stacks.
    pub path: PathId,
    /// By the frame that it called, or `NONE` for the line's own work.
    pub callees: OrderedMap<FrameId, Nanos>,
    path_time: Nanos,
}

impl OwnLine {
    /// Takes away the time of the callees that pass `test`.
    pub fn leave_out(&mut self, tables: &Tables, test: fn(&Tables, &Function) -> bool) {
        self.callees.retain(|&callee, _| !test(tables, tables.function_of(callee)));
        self.total = self.callees.values().copied().fold(0, Nanos::saturating_add);
    }
}

impl Paths {
    /// The part of a stack down to the frame that a programmer would look at first: the user's
    /// Python, a package's, any Python, native code outside the system's libraries, or any.
    pub fn own_code(&self, tables: &Tables, path: PathId) -> PathId {
        let mut best = (Interest::Kernel, path);
        for outer in self.ancestors(path) {
            match interest(tables, tables.function_of(self.leaf(outer))) {
                Interest::Own => return outer,
                interest if interest > best.0 => best = (interest, outer),
                _ => {}
            }
        }
        best.1
    }

    /// Sums by the line of [`Self::own_code`], the heaviest first.
    pub(crate) fn by_own_line(
        &self,
        tables: &Tables,
        times: impl IntoIterator<Item = (PathId, Nanos)>,
    ) -> Vec<OwnLine> {
        let gists = self.gists.get_or_init(|| self.find_gists(tables));
        let mut lines = OrderedMap::default();
        for (path, time) in times {
            let Gist { frame, callee } = gists[path.index()];
            let line = lines.entry(line_key(tables, frame)).or_insert_with(|| OwnLine {
                frame,
                total: 0,
                path,
                callees: OrderedMap::default(),
                path_time: 0,
            });
            line.total = line.total.saturating_add(time);
            if time > line.path_time {
                (line.path, line.path_time) = (path, time);
            }
            let in_callee = line.callees.entry(callee).or_default();
            *in_callee = in_callee.saturating_add(time);
        }
        let mut lines: Vec<_> = lines.into_values().collect();
        lines.sort_by_key(|line| Reverse(line.total));
        lines
    }

    /// By path. One pass, since a profile can have millions of deep stacks.
    fn find_gists(&self, tables: &Tables) -> Vec<Gist> {
        let mut known = vec![None; tables.frames.len()];
        let mut interest_of = |frame: FrameId| {
            *known[frame.index()].get_or_insert_with(|| interest(tables, tables.function_of(frame)))
        };
        let mut gists = Vec::with_capacity(self.count());
        gists.push(Gist::default());
        for path in (1..self.count() as u32).map(PathId) {
            let (frame, outer) = (self.leaf(path), gists[self.caller(path).index()]);
            let is_best = outer.frame.is_none() || interest_of(frame) >= interest_of(outer.frame);
            gists.push(match outer {
                _ if is_best => Gist { frame, callee: FrameId::NONE },
                Gist { callee: FrameId::NONE, .. } => Gist { callee: frame, ..outer },
                _ => outer,
            });
        }
        gists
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
    FILES.contains(&base_name(file))
}

pub(crate) fn is_system_code(tables: &Tables, function: &Function) -> bool {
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

/// `python3.12` or `libpython3.12.so`, but not an extension's `x.cpython-312.so`.
pub(crate) fn is_interpreter(module: &str) -> bool {
    module.strip_prefix("lib").unwrap_or(module).starts_with("python")
}
