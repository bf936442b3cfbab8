//! A handle on a process that outlives it.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// `PIDFD_GET_INFO`, for the 64 bytes that its struct began with.
const GET_INFO: u32 = 0xc040_ff0b;
const INFO_EXIT: u64 = 1 << 3;

#[repr(C)]
#[derive(Default)]
struct Info {
    mask: u64,
    cgroup: u64,
    ids: [u32; 11],
    exit_code: i32,
}

pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: u32) -> Option<Self> {
        // SAFETY: the call takes no pointers, and gives a new descriptor.
        unsafe { owned(libc::syscall(libc::SYS_pidfd_open, pid, 0)) }.map(Self)
    }

    /// A descriptor of this process's for the file that the other one has as `fd`.
    pub fn duplicate(&self, fd: u32) -> Option<OwnedFd> {
        // SAFETY: the call takes no pointers, and gives a new descriptor.
        unsafe { owned(libc::syscall(libc::SYS_pidfd_getfd, self.0.as_raw_fd(), fd, 0)) }
    }

    /// As `wait` gave it to the parent. Linux keeps it from 6.15.
    pub fn exit_status(&self) -> Option<i32> {
        let mut info = Info { mask: INFO_EXIT, ..Info::default() };
        // SAFETY: the kernel writes no more than the size that the request states.
        let result = unsafe { libc::ioctl(self.0.as_raw_fd(), GET_INFO as _, &raw mut info) };
        (result == 0 && info.mask & INFO_EXIT != 0).then_some(info.exit_code)
    }
}

/// # Safety
/// `result` is negative, or a descriptor that nothing else owns.
unsafe fn owned(result: i64) -> Option<OwnedFd> {
    // SAFETY: as the caller promises.
    (result >= 0).then(|| unsafe { OwnedFd::from_raw_fd(result as i32) })
}
