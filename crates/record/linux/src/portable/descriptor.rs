//! What kind of file another process's descriptor is, as far as that decides how a call ends.

use std::ffi::CString;
use std::fs::{self, FileType};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use libc::*;

use super::pidfd::PidFd;
use crate::procfs::Status;

#[derive(Clone, Copy)]
pub struct Descriptor {
    pub tid: u32,
    pub fd: u32,
}

impl Descriptor {
    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", self.tid, self.fd)
    }

    fn is(&self, test: impl Fn(FileType) -> bool) -> bool {
        fs::metadata(self.path()).is_ok_and(|facts| test(facts.file_type()))
    }

    pub fn is_file(&self) -> bool {
        self.is(|kind| kind.is_file() || kind.is_block_device())
    }

    pub fn is_endless(&self) -> bool {
        let file = fs::read_link(self.path()).unwrap_or_default();
        matches!(file.to_str(), Some("/dev/urandom" | "/dev/random" | "/dev/zero" | "/dev/full"))
    }

    /// Whether a call with these `MSG_` flags blocks.
    pub fn waits(&self, flags: u64) -> bool {
        let mode = || {
            let facts = self.facts()?;
            let mode = facts.lines().find_map(|line| line.strip_prefix("flags:"))?;
            i32::from_str_radix(mode.trim(), 8).ok()
        };
        flags as i32 & MSG_DONTWAIT == 0 && mode().is_some_and(|mode| mode & O_NONBLOCK == 0)
    }

    /// Whether a write is whole unless a signal comes. No signal shortens one to a file.
    pub fn takes_all(&self) -> bool {
        self.waits(0) && self.is(|kind| kind.is_fifo() || kind.is_socket() || kind.is_char_device())
    }

    /// The same for splicing, of which a pipe takes only what it has room for.
    pub fn drains(&self) -> bool {
        self.waits(0) && self.is(|kind| !kind.is_fifo())
    }

    pub fn is_socket(&self) -> bool {
        self.is(|kind| kind.is_socket())
    }

    /// On any other socket, a short message is simply short.
    pub fn is_stream(&self) -> bool {
        match self.protocol() {
            // Before Linux 5.15, Unix sockets of all types have the one name.
            Some(protocol) if !protocol.starts_with(b"UNIX\0") => {
                [&b"TCP"[..], b"MPTCP", b"UNIX-STREAM"].iter().any(|it| protocol.starts_with(it))
            }
            _ => self.is_socket() && self.socket_option(SO_TYPE) == Some(SOCK_STREAM),
        }
    }

    /// Whether descriptors can come with its bytes.
    pub fn is_local(&self) -> bool {
        self.protocol().is_none_or(|protocol| protocol.starts_with(b"UNIX"))
    }

    /// The least that a blocking read waits for: a socket's `SO_RCVLOWAT`, or a terminal's `VMIN`.
    pub fn least_read(&self) -> u64 {
        if self.is_socket() {
            let mark = self.socket_option(SO_RCVLOWAT).filter(|&mark| mark > 1 && self.is_stream());
            return mark.unwrap_or(1) as u64;
        }
        let mode = self.raw_terminal_mode().filter(|mode| mode.c_cc[VTIME] == 0);
        mode.map_or(1, |mode| mode.c_cc[VMIN].into())
    }

    /// Whether a read waits for several bytes, but only until the sender pauses.
    pub fn is_timed_terminal(&self) -> bool {
        self.raw_terminal_mode().is_some_and(|mode| mode.c_cc[VMIN] > 1 && mode.c_cc[VTIME] > 0)
    }

    /// For an io_uring, whether no timeout has ended a wait on it. `None` if the kernel does not say.
    pub fn lacks_timeout(&self) -> Option<bool> {
        let facts = self.facts()?;
        let completions = facts.split_once("CQEs:")?.1;
        Some(!completions.contains(&format!("res:-{ETIME},")))
    }

    fn facts(&self) -> Option<String> {
        fs::read_to_string(format!("/proc/{}/fdinfo/{}", self.tid, self.fd)).ok()
    }

    fn protocol(&self) -> Option<[u8; 32]> {
        let path = CString::new(self.path()).ok()?;
        let mut protocol = [0_u8; 32];
        let (name, size) = (c"system.sockprotoname", protocol.len());
        // SAFETY: both strings end in NUL, and the kernel writes at most `size` bytes.
        let length =
            unsafe { getxattr(path.as_ptr(), name.as_ptr(), protocol.as_mut_ptr().cast(), size) };
        (length > 0).then_some(protocol)
    }

    fn duplicate(&self) -> Option<OwnedFd> {
        PidFd::open(Status::read(self.tid).ok()?.pid)?.duplicate(self.fd)
    }

    fn socket_option(&self, option: i32) -> Option<i32> {
        let socket = self.duplicate()?;
        let mut value = 0_i32;
        let mut size = size_of_val(&value) as socklen_t;
        // SAFETY: the kernel writes at most `size` bytes.
        let result = unsafe {
            getsockopt(socket.as_raw_fd(), SOL_SOCKET, option, (&raw mut value).cast(), &mut size)
        };
        (result == 0).then_some(value)
    }

    fn raw_terminal_mode(&self) -> Option<termios> {
        // Closing a duplicate of any other device could have an effect. The master side of a
        // pseudo-terminal, device 5:2, shows the other side's mode but does not read by it.
        let facts = fs::metadata(self.path()).ok().filter(|it| it.file_type().is_char_device())?;
        let device = (major(facts.rdev()), minor(facts.rdev()));
        let is_terminal = matches!(device, (5, 0 | 1) | (4 | 136..=143 | 166 | 188 | 204, _));
        let terminal = is_terminal.then(|| self.duplicate())??;
        // SAFETY: the struct is all integers, and the call only fills it.
        unsafe {
            let mut mode: termios = std::mem::zeroed();
            let is_read = tcgetattr(terminal.as_raw_fd(), &mut mode) == 0;
            (is_read && mode.c_lflag & ICANON == 0).then_some(mode)
        }
    }
}
