//! An open process.

use std::io;
use std::os::windows::io::{AsRawHandle, OwnedHandle, RawHandle};
use std::time::Duration;

use windows_sys::Wdk::System::Threading::NtQueryInformationProcess;
use windows_sys::Win32::Foundation::FILETIME;
use windows_sys::Win32::System::Threading::{
    GetExitCodeProcess, GetProcessTimes, OpenProcess, PROCESS_QUERY_LIMITED_INFORMATION,
    PROCESS_SYNCHRONIZE, QueryFullProcessImageNameW,
};

use crate::{is_signalled, owned, text, ticks};

/// The most characters in a path or a command line.
const LONGEST_TEXT: usize = 1 << 15;

/// While it is open, no other process can get its id.
pub struct Process(OwnedHandle);

impl Process {
    /// With the rights that its own methods need, and `more`.
    pub fn open(pid: u32, more: u32) -> io::Result<Self> {
        let rights = PROCESS_QUERY_LIMITED_INFORMATION | PROCESS_SYNCHRONIZE | more;
        // SAFETY: the call takes no pointers, and gives a new handle.
        unsafe { owned(OpenProcess(rights, 0, pid)) }.map(Self)
    }

    pub fn has_ended(&self) -> bool {
        is_signalled(self, Duration::ZERO)
    }

    pub fn exit_code(&self) -> u32 {
        let mut code = 0;
        // SAFETY: the call only fills the number.
        unsafe { GetExitCodeProcess(self.as_raw_handle(), &mut code) };
        code
    }

    /// Windows remembers only the id of a parent, which may since have passed to a later process.
    pub fn is_no_younger_than(&self, other: &Self) -> bool {
        self.creation() <= other.creation()
    }

    fn creation(&self) -> u64 {
        let [mut creation, mut exit, mut kernel, mut user] = [FILETIME::default(); 4];
        // SAFETY: the call only fills the times.
        unsafe {
            GetProcessTimes(self.as_raw_handle(), &mut creation, &mut exit, &mut kernel, &mut user)
        };
        ticks(creation)
    }

    /// The name of its program's file.
    pub fn name(&self) -> String {
        let (mut path, mut length) = (vec![0; LONGEST_TEXT], LONGEST_TEXT as u32);
        // SAFETY: the buffer has the stated length.
        unsafe {
            QueryFullProcessImageNameW(self.as_raw_handle(), 0, path.as_mut_ptr(), &mut length)
        };
        text(&path).rsplit('\\').next().unwrap_or_default().into()
    }

    /// Its program's name where Windows does not tell.
    pub fn command_line(&self) -> String {
        const PROCESS_COMMAND_LINE_INFORMATION: i32 = 60;
        /// The `UNICODE_STRING`, which the characters follow.
        const HEAD: usize = 16;
        #[repr(C, align(8))]
        struct Answer([u8; HEAD], [u16; LONGEST_TEXT]);

        let mut answer = Box::new(Answer([0; HEAD], [0; LONGEST_TEXT]));
        // SAFETY: the buffer has the stated length, and any bytes are valid in it.
        let status = unsafe {
            NtQueryInformationProcess(
                self.as_raw_handle(),
                PROCESS_COMMAND_LINE_INFORMATION,
                (&raw mut *answer).cast(),
                size_of::<Answer>() as u32,
                std::ptr::null_mut(),
            )
        };
        if status < 0 { self.name() } else { text(&answer.1) }
    }
}

impl AsRawHandle for Process {
    fn as_raw_handle(&self) -> RawHandle {
        self.0.as_raw_handle()
    }
}
