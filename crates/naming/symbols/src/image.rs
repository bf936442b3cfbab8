//! One file's tables, shared by all its mappings. Each is loaded when it is first needed.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::background::Background;
use crate::compiled_python::CythonSources;
use crate::debug_files::{DebugFile, ProcessFiles};
use crate::dwarf::{self, DebugInfo, SourceFrame};
use crate::jit::{JitCode, JitSymbol};
use crate::table::{Symbol, SymbolTable};
use crate::unwind::CallFrames;
use crate::{Binary, Files, Mapping};

/// A running recording waits for DWARF that is no more work than copying this many bytes.
const QUICK_DWARF_BYTES: u64 = 32 << 20;
/// Among exports alone, a symbol without a size is followed by functions that have lost theirs.
/// It is assembly, which is seldom longer than this.
const LONGEST_UNSIZED_EXPORT: u64 = 192;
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
    /// Its names will come when its process has ended.
    pub awaits_map: bool,
    looked_for_map: Option<Instant>,
}

impl JitImage {
    pub fn new(pid: u32, awaits_map: bool) -> Self {
        Self { pid, code: JitCode::default(), reading_due: 0, awaits_map, looked_for_map: None }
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
    debug_file: DebugFile,
    symbols: Option<Tables>,
    stubs: OnceCell<SymbolTable>,
    debug_info: Option<Background<DebugInfo>>,
    cython_sources: CythonSources,
    call_frames: OnceCell<CallFrames>,
}

struct Tables {
    /// The full table or else the exports.
    main: SymbolTable,
    /// What a stripped file has kept of the other symbols.
    kept: Option<SymbolTable>,
    is_full: bool,
}

impl FileImage {
    fn new(binary: Binary, mapping: &Mapping) -> Self {
        Self {
            binary: Arc::new(binary),
            path: mapping.path.clone(),
            debug_file: DebugFile::default(),
            symbols: None,
            stubs: OnceCell::new(),
            debug_info: None,
            cython_sources: CythonSources::default(),
            call_frames: OnceCell::new(),
        }
    }

    pub fn call_frames(&self) -> &CallFrames {
        self.call_frames.get_or_init(|| CallFrames::new(self.binary.clone()))
    }

    /// Says whether something has come in that makes earlier names out of date.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let has_file = self.debug_file.poll();
        if has_file {
            self.use_debug_file();
        }
        has_file || self.debug_info.as_mut().is_some_and(Background::poll)
    }

    fn use_debug_file(&mut self) {
        self.symbols = None;
        self.debug_info.take_if(|_| !self.binary.has_section(".debug_info"));
    }

    /// Asks a server for the debug file, if the address has no name without it.
    pub fn symbol_or_fetch(
        &mut self,
        files: ProcessFiles,
        address: u64,
        perf_aliases: bool,
    ) -> Option<(Symbol, String)> {
        let symbol = self.symbol(files, address, perf_aliases);
        let is_stripped = self.symbols.as_ref().is_some_and(|tables| !tables.is_full);
        if symbol.is_none() && is_stripped && self.debug_file.ask_server(&self.binary, files) {
            self.use_debug_file();
            return self.symbol(files, address, perf_aliases);
        }
        symbol
    }

    pub fn symbol(
        &mut self,
        files: ProcessFiles,
        address: u64,
        perf_aliases: bool,
    ) -> Option<(Symbol, String)> {
        if self.symbols.is_none() {
            self.symbols = Some(self.load_tables(files, perf_aliases));
        }
        let tables = self.symbols.as_ref()?;
        let candidates = if self.binary.is_stub(address) {
            let stubs = || self.binary.stub_table(&tables.main).unwrap_or_default();
            [None, Some(self.stubs.get_or_init(stubs))]
        } else {
            [tables.kept.as_ref(), Some(&tables.main)]
        };
        let found = candidates.into_iter().flatten().filter_map(|it| Some((it, it.find(address)?)));
        let (table, symbol) = found.max_by_key(|(_, symbol)| symbol.start)?;
        if !symbol.sized {
            // A label does not reach into a later function, even one that has lost its name.
            let reaches = match self.call_frames().function_start(address) {
                Some(start) => start <= symbol.start,
                None => tables.is_full || address - symbol.start < LONGEST_UNSIZED_EXPORT,
            };
            reaches.then_some(())?;
        }
        let name = table.name(&symbol);
        let versioned =
            name.split_once('@').filter(|(_, version)| !perf_aliases && *version != "plt");
        Some((symbol, versioned.map_or(&*name, |parts| parts.0).into()))
    }

    fn load_tables(&self, files: ProcessFiles, perf_aliases: bool) -> Tables {
        let binary = &self.binary;
        let separate =
            || self.debug_file.at_hand(binary, &self.path, files)?.symbol_table(".symtab");
        let mut tables = match binary.symbol_table(".symtab").or_else(separate) {
            Some(main) => Tables { main, kept: None, is_full: true },
            None => Tables {
                main: binary.symbol_table(".dynsym").unwrap_or_default(),
                kept: binary
                    .go_symbols()
                    .or_else(|| binary.mini_debug_info()?.symbol_table(".symtab")),
                is_full: false,
            },
        };
        for table in tables.kept.iter_mut().chain([&mut tables.main]) {
            table.perf_aliases = perf_aliases;
        }
        tables
    }

    pub fn has_debug_info_at_hand(&self, files: ProcessFiles) -> bool {
        self.binary.has_section(".debug_info")
            || self.debug_file.at_hand(&self.binary, &self.path, files).is_some()
    }

    /// Takes the size of what it loads from `budget`, and loads nothing if that is too small.
    pub fn load_debug_info(&mut self, files: ProcessFiles, budget: &mut u64) {
        if self.debug_info.is_none() {
            self.debug_info =
                Some(self.start_loading(files, budget).unwrap_or(Background::Done(None)));
        }
    }

    fn start_loading(
        &mut self,
        files: ProcessFiles,
        budget: &mut u64,
    ) -> Option<Background<DebugInfo>> {
        let holder = match self.binary.has_section(".debug_info") {
            true => self.binary.clone(),
            false => self.debug_file.at_hand(&self.binary, &self.path, files).or_else(|| {
                self.debug_file.ask_server(&self.binary, files).then(|| self.use_debug_file())?;
                self.debug_file.at_hand(&self.binary, &self.path, files)
            })?,
        };
        let supplement = files.supplement(&holder);
        let cost = dwarf::Cost::of([Some(&*holder), supplement.as_ref()].into_iter().flatten());
        *budget = budget.checked_sub(cost.bytes)?;
        let is_live = files.files.is_live();
        let in_thread = is_live && cost.work > QUICK_DWARF_BYTES;
        Some(Background::start(in_thread, move || {
            DebugInfo::load(&holder, supplement.as_ref(), cost.bytes, is_live)
        }))
    }

    /// The functions that an address is in, innermost first. All but the last were inlined.
    pub fn source_frames(
        &mut self,
        files: ProcessFiles,
        address: u64,
        budget: &mut u64,
    ) -> Vec<SourceFrame> {
        if *budget > 0 {
            self.load_debug_info(files, budget);
        }
        let Some(info) = self.debug_info.as_ref().and_then(Background::result) else {
            return Vec::new();
        };
        info.frames(address, &self.path, files, budget)
    }

    /// Gives a frame of Cython's C code the line of the `.pyx` file that it was made from.
    pub fn trace_to_cython(&mut self, files: ProcessFiles, frame: &mut SourceFrame) {
        self.cython_sources.trace_back(files, frame);
    }
}
