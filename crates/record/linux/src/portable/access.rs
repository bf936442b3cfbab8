//! Whether this process may read another, and if not, why.

use std::fs::{self, File};
use std::io::ErrorKind;

use anyhow::{Context, Result, bail, ensure};

use crate::procfs::{self, Status};

const YAMA_SCOPE: &str = "/proc/sys/kernel/yama/ptrace_scope";
const CAP_SYS_PTRACE: u64 = 1 << 19;

/// Whether this process, and any that it starts, may trace only its own descendants.
pub fn is_for_ancestors_only() -> bool {
    let status = Status::read(std::process::id());
    fs::read_to_string(YAMA_SCOPE).is_ok_and(|scope| scope.trim() == "1")
        && status.is_ok_and(|status| status.capabilities & CAP_SYS_PTRACE == 0)
}

/// Fails, with the remedy, unless this user may read the process.
pub fn check(pid: u32) -> Result<()> {
    let status = Status::read(pid).ok().with_context(|| format!("there is no process {pid}"))?;
    ensure!(status.pid == pid, "{pid} is a thread of process {}; give that id", status.pid);
    ensure!(pid != std::process::id(), "a process cannot stop its own threads");
    let tid = procfs::live_thread(pid);
    let tid = tid.with_context(|| format!("process {pid} has ended, or is a kernel thread"))?;
    // Opening this takes the same permission as attaching.
    let Err(error) = File::open(format!("/proc/{pid}/task/{tid}/mem")) else { return Ok(()) };
    ensure!(error.kind() == ErrorKind::PermissionDenied, "cannot read process {pid}: {error}");
    let scope = fs::read_to_string(YAMA_SCOPE);
    let is_own = status.user == nix::unistd::geteuid().as_raw()
        && fs::read(format!("/proc/{tid}/auxv")).is_ok();
    match scope.as_deref().map(str::trim) {
        Ok(scope @ ("1" | "2")) if is_own => bail!(
            "cannot read process {pid}: kernel.yama.ptrace_scope is {scope}\n\
             Run this as root, or allow it with `sudo sysctl kernel.yama.ptrace_scope=0`. \
             A container also needs --cap-add SYS_PTRACE."
        ),
        Ok("3") => bail!(
            "cannot read process {pid}: kernel.yama.ptrace_scope is 3, which only a reboot undoes\n\
             Use the kernel capture, as root."
        ),
        _ => bail!(
            "cannot read process {pid}: {error}\n\
             Run this as that process's user, or as root (`record` takes --sudo). \
             A container also needs --cap-add SYS_PTRACE."
        ),
    }
}

/// Fails if there are live processes among these, and this user may read none of them.
pub fn check_any(pids: &[u32]) -> Result<()> {
    let is_live = |&&pid: &&u32| pid != std::process::id() && procfs::live_thread(pid).is_some();
    let checks = pids.iter().filter(is_live).map(|&pid| check(pid));
    checks.reduce(Result::or).unwrap_or(Ok(()))
}
