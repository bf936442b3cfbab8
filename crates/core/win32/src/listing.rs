//! The processes and threads of the system at one moment.

use std::io;
use std::os::windows::io::{AsRawHandle, OwnedHandle};

use windows_sys::Win32::Foundation::HANDLE;
use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, PROCESSENTRY32W, Process32FirstW, Process32NextW, TH32CS_SNAPPROCESS,
    TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
};

use crate::{Process, owned};

type Step<Entry> = unsafe extern "system" fn(HANDLE, *mut Entry) -> i32;

#[derive(Clone, Copy)]
pub struct ProcessEntry {
    pub pid: u32,
    pub parent: u32,
}

pub struct Listing {
    pub processes: Vec<ProcessEntry>,
    /// Each pid and tid. Empty unless asked for.
    pub threads: Vec<(u32, u32)>,
}

impl Listing {
    pub fn take(with_threads: bool) -> io::Result<Self> {
        let parts = TH32CS_SNAPPROCESS | if with_threads { TH32CS_SNAPTHREAD } else { 0 };
        // SAFETY: the call takes no pointers, and gives a new handle.
        let snapshot = unsafe { owned(CreateToolhelp32Snapshot(parts, 0)) }?;
        let blank =
            PROCESSENTRY32W { dwSize: size_of::<PROCESSENTRY32W>() as u32, ..Default::default() };
        let processes = entries(&snapshot, blank, Process32FirstW, Process32NextW)
            .map(|entry| ProcessEntry {
                pid: entry.th32ProcessID,
                parent: entry.th32ParentProcessID,
            })
            .collect();
        let blank =
            THREADENTRY32 { dwSize: size_of::<THREADENTRY32>() as u32, ..Default::default() };
        let threads = entries(&snapshot, blank, Thread32First, Thread32Next)
            .map(|entry| (entry.th32OwnerProcessID, entry.th32ThreadID))
            .collect();
        Ok(Self { processes, threads })
    }

    /// `pid`, its parent, and so on, as far as they still run and may be opened.
    pub fn lineage(&self, pid: u32) -> impl Iterator<Item = u32> {
        let first = Process::open(pid, 0).ok().map(|process| (pid, process));
        let parent = |(pid, child): &(u32, Process)| {
            let parent = self.processes.iter().find(|entry| entry.pid == *pid)?.parent;
            let process = Process::open(parent, 0).ok()?;
            process.is_no_younger_than(child).then_some((parent, process))
        };
        std::iter::successors(first, parent).take(self.processes.len()).map(|(pid, _)| pid)
    }
}

fn entries<Entry: Copy>(
    snapshot: &OwnedHandle,
    blank: Entry,
    mut step: Step<Entry>,
    next: Step<Entry>,
) -> impl Iterator<Item = Entry> {
    std::iter::from_fn(move || {
        let mut entry = blank;
        // SAFETY: the entry states its own size.
        let is_filled = unsafe { step(snapshot.as_raw_handle(), &mut entry) } != 0;
        step = next;
        is_filled.then_some(entry)
    })
}
