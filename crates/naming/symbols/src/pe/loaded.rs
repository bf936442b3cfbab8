//! Names the code of a running process's PE file.

use std::cell::OnceCell;
use std::path::Path;
use std::sync::Arc;

use stackloom_model::{Frame, FrameId, Function, Interner};

use super::{Executable, PeIdentity, PeSearch, PeSymbols};
use crate::hex;

pub(crate) struct Loaded {
    pub file: Arc<Executable>,
    path: Arc<str>,
    symbols: OnceCell<Option<PeSymbols>>,
}

impl Loaded {
    pub fn new(file: Arc<Executable>, path: Arc<str>) -> Self {
        Self { file, path, symbols: OnceCell::new() }
    }

    /// The function at a relative address, and then, with `inlines`, those inlined into it.
    pub fn frames(&self, relative: u32, inlines: bool, names: &mut Interner) -> Box<[FrameId]> {
        let module = names.module(&self.path, &hex(self.file.build_id()));
        let start = self.file.function_start(relative).unwrap_or(relative);
        let symbols = self.symbols.get_or_init(|| self.find_symbols()).as_ref();
        // A part that the compiler moved away from its function is known by the entry point.
        let at = |address: u32| symbols.map(|it| it.frames(address.into(), false));
        let known = [relative, start].into_iter().filter_map(at).find(|found| !found.is_empty());
        let mut found: Vec<_> = known.into_iter().flatten().map(|frame| frame.name).collect();
        found.truncate(if inlines { usize::MAX } else { 1 });
        if found.is_empty() {
            found.extend(self.file.export_at(relative));
        }
        let unnamed = found.is_empty();
        if unnamed {
            found.push(format!("{}+{start:#x}", names[names[module].name]));
        }
        let frames = found.iter().enumerate().map(|(depth, name)| {
            let name = names.string(name);
            let function = names.intern(Function { name, module, unnamed, ..Function::default() });
            names.intern(Frame { function, inlined: depth > 0, ..Frame::default() })
        });
        frames.collect()
    }

    /// Looks beside the file, and in the folders of `_NT_SYMBOL_PATH`. It asks no server.
    fn find_symbols(&self) -> Option<PeSymbols> {
        let listed = std::env::var("_NT_SYMBOL_PATH").unwrap_or_default();
        let folders = listed.split([';', '*']).map(Path::new).filter(|it| it.is_absolute());
        let mut search = PeSearch::default();
        for folder in Path::new(&*self.path).parent().into_iter().chain(folders) {
            // The list may name a cache that nothing has made yet.
            let _ = search.add_place(folder);
        }
        search.find(&PeIdentity { path: self.path.to_string(), ..self.file.identity.clone() })
    }
}
