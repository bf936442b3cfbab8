//! The calls that hold a thread still, and read its registers and times.

use std::io;
use std::os::windows::io::{AsRawHandle, OwnedHandle};
use std::time::Duration;

use stackloom_model::Nanos;
use stackloom_resolve::Registers;
use stackloom_win32::{Listing, is_signalled, owned, ticks};
use windows_sys::Win32::Foundation::FILETIME;
use windows_sys::Win32::System::Console::SetConsoleCtrlHandler;
use windows_sys::Win32::System::Diagnostics::Debug::{
    CONTEXT, CONTEXT_CONTROL_AMD64, CONTEXT_INTEGER_AMD64, GetThreadContext,
};
use windows_sys::Win32::System::Threading::{
    GetProcessIdOfThread, GetThreadTimes, OpenThread, ResumeThread, SuspendThread,
    THREAD_GET_CONTEXT, THREAD_QUERY_INFORMATION, THREAD_SUSPEND_RESUME, THREAD_SYNCHRONIZE,
};

use crate::resumer;

/// While it is open, no other thread can get its id.
pub struct ThreadHandle(OwnedHandle, (u32, u32));

/// Resumes the thread when dropped.
pub struct Suspension<'a> {
    thread: &'a ThreadHandle,
    /// Somebody else has it suspended too.
    pub is_nested: bool,
}

/// While it lives, Ctrl-C does not end this process, which would leave a thread suspended.
pub struct Uninterrupted(());

impl Uninterrupted {
    pub fn begin() -> Self {
        // SAFETY: there is no handler to call.
        unsafe { SetConsoleCtrlHandler(None, 1) };
        Self(())
    }
}

impl Drop for Uninterrupted {
    fn drop(&mut self) {
        // SAFETY: there is no handler to call.
        unsafe { SetConsoleCtrlHandler(None, 0) };
    }
}

impl ThreadHandle {
    /// Fails if the id has passed to a thread of another process.
    pub fn open(pid: u32, tid: u32) -> io::Result<Self> {
        let rights = THREAD_SUSPEND_RESUME | THREAD_GET_CONTEXT | THREAD_QUERY_INFORMATION;
        // SAFETY: the call takes no pointers, and gives a new handle.
        let thread = unsafe { owned(OpenThread(rights | THREAD_SYNCHRONIZE, 0, tid)) }?;
        // SAFETY: the call takes no pointers.
        let owner = unsafe { GetProcessIdOfThread(thread.as_raw_handle()) };
        if owner == pid {
            Ok(Self(thread, (pid, tid)))
        } else {
            Err(io::ErrorKind::NotFound.into())
        }
    }

    pub fn has_ended(&self) -> bool {
        is_signalled(&self.0, Duration::ZERO)
    }

    /// Windows adds to it a whole clock tick at a time.
    pub fn cpu_time(&self) -> Nanos {
        let [mut creation, mut exit, mut kernel, mut user] = [FILETIME::default(); 4];
        let thread = self.0.as_raw_handle();
        // SAFETY: the call only fills the times.
        unsafe { GetThreadTimes(thread, &mut creation, &mut exit, &mut kernel, &mut user) };
        100 * (ticks(kernel) + ticks(user))
    }

    /// `None` if it is ending.
    pub fn suspend(&self) -> Option<Suspension<'_>> {
        resumer::tell(Some(self.1));
        // SAFETY: the thread is another process's, so it holds none of this one's locks.
        let earlier = unsafe { SuspendThread(self.0.as_raw_handle()) };
        (earlier != u32::MAX).then(|| Suspension { thread: self, is_nested: earlier > 0 })
    }

    pub fn resume(&self) {
        // SAFETY: the call takes no pointers.
        unsafe { ResumeThread(self.0.as_raw_handle()) };
    }
}

impl Suspension<'_> {
    /// Only when this returns has the thread really stopped.
    pub fn registers(&self) -> Option<Registers> {
        #[repr(align(16))]
        struct Aligned(CONTEXT);
        let parts = CONTEXT_CONTROL_AMD64 | CONTEXT_INTEGER_AMD64;
        let mut context = Aligned(CONTEXT { ContextFlags: parts, ..Default::default() });
        // SAFETY: the call only fills the context, which is aligned as it must be.
        let is_read =
            unsafe { GetThreadContext(self.thread.0.as_raw_handle(), &mut context.0) } != 0;
        let CONTEXT { Rip, Rsp, Rbp, .. } = context.0;
        is_read.then_some(Registers { ip: Rip, sp: Rsp, fp: Some(Rbp), lr: 0 })
    }
}

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        self.thread.resume();
        resumer::tell(None);
    }
}

/// Lets a process run that was created suspended.
pub fn resume_new_process(pid: u32) -> io::Result<()> {
    let threads = Listing::take(true)?.threads;
    let (_, first) = threads.iter().find(|ids| ids.0 == pid).ok_or(io::ErrorKind::NotFound)?;
    ThreadHandle::open(pid, *first).map(|thread| thread.resume())
}
