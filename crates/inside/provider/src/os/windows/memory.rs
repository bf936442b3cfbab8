//! The section and its view.
//!
//! A recorder holds a slot by owning an event of the slot's name, which goes when it dies.

use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Mutex, MutexGuard, PoisonError};

use stackloom_win32::{Process, owned};
use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP_WRITE, MEMORY_BASIC_INFORMATION, MEMORY_MAPPED_VIEW_ADDRESS,
    MapViewOfFile, OpenFileMappingW, PAGE_READWRITE, UnmapViewOfFile, VirtualQuery,
};

use super::{Event, newly_named, object_name};
use crate::shared::{MAGIC, SLOTS, Shared};

const SIZE: usize = size_of::<Shared>();

pub struct Memory {
    shared: NonNull<Shared>,
    pid: u32,
    pub(super) process: Process,
    /// Keeps the name.
    _section: OwnedHandle,
    claims: Mutex<[Option<Event>; SLOTS]>,
}

// SAFETY: the view holds only atomics.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    pub fn create() -> io::Result<Self> {
        let pid = std::process::id();
        let name = object_name(&pid.to_string());
        // SAFETY: the name is terminated, and the handle is new.
        let section = unsafe {
            let (file, size) = (INVALID_HANDLE_VALUE, SIZE as u32);
            newly_named(CreateFileMappingW(
                file,
                ptr::null(),
                PAGE_READWRITE,
                0,
                size,
                name.as_ptr(),
            ))
        };
        Self::map(pid, section?)
    }

    pub fn exists(pid: u32) -> bool {
        section_of(pid).is_ok()
    }

    /// `None` means that the process has not finished making its memory, or has ended.
    pub fn open(pid: u32) -> io::Result<Option<Self>> {
        let memory = Self::map(pid, section_of(pid)?)?;
        let mut region = MEMORY_BASIC_INFORMATION::default();
        // SAFETY: the call fills no more than the stated size.
        unsafe { VirtualQuery(memory.shared.as_ptr().cast(), &mut region, size_of_val(&region)) };
        // A section with pages that are only reserved would crash its reader.
        let is_whole = region.RegionSize >= SIZE && region.Protect == PAGE_READWRITE;
        match is_whole.then(|| memory.magic.load(Acquire)) {
            Some(0) => Ok(None),
            Some(MAGIC) => Ok(memory.owner_lives().then_some(memory)),
            _ => Err(io::Error::new(
                ErrorKind::InvalidData,
                "it uses another version of stackloom than this command",
            )),
        }
    }

    fn map(pid: u32, section: OwnedHandle) -> io::Result<Self> {
        let process = Process::open(pid, 0)?;
        // SAFETY: a new view at an address of the system's choice disturbs nothing.
        let view = unsafe { MapViewOfFile(section.as_raw_handle(), FILE_MAP_WRITE, 0, 0, SIZE) };
        let shared = NonNull::new(view.Value.cast()).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { shared, pid, process, _section: section, claims: Mutex::default() })
    }

    /// # Safety
    /// None is needed, since no process forks.
    pub unsafe fn abandon(&self) {}

    /// Takes a slot, unless a living recorder has it.
    pub fn claim(&self, slot: usize) -> bool {
        let claim = Event::create(&format!("{}-slot-{slot}", self.pid));
        claim.map(|claim| self.claims()[slot] = Some(claim)).is_some()
    }

    pub fn release(&self, slot: usize) {
        self.claims()[slot] = None;
    }

    pub fn owner_lives(&self) -> bool {
        !self.process.has_ended()
    }

    fn claims(&self) -> MutexGuard<'_, [Option<Event>; SLOTS]> {
        self.claims.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn section_of(pid: u32) -> io::Result<OwnedHandle> {
    let name = object_name(&pid.to_string());
    // SAFETY: the name is terminated, and the handle is new.
    unsafe { owned(OpenFileMappingW(FILE_MAP_WRITE, 0, name.as_ptr())) }
}

impl Deref for Memory {
    type Target = Shared;

    #[inline]
    fn deref(&self) -> &Shared {
        // SAFETY: the view lives as long as `self`, cannot shrink, and holds only atomics.
        unsafe { self.shared.as_ref() }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the view any more.
        unsafe {
            UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: self.shared.as_ptr().cast() })
        };
    }
}
