//! Whether this kernel, and this user, can run the capture; and if not, what is in the way.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, bail};
use aya::maps::{Array, MapData};
use aya::util::KernelVersion;
use perf_event_open_sys::bindings::{PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE};

use super::perf::{PerfEvent, errno_of, online_cpus};

const CAP_SYS_ADMIN: u64 = 1 << 21;
const CAP_PERFMON: u64 = 1 << 38;
const CAP_BPF: u64 = 1 << 39;
/// The kernel's `PROC_USER_INIT_INO`.
const INITIAL_USER_NAMESPACE: u64 = 0xEFFF_FFFD;
/// From here on, Debian's and Ubuntu's kernels keep perf events from all but `CAP_SYS_ADMIN`.
const ADMIN_ONLY_PARANOIA: i32 = 3;

const FROM_THE_HOST: &str = "record from the host, with the pid that the process has there";
const ADD_BPF: &str =
    "start the container with --cap-add BPF --cap-add PERFMON --cap-add SYS_PTRACE";
const ADD_SYS_ADMIN: &str = "start the container with --cap-add SYS_ADMIN --cap-add SYS_PTRACE";

/// Why the kernel capture cannot run.
#[derive(Debug)]
pub struct Obstacle {
    /// Completes "cannot use the kernel capture: ".
    pub reason: String,
    /// What would remove it, as an instruction.
    pub remedy: String,
}

impl Obstacle {
    fn new(reason: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { reason: reason.into(), remedy: remedy.into() }
    }
}

impl std::fmt::Display for Obstacle {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.reason)
    }
}

impl std::error::Error for Obstacle {}

pub fn check() -> Result<(), Obstacle> {
    let explain = |call, error| Circumstances::read().explain(call, &error);
    let open_event = || {
        let attributes = PerfEvent::attributes(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY.into(), 1);
        // A sandbox may have no list of CPUs either.
        PerfEvent::open(attributes, online_cpus().map_or(0, |cpus| cpus[0]))
    };
    open_event().map_err(|error| explain("perf_event_open", error.into()))?;
    Array::<MapData, u32>::create(1, 0).map_err(|error| explain("bpf", error.into()))?;
    // Where perf events and maps are open to all, the two calls above succeed, and hooks do not load.
    Circumstances::read().check_privilege()?;
    if let Ok(version) = KernelVersion::current() {
        check_version(version)?;
    }
    if !std::path::Path::new("/sys/kernel/btf/vmlinux").exists() {
        let reason = "it needs a kernel with BTF (/sys/kernel/btf/vmlinux)";
        return Err(Obstacle::new(reason, "use a kernel built with CONFIG_DEBUG_INFO_BTF"));
    }
    Ok(())
}

/// The hooks could trace the process all the same, but none of its functions could be named.
pub fn check_readable(pid: u32) -> Result<()> {
    match std::fs::File::open(format!("/proc/{pid}/maps")) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            bail!("cannot read process {pid}: {error}\nIn a container, add --cap-add SYS_PTRACE.")
        }
        _ => Ok(()),
    }
}

/// All that decides what the kernel allows this process.
#[derive(Default)]
struct Circumstances {
    is_root: bool,
    capabilities: u64,
    is_in_user_namespace: bool,
    has_seccomp_filter: bool,
    /// `kernel.perf_event_paranoid`, which a kernel without perf events lacks.
    paranoia: Option<i32>,
}

impl Circumstances {
    fn read() -> Self {
        let status = std::fs::read_to_string("/proc/thread-self/status").unwrap_or_default();
        let field = |key| status.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
        let capabilities = field("CapEff:").and_then(|digits| u64::from_str_radix(digits, 16).ok());
        let namespace = std::fs::metadata("/proc/self/ns/user");
        let paranoia = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid");
        Self {
            is_root: nix::unistd::geteuid().is_root(),
            capabilities: capabilities.unwrap_or(0),
            is_in_user_namespace: namespace.is_ok_and(|it| it.ino() != INITIAL_USER_NAMESPACE),
            has_seccomp_filter: field("Seccomp:") == Some("2"),
            paranoia: paranoia.ok().and_then(|text| text.trim().parse().ok()),
        }
    }

    fn has(&self, capabilities: u64) -> bool {
        self.capabilities & capabilities == capabilities
    }

    /// The setting, if it keeps perf events from this process whatever else that may do.
    fn forbidding_paranoia(&self) -> Option<i32> {
        self.paranoia.filter(|&level| level >= ADMIN_ONLY_PARANOIA && !self.has(CAP_SYS_ADMIN))
    }

    fn check_privilege(&self) -> Result<(), Obstacle> {
        if self.is_in_user_namespace {
            let reason =
                "the kernel allows it to nobody in a user namespace, as in a rootless container";
            return Err(Obstacle::new(reason, FROM_THE_HOST));
        }
        if self.has(CAP_SYS_ADMIN) || self.has(CAP_BPF | CAP_PERFMON) {
            return Ok(());
        }
        if !self.is_root {
            return Err(Obstacle::new("it needs root (--sudo)", "add --sudo"));
        }
        let remedy = match (self.forbidding_paranoia(), self.has_seccomp_filter) {
            (Some(_), _) => ADD_SYS_ADMIN.into(),
            (None, true) => format!("{ADD_BPF}; Podman also wants --cap-add SYS_ADMIN"),
            (None, false) => ADD_BPF.into(),
        };
        let reason = "it is refused even to root without the capabilities BPF and PERFMON, \
                      which a default container lacks";
        Err(Obstacle::new(reason, remedy))
    }

    /// Why a system call has failed.
    fn explain(&self, call: &str, error: &anyhow::Error) -> Obstacle {
        let errno = errno_of(error);
        if self.paranoia.is_none() && !matches!(errno, Some(libc::EPERM | libc::EACCES)) {
            let reason = format!("this kernel has no {call}, as under gVisor");
            return Obstacle::new(reason, "run the program on an ordinary Linux kernel");
        }
        if let Err(obstacle) = self.check_privilege() {
            return obstacle;
        }
        match (errno, self.forbidding_paranoia()) {
            (Some(libc::EPERM | libc::ENOSYS), _) if self.has_seccomp_filter => Obstacle::new(
                format!("a seccomp filter refuses {call}, as Podman's does without SYS_ADMIN"),
                format!("{ADD_SYS_ADMIN}, or allow perf_event_open and bpf in its seccomp profile"),
            ),
            (Some(libc::EACCES), Some(level)) => Obstacle::new(
                format!(
                    "kernel.perf_event_paranoid is {level}, which needs the capability SYS_ADMIN"
                ),
                format!(
                    "{ADD_SYS_ADMIN}, or run `sysctl kernel.perf_event_paranoid=2` on the host"
                ),
            ),
            (Some(libc::EPERM | libc::EACCES), _) => Obstacle::new(
                format!("a security module, such as SELinux or lockdown, refuses {call}"),
                "see the kernel's log, and start a container with --privileged",
            ),
            _ => Obstacle::new(
                format!("{call} failed: {}", error.root_cause()),
                "use a kernel built with CONFIG_PERF_EVENTS and CONFIG_BPF_SYSCALL",
            ),
        }
    }
}

fn check_version(version: KernelVersion) -> Result<(), Obstacle> {
    // The hooks' atomic exchange came later to aarch64.
    let minor = if cfg!(target_arch = "aarch64") { 18 } else { 15 };
    let at = KernelVersion::new;
    if version < at(5, minor, 0) {
        return Err(Obstacle::new(
            format!("it needs Linux 5.{minor} or later"),
            "update the kernel",
        ));
    }
    // There a hook that reads user memory takes a lock that the code it interrupted may hold. The
    // cure is the kernel's commit d319f344561d.
    let deadlocks = [at(5, 19, 0)..at(6, 1, 37), at(6, 2, 0)..at(6, 3, 10)];
    if deadlocks.iter().any(|versions| versions.contains(&version)) {
        let reason = "this kernel has a bug by which it could freeze";
        return Err(Obstacle::new(
            reason,
            "update the kernel: Linux 6.1.37 and 6.3.10 have the fix",
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_put_down_to_what_causes_it() {
        let root =
            || Circumstances { is_root: true, paranoia: Some(2), ..Circumstances::default() };
        let capable = || Circumstances { capabilities: CAP_BPF | CAP_PERFMON, ..root() };
        let admin = || Circumstances { capabilities: u64::MAX, ..root() };
        let cases = [
            (Circumstances { is_root: false, ..root() }, libc::EACCES, "needs root", "--sudo"),
            (root(), libc::EACCES, "capabilities BPF", "add PERFMON"),
            (Circumstances { paranoia: Some(3), ..root() }, libc::EACCES, "BPF", "add SYS_ADMIN"),
            (Circumstances { paranoia: Some(4), ..capable() }, libc::EACCES, "is 4", "sysctl"),
            (
                Circumstances { has_seccomp_filter: true, ..capable() },
                libc::EPERM,
                "seccomp",
                "ADMIN",
            ),
            (
                Circumstances { is_in_user_namespace: true, ..admin() },
                libc::EACCES,
                "rootless",
                "host",
            ),
            (Circumstances { paranoia: Some(3), ..admin() }, libc::EACCES, "SELinux", "log"),
            (Circumstances { paranoia: None, ..admin() }, libc::ENODEV, "gVisor", "ordinary"),
        ];
        for (circumstances, errno, reason, remedy) in cases {
            let error = std::io::Error::from_raw_os_error(errno).into();
            let found = circumstances.explain("perf_event_open", &error);
            assert!(found.reason.contains(reason) && found.remedy.contains(remedy), "{found:?}");
        }
    }

    #[test]
    fn kernels_that_a_hook_can_freeze_are_refused() {
        let works = |(major, minor, patch)| check_version(KernelVersion::new(major, minor, patch));
        for version in [(5, 10, 200), (5, 19, 17), (6, 1, 25), (6, 2, 16)] {
            assert!(works(version).is_err(), "{version:?}");
        }
        for version in [(5, 18, 0), (6, 1, 140), (6, 4, 0), (7, 0, 0)] {
            assert!(works(version).is_ok(), "{version:?}");
        }
    }
}
