//! Facts about this machine.

use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

pub fn total_memory() -> u64 {
    let length = size_of::<MEMORYSTATUSEX>() as u32;
    let mut status = MEMORYSTATUSEX { dwLength: length, ..Default::default() };
    // SAFETY: the call only fills the struct, which states its own size.
    unsafe { GlobalMemoryStatusEx(&mut status) };
    status.ullTotalPhys
}
