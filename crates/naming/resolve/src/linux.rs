//! Opens the files of a running process as that process sees them, in whichever namespace.
//!
//! The recorder may be root and the process hostile. So a path is first opened without any effect,
//! and read only if it led to a regular file, by no link, and to the very inode that is mapped.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use stackloom_symbols::{self as symbols, Binary, OpenLater};

use crate::Mapped;
use crate::mapped::{OpenFile, modified};

/// Files that nothing maps any more are closed whenever this many have been opened.
const SWEEP_INTERVAL: usize = 128;
/// Of a process, only so many are searched for a memfd.
const MAX_DESCRIPTORS: usize = 256;
/// Only root can put links here, and packages do.
const DEBUG_ROOT: &str = "/usr/lib/debug";

/// An executable mapping, as `/proc/PID/maps` or an mmap record has it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    /// As `makedev` gives it.
    pub device: u64,
    pub inode: u64,
    pub path: PathBuf,
}

/// Knows each file once, however many processes map it. Clones share what they know.
#[derive(Clone, Default)]
pub struct Files(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    /// By device and inode, which cannot be reused while the file itself is open here.
    open: FxHashMap<(u64, u64), Arc<OpenFile>>,
    opened: usize,
}

impl Files {
    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn open(&self, pid: u32, mapping: &Mapping) -> Mapped {
        let &Mapping { start, end, offset, device, inode, ref path } = mapping;
        let text = path.to_string_lossy();
        let path = text.strip_suffix(" (deleted)").unwrap_or(&text).into();
        let named =
            symbols::Mapping { start, end, offset, path, device, inode, ..Default::default() };
        let may_be_file = !named.is_anonymous() || named.path.starts_with("/memfd:");
        let file = (inode != 0 && may_be_file).then(|| self.file(pid, mapping));
        let file = file.flatten();
        let modified = file.as_ref().and_then(|file| file.modified);
        Mapped { mapping: symbols::Mapping { modified, ..named }, file }
    }

    fn file(&self, pid: u32, mapping: &Mapping) -> Option<Arc<OpenFile>> {
        let key = (mapping.device, mapping.inode);
        let known = self.shared().open.get(&key).cloned();
        let known =
            known.filter(|it| it.rebuilt_for.as_ref().is_none_or(|path| *path == mapping.path));
        let file = match known {
            Some(known) if modified(&known.file) == known.modified => return Some(known),
            Some(rewritten) => Some(File::open(descriptor_path(&rewritten.file)).ok()?),
            None => open_mapped(pid, mapping),
        };
        let file = Arc::new(match file {
            Some(file) => OpenFile::new(file)?,
            None => rebuild(pid, mapping)?,
        });
        let mut shared = self.shared();
        shared.opened += 1;
        if shared.opened.is_multiple_of(SWEEP_INTERVAL) {
            shared.open.retain(|_, file| Arc::strong_count(file) > 1);
        }
        shared.open.insert(key, file.clone());
        Some(file)
    }

    /// The process's executable mappings.
    pub fn read_maps(&self, pid: u32) -> io::Result<Vec<Mapped>> {
        let maps = fs::read(format!("/proc/{pid}/maps"))?;
        let mappings = maps.split(|&byte| byte == b'\n').filter_map(parse_executable);
        Ok(mappings.map(|mapping| self.open(pid, &mapping)).collect())
    }
}

fn parse_executable(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut next = || str::from_utf8(fields.next()?).ok();
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = next()?.split_once('-')?;
    next().filter(|permissions| permissions.contains('x'))?;
    let offset = next()?;
    let (major, minor) = next()?.split_once(':')?;
    let inode = next()?;
    Some(Mapping {
        start: hex(start)?,
        end: hex(end)?,
        offset: hex(offset)?,
        device: libc::makedev(hex(major)? as u32, hex(minor)? as u32),
        inode: inode.parse().ok()?,
        path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
    })
}

/// A regular file that has been found but not opened for reading.
struct Found(File);

impl Found {
    fn at(path: &Path) -> Option<Self> {
        let file = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
        file.metadata().ok()?.is_file().then_some(Self(file))
    }

    /// The files at `path` below the process's root and below ours, unless a link leads there.
    fn in_roots(pid: u32, path: &Path) -> impl Iterator<Item = Self> {
        let relative = path.strip_prefix("/").unwrap_or(path);
        let roots = [format!("/proc/{pid}/root"), "/".into()].into_iter();
        let found = roots.filter_map(move |root| Self::at(&Path::new(&root).join(relative)));
        found.filter(move |found| {
            path.starts_with(DEBUG_ROOT) && !path.iter().any(|part| part == "..")
                || found.real_path().is_some_and(|real| real.ends_with(relative))
        })
    }

    fn real_path(&self) -> Option<PathBuf> {
        fs::read_link(descriptor_path(&self.0)).ok()
    }

    fn has_inode(&self, inode: u64) -> bool {
        self.0.metadata().is_ok_and(|facts| facts.ino() == inode)
    }

    fn open(&self) -> Option<File> {
        File::open(descriptor_path(&self.0)).ok()
    }
}

/// Opening this gives the same file, with a position of its own.
fn descriptor_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// A memfd has no path, but the process may still have it open.
fn memfds(pid: u32, path: &Path) -> impl Iterator<Item = Found> {
    let is_memfd = path.as_os_str().as_bytes().starts_with(b"/memfd:");
    let descriptors = is_memfd.then(|| fs::read_dir(format!("/proc/{pid}/fd")).ok()).flatten();
    let links =
        descriptors.into_iter().flatten().take(MAX_DESCRIPTORS).flatten().map(|it| it.path());
    links
        .filter(move |link| fs::read_link(link).is_ok_and(|target| target == path))
        .filter_map(|link| Found::at(&link))
}

fn open_mapped(pid: u32, mapping: &Mapping) -> Option<File> {
    let Mapping { start, end, inode, path, .. } = mapping;
    // These reach a deleted file too. The first is for root alone. An overlay may show another
    // inode than the mapping does.
    let links = [format!("/proc/{pid}/map_files/{start:x}-{end:x}"), format!("/proc/{pid}/exe")];
    let linked = links.iter().filter_map(|link| Found::at(Path::new(link)));
    let mut found = (linked
        .filter(|it| it.has_inode(*inode) || it.real_path().as_ref() == Some(path)))
    .chain(Found::in_roots(pid, path).chain(memfds(pid, path)).filter(|it| it.has_inode(*inode)));
    found.find_map(|found| found.open())
}

/// For a file that was replaced, deleted or never had a path, and that only root can still open.
fn rebuild(pid: u32, mapping: &Mapping) -> Option<OpenFile> {
    let memory = File::open(format!("/proc/{pid}/mem")).ok()?;
    let read = |address, into: &mut [u8]| memory.read_exact_at(into, address).ok();
    let bytes = symbols::rebuild_elf(read, mapping.start, mapping.offset)?;
    let mut file = tempfile::tempfile().ok()?;
    file.write_all(&bytes).ok()?;
    Some(OpenFile { rebuilt_for: Some(mapping.path.clone()), ..OpenFile::new(file)? })
}

/// A file that the process has written for profilers. Anybody else could have planted one.
fn open_written(pid: u32, path: &Path) -> Option<File> {
    let owner = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
    let found = Found::in_roots(pid, path).next()?;
    found.0.metadata().is_ok_and(|facts| facts.uid() == owner).then(|| found.open())?
}

impl symbols::Files for Files {
    fn binary(&self, _pid: u32, mapping: &symbols::Mapping) -> Option<Binary> {
        if &*mapping.path == "[vdso]" {
            // A 32-bit process has another.
            return Binary::own_vdso().filter(|_| mapping.start > u32::MAX.into());
        }
        let open = self.shared().open.get(&(mapping.device, mapping.inode))?.clone();
        Binary::open(File::open(descriptor_path(&open.file)).ok()?)
    }

    fn debug_file(&self, pid: u32, path: &Path) -> Option<Binary> {
        Found::in_roots(pid, path).find_map(|found| Binary::open(found.open()?))
    }

    fn source_file(&self, pid: u32, path: &Path) -> Option<File> {
        Found::in_roots(pid, path).find_map(|found| found.open())
    }

    fn is_live(&self) -> bool {
        true
    }

    fn perf_map(&self, pid: u32) -> Option<File> {
        open_written(pid, &Path::new("/tmp").join(perf_map_name(pid)?))
    }

    fn perf_map_at_exit(&self, pid: u32) -> Option<OpenLater> {
        // The JVM also takes flags from JAVA_TOOL_OPTIONS.
        let has_flag = |file: &str| {
            let text = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
            String::from_utf8_lossy(&text).contains("-XX:+DumpPerfMapAtExit")
        };
        if !has_flag("cmdline") && !has_flag("environ") {
            return None;
        }
        let name = perf_map_name(pid)?;
        let owner = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
        // A container's folder cannot be reached once its processes are gone.
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_PATH | libc::O_DIRECTORY);
        let folder = options.open(format!("/proc/{pid}/root/tmp")).ok()?;
        Some(Box::new(move || {
            let found = Found::at(&Path::new(&descriptor_path(&folder)).join(&name))?;
            let is_no_link = found.real_path()?.ends_with(&name);
            (is_no_link && found.0.metadata().ok()?.uid() == owner).then(|| found.open())?
        }))
    }

    fn jitdump(&self, pid: u32, mapping: &symbols::Mapping) -> Option<File> {
        open_written(pid, Path::new(&*mapping.path))
    }
}

/// The file is named for the id that the process has in its own namespace.
fn perf_map_name(pid: u32) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let own_pid = status.lines().find(|line| line.starts_with("NSpid:"))?.rsplit('\t').next()?;
    Some(format!("perf-{own_pid}.map"))
}
