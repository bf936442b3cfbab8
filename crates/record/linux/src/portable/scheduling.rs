//! What the sampling thread asks of the scheduler. None of it needs a privilege, or must succeed.

use nix::sched::{sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;

pub fn be_punctual() {
    // With slack, a tick would often come together with a timer of the program's.
    let _ = nix::sys::prctl::set_timerslack(1);
    ask_for_short_turns();
}

/// From Linux 6.12 any thread may ask for short turns, and is then run first when it wakes. On a
/// busy machine that keeps the ticks on time and the stops short.
fn ask_for_short_turns() {
    // SAFETY: the struct is all integers, and the kernel touches no more of it than its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of_val(&attributes);
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// A thread wakes where it slept, and in a virtual machine often even if another CPU is idle. So
/// once the sampler shares a CPU with the program, it would go on taking the program's time.
pub fn move_to_another_cpu() -> Option<()> {
    let own = Pid::from_raw(0);
    let allowed = sched_getaffinity(own).ok()?;
    let mut others = allowed;
    others.unset(sched_getcpu().ok()?).ok()?;
    sched_setaffinity(own, &others).ok()?;
    sched_setaffinity(own, &allowed).ok()
}
