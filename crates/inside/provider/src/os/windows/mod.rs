//! Windows: the memory is a section that is named for its process. All names lie in the logon
//! session's own namespace, with their creators' default access, and go with their last handles.

mod finder;
mod handshake;
mod memory;

use std::io;
use std::os::windows::io::{AsRawHandle, OwnedHandle};

pub use finder::Finder;
pub use handshake::announce;
pub use memory::{Memory, unmap};
pub use stackloom_win32::now as monotonic;
use stackloom_win32::{owned, wide};
use windows_sys::Win32::Foundation::{ERROR_ALREADY_EXISTS, GetLastError};
use windows_sys::Win32::System::Threading::{
    CreateEventW, EVENT_MODIFY_STATE, GetCurrentThreadId, OpenEventW, SYNCHRONIZATION_SYNCHRONIZE,
    SetEvent,
};

/// The performance counter is the cycle counter wherever that can be trusted.
pub fn cycles_are_reliable() -> bool {
    false
}

pub fn thread_id() -> u32 {
    // SAFETY: the call takes nothing.
    unsafe { GetCurrentThreadId() }
}

pub fn in_forked_child(_: extern "C" fn()) {}

pub fn network_namespace() -> u64 {
    0
}

/// A process's name. Thread ids are the same for everybody.
pub struct Identity(String);

impl Identity {
    pub fn name(&self) -> &str {
        &self.0
    }

    pub fn tid(&self, own: u32) -> u32 {
        own
    }
}

fn object_name(name: &str) -> Vec<u16> {
    wide(&format!(r"Local\stackloom-{name}"))
}

/// Takes what a call that creates a named object has just returned, unless the name was in use.
///
/// # Safety
/// As for [`owned`].
unsafe fn newly_named(handle: *mut std::ffi::c_void) -> io::Result<OwnedHandle> {
    // SAFETY: by the contract.
    let (status, handle) = unsafe { (GetLastError(), owned(handle)?) };
    if status == ERROR_ALREADY_EXISTS {
        Err(io::ErrorKind::AlreadyExists.into())
    } else {
        Ok(handle)
    }
}

/// A named event, which resets as it wakes a waiter.
struct Event(OwnedHandle);

impl Event {
    /// `None` if the name is taken.
    fn create(name: &str) -> Option<Self> {
        let name = object_name(name);
        // SAFETY: the name is terminated, and the handle is new.
        unsafe { newly_named(CreateEventW(std::ptr::null(), 0, 0, name.as_ptr())) }.ok().map(Self)
    }

    fn open(name: &str) -> Option<Self> {
        let (name, rights) = (object_name(name), EVENT_MODIFY_STATE | SYNCHRONIZATION_SYNCHRONIZE);
        // SAFETY: the name is terminated, and the handle is new.
        unsafe { owned(OpenEventW(rights, 0, name.as_ptr())) }.ok().map(Self)
    }

    fn set(&self) {
        // SAFETY: the call takes no pointers.
        unsafe { SetEvent(self.0.as_raw_handle()) };
    }
}
