//! The section and its views. Its pages count against the system's commit limit only once a
//! view has them.
//!
//! A recorder holds a slot by owning an event of the slot's name, which goes when it dies.

use std::ffi::c_void;
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Mutex, MutexGuard, PoisonError};

use stackloom_win32::{Process, owned};
use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP_WRITE, MEM_COMMIT, MEMORY_MAPPED_VIEW_ADDRESS, MapViewOfFile,
    OpenFileMappingW, PAGE_READWRITE, SEC_RESERVE, UnmapViewOfFile, VirtualAlloc,
};

use super::{Event, newly_named, object_name};
use crate::shared::{FILE_BYTES, Header, MAGIC, Part, SLOTS};
use crate::view::View;

pub struct Memory {
    header: View<Header>,
    pid: u32,
    pub(super) process: Process,
    section: OwnedHandle,
    claims: Mutex<[Option<Event>; SLOTS]>,
}

impl Memory {
    pub fn create() -> io::Result<Self> {
        let pid = std::process::id();
        let name = object_name(&pid.to_string());
        // SAFETY: the name is terminated, and the handle is new.
        let section = unsafe {
            let (file, size) = (INVALID_HANDLE_VALUE, FILE_BYTES as u32);
            newly_named(CreateFileMappingW(
                file,
                ptr::null(),
                PAGE_READWRITE | SEC_RESERVE,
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
        match memory.magic.load(Acquire) {
            0 => Ok(None),
            MAGIC => Ok(memory.owner_lives().then_some(memory)),
            _ => Err(io::Error::new(
                ErrorKind::InvalidData,
                "it uses another version of stackloom than this command",
            )),
        }
    }

    fn map(pid: u32, section: OwnedHandle) -> io::Result<Self> {
        let process = Process::open(pid, 0)?;
        Ok(Self { header: map_part(&section, 0)?, pid, process, section, claims: Mutex::default() })
    }

    pub fn view<T: Part>(&self, offset: usize) -> io::Result<View<T>> {
        map_part(&self.section, offset)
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

fn map_part<T: Part>(section: &OwnedHandle, offset: usize) -> io::Result<View<T>> {
    let len = size_of::<T>();
    // SAFETY: a new view at an address of the system's choice disturbs nothing. Its pages are
    // committed before anything reads them, and those of a section cannot be decommitted.
    unsafe {
        let view = MapViewOfFile(section.as_raw_handle(), FILE_MAP_WRITE, 0, offset as u32, len);
        let start = NonNull::new(view.Value).ok_or_else(io::Error::last_os_error)?;
        if VirtualAlloc(start.as_ptr(), len, MEM_COMMIT, PAGE_READWRITE).is_null() {
            let error = io::Error::last_os_error();
            unmap(start.as_ptr(), len);
            return Err(error);
        }
        Ok(View::new(start.cast()))
    }
}

/// # Safety
/// `start` is that of a view which nothing uses any more.
pub unsafe fn unmap(start: *mut c_void, _len: usize) {
    // SAFETY: by the contract.
    unsafe { UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: start }) };
}

impl Deref for Memory {
    type Target = Header;

    #[inline]
    fn deref(&self) -> &Header {
        &self.header
    }
}
