//! One file's tables, shared by all its mappings. Each is loaded when it is first needed.

use std::cell::OnceCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::dwarf::DebugInfo;
use crate::jit::{JitCode, JitSymbol};
use crate::table::{Symbol, SymbolTable};
use crate::unwind::CallFrames;
use crate::{Binary, Files, Mapping, hex};

const DEBUG_ROOT: &str = "/usr/lib/debug";
const PERF_MAP_RETRY: Duration = Duration::from_millis(50);

pub(crate) enum Image {
    Unopened,
    Missing,
    File(Box<FileImage>),
    /// All the anonymous memory of one process.
    Jit(Box<JitImage>),
    #[cfg(windows)]
    Pe(Box<crate::pe::Loaded>),
}

impl Image {
    #[inline]
    pub fn open(&mut self, files: &dyn Files, pid: u32, mapping: &Mapping) -> &mut Self {
        #[cfg(windows)]
        if let Self::Unopened = self
            && let Some(file) = files.executable(mapping)
        {
            *self = Self::Pe(Box::new(crate::pe::Loaded::new(file, mapping.path.clone())));
        }
        if let Self::Unopened = self {
            *self = match files.binary(pid, mapping) {
                Some(binary) => Self::File(Box::new(FileImage::new(binary, mapping))),
                None => Self::Missing,
            };
        }
        self
    }
}

pub(crate) struct JitImage {
    pub pid: u32,
    pub code: JitCode,
    /// When to look next at what a running process has written.
    pub reading_due: u64,
    looked_for_map: Option<Instant>,
}

impl JitImage {
    pub fn new(pid: u32) -> Self {
        Self { pid, code: JitCode::default(), reading_due: 0, looked_for_map: None }
    }

    pub fn find(&mut self, files: &dyn Files, address: u64) -> Option<&JitSymbol> {
        if !self.code.has_perf_map()
            && self.looked_for_map.is_none_or(|when| when.elapsed() > PERF_MAP_RETRY)
        {
            self.looked_for_map = Some(Instant::now());
            if let Some(file) = files.perf_map(self.pid) {
                self.code.set_perf_map(file);
            }
        }
        self.code.find(address)
    }
}

pub(crate) struct FileImage {
    pub binary: Arc<Binary>,
    path: Arc<str>,
    debug_file: OnceCell<Option<Binary>>,
    symbols: OnceCell<SymbolTable>,
    stubs: OnceCell<SymbolTable>,
    debug_info: OnceCell<Option<DebugInfo>>,
    call_frames: OnceCell<CallFrames>,
}

impl FileImage {
    fn new(binary: Binary, mapping: &Mapping) -> Self {
        Self {
            binary: Arc::new(binary),
            path: mapping.path.clone(),
            debug_file: OnceCell::new(),
            symbols: OnceCell::new(),
            stubs: OnceCell::new(),
            debug_info: OnceCell::new(),
            call_frames: OnceCell::new(),
        }
    }

    pub fn call_frames(&self) -> &CallFrames {
        self.call_frames.get_or_init(|| CallFrames::new(self.binary.clone()))
    }

    pub fn symbol(
        &self,
        files: &dyn Files,
        pid: u32,
        address: u64,
        perf_aliases: bool,
    ) -> Option<(Symbol, String)> {
        let mut table = self.symbols.get_or_init(|| {
            let mut table = (self.binary.symbol_table(".symtab"))
                .or_else(|| self.debug_file(files, pid)?.symbol_table(".symtab"))
                .or_else(|| self.binary.symbol_table(".dynsym"))
                .unwrap_or_default();
            table.perf_aliases = perf_aliases;
            table
        });
        if self.binary.is_stub(address) {
            table = self.stubs.get_or_init(|| self.binary.stub_table(table).unwrap_or_default());
        }
        let symbol = table.find(address)?;
        // A label does not reach into a later function, even one that has lost its name.
        let later = |start: u64| start > symbol.start;
        if !symbol.sized && self.call_frames().function_start(address).is_some_and(later) {
            return None;
        }
        let name = table.name(&symbol);
        let versioned =
            name.split_once('@').filter(|(_, version)| !perf_aliases && *version != "plt");
        Some((symbol, versioned.map_or(&*name, |parts| parts.0).into()))
    }

    pub fn debug_info(&self, files: &dyn Files, pid: u32, budget: &mut u64) -> Option<&DebugInfo> {
        let load = || {
            let holder = match self.binary.has_section(".debug_info") {
                true => &self.binary,
                false => self.debug_file(files, pid)?,
            };
            let supplement = holder.supplement_link().and_then(|(path, build_id)| {
                let paths = [build_id_path(&build_id)?, path.into()];
                let mut found = paths.iter().filter_map(|path| files.debug_file(pid, path));
                found.find(|file| file.build_id() == build_id)
            });
            DebugInfo::load(holder, supplement.as_ref(), budget)
        };
        self.debug_info.get_or_init(load).as_ref()
    }

    fn debug_file(&self, files: &dyn Files, pid: u32) -> Option<&Binary> {
        let find = || {
            let (build_id, link) = (self.binary.build_id(), self.binary.debug_link());
            let mut paths = Vec::from_iter(build_id_path(build_id));
            if let Some((name, _)) = link.as_ref().filter(|link| !link.0.contains('/')) {
                let folder = Path::new(&*self.path).parent()?;
                let mirror = PathBuf::from(format!("{DEBUG_ROOT}{}", folder.display()));
                paths
                    .extend([folder.join(".debug"), mirror, folder.into()].map(|at| at.join(name)));
            }
            paths.iter().filter_map(|path| files.debug_file(pid, path)).find(|file| {
                let matches = match build_id {
                    [] => file.crc32() == link.as_ref().map(|link| link.1),
                    _ => file.build_id() == build_id,
                };
                matches && (file.has_section(".symtab") || file.has_section(".debug_info"))
            })
        };
        self.debug_file.get_or_init(find).as_ref()
    }
}

fn build_id_path(build_id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = build_id.split_first()?;
    Some(format!("{DEBUG_ROOT}/.build-id/{first:02x}/{}.debug", hex(rest)).into())
}
