//! A second process that resumes the thread which a killed recorder has left suspended.
//!
//! The two share one word, which names the thread from before it is suspended until after it is
//! resumed. Resuming a thread that is not suspended does nothing.

use std::io;
use std::os::windows::io::IntoRawHandle;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use stackloom_win32::{Process, is_signalled, owned, wide};
use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;
use windows_sys::Win32::System::Memory::{
    CreateFileMappingW, FILE_MAP_WRITE, MapViewOfFile, PAGE_READWRITE,
};

use crate::suspension::ThreadHandle;

/// Waits for the end of the process `recorder`, and resumes what it had suspended then.
pub fn guard(recorder: u32) -> io::Result<()> {
    let (process, word) = (Process::open(recorder, 0)?, word_of(recorder)?);
    is_signalled(&process, Duration::MAX);
    match word.load(SeqCst) {
        0 => Ok(()),
        ids => ThreadHandle::open((ids >> 32) as u32, ids as u32).map(|thread| thread.resume()),
    }
}

/// Tells a resumer, if this process has one, the pid and the id of the thread in hand.
pub fn tell(thread: Option<(u32, u32)>) {
    static OWN: OnceLock<Option<&AtomicU64>> = OnceLock::new();
    if let Some(word) = OWN.get_or_init(|| word_of(std::process::id()).ok()) {
        word.store(thread.map_or(0, |(pid, tid)| u64::from(pid) << 32 | u64::from(tid)), SeqCst);
    }
}

/// Whichever process comes first makes it, and neither ever closes it.
fn word_of(recorder: u32) -> io::Result<&'static AtomicU64> {
    let name = wide(&format!(r"Local\stackloom-suspended-by-{recorder}"));
    let (file, access) = (INVALID_HANDLE_VALUE, std::ptr::null());
    // SAFETY: the name is terminated, the handle is new, and the view is an aligned word that is
    // never unmapped.
    unsafe {
        let section = owned(CreateFileMappingW(file, access, PAGE_READWRITE, 0, 8, name.as_ptr()))?;
        let view = MapViewOfFile(section.into_raw_handle(), FILE_MAP_WRITE, 0, 0, 8);
        view.Value.cast::<AtomicU64>().as_ref().ok_or_else(io::Error::last_os_error)
    }
}
