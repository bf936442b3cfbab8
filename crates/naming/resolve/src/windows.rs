//! Opens the modules of a running Windows process.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use rustc_hash::FxHashMap;
use stackloom_symbols::pe::Executable;
use stackloom_symbols::{self as symbols, Mapping};

use crate::Mapped;
use crate::mapped::OpenFile;

/// A module's path, its size in memory, and the timestamp in its header.
type Key = (Arc<str>, u64, u64);

/// Knows each file once, however many processes load it. Clones share what they know.
#[derive(Clone, Default)]
pub struct Files(Arc<Mutex<FxHashMap<Key, Weak<OpenFile>>>>);

impl Files {
    fn known(&self) -> MutexGuard<'_, FxHashMap<Key, Weak<OpenFile>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads the module's file, unless another has since taken its path.
    pub fn open(&self, module: &Mapped) -> Mapped {
        let mapping = module.mapping.clone();
        let (path, size, timestamp) = key(&mapping);
        let file = self.file(&mapping).or_else(|| {
            let is_loaded = |file: &OpenFile| {
                let own = &file.binary.identity;
                (own.size, own.timestamp.into()) == (size, timestamp)
            };
            let mut files =
                places(Path::new(&*path)).filter_map(|path| OpenFile::new(File::open(path).ok()?));
            let file = Arc::new(files.find(is_loaded)?);
            let mut known = self.known();
            known.retain(|_, file| file.strong_count() > 0);
            known.insert(key(&mapping), Arc::downgrade(&file));
            Some(file)
        });
        Mapped { mapping, file }
    }

    fn file(&self, mapping: &Mapping) -> Option<Arc<OpenFile>> {
        self.known().get(&key(mapping))?.upgrade()
    }
}

/// Wine lists some of its own libraries under the path of the copy that a program brought along.
fn places(path: &Path) -> impl Iterator<Item = PathBuf> {
    let system = std::env::var_os("SystemRoot").zip(path.file_name());
    let system = system.map(|(root, name)| Path::new(&root).join("System32").join(name));
    [path.into()].into_iter().chain(system).filter(|path: &PathBuf| path.is_file())
}

fn key(mapping: &Mapping) -> Key {
    (mapping.path.clone(), mapping.end - mapping.start, mapping.inode)
}

impl Mapped {
    /// A module whose file is not open yet. `size` and `timestamp` are from the loaded header.
    pub fn unopened(path: &str, start: u64, size: u32, timestamp: u32) -> Self {
        let end = start.saturating_add(size.into());
        let inode = timestamp.into();
        let mapping = Mapping { start, end, path: path.into(), inode, ..Mapping::default() };
        Self { mapping, file: None }
    }

    /// The exported function that holds an address.
    pub fn export_at(&self, address: u64) -> Option<String> {
        let relative = address.checked_sub(self.mapping.start)?.try_into().ok()?;
        self.file.as_ref()?.binary.export_at(relative)
    }
}

impl symbols::Files for Files {
    fn executable(&self, mapping: &Mapping) -> Option<Arc<Executable>> {
        Some(self.file(mapping)?.binary.clone())
    }
}
