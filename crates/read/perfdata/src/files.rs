//! Finds the binaries and the kernel symbols that a recording refers to, and no others.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::SystemTime;

use stackloom_symbols::{Binary, Files, Kallsyms, Mapping, hex};

use crate::Options;
use crate::format::recording::Recording;

/// The recorded kernel, from its mmap record.
pub(crate) struct KernelImage {
    /// The symbol at `address`, normally `_text`.
    pub symbol: String,
    pub address: u64,
    pub size: u64,
    pub build_id: Vec<u8>,
}

pub(crate) struct RecordedFiles {
    symfs: Option<PathBuf>,
    /// perf's build-id cache.
    cache: Option<PathBuf>,
    given_kallsyms: bool,
    pub same_host: bool,
    same_release: bool,
    /// When the recording was last written to.
    written: Option<SystemTime>,
    pub kernel: Arc<OnceLock<KernelImage>>,
    /// Read on another thread, because that takes as long as a small recording does.
    kallsyms: Cell<Option<JoinHandle<Option<Kallsyms>>>>,
    /// The files that the user has been told of.
    reported: RefCell<Vec<Arc<str>>>,
    notes: Option<Sender<String>>,
}

impl RecordedFiles {
    pub fn new(options: &Options, recording: &Recording, written: Option<SystemTime>) -> Self {
        let is_own = |name: &str, recorded: &str| {
            let own = std::fs::read_to_string(Path::new("/proc/sys/kernel").join(name));
            own.is_ok_and(|own| own.trim() == recorded)
        };
        let cache = std::env::var_os("PERF_BUILDID_DIR").map(PathBuf::from);
        Self {
            symfs: options.symfs.clone(),
            cache: cache.or_else(|| Some(std::env::home_dir()?.join(".debug"))),
            given_kallsyms: options.kallsyms.is_some(),
            same_host: is_own("hostname", &recording.host),
            same_release: is_own("osrelease", &recording.kernel_release),
            written,
            kernel: Arc::default(),
            kallsyms: Cell::new(None),
            reported: RefCell::default(),
            notes: None,
        }
    }

    pub fn with_notes(self, notes: Sender<String>) -> Self {
        Self { notes: Some(notes), ..self }
    }

    pub fn with_kallsyms(self, loading: Option<JoinHandle<Option<Kallsyms>>>) -> Self {
        Self { kallsyms: Cell::new(loading), ..self }
    }

    fn note(&self, note: String) {
        // Nobody is left to tell if the reading has stopped.
        let _ = self.notes.as_ref().map(|notes| notes.send(note));
    }

    fn report_mismatch(&self, path: &Arc<str>) {
        const MOST_REPORTED: usize = 5;
        let mut reported = self.reported.borrow_mut();
        if reported.len() < MOST_REPORTED && !reported.contains(path) {
            reported.push(path.clone());
            self.note(format!(
                "{path} is not the file that was recorded, so its functions have no names; \
                 --symfs takes a folder with the recorded one"
            ));
        }
    }

    fn under_symfs(&self, path: &Path) -> Option<PathBuf> {
        Some(self.symfs.as_ref()?.join(path.strip_prefix("/").unwrap_or(path)))
    }

    /// The places in perf's cache, and under `--symfs`, where a file may be kept by its build id.
    fn cached(&self, build_id: &[u8], names: &[&str]) -> Vec<PathBuf> {
        let Some((first, rest)) = build_id.split_first() else { return Vec::new() };
        let caches = [self.under_symfs(Path::new(".debug")), self.cache.clone()];
        let entry = |cache: PathBuf| cache.join(format!(".build-id/{first:02x}/{}", hex(rest)));
        // Older versions of perf link to the file itself, and newer ones to a folder.
        let files = |entry: PathBuf| {
            names.iter().map(|name| entry.join(name)).chain([entry.clone()]).collect::<Vec<_>>()
        };
        caches.into_iter().flatten().map(entry).flat_map(files).collect()
    }

    /// Without a build id, goes by what else is known.
    fn may_be_recorded(&self, file: &File, mapping: &Mapping) -> bool {
        let Ok(metadata) = file.metadata() else { return false };
        let changed_since =
            self.written.is_some_and(|end| metadata.modified().is_ok_and(|at| at > end));
        !changed_since && (self.same_host || inode(&metadata) == Some(mapping.inode))
    }

    fn is_running(&self, kernel: &KernelImage, symbols: &Kallsyms) -> bool {
        if !kernel.build_id.is_empty() {
            let notes = std::fs::read("/sys/kernel/notes").unwrap_or_default();
            return memchr::memmem::find(&notes, &kernel.build_id).is_some();
        }
        let size_to =
            |end| symbols.address_of(end)?.checked_sub(symbols.address_of(&kernel.symbol)?);
        self.same_release
            || ["_etext", "_edata"].into_iter().any(|end| size_to(end) == Some(kernel.size))
    }
}

impl Files for RecordedFiles {
    fn binary(&self, _pid: u32, mapping: &Mapping) -> Option<Binary> {
        let (path, recorded) = (Path::new(&*mapping.path), &mapping.build_id[..]);
        let mut exists = false;
        let mut is_recorded = |binary: &Binary| {
            exists = true;
            same_build_id(binary.build_id(), recorded)
        };
        let found = if &*mapping.path == "[vdso]" {
            // A 32-bit process has a vDSO of its own.
            let is_ours = (self.same_release || self.written.is_none()) && mapping.start >> 32 != 0;
            Binary::own_vdso().filter(|own| {
                same_build_id(own.build_id(), recorded) || recorded.is_empty() && is_ours
            })
        } else if !mapping.path.starts_with('/') {
            None
        } else if !recorded.is_empty() {
            let flat = path.file_name().and_then(|name| self.under_symfs(Path::new(name)));
            let places = [self.under_symfs(path), flat, Some(path.into())].into_iter().flatten();
            places.filter_map(|place| Binary::map(&open_regular(&place)?)).find(&mut is_recorded)
        } else if let Some(place) = self.under_symfs(path) {
            Binary::map(&open_regular(&place)?)
        } else {
            let file = open_regular(path)?;
            exists = true;
            Binary::map(&file).filter(|_| self.may_be_recorded(&file, mapping))
        };
        let found = found.or_else(|| {
            let copies = self.cached(recorded, &["elf", "vdso"]);
            let mut copies = copies.iter().filter_map(|copy| Binary::map(&open_regular(copy)?));
            copies.find(|copy| same_build_id(copy.build_id(), recorded))
        });
        if found.is_none() && exists && !mapping.data {
            self.report_mismatch(&mapping.path);
        }
        found
    }

    fn debug_file(&self, _pid: u32, path: &Path) -> Option<Binary> {
        let places = [self.under_symfs(path), Some(path.into())];
        places.iter().flatten().find_map(|place| Binary::map(&open_regular(place)?))
    }

    fn source_file(&self, _pid: u32, path: &Path) -> Option<File> {
        self.under_symfs(path).and_then(|copy| open_regular(&copy)).or_else(|| open_regular(path))
    }

    fn perf_map(&self, pid: u32) -> Option<File> {
        let path = PathBuf::from(format!("/tmp/perf-{pid}.map"));
        let copy = self.under_symfs(&path).and_then(|copy| open_regular(&copy));
        // Anybody can plant a link in /tmp.
        copy.or_else(|| open_regular(&path).filter(|_| !path.is_symlink()))
    }

    fn jitdump(&self, pid: u32, mapping: &Mapping) -> Option<File> {
        self.source_file(pid, Path::new(&*mapping.path))
    }

    fn kallsyms(&self) -> Option<Kallsyms> {
        let loaded = self.kallsyms.take()?.join().ok().flatten();
        let Some(kernel) = self.kernel.get() else {
            return loaded.filter(|_| self.given_kallsyms || self.same_release);
        };
        let cached = || {
            let copies = self.cached(&kernel.build_id, &["kallsyms"]);
            copies.iter().find_map(|copy| Kallsyms::parse(std::fs::read(copy).ok()?))
        };
        let fitting =
            loaded.filter(|symbols| self.given_kallsyms || self.is_running(kernel, symbols));
        let Some(mut symbols) = fitting.or_else(cached) else {
            let note = "kernel functions have no names, because the recorded kernel's symbols \
                cannot be read here; --kallsyms takes a copy of its /proc/kallsyms";
            self.note(note.into());
            return None;
        };
        if kernel.address != 0 {
            symbols.relocate(&kernel.symbol, kernel.address);
        }
        Some(symbols)
    }
}

/// Older versions of perf pad every build id to 20 bytes, and all cut it there.
fn same_build_id(own: &[u8], recorded: &[u8]) -> bool {
    let own = &own[..own.len().min(20)];
    !own.is_empty()
        && recorded.strip_prefix(own).is_some_and(|rest| rest.iter().all(|&byte| byte == 0))
}

/// A recording can name a device or a pipe, and opening one can block.
fn open_regular(path: &Path) -> Option<File> {
    path.is_file().then(|| File::open(path).ok())?
}

#[cfg(unix)]
fn inode(metadata: &std::fs::Metadata) -> Option<u64> {
    Some(std::os::unix::fs::MetadataExt::ino(metadata))
}

#[cfg(not(unix))]
fn inode(_: &std::fs::Metadata) -> Option<u64> {
    None
}
