//! A system call, as a thread's registers hold it.

#[derive(Clone, Copy)]
pub struct Call {
    pub number: i64,
    pub arguments: [u64; 6],
}

pub const INTERRUPTED: i64 = -(libc::EINTR as i64);
/// The kernel's `ERESTARTSYS`. It and the next three never reach the program: the kernel makes the
/// call again, unless a signal handler runs.
pub const RESTART: i64 = -512;
/// `ERESTARTNOHAND`.
pub const RESTART_UNLESS_HANDLED: i64 = -514;
/// `ERESTART_RESTARTBLOCK`: the rest of the wait is made by a call of `restart_syscall`.
pub const RESUME: i64 = -516;

pub fn is_restarting(result: i64) -> bool {
    (RESTART_UNLESS_HANDLED..=RESTART).contains(&result)
}
