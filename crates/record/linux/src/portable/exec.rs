//! Gives a program the privileges that the kernel withheld because its exec met a stop.
//!
//! A setuid program gains nothing if it starts while an ordinary user traces it. But it has yet to
//! run an instruction, so it can make the same exec again, once the tracer has let go.

use std::ffi::{CStr, CString, OsStr};
use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use stackloom_cpython::Memory;

use super::arch::{Context, EXEC_OR_EXIT};
use super::ptrace;
use crate::procfs;
use crate::remote::Remote;

const WORD: u64 = size_of::<u64>() as u64;

/// Whether the program that the process has just begun is one that would have gained any.
pub fn lacks_privileges(pid: u32) -> bool {
    if nix::unistd::geteuid().is_root() {
        return false;
    }
    let path = format!("/proc/{pid}/exe");
    // Only of a program that this user may not read is even the mode hidden.
    let Ok(program) = fs::metadata(&path) else { return true };
    let path = CString::new(path).unwrap_or_default();
    let attribute = c"security.capability";
    // SAFETY: both strings end in NUL, and with a size of 0 the kernel writes nothing.
    let size =
        unsafe { libc::getxattr(path.as_ptr(), attribute.as_ptr(), std::ptr::null_mut(), 0) };
    program.mode() & (libc::S_ISUID | libc::S_ISGID) != 0 || size > 0
}

/// Has a process that is stopped at the end of its exec begin by repeating that.
pub fn repeat(pid: u32, context: Context) -> Option<()> {
    let mut remote = Remote::default();
    let memory = remote.begin(pid);
    let path =
        path_address(pid).filter(|&path| leads_to_program(pid, memory, path) == Some(true))?;
    // The stack begins with the number of arguments, the arguments, a null, and the variables.
    let registers = context.registers();
    let arguments = registers.sp + WORD;
    let variables = arguments + (u64::from(memory.u32(registers.sp)?) + 1) * WORD;
    let context = context.with_exec_arguments(path, arguments, variables)?;
    ptrace::write(pid, registers.ip, &bytemuck::cast::<_, [u64; 3]>(EXEC_OR_EXIT)).ok()?;
    ptrace::set_context(pid, context);
    Some(())
}

/// Where the kernel has put the path that the exec was given.
fn path_address(pid: u32) -> Option<u64> {
    procfs::auxv_value(&fs::read(format!("/proc/{pid}/auxv")).ok()?, libc::AT_EXECFN)
}

/// It does not for a script, or for a descriptor that the exec has closed.
fn leads_to_program(pid: u32, memory: &Remote, address: u64) -> Option<bool> {
    let places = address..address + libc::PATH_MAX as u64;
    let bytes: Vec<u8> = places.map_while(|place| Some(memory.array::<1>(place)?[0])).collect();
    let path = Path::new(OsStr::from_bytes(CStr::from_bytes_until_nul(&bytes).ok()?.to_bytes()));
    let found = match path.strip_prefix("/") {
        Ok(relative) => Path::new(&format!("/proc/{pid}/root")).join(relative),
        Err(_) => Path::new(&format!("/proc/{pid}/cwd")).join(path),
    };
    let identity = |file: Metadata| (file.dev(), file.ino());
    let program = fs::metadata(format!("/proc/{pid}/exe")).ok()?;
    Some(identity(fs::metadata(found).ok()?) == identity(program))
}
