//! What makes a function the same function: within one trace, and from one trace to another.
//!
//! A function is its name, its kind and its *home*: the file of Python code, or the library of
//! native code. Within a trace a home is its whole path. Across traces it is its [`PortableNames`]
//! name, which leaves out where the program happens to be installed.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use stackloom_model::{
    CUT_FRAME, FrameId, Function, FunctionKind, Stack, StringId, Tables, Trace, base_name,
    import_path,
};

use crate::{OrderedMap, module_name};

const SEPARATORS: [char; 2] = ['/', '\\'];
/// Names that are still alike with this many more folders become whole paths.
const MOST_FOLDERS: usize = 16;

/// A function within one trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FunctionKey {
    name: StringId,
    kind: FunctionKind,
    home: StringId,
    /// It tells the lambdas of one file apart. Native code has none, since it is one function
    /// wherever it was inlined, and with or without debug info.
    first_line: u32,
    /// The source file of a static function, if an earlier one of another file has its name.
    unit: StringId,
}

/// Gives the keys of a trace's functions. A key never changes as the trace grows.
#[derive(Clone, Debug, Default)]
pub struct FunctionKeys {
    /// By name and home: the first C or C++ source file that such a function was seen in. Frames
    /// without debug info, and those of lines in headers, go with that one.
    first_units: FxHashMap<(StringId, StringId), StringId>,
    known_functions: usize,
}

impl FunctionKeys {
    pub fn new(tables: &Tables) -> Self {
        let mut keys = Self::default();
        keys.learn(tables);
        keys
    }

    pub fn learn(&mut self, tables: &Tables) {
        let functions = tables.functions[self.known_functions..].iter();
        for function in functions.filter(|function| is_in_unit(tables, function)) {
            self.first_units
                .entry((function.name, home(tables, function)))
                .or_insert(function.file);
        }
        self.known_functions = tables.functions.len();
    }

    pub fn of(&self, tables: &Tables, frame: FrameId) -> FunctionKey {
        let function = tables.function_of(frame);
        let key = key_without_unit(tables, frame);
        let is_namesake = is_in_unit(tables, function)
            && self.first_units.get(&(key.name, key.home)) != Some(&function.file);
        if is_namesake { FunctionKey { unit: function.file, ..key } } else { key }
    }

    /// The C or C++ source file that a function counts to, if the trace has one for its name.
    pub(crate) fn unit(&self, tables: &Tables, function: &Function) -> Option<StringId> {
        let first = self.first_units.get(&(function.name, home(tables, function)))?;
        Some(if is_in_unit(tables, function) { function.file } else { *first })
    }
}

/// Whether its file is one that a compiler is run on, and that is not included by others.
fn is_in_unit(tables: &Tables, function: &Function) -> bool {
    let extension = tables[function.file].rsplit_once('.').unwrap_or_default().1;
    function.kind == FunctionKind::Native && matches!(extension, "c" | "cc" | "cpp" | "cxx")
}

fn key_without_unit(tables: &Tables, frame: FrameId) -> FunctionKey {
    let function = tables.function_of(frame);
    let first_line = if function.kind == FunctionKind::Python { function.first_line } else { 0 };
    FunctionKey {
        name: function.name,
        kind: function.kind,
        home: home(tables, function),
        first_line,
        unit: StringId::NONE,
    }
}

/// A line within one trace.
pub fn line_key(tables: &Tables, frame: FrameId) -> (FunctionKey, StringId, u32) {
    (key_without_unit(tables, frame), tables.function_of(frame).file, tables[frame].line)
}

/// Packages give their extension modules the same few names, so those go by their paths too.
pub(crate) fn home(tables: &Tables, function: &Function) -> StringId {
    let module = &tables[function.module];
    match function.kind {
        FunctionKind::Python if !function.file.is_none() => function.file,
        FunctionKind::Native if is_extension_module(tables, function) => module.path,
        _ => module.name,
    }
}

fn is_extension_module(tables: &Tables, function: &Function) -> bool {
    let module = &tables[function.module];
    let name = &tables[module.name];
    (name.contains(".cpython-") || name.ends_with(".abi3.so") || name.ends_with(".pyd"))
        && tables[module.path].ends_with(&**name)
}

/// The end of a path, which can be made longer folder by folder.
struct Suffix<'a> {
    home: StringId,
    path: &'a str,
    start: usize,
    is_own: bool,
}

impl<'a> Suffix<'a> {
    /// `name` is an end of the function's home.
    fn new(tables: &'a Tables, function: &Function, name: &str) -> Self {
        let home = home(tables, function);
        let path = &*tables[home];
        Self { home, path, start: path.len() - name.len(), is_own: function.is_own() }
    }

    fn text(&self) -> &'a str {
        &self.path[self.start..]
    }

    fn lengthen(&mut self) {
        let above = &self.path[..self.start.saturating_sub(1)];
        self.start = above.rfind(SEPARATORS).map_or(0, |slash| slash + 1);
    }
}

/// Lengthens suffixes until they differ from each other and from the taken names. A library's file
/// gives way to the user's, whose name then does not depend on what else was sampled.
fn make_distinct(suffixes: &mut [Suffix], is_taken: impl Fn(&str) -> bool) {
    for round in 0..=MOST_FOLDERS {
        let mut all = FxHashMap::<&str, usize>::default();
        let mut own = FxHashMap::<&str, usize>::default();
        for suffix in suffixes.iter() {
            *all.entry(suffix.text()).or_default() += 1;
            *own.entry(suffix.text()).or_default() += usize::from(suffix.is_own);
        }
        let mut has_changed = false;
        for suffix in suffixes.iter_mut().filter(|suffix| suffix.start > 0) {
            let rivals = if suffix.is_own { &own } else { &all };
            if rivals[suffix.text()] > 1 || is_taken(suffix.text()) {
                if round < MOST_FOLDERS {
                    suffix.lengthen()
                } else {
                    suffix.start = 0
                }
                has_changed = true;
            }
        }
        if !has_changed {
            return;
        }
    }
}

/// For people: each home's [`module_name`], with as many folders as tell it from the trace's others.
#[derive(Clone, Debug, Default)]
pub struct FileLabels {
    /// By home: where in its path the label starts.
    starts: FxHashMap<StringId, usize>,
}

impl FileLabels {
    pub fn new(tables: &Tables) -> Self {
        let mut homes = FxHashSet::default();
        let firsts =
            tables.functions.iter().filter(|function| homes.insert(home(tables, function)));
        let mut suffixes: Vec<_> = firsts
            .map(|function| Suffix::new(tables, function, module_name(tables, function)))
            .collect();
        make_distinct(&mut suffixes, |_| false);
        Self { starts: suffixes.iter().map(|suffix| (suffix.home, suffix.start)).collect() }
    }

    pub fn of<'a>(&self, tables: &'a Tables, function: &Function) -> &'a str {
        let home = home(tables, function);
        match self.starts.get(&home) {
            Some(&start) => &tables[home][start..],
            None => module_name(tables, function),
        }
    }
}

/// For comparing traces: names of homes that are the same on every host, and in every release folder.
///
/// A library's file is named as it is imported, and the user's from the folder of the main script.
/// Where there is no such script, as under a server, a file is named with the one folder it is in.
#[derive(Clone, Debug, Default)]
pub struct PortableNames {
    names: FxHashMap<StringId, PortableName>,
    taken: FxHashSet<Arc<str>>,
    script_folders: FxHashSet<String>,
    known_functions: usize,
    known_stacks: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct PortableName {
    pub text: Arc<str>,
    /// It starts at a folder that Python imports from, so all of it is significant.
    pub is_import_path: bool,
}

impl PortableNames {
    /// Names the homes that are new in `trace`. A name never changes once it is given.
    pub fn learn(&mut self, trace: &Trace) {
        let tables = &trace.tables;
        let functions = &tables.functions[self.known_functions..];
        self.known_functions = tables.functions.len();
        let mut new = OrderedMap::default();
        for function in functions {
            new.entry(home(tables, function)).or_insert(function);
        }
        new.retain(|home, _| !self.names.contains_key(home));
        self.find_scripts(trace, new.values().copied());

        let mut suffixes = Vec::new();
        for (home, function) in new {
            let path = &*tables[home];
            match import_path(path) {
                Some(name) => self.give(home, name, true),
                None if function.kind != FunctionKind::Python => {
                    self.give(home, module_name(tables, function), false)
                }
                None => {
                    let below = self.below_script(path);
                    let name = below.unwrap_or_else(|| with_folder(path));
                    suffixes.push(Suffix { is_own: true, ..Suffix::new(tables, function, name) });
                }
            }
        }
        make_distinct(&mut suffixes, |name| self.taken.contains(name));
        for suffix in suffixes {
            let is_import_path = self.below_script(suffix.path) == Some(suffix.text());
            self.give(suffix.home, suffix.text(), is_import_path);
        }
    }

    pub fn of(&self, tables: &Tables, function: &Function) -> &str {
        &self.entry(tables, function).text
    }

    pub(crate) fn entry(&self, tables: &Tables, function: &Function) -> &PortableName {
        &self.names[&home(tables, function)]
    }

    fn give(&mut self, home: StringId, name: &str, is_import_path: bool) {
        let text = Arc::<str>::from(name.replace('\\', "/"));
        self.taken.insert(name.into());
        self.names.insert(home, PortableName { text, is_import_path });
    }

    /// A main script's body is the outermost Python frame of a whole stack.
    fn find_scripts<'a>(&mut self, trace: &Trace, new: impl Iterator<Item = &'a Function>) {
        let tables = &trace.tables;
        let is_script = |stack: &&Stack| {
            let function = tables.function_of(stack.frame);
            let mut callers = tables.frames_of(stack.caller).map(|frame| tables.function_of(frame));
            function.is_own()
                && *tables[function.name] == *"<module>"
                && callers.all(|caller| {
                    caller.kind != FunctionKind::Python && *tables[caller.name] != *CUT_FRAME
                })
        };
        let scripts = tables.stacks[self.known_stacks..].iter().filter(is_script);
        let mut files: Vec<_> = scripts.map(|stack| tables.function_of(stack.frame).file).collect();
        self.known_stacks = tables.stacks.len();
        if files.is_empty() && self.script_folders.is_empty() {
            let words = || trace.header.command.split(' ').filter(|word| word.ends_with(".py"));
            let is_named =
                |file: &StringId| words().any(|word| base_name(word) == base_name(&tables[*file]));
            files.extend(new.filter(|it| it.is_own()).map(|it| it.file).filter(is_named).take(1));
        }
        let folders = files.into_iter().filter_map(|file| tables[file].rsplit_once(SEPARATORS));
        self.script_folders.extend(folders.map(|(folder, _)| folder.to_string()));
    }

    fn below_script<'a>(&self, path: &'a str) -> Option<&'a str> {
        let mut slashes = path.rmatch_indices(SEPARATORS).take(MOST_FOLDERS);
        let (slash, _) =
            slashes.find(|&(slash, _)| self.script_folders.contains(&path[..slash]))?;
        Some(&path[slash + 1..])
    }
}

fn with_folder(path: &str) -> &str {
    path.rmatch_indices(SEPARATORS).nth(1).map_or(path, |(slash, _)| &path[slash + 1..])
}
