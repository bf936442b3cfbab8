//! Turns addresses into the model's frames and stacks.

use std::ops::Range;

use rustc_hash::FxHashMap;
use stackloom_model::{
    Frame, FrameId, Function, FunctionKind, Interner, ModuleId, Nanos, Needs, PerGeneration, Site,
    Stack, StackId,
};
use stackloom_symbols::pe::{PeFrame, PeIdentity, PeSearch, PeSymbols};

use crate::Catalog;
use crate::catalog::{Code, Image, RawStackId};
use crate::timeline::Found;

/// Code may yet be loaded at an address that has none, so that answer holds only this long.
const UNKNOWN_FOR: Nanos = 1_000_000_000;

pub struct Namer {
    needs: Needs,
    pub search: PeSearch,
    files: PerGeneration<Files>,
    named: PerGeneration<Named>,
}

/// Each file that has been met, with its symbols if they were found.
#[derive(Default)]
struct Files {
    current: FxHashMap<PeIdentity, (ModuleId, Option<PeSymbols>)>,
    /// Those of the last generation, whose ids are void.
    earlier: FxHashMap<PeIdentity, (ModuleId, Option<PeSymbols>)>,
}

#[derive(Default)]
struct Named {
    /// By pid, address and whether that is a return address: until when which of `frames` hold.
    addresses: FxHashMap<(u32, u64, bool), (Nanos, Range<usize>)>,
    frames: Vec<FrameId>,
    /// By the callers, the pid and the addresses.
    stacks: FxHashMap<(StackId, u32, RawStackId), (Nanos, StackId)>,
}

/// A process's memory at one time.
#[derive(Clone, Copy)]
pub struct AddressSpace<'a> {
    pub catalog: &'a Catalog,
    pub pid: u32,
    pub time: Nanos,
}

impl Namer {
    pub fn new(needs: Needs, search: PeSearch) -> Self {
        Self { needs, search, files: PerGeneration::default(), named: PerGeneration::default() }
    }

    pub fn forget(&mut self) {
        self.named = PerGeneration::default();
    }

    /// Symbols that no stack needs for a whole generation are let go.
    fn files(&mut self, names: &Interner) -> &mut Files {
        self.files.get_or_renew(names, |files| files.earlier = std::mem::take(&mut files.current))
    }

    /// Puts the frames of `raw` on top of `callers`.
    #[inline]
    pub fn extend(
        &mut self,
        callers: StackId,
        raw: RawStackId,
        space: AddressSpace,
        names: &mut Interner,
    ) -> StackId {
        if raw.is_empty() {
            return callers;
        }
        let key = (callers, space.pid, raw);
        if let Some(&(until, stack)) = self.named.get(names).stacks.get(&key)
            && space.time < until
        {
            return stack;
        }
        let (mut until, mut stack) = (Nanos::MAX, callers);
        for (depth, &address) in space.catalog.raw_stacks.get(raw).iter().enumerate().rev() {
            let holds_until;
            (holds_until, stack) = self.call(stack, address, depth > 0, space, names);
            until = until.min(holds_until);
        }
        self.named.get(names).stacks.insert(key, (until, stack));
        stack
    }

    /// Puts the frames of one address on top of `callers`, and says until when they are right.
    pub fn call(
        &mut self,
        callers: StackId,
        address: u64,
        is_return: bool,
        mut space: AddressSpace,
        names: &mut Interner,
    ) -> (Nanos, StackId) {
        if space.catalog.is_kernel(address) {
            space.pid = 0;
        }
        let key = (space.pid, address, is_return);
        let known =
            self.named.get(names).addresses.get(&key).filter(|known| space.time < known.0).cloned();
        let (until, frames) = known.unwrap_or_else(|| {
            let mut frames = std::mem::take(&mut self.named.get(names).frames);
            let start = frames.len();
            let until = self.look_up(address, is_return, space, &mut frames, names);
            let found = (until, start..frames.len());
            self.named.get(names).frames = frames;
            self.named.get(names).addresses.insert(key, found.clone());
            found
        });
        let frames = self.named.get(names).frames[frames].iter();
        (until, frames.fold(callers, |caller, &frame| names.intern(Stack { caller, frame })))
    }

    /// Appends the address's frames, outermost first.
    fn look_up(
        &mut self,
        address: u64,
        is_return: bool,
        space: AddressSpace,
        frames: &mut Vec<FrameId>,
        names: &mut Interner,
    ) -> Nanos {
        let AddressSpace { catalog, pid, time } = space;
        let life = catalog.life(pid, time);
        let kind =
            if catalog.is_kernel(address) { FunctionKind::Kernel } else { FunctionKind::Native };
        let mut function = Function { kind, ..Function::default() };
        let mut site = Site { address, ..Site::default() };
        let mut until = life.end.min(time + UNKNOWN_FOR);

        let image = catalog.image(pid, &life, address, time);
        let identity = image.as_ref().map(|(owner, image)| catalog.identity(*owner, image));
        if let Some(((_, image), identity)) = image.as_ref().zip(identity.as_ref()) {
            function.module = self.module(identity, names);
            (site.map_start, site.map_end) =
                (image.start, image.start.saturating_add(image.mapping.size));
            until = image.until.min(life.end);
        }

        if let Some(code) = catalog.code.find(pid, &life, address, time) {
            let frame = match &code.mapping.what {
                Code::Python(function) => function.frame(names),
                Code::Method(method) => {
                    (site.symbol_start, site.symbol_offset) = (code.start, address - code.start);
                    site.symbol_end = code.start.saturating_add(code.mapping.size);
                    function.name = names.string(&method.name());
                    self.frame(function, Frame::default(), site, names)
                }
            };
            frames.push(frame);
            return code.until;
        }

        let offset = address - site.map_start;
        let symbols =
            identity.and_then(|identity| self.files.current(names)?.current[&identity].1.as_ref());
        let found = symbols.map(|symbols| symbols.frames(offset, is_return)).unwrap_or_default();
        let has_python = catalog.python_processes.at(pid, time).is_some();
        let is_plumbing =
            |name| has_python && image.as_ref().is_some_and(|of| is_plumbing(&of.1, name));
        if found.is_empty() {
            let module = &names[names[function.module].name];
            let module = if module.is_empty() { "[unknown]" } else { module };
            function.name = names.string(&format!("{module}+{offset:#x}"));
            let function = Function { unnamed: true, plumbing: is_plumbing(None), ..function };
            let frame = self.frame(function, Frame::default(), site, names);
            frames.push(frame);
        }
        for (depth, PeFrame { name, file, line, code }) in found.iter().enumerate() {
            let (file, line) = if self.needs.lines { (&file[..], *line) } else { ("", 0) };
            (function.name, function.file) = (names.string(name), names.string(file));
            function.plumbing = is_plumbing(Some(&found[0].name));
            site.symbol_start = site.map_start.wrapping_add(code.start);
            site.symbol_end = site.map_start.wrapping_add(code.end);
            site.symbol_offset = offset.saturating_sub(code.start);
            let frame = Frame { line, inlined: depth > 0, ..Frame::default() };
            let frame = self.frame(function, frame, site, names);
            frames.push(frame);
        }
        until
    }

    fn frame(&self, function: Function, frame: Frame, site: Site, names: &mut Interner) -> FrameId {
        let site = if self.needs.addresses { names.intern(site) } else { Default::default() };
        let function = names.intern(function);
        names.intern(Frame { function, site, ..frame })
    }

    /// Looks for the file's symbols when a stack first passes through it.
    fn module(&mut self, identity: &PeIdentity, names: &mut Interner) -> ModuleId {
        if let Some(known) = self.files(names).current.get(identity) {
            return known.0;
        }
        let module = names.module(&identity.path, &identity.build_id());
        let earlier = self.files(names).earlier.remove(identity);
        let symbols = earlier.map_or_else(|| self.search.find(identity), |earlier| earlier.1);
        self.files(names).current.insert(identity.clone(), (module, symbols));
        module
    }
}

/// Whether a function, named or not, is the machinery of CPython or of python-etwtrace.
fn is_plumbing(image: &Found<Image>, function: Option<&str>) -> bool {
    let file = image.mapping.what.path.rsplit('\\').next().unwrap_or_default().to_lowercase();
    let is_interpreter =
        file.starts_with("python") && (file.ends_with(".dll") || file.ends_with(".exe"));
    let is_api = |name: &str| name.trim_start_matches('_').starts_with("Py");
    file.starts_with("_etwtrace") || is_interpreter && function.is_none_or(is_api)
}
