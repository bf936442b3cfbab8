//! Facts about this machine and its files.

use std::fs::{File, Metadata};
use std::os::windows::fs::MetadataExt;

use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};

pub fn total_memory() -> u64 {
    let length = size_of::<MEMORYSTATUSEX>() as u32;
    let mut status = MEMORYSTATUSEX { dwLength: length, ..Default::default() };
    // SAFETY: the call only fills the struct, which states its own size.
    unsafe { GlobalMemoryStatusEx(&mut status) };
    status.ullTotalPhys
}

/// Whether an output may be written through this entry. Metadata names no owner here, so a link is
/// always moved aside.
pub fn is_trusted(_: &Metadata) -> bool {
    false
}

pub fn is_same_file(entry: &Metadata, file: &File) -> bool {
    let marks = |of: &Metadata| (of.creation_time(), of.file_size());
    file.metadata().is_ok_and(|own| marks(&own) == marks(entry))
}
