//! Recognises a read or write that a stop has cut short.
//!
//! The kernel ends a long transfer early when a signal is pending, and a request to stop counts as
//! one. Many programs, and Python's unbuffered output, take a blocking write to be whole.

use std::ffi::CString;
use std::fs;
use std::os::unix::fs::FileTypeExt;

use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL};

/// The arguments that transfer the rest, if the call would have done so undisturbed.
pub fn remainder(tid: u32, number: i64, mut arguments: [u64; 4], result: i64) -> Option<[u64; 4]> {
    let buffer = usize::from(number != libc::SYS_getrandom);
    let done =
        u64::try_from(result).ok().filter(|&done| 0 < done && done < arguments[buffer + 1])?;
    let (fd, flags) = (arguments[0] as u32, arguments[3] as i32);
    let path = format!("/proc/{tid}/fd/{fd}");
    let is_whole_otherwise = match number {
        libc::SYS_getrandom => true,
        libc::SYS_read => {
            let file = fs::read_link(path).ok()?;
            matches!(file.to_str()?, "/dev/urandom" | "/dev/random" | "/dev/zero")
        }
        libc::SYS_write => {
            blocks(tid, fd)? && {
                let kind = fs::metadata(path).ok()?.file_type();
                kind.is_fifo() || kind.is_socket() || kind.is_char_device()
            }
        }
        libc::SYS_sendto => flags & MSG_DONTWAIT == 0 && blocks(tid, fd)?,
        libc::SYS_recvfrom => {
            flags & (MSG_WAITALL | MSG_DONTWAIT | MSG_PEEK) == MSG_WAITALL
                && blocks(tid, fd)?
                && is_stream(path)?
        }
        _ => false,
    };
    arguments[buffer] = arguments[buffer].wrapping_add(done);
    arguments[buffer + 1] -= done;
    is_whole_otherwise.then_some(arguments)
}

fn blocks(tid: u32, fd: u32) -> Option<bool> {
    let facts = fs::read_to_string(format!("/proc/{tid}/fdinfo/{fd}")).ok()?;
    let flags = facts.lines().find_map(|line| line.strip_prefix("flags:"))?;
    Some(i32::from_str_radix(flags.trim(), 8).ok()? & libc::O_NONBLOCK == 0)
}

/// On any other socket, a short message is simply short.
fn is_stream(socket: String) -> Option<bool> {
    let (path, mut protocol) = (CString::new(socket).ok()?, [0_u8; 32]);
    let (attribute, size) = (c"system.sockprotoname", protocol.len());
    // SAFETY: both strings end in NUL, and the kernel writes at most `size` bytes.
    unsafe {
        libc::getxattr(path.as_ptr(), attribute.as_ptr(), protocol.as_mut_ptr().cast(), size)
    };
    Some(protocol.starts_with(b"TCP") || protocol.starts_with(b"UNIX-STREAM"))
}
