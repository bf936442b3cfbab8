//! Clocks, and facts about this machine and its user.

use std::time::{Duration, SystemTime};

use nix::unistd::{SysconfVar, Uid, setfsuid, sysconf};
use stackloom_linux::now;
use stackloom_model::{Clock, Nanos};

pub fn total_memory() -> u64 {
    let read = |name| sysconf(name).ok().flatten().unwrap_or(0) as u64;
    read(SysconfVar::_PHYS_PAGES) * read(SysconfVar::PAGE_SIZE)
}

/// Whose files and sessions this thread makes. A recorder raised by sudo keeps its user's
/// file-system identity on all threads but that of the captures.
pub fn user() -> u32 {
    // An invalid id changes nothing, and the call returns the present one. gVisor lacks the call.
    match setfsuid(Uid::from_raw(u32::MAX)).as_raw() {
        u32::MAX => nix::unistd::geteuid().as_raw(),
        user => user,
    }
}

/// A reading of the cycle counter, and its time.
pub struct Calibration {
    time: Nanos,
    cycles: Option<u64>,
}

impl Calibration {
    /// The narrowest of a few readings, so that none that was interrupted counts.
    pub fn take() -> Self {
        let readings = (0..4).map(|_| (now(), cycles(), now()));
        let (before, cycles, after) =
            readings.min_by_key(|(before, _, after)| after - before).expect("there are readings");
        Self { time: before.midpoint(after), cycles }
    }

    /// The present time, and the other clocks then. The counter's rate is that since `self`.
    pub fn finish(self) -> (Nanos, Clock) {
        const SHORTEST: Nanos = 2_000_000;
        std::thread::sleep(Duration::from_nanos((self.time + SHORTEST).saturating_sub(now())));
        let Self { time, cycles } = Self::take();
        let wall = SystemTime::UNIX_EPOCH.elapsed().ok();
        let wall = wall.map(|wall| (wall.as_nanos() as u64).saturating_sub(now() - time));
        let cycles = cycles.zip(self.cycles).map(|(last, first)| {
            let rate = u128::from(last.wrapping_sub(first)) * 1_000_000_000;
            (last, (rate / u128::from(time - self.time)) as u64)
        });
        (time, Clock { wall, cycles, raw: None })
    }
}

fn cycles() -> Option<u64> {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    return Some(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(target_arch = "aarch64")]
    {
        let count: u64;
        // SAFETY: Linux lets user mode read the virtual counter.
        unsafe { std::arch::asm!("mrs {}, cntvct_el0", out(reg) count) };
        return Some(count);
    }
    #[allow(unreachable_code)]
    None
}

/// Runs `action` with [`user`] as this thread's effective user, which is whom peers see.
pub fn as_user<T>(action: impl FnOnce() -> T) -> T {
    let (user, effective) = (user(), nix::unistd::geteuid().as_raw());
    // SAFETY: the call takes no pointers. Unlike libc's wrapper it changes only this thread.
    let switch = |uid: u32| unsafe { libc::syscall(libc::SYS_setresuid, -1, uid, -1) };
    if user == effective {
        return action();
    }
    switch(user);
    let result = action();
    switch(effective);
    setfsuid(Uid::from_raw(user));
    result
}
