//! What a session needs to know of the machine.

use std::mem::offset_of;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use rustc_hash::FxHashMap;
use stackloom_etl::{Clock, Cursor};
use stackloom_win32::{owned, text, wide};
use uuid::Uuid;
use windows_sys::Win32::Foundation::ERROR_INSUFFICIENT_BUFFER;
use windows_sys::Win32::Security::*;
use windows_sys::Win32::Storage::FileSystem::QueryDosDeviceW;
use windows_sys::Win32::System::Diagnostics::Etw::*;
use windows_sys::Win32::System::Performance::QueryPerformanceFrequency;
use windows_sys::Win32::System::Threading::*;

/// The performance counter, on the scale of [`stackloom_win32::now`].
pub fn clock() -> &'static Clock {
    static CLOCK: LazyLock<Clock> = LazyLock::new(|| {
        let mut rate = 0;
        // SAFETY: it writes one integer.
        unsafe { QueryPerformanceFrequency(&mut rate) };
        Clock::new(0, 0, rate as u64)
    });
    &CLOCK
}

/// Administrators have the privilege, but turned off. Without it a later call says so.
pub fn allow_profiling() {
    let mut wanted = TOKEN_PRIVILEGES { PrivilegeCount: 1, ..Default::default() };
    wanted.Privileges[0].Attributes = SE_PRIVILEGE_ENABLED;
    let mut token = null_mut();
    // SAFETY: the pointers are to locals, and the new handle is closed after its last use.
    unsafe {
        if LookupPrivilegeValueW(null(), SE_SYSTEM_PROFILE_NAME, &mut wanted.Privileges[0].Luid)
            != 0
            && OpenProcessToken(GetCurrentProcess(), TOKEN_ADJUST_PRIVILEGES, &mut token) != 0
        {
            let _closes = owned(token);
            AdjustTokenPrivileges(token, 0, &wanted, 0, null_mut(), null_mut());
        }
    }
}

/// Each drive's device and letter.
pub fn volumes() -> impl Iterator<Item = (String, String)> {
    ('A'..='Z').filter_map(|letter| {
        let (drive, mut device) = (format!("{letter}:"), [0; 512]);
        let room = device.len() as u32;
        // SAFETY: the name ends in a zero, and `room` is the buffer's length.
        let len = unsafe { QueryDosDeviceW(wide(&drive).as_ptr(), device.as_mut_ptr(), room) };
        (len > 0).then(|| (text(&device), drive))
    })
}

/// The registered providers, by their names in lower case.
pub fn providers() -> &'static FxHashMap<String, Uuid> {
    static PROVIDERS: LazyLock<FxHashMap<String, Uuid>> = LazyLock::new(|| {
        // SAFETY: `sized` gives a buffer of the size that it passes.
        let list = sized(|buffer, size| unsafe { TdhEnumerateProviders(buffer.cast(), size) });
        let list = list.unwrap_or_default();
        let count = Cursor::new(&list).u32().unwrap_or(0) as usize;
        let first = offset_of!(PROVIDER_ENUMERATION_INFO, TraceProviderInfoArray);
        let entries = list.get(first..).unwrap_or_default();
        let entries = entries.chunks_exact(size_of::<TRACE_PROVIDER_INFO>()).take(count);
        let named = entries.filter_map(|entry| {
            let name = &entry[offset_of!(TRACE_PROVIDER_INFO, ProviderNameOffset)..];
            let name = Cursor::new(list.get(Cursor::new(name).u32()? as usize..)?).wide_text();
            Some((name.to_lowercase(), Cursor::new(entry).guid()?))
        });
        named.collect()
    });
    &PROVIDERS
}

/// The `TRACE_EVENT_INFO` that the machine's manifests have for an event.
///
/// # Safety
/// The event must be one that ETW is delivering.
pub unsafe fn event_information(event: &EVENT_RECORD) -> Option<Vec<u8>> {
    // SAFETY: the caller vouches for the event, and `sized` for the buffer.
    sized(|buffer, size| unsafe { TdhGetEventInformation(event, 0, null(), buffer.cast(), size) })
}

/// Repeats a call until its buffer is of the size that it asks for.
fn sized(mut call: impl FnMut(*mut u64, &mut u32) -> u32) -> Option<Vec<u8>> {
    let mut size = 4096_u32;
    for _ in 0..4 {
        let mut buffer = vec![0_u64; size.div_ceil(8) as usize];
        match call(buffer.as_mut_ptr(), &mut size) {
            0 => return Some(buffer.into_iter().flat_map(u64::to_ne_bytes).collect()),
            ERROR_INSUFFICIENT_BUFFER => {}
            _ => break,
        }
    }
    None
}
