//! Recognises a transfer that a stop has cut short, and gives the calls that complete it.
//!
//! The kernel ends a long transfer early when a signal is pending, and a request to stop counts as
//! one. Many programs, and Python's unbuffered output, take a blocking write to be whole.
//!
//! The program's memory is never written to, so the rest of a vector goes one buffer at a time.

use std::ffi::CString;
use std::fs::{self, FileType};
use std::os::unix::fs::FileTypeExt;

use libc::*;
use stackloom_cpython::Memory;

use crate::remote::Remote;

/// The kernel's `MAX_RW_COUNT`: no call transfers more.
const MAX_BYTES: u64 = 0x7fff_f000;
const MAX_PIECES: u64 = UIO_MAXIOV as u64;

#[derive(Clone, Copy)]
pub struct Call {
    pub number: i64,
    pub arguments: [u64; 6],
}

/// A call that transfers some of the rest, and its result if it transfers all that it is given.
pub struct Part {
    pub call: Call,
    pub size: u64,
}

/// What comes after `done` bytes or messages, if the call would have gone on undisturbed.
#[allow(non_upper_case_globals)]
pub fn next_part(tid: u32, call: Call, done: u64) -> Option<Part> {
    let [first, second, third, fourth, _, sixth] = call.arguments;
    let file = |fd: u64| Descriptor { tid, fd: fd as u32 };
    let rest_of = |size: u64| size.min(MAX_BYTES).checked_sub(done).filter(|&rest| rest > 0);
    let buffer = || rest_of(third).map(|size| (second.wrapping_add(done), size));
    let plain = |number, (address, size), flags: u64| Part {
        call: Call { number, arguments: [first, address, size, flags, 0, 0] },
        size,
    };
    // The kernel has moved on the offsets that such a call points to.
    let again = |count: usize| {
        let (mut call, size) = (call, rest_of(call.arguments[count])?);
        call.arguments[count] = size;
        Some(Part { call, size })
    };
    let send = |piece, flags: u64| {
        // What was to happen once has happened, and an error is for the program's next call.
        let flags = flags & !((MSG_FASTOPEN | MSG_ZEROCOPY) as u64) | MSG_NOSIGNAL as u64;
        file(first).waits(flags).then(|| plain(SYS_sendto, piece, flags))
    };
    let wants_all = |flags: u64| flags as i32 & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL;
    let receive = |piece, flags| {
        let is_whole = wants_all(flags) && file(first).waits(flags) && file(first).is_stream();
        is_whole.then(|| plain(SYS_recvfrom, piece, flags))
    };

    match call.number {
        SYS_getrandom => {
            let mut part = again(1)?;
            part.call.arguments[0] = first.wrapping_add(done);
            Some(part)
        }
        SYS_read | SYS_pread64 => {
            buffer().filter(|_| file(first).is_endless()).map(|piece| plain(SYS_read, piece, 0))
        }
        SYS_readv | SYS_preadv | SYS_preadv2 if file(first).is_endless() => {
            Some(plain(SYS_read, piece_at(tid, second, third, done)?, 0))
        }
        SYS_write => {
            buffer().filter(|_| file(first).takes_all()).map(|piece| plain(SYS_write, piece, 0))
        }
        SYS_pwritev2 if sixth as i32 & RWF_NOWAIT != 0 => None,
        SYS_writev | SYS_pwritev2 => {
            let piece = piece_at(tid, second, third, done).filter(|_| file(first).takes_all())?;
            Some(plain(SYS_write, piece, 0))
        }
        SYS_sendto => send(buffer()?, fourth),
        SYS_sendmsg => send(Message::read(tid, second)?.piece_at(tid, done)?, third),
        SYS_recvfrom => receive(buffer()?, fourth),
        // With a buffer for descriptors, a read ends where some arrive, and `recvfrom` drops them.
        SYS_recvmsg if wants_all(third) => {
            let message = Message::read(tid, second).filter(|message| message.control == 0)?;
            receive(message.piece_at(tid, done)?, third)
        }
        SYS_recvmmsg if fourth as i32 & MSG_WAITFORONE != 0 || call.arguments[4] != 0 => None,
        // On a stream the last message may be cut too, and its length lies in the program's memory.
        SYS_sendmmsg | SYS_recvmmsg => {
            let mut call = call;
            let size = rest_of(u64::from(third as u32).min(MAX_PIECES))?;
            call.arguments[1] = second.wrapping_add(done * size_of::<mmsghdr>() as u64);
            call.arguments[2] = size;
            (file(first).waits(fourth) && !file(first).is_stream()).then_some(Part { call, size })
        }
        SYS_sendfile => again(3).filter(|_| file(second).is_file() && file(first).drains()),
        SYS_copy_file_range => again(4),
        // It moves all that the pipe holds, and waits for no more.
        SYS_splice => {
            let mut part = again(4).filter(|_| file(third).drains())?;
            part.call.arguments[5] |= u64::from(SPLICE_F_NONBLOCK);
            Some(part)
        }
        _ => None,
    }
}

/// The address and the size of what is left, after `done` bytes, of the vector's next buffer.
fn piece_at(tid: u32, vector: u64, count: u64, done: u64) -> Option<(u64, u64)> {
    let mut remote = Remote::default();
    let (memory, mut skipped) = (remote.begin(tid), done);
    for index in 0..count.min(MAX_PIECES) {
        let [address, size]: [u64; 2] =
            bytemuck::cast(memory.array::<16>(vector.wrapping_add(16 * index))?);
        if skipped < size {
            let size = (size - skipped).min(MAX_BYTES.saturating_sub(done));
            return (size > 0).then_some((address.wrapping_add(skipped), size));
        }
        skipped -= size;
    }
    None
}

/// Of a `msghdr`.
struct Message {
    vector: u64,
    count: u64,
    control: u64,
}

impl Message {
    fn read(tid: u32, address: u64) -> Option<Self> {
        let [_, _, vector, count, control]: [u64; 5] =
            bytemuck::cast(Remote::default().begin(tid).array::<40>(address)?);
        Some(Self { vector, count, control })
    }

    fn piece_at(&self, tid: u32, done: u64) -> Option<(u64, u64)> {
        piece_at(tid, self.vector, self.count, done)
    }
}

struct Descriptor {
    tid: u32,
    fd: u32,
}

impl Descriptor {
    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", self.tid, self.fd)
    }

    fn is(&self, test: impl Fn(FileType) -> bool) -> bool {
        fs::metadata(self.path()).is_ok_and(|facts| test(facts.file_type()))
    }

    fn is_file(&self) -> bool {
        self.is(|kind| kind.is_file() || kind.is_block_device())
    }

    fn is_endless(&self) -> bool {
        let file = fs::read_link(self.path()).unwrap_or_default();
        matches!(file.to_str(), Some("/dev/urandom" | "/dev/random" | "/dev/zero"))
    }

    /// Whether a call with these `MSG_` flags blocks.
    fn waits(&self, flags: u64) -> bool {
        let mode = || {
            let facts =
                fs::read_to_string(format!("/proc/{}/fdinfo/{}", self.tid, self.fd)).ok()?;
            let mode = facts.lines().find_map(|line| line.strip_prefix("flags:"))?;
            i32::from_str_radix(mode.trim(), 8).ok()
        };
        flags as i32 & MSG_DONTWAIT == 0 && mode().is_some_and(|mode| mode & O_NONBLOCK == 0)
    }

    /// Whether a write is whole unless a signal comes. No signal shortens one to a file.
    fn takes_all(&self) -> bool {
        self.waits(0) && self.is(|kind| kind.is_fifo() || kind.is_socket() || kind.is_char_device())
    }

    /// The same for splicing, of which a pipe takes only what it has room for.
    fn drains(&self) -> bool {
        self.waits(0) && self.is(|kind| !kind.is_fifo())
    }

    /// On any other socket, a short message is simply short.
    fn is_stream(&self) -> bool {
        let (path, mut protocol) = (CString::new(self.path()).unwrap_or_default(), [0_u8; 32]);
        let (attribute, size) = (c"system.sockprotoname", protocol.len());
        // SAFETY: both strings end in NUL, and the kernel writes at most `size` bytes.
        unsafe { getxattr(path.as_ptr(), attribute.as_ptr(), protocol.as_mut_ptr().cast(), size) };
        [&b"TCP"[..], b"MPTCP", b"UNIX-STREAM"].iter().any(|name| protocol.starts_with(name))
    }
}
