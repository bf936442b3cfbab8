//! The clock, processes and threads of Windows, for the recorder and for traced programs alike.
#![cfg(windows)]

mod listing;
mod process;

use std::io;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::sync::OnceLock;
use std::time::Duration;

pub use listing::{Listing, ProcessEntry};
pub use process::Process;
use windows_sys::Win32::Foundation::{FILETIME, HANDLE, INVALID_HANDLE_VALUE, WAIT_OBJECT_0};
use windows_sys::Win32::System::Performance::{QueryPerformanceCounter, QueryPerformanceFrequency};
use windows_sys::Win32::System::Threading::WaitForSingleObject;

/// The performance counter in nanoseconds, which every Windows recording runs on.
pub fn now() -> u64 {
    static FREQUENCY: OnceLock<u64> = OnceLock::new();
    let read = |query: unsafe extern "system" fn(*mut i64) -> i32| {
        let mut value = 0;
        // SAFETY: either query only fills the number, and never fails.
        unsafe { query(&mut value) };
        value as u64
    };
    let frequency = *FREQUENCY.get_or_init(|| read(QueryPerformanceFrequency));
    let ticks = read(QueryPerformanceCounter);
    ticks / frequency * 1_000_000_000 + ticks % frequency * 1_000_000_000 / frequency
}

/// Takes what a call that opens a handle has just returned.
///
/// # Safety
/// Nothing else may close it.
pub unsafe fn owned(handle: HANDLE) -> io::Result<OwnedHandle> {
    if handle.is_null() || handle == INVALID_HANDLE_VALUE {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it is open, and by the contract nobody else's.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

/// Whether an event is set, or a process or thread ends, within `patience`.
pub fn is_signalled(object: &impl AsRawHandle, patience: Duration) -> bool {
    let milliseconds = patience.as_millis().try_into().unwrap_or(u32::MAX);
    // SAFETY: the call takes no pointers.
    unsafe { WaitForSingleObject(object.as_raw_handle(), milliseconds) == WAIT_OBJECT_0 }
}

/// With its final NUL.
pub fn wide(text: &str) -> Vec<u16> {
    text.encode_utf16().chain([0]).collect()
}

/// Up to the first NUL.
pub fn text(wide: &[u16]) -> String {
    String::from_utf16_lossy(wide.split(|&unit| unit == 0).next().unwrap_or_default())
}

/// In units of 100 ns.
pub fn ticks(time: FILETIME) -> u64 {
    u64::from(time.dwHighDateTime) << 32 | u64::from(time.dwLowDateTime)
}
