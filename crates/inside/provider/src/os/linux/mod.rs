//! Linux: the memory is a sealed memfd, which a recorder opens through `/proc`. So the kernel decides
//! who may listen, by the rule for reading a process's state, and nothing outlives the processes.

mod finder;
mod handshake;
mod memory;
mod procfs;

pub use finder::Finder;
pub use handshake::{announce, network_namespace};
pub use memory::{Memory, unmap};
use nix::time::{ClockId, clock_gettime};
pub use procfs::Identity;

pub fn monotonic() -> u64 {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("the monotonic clock always exists");
    now.tv_sec() as u64 * 1_000_000_000 + now.tv_nsec() as u64
}

/// Whether the counter is steady and agrees between CPUs, as it is if the kernel keeps time by it.
pub fn cycles_are_reliable() -> bool {
    let source = std::fs::read("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    source.is_ok_and(|name| matches!(name.trim_ascii(), b"tsc" | b"arch_sys_counter"))
}

pub fn thread_id() -> u32 {
    nix::unistd::gettid().as_raw() as u32
}

pub fn in_forked_child(handler: extern "C" fn()) {
    // SAFETY: the C library drops the handler if this library is unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}
