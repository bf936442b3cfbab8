//! Whether this kernel, and this user, can run the capture.

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, MapData};
use aya::util::KernelVersion;
use perf_event_open_sys::bindings::{PERF_COUNT_SW_DUMMY, PERF_TYPE_SOFTWARE};

use super::perf::PerfEvent;

pub fn check() -> Result<()> {
    let attributes = PerfEvent::attributes(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY.into(), 1);
    let refused = |call| match nix::unistd::geteuid().is_root() {
        true => format!("{call} is refused even to root, as in a default container"),
        false => format!("{call} is refused without root (--sudo)"),
    };
    PerfEvent::open(attributes, super::online_cpus()?[0])
        .with_context(|| refused("perf_event_open"))?;
    Array::<MapData, u32>::create(1, 0).with_context(|| refused("bpf"))?;
    check_version(KernelVersion::current().ok().context("the kernel's version is unknown")?)?;
    ensure!(
        std::fs::exists("/sys/kernel/btf/vmlinux")?,
        "it needs a kernel with BTF (/sys/kernel/btf/vmlinux)"
    );
    Ok(())
}

fn check_version(version: KernelVersion) -> Result<()> {
    // The hooks' atomic exchange came later to aarch64.
    let minor = if cfg!(target_arch = "aarch64") { 18 } else { 15 };
    let at = KernelVersion::new;
    ensure!(version >= at(5, minor, 0), "it needs Linux 5.{minor} or later");
    // There a hook that reads user memory takes a lock that the code it interrupted may hold. The
    // cure is the kernel's commit d319f344561d.
    let deadlocks = [at(5, 19, 0)..at(6, 1, 37), at(6, 2, 0)..at(6, 3, 10)];
    ensure!(
        !deadlocks.iter().any(|versions| versions.contains(&version)),
        "this kernel has a bug by which it could freeze; Linux 6.1.37 and 6.3.10 have the fix"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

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
