//! The processes of a recording, and the files that they have mapped.

use std::cell::OnceCell;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stackloom_model::LateNames;

use crate::debug_files::ProcessFiles;
use crate::image::{Image, JitImage};
use crate::jit::{perf_map_path, read_whole_perf_map};
use crate::naming::FrameCache;
use crate::space::{AddressSpace, Region};
use crate::{Binary, Detail, Kallsyms, Mapping};

/// The process that the kernel's own mappings belong to.
pub const KERNEL_PID: u32 = u32::MAX;

/// How many files may join the cache before those that nobody has mapped are closed.
const SWEEP_INTERVAL: usize = 256;

/// Each holds a descriptor until the recording ends.
const MAX_LATE_MAPS: usize = 64;

pub type OpenLater = Box<dyn FnOnce() -> Option<File> + Send>;

/// The caller's rules for finding files. Paths are as the traced process saw them.
pub trait Files: Send {
    /// The file behind a mapping that is not anonymous, but only if it is the very one that was
    /// mapped. Asked once per file, however many processes map it.
    fn binary(&self, _pid: u32, _mapping: &Mapping) -> Option<Binary> {
        None
    }

    /// As [`Self::binary`], for a module of a running Windows process.
    #[cfg(windows)]
    fn executable(&self, _: &Mapping) -> Option<Arc<crate::pe::Executable>> {
        None
    }

    /// A place where a separate debug file may be. Its build id is checked afterwards.
    fn debug_file(&self, _pid: u32, _path: &Path) -> Option<Binary> {
        None
    }

    /// A source file that the debug information names.
    fn source_file(&self, _pid: u32, _path: &Path) -> Option<File> {
        None
    }

    /// Whether a recording is running. Slow files are then loaded on the side, and until they have
    /// come, frames do without them.
    fn is_live(&self) -> bool {
        false
    }

    /// The process's `/tmp/perf-PID.map`. Asked again from time to time, until there is one.
    fn perf_map(&self, _pid: u32) -> Option<File> {
        None
    }

    /// If the process is going to write that map only as it exits, a way to open it afterwards.
    fn perf_map_at_exit(&self, _pid: u32) -> Option<OpenLater> {
        None
    }

    /// The `jit-PID.dump` that a runtime announced by mapping it.
    fn jitdump(&self, _pid: u32, _mapping: &Mapping) -> Option<File> {
        None
    }

    /// Asked once, at the first address in the kernel.
    fn kallsyms(&self) -> Option<Kallsyms> {
        None
    }
}

#[derive(PartialEq, Eq, Hash)]
struct FileKey {
    path: Arc<str>,
    device: u64,
    inode: u64,
    build_id: Vec<u8>,
    modified: Option<std::time::SystemTime>,
}

#[derive(Default)]
pub(crate) struct Process {
    pub space: AddressSpace,
    version: u64,
    /// The image of the anonymous memory that this process mapped itself.
    jit: Option<usize>,
}

pub struct Symbols {
    pub(crate) files: Box<dyn Files>,
    pub(crate) detail: Detail,
    pub(crate) processes: FxHashMap<u32, Process>,
    pub(crate) images: Vec<Image>,
    pub(crate) kallsyms: OnceCell<Option<Kallsyms>>,
    pub(crate) cache: FrameCache,
    by_file: FxHashMap<FileKey, usize>,
    free_images: Vec<usize>,
    new_images: usize,
    versions: u64,
    next_jit_change: u64,
    /// With the pid of each.
    late_maps: Vec<(u32, OpenLater)>,
}

impl Symbols {
    pub fn new(files: Box<dyn Files>, detail: Detail) -> Self {
        Self {
            files,
            detail,
            processes: FxHashMap::default(),
            images: Vec::new(),
            kallsyms: OnceCell::new(),
            cache: FrameCache::default(),
            by_file: FxHashMap::default(),
            free_images: Vec::new(),
            new_images: 0,
            versions: 0,
            next_jit_change: u64::MAX,
            late_maps: Vec::new(),
        }
    }

    /// Adds a mapping over whatever lay in its range. Nothing is opened yet, but for a jitdump.
    pub fn map(&mut self, pid: u32, mapping: Mapping) {
        let known = self.mapping(pid, mapping.start) == Some(&mapping);
        if known || mapping.start >= mapping.end {
            return;
        }
        if self.new_images >= SWEEP_INTERVAL {
            self.sweep();
        }
        if is_jitdump(&mapping.path)
            && let Some(file) = self.files.jitdump(pid, &mapping)
        {
            let image = self.jit_image(pid);
            if let Image::Jit(jit) = &mut self.images[image] {
                jit.code.set_jitdump(file);
                self.next_jit_change = 0;
            }
        }
        let image =
            if mapping.is_anonymous() { self.jit_image(pid) } else { self.file_image(&mapping) };
        self.changed(pid).space.insert(Region { mapping, image });
    }

    pub fn fork(&mut self, parent: u32, child: u32) {
        let parent = self.processes.get(&parent);
        let inherited =
            parent.map(|it| Process { space: it.space.clone(), version: it.version, jit: None });
        self.processes.insert(child, inherited.unwrap_or_default());
    }

    /// Drops all of a process's mappings, at its exec or its exit.
    pub fn clear(&mut self, pid: u32) {
        self.processes.remove(&pid);
    }

    /// For a process that still runs, and so may put new code where old code has a name already.
    #[inline]
    pub fn follow_jit(&mut self, pid: u32, time: u64) {
        const INTERVAL: u64 = 1_000_000;
        if let Some(image) = self.processes.get(&pid).and_then(|process| process.jit)
            && let Image::Jit(jit) = &mut self.images[image]
            && time >= jit.reading_due
        {
            jit.reading_due = time + INTERVAL;
            jit.code.read();
            self.next_jit_change =
                self.next_jit_change.min(jit.code.next_change().unwrap_or(u64::MAX));
        }
    }

    /// Lets the jitdump records up to `time` replace the code that they overlap.
    #[inline]
    pub fn advance(&mut self, time: u64) {
        if time < self.next_jit_change {
            return;
        }
        self.next_jit_change = u64::MAX;
        for image in &mut self.images {
            let Image::Jit(jit) = image else { continue };
            if jit.code.next_change().is_some_and(|change| change <= time) {
                jit.code.advance(time);
                self.versions += 1;
                self.processes.entry(jit.pid).and_modify(|process| process.version = self.versions);
            }
            self.next_jit_change =
                self.next_jit_change.min(jit.code.next_change().unwrap_or(u64::MAX));
        }
    }

    /// Where this is equal, for one process or for two, addresses have the same meaning.
    #[inline]
    pub fn version(&self, pid: u32) -> u64 {
        self.processes.get(&pid).map_or(0, |process| process.version)
    }

    pub fn mapping(&self, pid: u32, address: u64) -> Option<&Mapping> {
        Some(&self.processes.get(&pid)?.space.find(address)?.mapping)
    }

    /// Opens the file whose code is mapped at `address`. Also gives its bias: the number to add
    /// to an address in the file to get the one in the process.
    pub fn binary(&mut self, pid: u32, address: u64) -> Option<(Arc<Binary>, u64)> {
        let Region { mapping, image } = self.processes.get(&pid)?.space.find(address)?;
        match self.images[*image].open(&*self.files, pid, mapping) {
            Image::File(file) => {
                Some((file.binary.clone(), file.binary.bias(mapping.start, mapping.offset)?))
            }
            _ => None,
        }
    }

    /// Loads a file's symbols, and with `inlines` its DWARF, before anything has mapped it.
    pub fn preload(&mut self, file: &Mapping, inlines: bool) {
        let image = self.file_image(file);
        let files = ProcessFiles { files: &*self.files, pid: 0 };
        if let Image::File(file) = self.images[image].open(files.files, 0, file) {
            file.symbol(files, 0, self.detail.perf_aliases);
            if inlines && file.has_debug_info_at_hand(files) {
                file.load_debug_info(files, &mut self.detail.debug_budget);
            }
        }
    }

    pub fn awaits_late_names(&self, pid: u32) -> bool {
        self.late_maps.iter().any(|(own, _)| *own == pid)
    }

    /// Reads the perf maps that were to be written at exit.
    pub fn take_late_names(&mut self) -> Vec<LateNames> {
        let read = |(pid, open): (u32, OpenLater)| LateNames {
            module: perf_map_path(pid),
            functions: open().map(read_whole_perf_map).unwrap_or_default(),
        };
        self.late_maps.drain(..).map(read).collect()
    }

    /// Forgets every interned id. Call it when the interner has started afresh.
    pub fn forget_ids(&mut self) {
        self.cache = FrameCache::default();
    }

    fn changed(&mut self, pid: u32) -> &mut Process {
        self.versions += 1;
        let process = self.processes.entry(pid).or_default();
        process.version = self.versions;
        process
    }

    fn jit_image(&mut self, pid: u32) -> usize {
        let known = self.processes.get(&pid).and_then(|process| process.jit);
        let image = known.unwrap_or_else(|| {
            let has_room = self.late_maps.len() < MAX_LATE_MAPS;
            let late_map = self.files.perf_map_at_exit(pid).filter(|_| has_room);
            let jit = JitImage::new(pid, late_map.is_some());
            self.late_maps.extend(late_map.map(|open| (pid, open)));
            self.add_image(Image::Jit(Box::new(jit)))
        });
        *self.processes.entry(pid).or_default().jit.insert(image)
    }

    fn file_image(&mut self, mapping: &Mapping) -> usize {
        let Mapping { path, device, inode, build_id, modified, .. } = mapping.clone();
        let (device, inode) = if build_id.is_empty() { (device, inode) } else { (0, 0) };
        let key = FileKey { path, device, inode, build_id, modified };
        let image =
            self.by_file.get(&key).copied().unwrap_or_else(|| self.add_image(Image::Unopened));
        // The process through which it was first sought may just have gone too soon.
        if let Image::Missing = self.images[image] {
            self.images[image] = Image::Unopened;
        }
        self.by_file.insert(key, image);
        image
    }

    fn add_image(&mut self, image: Image) -> usize {
        self.new_images += 1;
        let index = self.free_images.pop().unwrap_or(self.images.len());
        match self.images.get_mut(index) {
            Some(slot) => *slot = image,
            None => self.images.push(image),
        }
        index
    }

    fn sweep(&mut self) {
        let mut used = vec![false; self.images.len()];
        for process in self.processes.values() {
            let mapped = process.space.regions().iter().map(|region| region.image);
            mapped.chain(process.jit).for_each(|image| used[image] = true);
        }
        self.by_file.retain(|_, image| used[*image]);
        self.cache.retain_images(&used);
        self.free_images = (0..used.len()).filter(|&image| !used[image]).collect();
        for &image in &self.free_images {
            self.images[image] = Image::Missing;
        }
        self.new_images = 0;
    }
}

fn is_jitdump(path: &str) -> bool {
    path.ends_with(".dump") && path.rsplit('/').next().is_some_and(|name| name.starts_with("jit-"))
}
