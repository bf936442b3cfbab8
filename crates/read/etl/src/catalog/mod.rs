//! What the records of a trace define: processes, threads, code, stack keys and event layouts.

mod forgetting;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use stackloom_model::Nanos;
use stackloom_symbols::pe::{PdbId, PeIdentity};

use crate::Record;
use crate::cursor::{Cursor, utf16};
use crate::decoder::python::{self, PythonFunction};
use crate::kernel::{self, StackBody, StackRecord};
use crate::providers::{Edge, RecordKind};
use crate::schema::{Carried, Schema};
use crate::timeline::{Found, Mapping, Mappings, Timeline};

/// Windows samples every millisecond unless told otherwise.
const DEFAULT_SAMPLE_INTERVAL: Nanos = 1_000_000;
/// Every path is compared with each.
const MOST_VOLUMES: usize = 1024;
/// The opcode with which the kernel gives up its record of a file.
const FILE_DELETE: u8 = 35;

/// Learns from records in any order, and answers for a given time.
#[derive(Default)]
pub struct Catalog {
    processes: Timeline<u32, Arc<str>>,
    /// When a pid came to mean a new process.
    births: Timeline<u32, ()>,
    deaths: Timeline<u32, ()>,
    manifest_processes: Timeline<u32, Arc<str>>,
    /// The path of each pid's `.exe` image, to name a process that nothing else describes.
    programs: Timeline<u32, Arc<str>>,
    threads: Timeline<u32, Thread>,
    pub(crate) images: Mappings<Image>,
    image_stamps: Timeline<(u32, u64), u32>,
    image_pdbs: Timeline<(u32, u64), PdbId>,
    /// Compiled .NET methods, and the thunks that stand for Python functions.
    pub(crate) code: Mappings<Code>,
    pub(crate) python_functions: Timeline<(u32, u64), Arc<PythonFunction>>,
    pub(crate) python_processes: Timeline<u32, ()>,
    pub(crate) file_names: Timeline<u64, Arc<str>>,
    /// When a key ceased to mean its file.
    file_ends: Timeline<u64, ()>,
    /// Prefixes of NT paths, and how users know them.
    volumes: BTreeMap<String, String>,
    sample_intervals: Timeline<(), Nanos>,
    /// For each CPU's compact batches, the thread that ran before the first switch.
    pub(crate) batch_openers: Timeline<u16, u32>,
    pub(crate) raw_stacks: RawStacks,
    pub(crate) stack_keys: Timeline<u64, RawStackId>,
    /// By the owner's time, and then the stack record's own time and tid.
    pub(crate) late_stacks: BTreeMap<(Nanos, Nanos, u32), (u32, StackBody<RawStackId>)>,
    pub(crate) carried: Carried,
    pub(crate) host: String,
    kernel_is_32_bit: bool,
    /// Each distinct UTF-16 text is converted once.
    texts: FxHashMap<Box<[u8]>, Arc<str>>,
    /// Counts what has been learned, so that answers can be cached until it grows.
    pub(crate) edition: u64,
}

struct Thread {
    edge: Edge,
    pid: u32,
    name: Arc<str>,
}

pub struct Image {
    pub path: Arc<str>,
    checksum: u32,
    timestamp: u32,
}

pub enum Code {
    Method(Method),
    Python(Arc<PythonFunction>),
}

/// Its class and its name, in UTF-16: a rundown lists far more methods than stacks pass through.
pub struct Method(Box<[u8]>);

impl Method {
    pub fn name(&self) -> String {
        let mut cursor = Cursor::new(&self.0);
        let (class, name) = (cursor.wide_text(), cursor.wide_text());
        if class.is_empty() { name } else { class + "." + &name }
    }
}

/// Distinct lists of addresses, leaf first.
#[derive(Default)]
pub struct RawStacks {
    stacks: IndexSet<Box<[u64]>, FxBuildHasher>,
    scratch: Vec<u64>,
}

/// The default is the empty list.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct RawStackId(u32);

impl RawStackId {
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

impl RawStacks {
    pub fn read(&mut self, frames: Cursor) -> RawStackId {
        self.scratch.clear();
        if frames.pointer_size == 8 {
            let addresses = frames.rest.as_chunks().0.iter();
            self.scratch.extend(addresses.map(|bytes| u64::from_le_bytes(*bytes)));
        } else {
            let addresses = frames.rest.as_chunks().0.iter();
            self.scratch.extend(addresses.map(|bytes| u64::from(u32::from_le_bytes(*bytes))));
        }
        self.intern()
    }

    pub fn join(&mut self, inner: RawStackId, outer: RawStackId) -> RawStackId {
        self.scratch = [self.get(inner), self.get(outer)].concat();
        self.intern()
    }

    fn intern(&mut self) -> RawStackId {
        // A walk that reaches the thread's first frame records the null return address there.
        while self.scratch.pop_if(|address| *address == 0).is_some() {}
        if self.scratch.is_empty() {
            return RawStackId::default();
        }
        let known = self.stacks.get_index_of(&self.scratch[..]);
        let index = known.unwrap_or_else(|| self.stacks.insert_full(self.scratch[..].into()).0);
        RawStackId(index as u32 + 1)
    }

    pub fn get(&self, id: RawStackId) -> &[u64] {
        id.0.checked_sub(1).map_or(&[], |index| &self.stacks[index as usize])
    }
}

impl Catalog {
    /// Takes in what the record defines, if anything. False if it could not be decoded.
    pub fn learn(&mut self, record: &Record) -> bool {
        self.learn_as(RecordKind::of(&record.descriptor), record).is_some()
    }

    fn learn_as(&mut self, record_kind: RecordKind, record: &Record) -> Option<()> {
        let (time, mut cursor) = (record.time(), record.cursor());
        match record_kind {
            RecordKind::Process(edge) => {
                let process = kernel::Process::of(record)?;
                let name = String::from_utf8_lossy(process.name);
                self.processes.insert(process.pid, time, name.into());
                match edge {
                    Edge::Start => self.births.insert(process.pid, time, ()),
                    Edge::End => self.deaths.insert(process.pid, time, ()),
                    _ => {}
                }
            }
            RecordKind::ManifestProcess(_) => {
                let fields = Schema::built_in(&record.descriptor)?.read(record);
                let (pid, path) = (fields.number("ProcessID")?, fields.text("ImageName")?);
                self.manifest_processes.insert(pid as u32, time, file_name(&path).into());
            }
            RecordKind::Thread(edge) => self.learn_thread(edge, record)?,
            RecordKind::ThreadName => self.learn_thread(Edge::StillThere, record)?,
            RecordKind::Image(edge) => self.learn_image(edge, record)?,
            RecordKind::ImageStamp => {
                let (base, pid) = (cursor.pointer()?, cursor.skip_pointers(1)?.u32()?);
                self.image_stamps.insert(image_key(pid, base), time, cursor.u32()?);
            }
            RecordKind::ImagePdb => {
                let (base, pid) = (cursor.pointer()?, cursor.u32()?);
                let pdb = PdbId::new(cursor.guid()?, cursor.u32()?, &cursor.text());
                self.image_pdbs.insert(image_key(pid, base), time, pdb);
            }
            RecordKind::Method(edge) => {
                let (start, size) = (cursor.skip(16)?.u64()?, cursor.u32()?.into());
                let names = cursor.skip(8)?.rest;
                let len = cursor.wide().len() + 2 + cursor.wide().len();
                let what = Code::Method(Method(names.get(..len)?.into()));
                self.code.insert(record.pid?, start, time, Mapping { edge, size, what });
            }
            RecordKind::Python if python::defines_function(record) => {
                let (pid, function) = (record.pid?, Arc::new(PythonFunction::of(record)?));
                self.python_functions.insert((pid, function.id), time, function.clone());
                let Range { start, end } = function.thunk;
                if start < end {
                    let what = Code::Python(function);
                    let mapping = Mapping { edge: Edge::WasThere, size: end - start, what };
                    self.code.insert(pid, start, time, mapping);
                    self.python_processes.insert(pid, 0, ());
                }
            }
            RecordKind::Volume if self.volumes.len() < MOST_VOLUMES => {
                self.volumes.insert(cursor.wide_text(), cursor.wide_text());
            }
            RecordKind::Computer => self.host = cursor.skip(20)?.wide_text(),
            RecordKind::FileName => {
                let (key, path) = kernel::file_name(record)?;
                let path = self.text(path);
                self.file_names.insert(key, time, path);
                if record.descriptor.opcode == FILE_DELETE {
                    self.file_ends.insert(key, time, ());
                }
            }
            RecordKind::EventInfo => self.carried.learn_event_info(record.payload)?,
            RecordKind::ValueMap => self.carried.learn_value_map(record.payload)?,
            RecordKind::Manifest => self.carried.learn_manifest_chunk(record)?,
            RecordKind::SampleInterval => {
                // Other sources are hardware counters.
                if let (0, interval @ 1..) = (cursor.u32()?, cursor.u32()?) {
                    self.sample_intervals.insert((), time, 100 * Nanos::from(interval));
                }
            }
            RecordKind::SwitchBatch => {
                let (ticks, switch) = kernel::compact_switches(record).next()?;
                self.batch_openers.insert(record.cpu, record.clock.time(ticks), switch.old_tid);
            }
            RecordKind::KeyDefinition => {
                let (key, stack) = (cursor.pointer()?, self.raw_stacks.read(cursor));
                self.stack_keys.insert(key, time, stack);
            }
            RecordKind::Stack if StackRecord::is_late(record) => {
                let stack = StackRecord::of(record)?;
                let body = self.keep(stack.body);
                self.late_stacks.insert((stack.owner_time, time, stack.tid), (stack.pid, body));
            }
            _ => return Some(()),
        }
        self.edition += 1;
        Some(())
    }

    fn learn_thread(&mut self, edge: Edge, record: &Record) -> Option<()> {
        let kernel::Thread { pid, tid, name } = kernel::Thread::of(record)?;
        let name = self.text(name);
        self.threads.insert(tid, record.time(), Thread { edge, pid, name });
        Some(())
    }

    fn learn_image(&mut self, edge: Edge, record: &Record) -> Option<()> {
        let kernel::Image { base, size, pid, checksum, timestamp, path } =
            kernel::Image::of(record)?;
        let ((pid, base), path) = (image_key(pid, base), self.text(path));
        self.kernel_is_32_bit |= pid == 0 && record.pointer_size == 4 && base >= 1 << 31;
        let extension = path.rsplit('.').next().unwrap_or_default();
        if pid != 0 && extension.eq_ignore_ascii_case("exe") {
            self.programs.insert(pid, record.time(), path.clone());
        }
        let what = Image { path, checksum, timestamp };
        self.images.insert(pid, base, record.time(), Mapping { edge, size, what });
        Some(())
    }

    fn text(&mut self, wide: &[u8]) -> Arc<str> {
        if let Some(known) = self.texts.get(wide) {
            return known.clone();
        }
        self.texts.entry(wide.into()).or_insert(utf16(wide).into()).clone()
    }

    pub(crate) fn keep(&mut self, body: StackBody<Cursor>) -> StackBody<RawStackId> {
        match body {
            StackBody::Frames(frames) => StackBody::Frames(self.raw_stacks.read(frames)),
            StackBody::Key(key) => StackBody::Key(key),
        }
    }

    #[inline]
    pub(crate) fn is_kernel(&self, address: u64) -> bool {
        address >= if self.kernel_is_32_bit { 1 << 31 } else { 1 << 63 }
    }

    /// The time around `time` in which `pid` means one process.
    pub(crate) fn life(&self, pid: u32, time: Nanos) -> Range<Nanos> {
        let had_predecessor =
            |birth: &Nanos| self.processes.latest(pid, birth.saturating_sub(1)).is_some();
        let birth = self.births.latest(pid, time).map(|birth| birth.0);
        let mut later = self.births.after(pid, time).map(|birth| birth.0);
        birth.filter(had_predecessor).unwrap_or(0)
            ..later.find(had_predecessor).unwrap_or(Nanos::MAX)
    }

    pub(crate) fn process_name(&self, pid: u32, time: Nanos) -> Option<&str> {
        let described = self.processes.at(pid, time).or(self.manifest_processes.at(pid, time));
        let name = described.or_else(|| self.programs.at(pid, time));
        name.map(|name| file_name(name)).or((pid == 0).then_some("Idle"))
    }

    /// Every pid that a record describes, with each of its names.
    pub(crate) fn processes(&self) -> impl Iterator<Item = (u32, &Arc<str>)> {
        self.manifest_processes.iter().chain(self.processes.iter())
    }

    /// A thread's pid and name, and until when those hold.
    pub(crate) fn thread(&self, tid: u32, time: Nanos) -> Option<(u32, &str, Nanos)> {
        let thread = self.threads.at(tid, time)?;
        // A thread is named only after it starts.
        let later = self.threads.after(tid, time).map(|entry| entry.1).take(4);
        let same_thread = later.take_while(|later| later.edge != Edge::Start);
        let named = [thread].into_iter().chain(same_thread).find(|entry| !entry.name.is_empty());
        Some((thread.pid, &named.unwrap_or(thread).name, self.threads.next_change(tid, time)))
    }

    /// The interval of the sampling timer, and until when it holds.
    pub(crate) fn sample_interval(&self, time: Nanos) -> (Nanos, Nanos) {
        let interval = self.sample_intervals.at((), time).copied();
        (interval.unwrap_or(DEFAULT_SAMPLE_INTERVAL), self.sample_intervals.next_change((), time))
    }

    /// `\Device\HarddiskVolume2\Windows` as `C:\Windows`, where the trace says so.
    pub(crate) fn dos_path(&self, path: &str) -> String {
        let prefixes = self.volumes.iter().rev().filter(|(prefix, _)| !prefix.is_empty());
        let mut mapped = prefixes.filter_map(|(prefix, drive)| {
            let (head, rest) = path.split_at_checked(prefix.len())?;
            let is_whole = prefix.ends_with('\\') || rest.is_empty() || rest.starts_with('\\');
            (is_whole && head.eq_ignore_ascii_case(prefix)).then(|| format!("{drive}{rest}"))
        });
        mapped.next().unwrap_or_else(|| path.into())
    }

    /// The image of `pid` at `address`, or one that all processes share, and whose it is.
    pub(crate) fn image(
        &self,
        pid: u32,
        life: &Range<Nanos>,
        address: u64,
        time: Nanos,
    ) -> Option<(u32, Found<'_, Image>)> {
        let own = self.images.find(pid, life, address, time).map(|found| (pid, found));
        own.or_else(|| Some((0, self.images.find(0, &(0..Nanos::MAX), address, time)?)))
    }

    /// Joins an image with the records that merging put beside it.
    pub(crate) fn identity(&self, pid: u32, image: &Found<Image>) -> PeIdentity {
        let Image { path, checksum, timestamp } = &image.mapping.what;
        let stamp = self.beside(&self.image_stamps, pid, image).copied();
        PeIdentity {
            path: self.dos_path(path),
            size: image.mapping.size,
            timestamp: stamp.unwrap_or(*timestamp),
            checksum: *checksum,
            pdb: self.beside(&self.image_pdbs, pid, image).cloned(),
        }
    }

    fn beside<'a, V>(
        &self,
        facts: &'a Timeline<(u32, u64), V>,
        pid: u32,
        image: &Found<Image>,
    ) -> Option<&'a V> {
        let (key, time) = ((pid, image.start), image.described);
        // Another file may have been at the same address before or after.
        let is_about_it = |fact: &(Nanos, _)| {
            let then = self.images.entries.at(key, fact.0);
            then.is_some_and(|then| then.what.path == image.mapping.what.path)
        };
        let earlier = facts.latest(key, time).filter(is_about_it);
        earlier.or_else(|| facts.after(key, time).next().filter(is_about_it)).map(|fact| fact.1)
    }
}

/// Drivers belong to every process, whichever one loaded them.
fn image_key(pid: u32, base: u64) -> (u32, u64) {
    (if base >= 1 << 63 { 0 } else { pid }, base)
}

fn file_name(path: &str) -> &str {
    path.rsplit('\\').next().unwrap_or(path)
}
