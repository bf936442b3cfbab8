//! Tells what a thread waits for from the system call that it is in.

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use libc::*;
use stackloom_cpython::Memory;
use stackloom_model::WaitReason;

const SYS_FUTEX_WAIT: i64 = 455;

/// As much as a call's number and arguments say alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Reason(WaitReason),
    /// The GIL if the address lies in its struct, else a lock.
    Futex(u64),
    /// Depends on what the file descriptor is.
    Descriptor(u32),
    /// A `poll` of the one `pollfd` at this address, as a socket with a timeout makes.
    PollOne(u64),
}

impl Wait {
    #[allow(non_upper_case_globals)]
    pub fn of(number: i64, arguments: &[u64]) -> Self {
        let [first, second] = arguments.first_chunk().copied().unwrap_or_default();
        let poll = || match second as u32 {
            0 => Self::Reason(WaitReason::Sleep),
            1 => Self::PollOne(first),
            _ => Self::Reason(WaitReason::Poll),
        };
        // Python sleeps by a `select` of nothing, before 3.11.
        let select = if first as u32 == 0 { WaitReason::Sleep } else { WaitReason::Poll };
        Self::Reason(match number {
            SYS_futex | SYS_FUTEX_WAIT => return Self::Futex(first),
            SYS_read | SYS_readv | SYS_write | SYS_writev | SYS_splice | SYS_tee | SYS_vmsplice
            | SYS_sendfile | SYS_preadv2 | SYS_pwritev2 => return Self::Descriptor(first as u32),
            SYS_ppoll => return poll(),
            SYS_pselect6 => select,
            SYS_nanosleep | SYS_clock_nanosleep | SYS_rt_sigsuspend | SYS_rt_sigtimedwait => {
                WaitReason::Sleep
            }
            SYS_epoll_pwait | SYS_epoll_pwait2 | SYS_io_uring_enter => WaitReason::Poll,
            SYS_flock | SYS_fcntl | SYS_semop | SYS_semtimedop | SYS_futex_waitv => {
                WaitReason::Lock
            }
            SYS_accept | SYS_accept4 | SYS_connect | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg
            | SYS_sendto | SYS_sendmsg | SYS_sendmmsg => WaitReason::Network,
            SYS_wait4 | SYS_waitid | SYS_clone | SYS_clone3 => WaitReason::Child,
            SYS_pread64 | SYS_pwrite64 | SYS_preadv | SYS_pwritev | SYS_fsync | SYS_fdatasync
            | SYS_sync | SYS_syncfs | SYS_msync | SYS_sync_file_range | SYS_openat | SYS_close
            | SYS_newfstatat | SYS_statx | SYS_getdents64 | SYS_unlinkat | SYS_renameat2
            | SYS_mkdirat | SYS_ftruncate | SYS_fallocate | SYS_copy_file_range
            | SYS_io_getevents => WaitReason::Io,
            #[cfg(target_arch = "x86_64")]
            SYS_poll => return poll(),
            #[cfg(target_arch = "x86_64")]
            SYS_select => select,
            #[cfg(target_arch = "x86_64")]
            SYS_pause => WaitReason::Sleep,
            #[cfg(target_arch = "x86_64")]
            SYS_epoll_wait => WaitReason::Poll,
            #[cfg(target_arch = "x86_64")]
            SYS_vfork => WaitReason::Child,
            #[cfg(target_arch = "x86_64")]
            SYS_open | SYS_stat | SYS_lstat | SYS_unlink | SYS_rename | SYS_mkdir => WaitReason::Io,
            _ => WaitReason::Other,
        })
    }

    /// Settles the rest from the process, which must still be in the call.
    pub fn reason(self, pid: u32, gil: Option<&Range<u64>>, memory: &impl Memory) -> WaitReason {
        match self {
            Self::Reason(reason) => reason,
            Self::Futex(address) if gil.is_some_and(|gil| gil.contains(&address)) => {
                WaitReason::Gil
            }
            Self::Futex(_) => WaitReason::Lock,
            Self::Descriptor(fd) => descriptor_reason(pid, fd),
            Self::PollOne(address) => {
                match memory.u32(address).map(|fd| descriptor_reason(pid, fd)) {
                    Some(reason @ (WaitReason::Network | WaitReason::Pipe)) => reason,
                    _ => WaitReason::Poll,
                }
            }
        }
    }
}

/// What a wait on the descriptor is. It asks no file system, which could hang.
pub fn descriptor_reason(pid: u32, fd: u32) -> WaitReason {
    let Ok(target) = std::fs::read_link(format!("/proc/{pid}/fd/{fd}")) else {
        return WaitReason::Other;
    };
    match target.as_os_str().as_bytes().split(|&byte| byte == b':').next() {
        Some(b"pipe") => WaitReason::Pipe,
        Some(b"socket") => WaitReason::Network,
        Some(b"anon_inode") => WaitReason::Poll,
        _ => WaitReason::Io,
    }
}
