//! From an address to interned frames.

use rustc_hash::FxHashMap;
use stackloom_model::{Frame, FrameId, Function, FunctionKind, Interner, ModuleId, Site};

use crate::compiled_python::{is_cython_source, python_name};
use crate::debug_files::ProcessFiles;
use crate::dwarf::SourceFrame;
use crate::image::{FileImage, Image, JitImage};
use crate::jit::{perf_map_path, python_function};
use crate::space::{AddressSpace, Region};
use crate::table::Symbol;
use crate::{Files, KERNEL_PID, Kallsyms, Mapping, Symbols, demangle, hex};

/// The module of the kernel proper, under the name that perf gives it.
pub const KERNEL_PATH: &str = "[kernel.kallsyms]";

/// Stands for all the code that was made at run time and has no name. Where its functions begin and
/// end is not known.
pub const GENERATED_CODE: &str = "[generated code]";

/// How much to find out about an address.
#[derive(Clone, Copy, Debug, Default)]
pub struct Detail {
    /// Files and lines, wherever inlined frames are asked for.
    pub lines: bool,
    /// Fill [`Frame::site`].
    pub sites: bool,
    /// Of a function's several symbols, take the one that perf would, with its version. Otherwise
    /// take the one that callers know: `write` in place of `__GI___libc_write`.
    pub perf_aliases: bool,
    /// Name functions as `perf script` does: from DWARF wherever inlined frames are asked for,
    /// with `??` for an unknown file, and with `py::` names left as they are.
    pub perf_names: bool,
    /// How many bytes of DWARF may be loaded in all. Files beyond it are named by their symbols.
    pub debug_budget: u64,
}

/// What is known of one file. Every sample looks its leaf up here, so it is kept small.
#[derive(Default)]
struct FileFrames {
    module: Option<ModuleId>,
    /// By the offset, the number of the mapping's range and whether inlined frames are wanted.
    places: FxHashMap<(u64, u32, bool), (u32, u32)>,
    frames: Vec<FrameId>,
    /// Ranges are told apart only if frames have sites.
    ranges: FxHashMap<(u64, u64), u32>,
}

impl FileFrames {
    #[inline]
    fn get<Frames: IntoIterator<Item = FrameId>>(
        &mut self,
        key: (u64, u32, bool),
        name: impl FnOnce(&mut Option<ModuleId>) -> Frames,
    ) -> &[FrameId] {
        let (start, end) = self.places.get(&key).copied().unwrap_or_else(|| {
            let start = self.frames.len();
            self.frames.extend(name(&mut self.module));
            let place = (start as u32, self.frames.len() as u32);
            self.places.insert(key, place);
            place
        });
        &self.frames[start as usize..end as usize]
    }

    fn range_number(&mut self, mapping: &Mapping) -> u32 {
        let next = self.ranges.len() as u32;
        *self.ranges.entry((mapping.start, mapping.end)).or_insert(next)
    }
}

#[derive(Default)]
pub(crate) struct FrameCache {
    /// By image.
    in_files: Vec<FileFrames>,
    in_kernel: FxHashMap<(u64, u64), FrameId>,
    /// The latest answer for memory that has no file, whose names can come late or change.
    uncached: [FrameId; 1],
}

impl FrameCache {
    pub fn retain_images(&mut self, used: &[bool]) {
        for (file, _) in self.in_files.iter_mut().zip(used).filter(|(_, used)| !**used) {
            *file = FileFrames::default();
        }
    }
}

impl Symbols {
    /// The frames at a user address, outermost first: the function, then, with `inlines`, those
    /// inlined into it. For a caller, pass an address inside the call instruction.
    pub fn frames(
        &mut self,
        pid: u32,
        address: u64,
        inlines: bool,
        names: &mut Interner,
    ) -> &[FrameId] {
        let mut namer =
            Namer { files: &*self.files, detail: &mut self.detail, names, pid, address };
        let Some(Region { mapping, image }) =
            self.processes.get(&pid).and_then(|it| it.space.find(address))
        else {
            self.cache.uncached = [namer.unmapped(FunctionKind::Native)];
            return &self.cache.uncached;
        };
        if *image >= self.cache.in_files.len() {
            self.cache.in_files.resize_with(*image + 1, FileFrames::default);
        }
        let known = &mut self.cache.in_files[*image];
        let offset = mapping.offset_of(address);
        match self.images[*image].open(&*self.files, pid, mapping) {
            Image::File(file) => {
                if file.poll() {
                    *known = FileFrames::default();
                }
                let range = if namer.detail.sites { known.range_number(mapping) } else { 0 };
                known.get((offset, range, inlines), |module| {
                    let intern = || namer.names.module(&mapping.path, &hex(file.binary.build_id()));
                    let module = *module.get_or_insert_with(intern);
                    namer.in_file(file, module, mapping, inlines)
                })
            }
            #[cfg(windows)]
            Image::Pe(image) => known
                .get((offset, 0, inlines), |_| image.frames(offset as u32, inlines, namer.names)),
            other => {
                self.cache.uncached = [match other {
                    Image::Jit(jit) => namer.in_jit(jit, mapping),
                    _ => namer.without_symbols(mapping, offset, FunctionKind::Native),
                }];
                &self.cache.uncached
            }
        }
    }

    /// The frame at a kernel address. Modules are the mappings of [`KERNEL_PID`].
    pub fn kernel_frame(&mut self, address: u64, names: &mut Interner) -> FrameId {
        let key = (self.version(KERNEL_PID), address);
        if let Some(&frame) = self.cache.in_kernel.get(&key) {
            return frame;
        }
        let frame = self.name_in_kernel(address, names);
        self.cache.in_kernel.insert(key, frame);
        frame
    }

    fn name_in_kernel(&mut self, address: u64, names: &mut Interner) -> FrameId {
        let kind = FunctionKind::Kernel;
        let files = &*self.files;
        let kallsyms = self.kallsyms.get_or_init(|| files.kallsyms()).as_ref();
        let space = self.processes.get(&KERNEL_PID).map(|kernel| &kernel.space);
        let mut namer = Namer { files, detail: &mut self.detail, names, pid: KERNEL_PID, address };
        let Some(mapping) = kernel_mapping(space, kallsyms, address) else {
            return namer.unmapped(kind);
        };
        let in_module = &*mapping.path != KERNEL_PATH;
        let listed = |kallsyms: &Kallsyms| {
            let symbol = kallsyms.table.find(address.wrapping_add(kallsyms.shift))?;
            let start = symbol.start.wrapping_sub(kallsyms.shift);
            (start >= mapping.start).then(|| (symbol, start, kallsyms.table.name(&symbol).into()))
        };
        let found: Option<(_, _, String)> = if mapping.path.contains(['[', '/', '\\']) {
            // Modules lie elsewhere after each boot, so a table from another boot cannot name them.
            kallsyms.filter(|it| it.shift == 0 || !in_module).and_then(listed)
        } else {
            // A BPF program or a trampoline is one function, which its mapping is named for.
            let Mapping { start, end, .. } = mapping;
            let symbol = Symbol { start, end, name: 0, binding: 0, sized: true };
            Some((symbol, start, mapping.path.to_string()))
        };
        let Some((symbol, start, text)) = found else {
            return namer.without_symbols(&mapping, address - mapping.start, kind);
        };
        let name = namer.names.string(&demangle(text.split('\t').next().unwrap_or_default()));
        let module = namer.names.module(&mapping.path, &hex(&mapping.build_id));
        let base = if in_module { mapping.start } else { 0 };
        let site = Site {
            symbol_start: symbol.start.wrapping_sub(base),
            symbol_end: symbol.end.wrapping_sub(base),
            symbol_offset: address.wrapping_sub(start),
            binding: symbol.binding,
            ..namer.site(&mapping)
        };
        namer.frame(Function { name, kind, module, ..Function::default() }, site, 0, false)
    }
}

/// The kernel proper reaches as far as its symbols do, which is beyond its recorded text.
fn kernel_mapping(
    space: Option<&AddressSpace>,
    kallsyms: Option<&Kallsyms>,
    address: u64,
) -> Option<Mapping> {
    let own = kallsyms.map(|it| {
        it.own_range.start.wrapping_sub(it.shift)..it.own_range.end.wrapping_sub(it.shift)
    });
    let Some(own) = own.filter(|own| own.contains(&address)) else {
        return Some(space?.find(address)?.mapping.clone());
    };
    let mut regions = space.into_iter().flat_map(AddressSpace::regions);
    let recorded = regions.find(|region| &*region.mapping.path == KERNEL_PATH);
    let build_id = recorded.map(|region| region.mapping.build_id.clone()).unwrap_or_default();
    Some(Mapping {
        start: own.start,
        end: own.end,
        path: KERNEL_PATH.into(),
        build_id,
        ..Mapping::default()
    })
}

struct Namer<'a> {
    files: &'a dyn Files,
    detail: &'a mut Detail,
    names: &'a mut Interner,
    pid: u32,
    address: u64,
}

impl Namer<'_> {
    fn in_file(
        &mut self,
        file: &mut FileImage,
        module: ModuleId,
        mapping: &Mapping,
        inlines: bool,
    ) -> Vec<FrameId> {
        let offset = mapping.offset_of(self.address);
        let address = file.binary.address_of_offset(offset).unwrap_or(offset);
        let files = ProcessFiles { files: self.files, pid: self.pid };
        let mut site = self.site(mapping);
        let mut is_function = false;
        let symbol = file.symbol_or_fetch(files, address, self.detail.perf_aliases);
        let is_mangled = symbol.as_ref().is_some_and(|(_, name)| name.starts_with("_Z"));
        let host = match symbol {
            Some((symbol, name)) => {
                site.symbol_offset = address - symbol.start;
                site.symbol_start = offset.wrapping_sub(site.symbol_offset);
                site.symbol_end = site.symbol_start.wrapping_add(symbol.end - symbol.start);
                site.binding = symbol.binding;
                is_function = symbol.sized && !file.binary.is_stub(address);
                self.named(&name, module)
            }
            None => {
                self.unnamed(module, file.call_frames().function_start(address).unwrap_or(address))
            }
        };
        if !inlines || host.unnamed && self.detail.perf_names {
            return [self.frame(host, site, 0, false)].into();
        }
        let mut source = file.source_frames(files, address, &mut self.detail.debug_budget);
        if !self.detail.perf_names {
            self.undo_cython(file, &mut source);
        }
        if source.is_empty() {
            // perf's addr2line says this of a function in a file, and nothing of other code.
            let is_asked = self.detail.perf_names && is_function && mapping.path.starts_with('/');
            source.push(SourceFrame {
                function: None,
                file: if is_asked { "??" } else { "" }.into(),
                line: 0,
            });
        }
        // DWARF has only the bare name of a C++ function that is local to its file.
        if let [only] = &mut source[..] {
            only.function.take_if(|name| is_mangled && !name.starts_with("_Z"));
        }
        let frames = source.iter().rev().enumerate();
        frames.map(|(depth, source)| self.source_frame(source, host, site, depth > 0)).collect()
    }

    /// Cython makes a wrapper and a body of each function, and inlines the one into the other. Its
    /// own inlined helpers count to the line that uses them.
    fn undo_cython(&self, file: &mut FileImage, source: &mut Vec<SourceFrame>) {
        let name = |frame: &SourceFrame| {
            frame.function.as_deref().filter(|it| it.starts_with("__pyx_")).and_then(python_name)
        };
        let is_helper = |frame: &SourceFrame| {
            frame.function.as_ref().is_some_and(|it| it.starts_with("__Pyx_"))
        };
        if source.last().and_then(name).is_none() {
            return;
        }
        source.retain(|frame| !is_helper(frame));
        source.dedup_by(|wrapper, body| name(wrapper).is_some() && name(wrapper) == name(body));
        for frame in source.iter_mut().filter(|frame| self.detail.lines && name(frame).is_some()) {
            file.trace_to_cython(ProcessFiles { files: self.files, pid: self.pid }, frame);
        }
    }

    fn source_frame(
        &mut self,
        source: &SourceFrame,
        host: Function,
        site: Site,
        inlined: bool,
    ) -> FrameId {
        let mut function = match &source.function {
            Some(name) if inlined || host.unnamed || self.detail.perf_names => {
                self.named(name, host.module)
            }
            _ => host,
        };
        if !self.detail.lines {
            return self.frame(function, site, 0, inlined);
        }
        function.file = self.names.string(&source.file);
        if is_cython_source(&source.file) && !self.detail.perf_names {
            function.kind = FunctionKind::Python;
        }
        self.frame(function, site, source.line, inlined)
    }

    fn in_jit(&mut self, jit: &mut JitImage, mapping: &Mapping) -> FrameId {
        let path = match mapping.data {
            true => mapping.path.to_string(),
            false => perf_map_path(jit.pid),
        };
        let module = self.names.module(&path, "");
        let mut site = self.site(mapping);
        let Some(symbol) = jit.find(self.files, self.address) else {
            let name = self.names.string(GENERATED_CODE);
            let function = Function { name, module, unnamed: true, ..Function::default() };
            let frame = self.frame(function, site, 0, false);
            if !jit.awaits_map {
                return frame;
            }
            let site = self.names.intern(Site { address: self.address, ..Site::default() });
            return self.names.intern(Frame { site, ..self.names[frame] });
        };
        site.symbol_start = symbol.start;
        site.symbol_end = symbol.end;
        site.symbol_offset = self.address - symbol.start;
        site.binding = object::elf::STB_GLOBAL;
        let function = match python_function(&symbol.name).filter(|_| !self.detail.perf_names) {
            Some((name, file)) => Function {
                name: self.names.string(name),
                file: self.names.string(file),
                kind: FunctionKind::Python,
                ..Function::default()
            },
            None => self.named(&symbol.name, module),
        };
        self.frame(function, site, 0, false)
    }

    fn without_symbols(&mut self, mapping: &Mapping, offset: u64, kind: FunctionKind) -> FrameId {
        let module = self.names.module(&mapping.path, &hex(&mapping.build_id));
        let function = Function { kind, ..self.unnamed(module, offset) };
        self.frame(function, self.site(mapping), 0, false)
    }

    fn unmapped(&mut self, kind: FunctionKind) -> FrameId {
        let name = self.names.string(&format!("[unknown]+{:#x}", self.address));
        let function = Function { name, kind, unnamed: true, ..Function::default() };
        self.frame(function, self.site(&Mapping::default()), 0, false)
    }

    fn named(&mut self, symbol: &str, module: ModuleId) -> Function {
        let name = match python_name(symbol).filter(|_| !self.detail.perf_names) {
            Some(name) => name.into(),
            None => demangle(symbol),
        };
        Function { name: self.names.string(&name), module, ..Function::default() }
    }

    fn unnamed(&mut self, module: ModuleId, offset: u64) -> Function {
        let name = format!("{}+{offset:#x}", self.names[self.names[module].name]);
        Function { name: self.names.string(&name), module, unnamed: true, ..Function::default() }
    }

    fn site(&self, mapping: &Mapping) -> Site {
        Site {
            address: self.address,
            map_start: mapping.start,
            map_end: mapping.end,
            ..Site::default()
        }
    }

    fn frame(&mut self, function: Function, site: Site, line: u32, inlined: bool) -> FrameId {
        let site = if self.detail.sites { self.names.intern(site) } else { Default::default() };
        let function = self.names.intern(function);
        self.names.intern(Frame { function, line, site, inlined })
    }
}
