//! Follows one process's modules and interpreter.

use std::io;
use std::os::windows::io::AsRawHandle;

use anyhow::{Result, bail, ensure};
use rustc_hash::FxHashMap;
use stackloom_cpython::{Inspector, Memory};
use stackloom_model::Nanos;
use stackloom_resolve::Mapped;
use stackloom_resolve::windows::Files;
use stackloom_sampler::{Fact, Outbox};
use stackloom_win32::{Process, text};
use windows_sys::Wdk::System::Threading::{NtQueryInformationProcess, ProcessBasicInformation};
use windows_sys::Win32::System::Threading::{
    IsWow64Process, PROCESS_QUERY_INFORMATION, PROCESS_VM_READ,
};

use crate::memory::{Cached, Live};

// Offsets into the loader's structures, from winternl.h. Those of an entry count from its link.
const PEB_LDR: u64 = 0x18;
const LDR_MODULES: u64 = 0x20;
const LINK_BACK: u64 = 8;
const ENTRY_BASE: u64 = 0x20;
const ENTRY_PATH_BYTES: u64 = 0x38;
const ENTRY_PATH: u64 = 0x40;
// Offsets into a PE header.
const DOS_NT_HEADERS: u64 = 0x3c;
const NT_TIMESTAMP: u64 = 8;
const NT_IMAGE_SIZE: u64 = 0x50;

/// Parts of the names of the modules that may hold an interpreter, or system calls.
const NEEDED_TO_SAMPLE: [&str; 4] = ["python", ".exe", "ntdll.dll", "win32u.dll"];
const MAX_MODULES: usize = 4096;
/// A module that took the very place of another in the loader's list is noticed after this.
const MODULES_LIFE: Nanos = 1_000_000_000;

/// What the function at an address is, as far as waiting goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    None,
    /// A system call that may work or wait, such as a read.
    System,
    Wait,
}

/// Prefixes of the system calls that do nothing but wait.
const WAITS: [&str; 8] = [
    "NtWaitFor",
    "NtDelayExecution",
    "NtRemoveIoCompletion",
    "NtSignalAndWait",
    "NtAlpcSendWaitReceivePort",
    "NtUserGetMessage",
    "NtUserMsgWait",
    "NtUserWaitMessage",
];

pub struct Traced {
    pub handle: Process,
    pub pid: u32,
    pub first_thread: u32,
    pub inspector: Option<Inspector>,
    environment_block: u64,
    /// The head of the loader's list, once there is one.
    list: Option<u64>,
    /// The list's last link, and when the list was read.
    seen: (u64, Nanos),
    modules: FxHashMap<u64, Mapped>,
}

impl Traced {
    /// As [`Self::open`], for a process that the user has named.
    pub fn open_target(pid: u32) -> Result<Self> {
        ensure!(pid != std::process::id(), "a process cannot suspend its own threads");
        Self::open(pid).or_else(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => bail!(
                "cannot read process {pid}: {error}\nRun this as its user, or as administrator."
            ),
            io::ErrorKind::InvalidInput => {
                bail!("no process has the pid {pid}; `tasklist` lists them")
            }
            _ => bail!("cannot read process {pid}: {error}"),
        })
    }

    pub fn open(pid: u32) -> io::Result<Self> {
        let handle = Process::open(pid, PROCESS_QUERY_INFORMATION | PROCESS_VM_READ)?;
        // A PROCESS_BASIC_INFORMATION, whose second word is the address of the PEB.
        let (mut is_32_bit, mut basics) = (0, [0_u64; 6]);
        // SAFETY: each call fills no more than it is given.
        unsafe {
            IsWow64Process(handle.as_raw_handle(), &mut is_32_bit);
            NtQueryInformationProcess(
                handle.as_raw_handle(),
                ProcessBasicInformation,
                basics.as_mut_ptr().cast(),
                size_of_val(&basics) as u32,
                std::ptr::null_mut(),
            );
        }
        if is_32_bit != 0 {
            return Err(io::Error::new(io::ErrorKind::Unsupported, "it is a 32-bit program"));
        }
        Ok(Self {
            handle,
            pid,
            first_thread: pid,
            inspector: None,
            environment_block: basics[1],
            list: None,
            seen: (0, 0),
            modules: FxHashMap::default(),
        })
    }

    /// Reports the modules that are new. If there are none, it costs one read.
    pub fn refresh(&mut self, time: Nanos, files: &Files, out: &mut Outbox) -> Option<()> {
        let live = Live(&self.handle);
        if self.list.is_none() {
            let loader =
                live.u64(self.environment_block + PEB_LDR).filter(|&loader| loader != 0)?;
            self.list = loader.checked_add(LDR_MODULES);
        }
        let list = self.list?;
        let last = live.u64(list.wrapping_add(LINK_BACK))?;
        if last == self.seen.0 && time < self.seen.1 + MODULES_LIFE {
            return Some(());
        }
        let memory = Cached::new(&self.handle, (0, &[]));
        let (mut modules, mut link) = (FxHashMap::default(), memory.u64(list)?);
        for _ in 0..MAX_MODULES {
            if link == list {
                break;
            }
            let start = memory.u64(link.wrapping_add(ENTRY_BASE))?;
            let path = module_path(&memory, link)?;
            let known = self.modules.get(&start).filter(|it| *it.mapping.path == path).cloned();
            let mapped = known.or_else(|| {
                let mut mapped = module(&live, start, &path)?;
                // Reading a file takes long, so the rest are left to the thread that names stacks.
                let name = path.rsplit('\\').next().unwrap_or_default().to_lowercase();
                if NEEDED_TO_SAMPLE.iter().any(|part| name.contains(part)) {
                    mapped = files.open(&mapped);
                }
                out.push_at(time, self.pid, self.first_thread, Fact::Mapped(mapped.clone()));
                Some(mapped)
            });
            modules.extend(mapped.map(|mapped| (start, mapped)));
            link = memory.u64(link)?;
        }
        let interpreters = || modules.values().filter_map(Mapped::interpreter);
        self.inspector.take_if(|old| !interpreters().any(|new| new == *old.interpreter()));
        if self.inspector.is_none() {
            self.inspector = interpreters().next().map(Inspector::new);
        }
        (self.modules, self.seen) = (modules, (last, time));
        Some(())
    }

    /// Until the loader lists the program and ntdll.dll, no stack can be unwound.
    pub fn has_started(&self) -> bool {
        self.modules.len() >= 2
    }

    pub fn call_at(&self, address: u64) -> Call {
        let module = self.modules.values().find(|module| module.contains(address));
        match module.and_then(|module| module.export_at(address)) {
            Some(name) if WAITS.iter().any(|wait| name.starts_with(wait)) => Call::Wait,
            Some(name) if name.starts_with("Nt") => Call::System,
            _ => Call::None,
        }
    }
}

fn module_path(memory: &impl Memory, link: u64) -> Option<String> {
    let length = u16::from_le_bytes(memory.array(link.wrapping_add(ENTRY_PATH_BYTES))?);
    let mut bytes = vec![0; length.into()];
    memory.read(memory.u64(link.wrapping_add(ENTRY_PATH))?, &mut bytes)?;
    Some(text(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes))))
}

fn module(memory: &impl Memory, start: u64, path: &str) -> Option<Mapped> {
    let header = start.wrapping_add(memory.u32(start.wrapping_add(DOS_NT_HEADERS))?.into());
    let field = |offset| memory.u32(header.wrapping_add(offset));
    Some(Mapped::unopened(path, start, field(NT_IMAGE_SIZE)?, field(NT_TIMESTAMP)?))
}
