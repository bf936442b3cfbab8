//! What the portable capture asks of Windows: it suspends a thread, copies it and resumes it.
#![cfg(all(windows, target_arch = "x86_64"))]

mod listings;
mod memory;
mod process;
mod resumer;
mod suspension;
mod thread;
mod threads;

use anyhow::Result;
use stackloom_cpython::Memory;
use stackloom_model::{Capture, Dump};
use stackloom_resolve::windows::Files;
use stackloom_resolve::{Mapped, Resolver};
pub use stackloom_sampler::Options;
use stackloom_sampler::{PortableCapture, Processes, SamplingThread, sample};
use stackloom_win32::Process;
use windows_sys::Win32::System::Threading::PROCESS_VM_READ;

use self::memory::Cached;
pub use self::resumer::guard;
use self::suspension::Uninterrupted;
pub use self::suspension::resume_new_process;
use self::threads::WindowsThreads;

struct WindowsProcesses {
    files: Files,
    /// The one whose memory was last asked for.
    open: Option<Process>,
}

impl Processes for WindowsProcesses {
    fn memory(&mut self, pid: u32) -> Option<impl Memory> {
        self.open = Process::open(pid, PROCESS_VM_READ).ok();
        Some(Cached::new(self.open.as_ref()?, (0, &[])))
    }

    fn open(&mut self, mapped: Mapped) -> Mapped {
        self.files.open(&mapped)
    }
}

/// Records the process `pid`, which may be one that has yet to be resumed, and its descendants.
pub fn start_portable(pid: u32, options: Options) -> Result<Box<dyn Capture>> {
    let (sampling, processes, resolver) = start(pid, options)?;
    Ok(Box::new(PortableCapture::new(sampling, processes, resolver, options)))
}

/// Every thread of the process and of its descendants, as it is now.
pub fn dump(pid: u32) -> Result<Dump> {
    let _uninterrupted = Uninterrupted::begin();
    let (sampling, processes, resolver) = start(pid, Options::DUMP)?;
    stackloom_sampler::dump(pid, sampling, processes, resolver)
}

fn start(pid: u32, options: Options) -> Result<(SamplingThread, WindowsProcesses, Resolver)> {
    let files = Files::default();
    let resolver = Resolver::new(files.clone());
    let processes = WindowsProcesses { files: files.clone(), open: None };
    let sampling = SamplingThread::start(&options, move |mut queue, announce| {
        let (mut threads, out) = WindowsThreads::open(pid, options, files)?;
        announce();
        sample(&mut threads, &mut queue, out);
        Ok(())
    })?;
    Ok((sampling, processes, resolver))
}
