//! The memfd and its mappings.
//!
//! Locks on its first bytes say who is alive: byte N is held by the recorder in slot N, and the one
//! after those by the process. The kernel drops such a lock when its holder dies or runs `exec`.

use std::ffi::c_void;
use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use crate::process::SENDS_HEAP;
use crate::shared::{FILE_BYTES, Header, MAGIC, Part, RING_BYTES, SLOTS, segment_offset};
use crate::view::View;

const NAME: &str = "stackloom-provider";
/// How `/proc` shows a descriptor of it.
pub const LINK: &str = "/memfd:stackloom-provider (deleted)";
const OWNER_BYTE: usize = SLOTS;

pub struct Memory {
    header: View<Header>,
    /// A traced program may close this, and reuse its number.
    file: File,
    /// The device and the inode.
    pub id: (u64, u64),
}

impl Memory {
    pub fn create() -> io::Result<Self> {
        // Going past this limit would raise SIGXFSZ.
        if getrlimit(Resource::RLIMIT_FSIZE)?.0 < FILE_BYTES as u64 {
            return Err(Errno::EFBIG.into());
        }
        let first = memfd_create(NAME, MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        let file = out_of_the_way(&File::from(first))?;
        file.set_len(FILE_BYTES as u64)?;
        control(
            &file,
            libc::F_ADD_SEALS,
            libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL,
        )?;
        let memory = Self::map(file)?;
        memory.lock(libc::F_OFD_SETLK, libc::F_WRLCK, OWNER_BYTE)?;
        Ok(memory)
    }

    /// Opens another process's descriptor, which could be anything at all. `None` means that the
    /// process has not finished making its memory.
    pub fn open(descriptor: &Path) -> io::Result<Option<Self>> {
        let refuse = |why| Err(io::Error::new(ErrorKind::InvalidData, why));
        // This does not open the thing itself, so a device or a FIFO has no effect.
        let handle = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(descriptor)?;
        let pinned = format!("/proc/self/fd/{}", handle.as_raw_fd());
        if std::fs::read_link(&pinned)? != Path::new(LINK)
            || fstatfs(&handle)?.filesystem_type() != TMPFS_MAGIC
            || !handle.metadata()?.is_file()
        {
            return refuse("it offered something other than a provider's memory");
        }
        let file = OpenOptions::new().read(true).write(true).open(pinned)?;
        // Without the seal, the process could shrink the file and crash its reader.
        if control(&file, libc::F_GET_SEALS, 0)? & libc::F_SEAL_SHRINK == 0 {
            return Ok(None);
        }
        let other_version = "it uses another version of stackloom than this command";
        if file.metadata()?.len() != FILE_BYTES as u64 {
            return refuse(other_version);
        }
        let memory = Self::map(file)?;
        match memory.magic.load(Acquire) {
            0 => Ok(None),
            MAGIC => Ok(Some(memory)),
            _ => refuse(other_version),
        }
    }

    fn map(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        Ok(Self { header: map_part(&file, 0)?, file, id: (metadata.dev(), metadata.ino()) })
    }

    pub fn view<T: Part>(&self, offset: usize) -> io::Result<View<T>> {
        let view = self.still_has_file().then(|| map_part(&self.file, offset));
        // Another thread may have closed the descriptor meanwhile, and opened a file of its own.
        view.filter(|_| self.still_has_file()).unwrap_or_else(|| self.view_without_file(offset))
    }

    /// For a program that has closed the descriptor, as a daemon does. The header's mapping is
    /// copied at a length that reaches the part, and what lies before the part is given back.
    #[cold]
    fn view_without_file<T: Part>(&self, offset: usize) -> io::Result<View<T>> {
        let header = ptr::from_ref::<Header>(&self.header).cast_mut().cast();
        // SAFETY: with an old size of 0, the header's mapping stays as it is. The new one lies at
        // an address of the kernel's choice, in a file that cannot shrink.
        unsafe {
            let start = libc::mremap(header, 0, offset + size_of::<T>(), libc::MREMAP_MAYMOVE);
            let start = mapping(start)?;
            unmap(start.as_ptr(), offset);
            Ok(View::new(start.byte_add(offset).cast()))
        }
    }

    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    /// Unmaps and closes, in place of a drop.
    ///
    /// # Safety
    /// Nothing may use this or its memory afterwards, or drop it.
    pub unsafe fn abandon(&self) {
        // SAFETY: by the contract, and since the descriptor is still this file's.
        unsafe {
            self.header.unmap();
            if self.still_has_file() {
                drop(File::from_raw_fd(self.descriptor()));
            }
        }
    }

    fn still_has_file(&self) -> bool {
        let now = nix::sys::stat::fstat(&self.file);
        now.is_ok_and(|now| (now.st_dev, now.st_ino) == self.id)
    }

    /// Takes a slot, unless a living recorder has it.
    pub fn claim(&self, slot: usize) -> bool {
        self.still_has_file() && self.lock(libc::F_OFD_SETLK, libc::F_WRLCK, slot).is_ok()
    }

    /// Gives up a claimed slot, and frees its pages.
    pub fn release(&self, slot: usize) {
        let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(&self.file, hole, segment_offset(slot, 0) as _, RING_BYTES as _);
        let _ = self.lock(libc::F_OFD_SETLK, libc::F_UNLCK, slot);
    }

    pub fn owner_lives(&self) -> bool {
        let found = self.lock(libc::F_OFD_GETLK, libc::F_WRLCK, OWNER_BYTE);
        found.is_ok_and(|kind| kind != libc::F_UNLCK)
    }

    fn lock(&self, command: i32, kind: i32, byte: usize) -> io::Result<i32> {
        let (l_type, l_start) = (kind as i16, byte as libc::off_t);
        let mut lock = libc::flock { l_type, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
        // SAFETY: the locking commands take a pointer to this struct.
        Errno::result(unsafe { libc::fcntl(self.descriptor(), command, &raw mut lock) })?;
        Ok(lock.l_type.into())
    }
}

/// A copy is never 0, 1 or 2, which a program without them would write to. The heap sampler is in
/// programs that have not asked for it, so it also leaves them the numbers that they may count on.
fn out_of_the_way(file: &File) -> io::Result<File> {
    const HIGH: u64 = 1000;
    let lowest = HIGH.min(getrlimit(Resource::RLIMIT_NOFILE)?.0 / 4 * 3).max(3) as i32;
    match SENDS_HEAP.load(Relaxed).then(|| control(file, libc::F_DUPFD_CLOEXEC, lowest)) {
        // SAFETY: the descriptor is new.
        Some(Ok(copy)) => Ok(unsafe { File::from_raw_fd(copy) }),
        _ => file.try_clone(),
    }
}

fn control(file: &File, command: i32, argument: i32) -> io::Result<i32> {
    // SAFETY: these commands take an integer.
    Ok(Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) })?)
}

fn map_part<T: Part>(file: &File, offset: usize) -> io::Result<View<T>> {
    let (len, access) = (size_of::<T>(), libc::PROT_READ | libc::PROT_WRITE);
    let descriptor = file.as_raw_fd();
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing. The file is
    // sealed against shrinking. The advice only keeps the mapping out of core dumps.
    unsafe {
        let start =
            libc::mmap(ptr::null_mut(), len, access, libc::MAP_SHARED, descriptor, offset as _);
        let start = mapping(start)?;
        libc::madvise(start.as_ptr(), len, libc::MADV_DONTDUMP);
        Ok(View::new(start.cast()))
    }
}

fn mapping(result: *mut c_void) -> io::Result<NonNull<c_void>> {
    NonNull::new(result).filter(|_| result != libc::MAP_FAILED).ok_or_else(io::Error::last_os_error)
}

/// # Safety
/// Nothing uses those bytes any more.
pub unsafe fn unmap(start: *mut c_void, len: usize) {
    // SAFETY: by the contract.
    unsafe { libc::munmap(start, len) };
}

impl Deref for Memory {
    type Target = Header;

    #[inline]
    fn deref(&self) -> &Header {
        &self.header
    }
}
