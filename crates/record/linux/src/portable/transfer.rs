//! Recognises a transfer that a stop has cut short, and gives the calls that complete it.
//!
//! The kernel ends a long transfer early when a signal is pending, and a request to stop counts as
//! one. Many programs, and Python's unbuffered output, take a blocking write to be whole.
//!
//! The rest goes by the very call that the program made, since a seccomp filter may forbid any
//! other. The program's own vectors are never written to. So the rest of one goes a buffer at a
//! time, described below the thread's stack, where a signal's frame would lie.
#![allow(non_upper_case_globals)]

use libc::*;
use stackloom_cpython::Memory;

use super::arch::SHOWS_CALLS;
use super::call::Call;
use super::descriptor::Descriptor;
use super::ptrace;
use crate::remote::Remote;

/// The kernel's `MAX_RW_COUNT`: no call transfers more.
const MAX_BYTES: u64 = 0x7fff_f000;
const MAX_PIECES: u64 = UIO_MAXIOV as u64;
/// How far below the stack pointer a vector and a message are put: past the 128 bytes of red zone.
const SCRATCH_DEPTH: u64 = 128 + (size_of::<iovec>() + size_of::<msghdr>()) as u64;
const IO_EVENT_BYTES: u64 = 32;
const IORING_ENTER_GETEVENTS: u64 = 1;
const IORING_ENTER_REGISTERED_RING: u64 = 1 << 4;
const SYS_io_pgetevents: i64 = if cfg!(target_arch = "x86_64") { 333 } else { 292 };

/// A call that does some of the rest.
#[derive(Clone, Copy)]
pub struct Part {
    pub call: Call,
    /// Its result if it transfers all that it is given. `None` for a mere wait, whose result does
    /// not count.
    pub size: Option<u64>,
}

/// A call that has returned `done`, in a thread that is stopped at its end.
pub struct Transfer {
    pub tid: u32,
    pub sp: u64,
    pub call: Call,
    pub done: u64,
}

/// What is left of one buffer.
#[derive(Clone, Copy)]
struct Piece {
    address: u64,
    size: u64,
}

impl Transfer {
    /// What comes next, if the call would have gone on undisturbed.
    pub fn next_part(&self) -> Option<Part> {
        let [first, second, third, fourth, _, sixth] = self.call.arguments;
        let file = self.file(first);
        match self.call.number {
            SYS_io_uring_enter => self.rest_of_completions(),
            _ if self.done == 0 => None,
            SYS_getrandom => self.rest_of_buffer(0, second),
            SYS_read | SYS_pread64 => self.rest_of_buffer(1, self.whole_read(third, 0)?),
            SYS_recvfrom => self.rest_of_buffer(1, self.whole_read(third, fourth)?),
            SYS_preadv2 | SYS_pwritev2 if sixth as i32 & RWF_NOWAIT != 0 => None,
            SYS_readv | SYS_preadv | SYS_preadv2 => {
                self.by_vector(self.piece_of(second, third, self.whole_read(MAX_BYTES, 0)?)?)
            }
            SYS_write => self.rest_of_buffer(1, third).filter(|_| file.takes_all()),
            SYS_writev | SYS_pwritev2 => self
                .by_vector(self.piece_of(second, third, MAX_BYTES).filter(|_| file.takes_all())?),
            SYS_sendto => {
                self.rest_of_buffer(1, third).filter(|_| file.waits(fourth)).map(sent_once)
            }
            SYS_sendmsg => {
                let message = Message::read(self.tid, second)?;
                let piece = self.piece_of(message.vector, message.count, MAX_BYTES)?;
                self.by_message(file.waits(third).then_some(piece)?).map(sent_once)
            }
            SYS_recvmsg => {
                let whole = self.whole_read(MAX_BYTES, third)?;
                let message =
                    Message::read(self.tid, second).filter(|it| !it.takes_descriptors(file))?;
                self.by_message(self.piece_of(message.vector, message.count, whole)?)
            }
            SYS_sendmmsg | SYS_recvmmsg => self.rest_of_batch(),
            SYS_io_getevents | SYS_io_pgetevents => {
                let least = self.rest_of(second)?;
                let events = fourth.wrapping_add(self.done * IO_EVENT_BYTES);
                Some(self.with(&[(1, least), (2, third - self.done), (3, events)], least))
            }
            // The kernel has moved on the offsets that these calls point to.
            SYS_sendfile => {
                self.rest_of_count(3).filter(|_| self.file(second).is_file() && file.drains())
            }
            SYS_copy_file_range => self.rest_of_count(4),
            // It moves all that the pipe holds, and waits for no more.
            SYS_splice => {
                let mut part = self.rest_of_count(4).filter(|_| self.file(third).drains())?;
                part.call.arguments[5] |= u64::from(SPLICE_F_NONBLOCK);
                Some(part)
            }
            _ => None,
        }
    }

    fn file(&self, fd: u64) -> Descriptor {
        Descriptor { tid: self.tid, fd: fd as u32 }
    }

    fn rest_of(&self, whole: u64) -> Option<u64> {
        whole.min(MAX_BYTES).checked_sub(self.done).filter(|&rest| rest > 0)
    }

    /// The program's call, with the arguments at some positions changed.
    fn with(&self, changes: &[(usize, u64)], size: u64) -> Part {
        let mut call = self.call;
        for &(position, value) in changes {
            call.arguments[position] = value;
        }
        Part { call, size: Some(size) }
    }

    fn rest_of_count(&self, position: usize) -> Option<Part> {
        let rest = self.rest_of(self.call.arguments[position])?;
        Some(self.with(&[(position, rest)], rest))
    }

    /// For a call whose buffer is the argument at `position`, and its size the next.
    fn rest_of_buffer(&self, position: usize, whole: u64) -> Option<Part> {
        let rest = self.rest_of(whole)?;
        let address = self.call.arguments[position].wrapping_add(self.done);
        Some(self.with(&[(position, address), (position + 1, rest)], rest))
    }

    /// How much an undisturbed read of `wanted` bytes gives at least, if that is more than it has.
    fn whole_read(&self, wanted: u64, flags: u64) -> Option<u64> {
        self.rest_of(wanted).filter(|_| flags as i32 & (MSG_PEEK | MSG_DONTWAIT) == 0)?;
        let file = self.file(self.call.arguments[0]);
        let least = match flags as i32 & MSG_WAITALL {
            0 if file.is_endless() => return Some(wanted),
            0 => file.least_read().min(wanted),
            _ => file.is_stream().then_some(wanted)?,
        };
        (least > self.done && file.waits(flags)).then_some(least)
    }

    /// What is left of the vector's next buffer, within the first `whole` bytes.
    fn piece_of(&self, vector: u64, count: u64, whole: u64) -> Option<Piece> {
        let mut remote = Remote::default();
        let memory = remote.begin(self.tid);
        let mut skipped = self.done;
        for index in 0..count.min(MAX_PIECES) {
            let [address, size]: [u64; 2] =
                bytemuck::cast(memory.array::<16>(vector.wrapping_add(16 * index))?);
            if skipped < size {
                let size = self.rest_of(whole)?.min(size - skipped);
                return Some(Piece { address: address.wrapping_add(skipped), size });
            }
            skipped -= size;
        }
        None
    }

    /// Describes the piece as an `iovec`, followed by a `msghdr`, and gives the address.
    fn describe(&self, Piece { address, size }: Piece) -> Option<u64> {
        let vector = self.sp.checked_sub(SCRATCH_DEPTH)? & !7;
        ptrace::write(self.tid, vector, &[address, size, 0, 0, vector, 1, 0, 0, 0]).ok()?;
        Some(vector)
    }

    fn by_vector(&self, piece: Piece) -> Option<Part> {
        Some(self.with(&[(1, self.describe(piece)?), (2, 1)], piece.size))
    }

    fn by_message(&self, piece: Piece) -> Option<Part> {
        Some(self.with(&[(1, self.describe(piece)? + size_of::<iovec>() as u64)], piece.size))
    }

    fn rest_of_batch(&self) -> Option<Part> {
        let [fd, messages, count, flags, timeout, _] = self.call.arguments;
        let rest = self.rest_of(u64::from(count as u32).min(MAX_PIECES))?;
        // The kernel has put the time that is left in the timeout's place.
        let has_time = || Remote::default().begin(self.tid).array(timeout) != Some([0; 16]);
        let is_over = self.call.number == SYS_recvmmsg
            && (flags as i32 & MSG_WAITFORONE != 0 || timeout != 0 && !has_time());
        let goes_on = !is_over && self.file(fd).waits(flags) && !is_fragile(self.tid, self.call);
        let next = messages.wrapping_add(self.done * size_of::<mmsghdr>() as u64);
        goes_on.then(|| self.with(&[(1, next), (2, rest)], rest))
    }

    /// The call returns how much it has submitted, whether or not its wait has ended early.
    fn rest_of_completions(&self) -> Option<Part> {
        let submitted_all = self.done == u64::from(self.call.arguments[1] as u32);
        let is_unfinished = match awaited_completions(self.call) {
            0 => false,
            1 => true,
            _ => ring_lacks_timeout(self.tid, self.call) == Some(true),
        };
        (submitted_all && is_unfinished).then(|| Part { size: None, ..self.with(&[(1, 0)], 0) })
    }
}

/// What was to happen once for the call has happened.
fn sent_once(mut part: Part) -> Part {
    let flags = if part.call.number == SYS_sendmsg { 2 } else { 3 };
    part.call.arguments[flags] &= !((MSG_FASTOPEN | MSG_ZEROCOPY) as u64);
    part
}

fn awaited_completions(call: Call) -> u32 {
    let [_, _, least, flags, ..] = call.arguments;
    if flags & IORING_ENTER_GETEVENTS == 0 { 0 } else { least as u32 }
}

fn ring_lacks_timeout(tid: u32, call: Call) -> Option<bool> {
    let [fd, _, _, flags, ..] = call.arguments;
    let ring = Descriptor { tid, fd: fd as u32 };
    (flags & IORING_ENTER_REGISTERED_RING == 0).then(|| ring.lacks_timeout())?
}

/// Whether a stop could end the call early in a way that nothing can make good.
pub fn is_fragile(tid: u32, call: Call) -> bool {
    let [fd, second, third, fourth, ..] = call.arguments;
    let file = Descriptor { tid, fd: fd as u32 };
    let waits_for_all = |flags: u64| flags as i32 & MSG_WAITALL != 0 && file.waits(flags);
    match call.number {
        _ if !SHOWS_CALLS => may_end_early(call.number),
        // A second call would have to wait for what the first has already seen.
        SYS_recvfrom if fourth as i32 & MSG_PEEK != 0 => waits_for_all(fourth) && file.is_stream(),
        SYS_recvmsg if waits_for_all(third) && file.is_stream() => {
            third as i32 & MSG_PEEK != 0
                || Message::read(tid, second).is_some_and(|message| message.takes_descriptors(file))
        }
        // On a stream the last message may be cut too, and its length lies in the program's memory.
        SYS_sendmmsg => file.is_stream() && file.waits(fourth),
        SYS_recvmmsg => waits_for_all(fourth) && file.is_stream(),
        SYS_read | SYS_readv => file.is_timed_terminal(),
        SYS_io_uring_enter => {
            awaited_completions(call) > 1 && ring_lacks_timeout(tid, call).is_none()
        }
        _ => false,
    }
}

/// Whether the kernel itself would not always restart a call of this number.
pub fn may_end_early(number: i64) -> bool {
    let sends = [SYS_write, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_sendfile];
    let receives = [SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_getrandom];
    let copies = [SYS_splice, SYS_copy_file_range, SYS_fallocate];
    let polls = [SYS_epoll_pwait, SYS_epoll_pwait2, SYS_io_uring_enter, SYS_io_getevents];
    let others = [SYS_io_pgetevents, SYS_rt_sigtimedwait, SYS_semop, SYS_semtimedop];
    [&sends[..], &receives, &copies, &polls, &others].iter().any(|calls| calls.contains(&number))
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

    /// The kernel overwrites the size of the buffer for them, so no second call could take any.
    fn takes_descriptors(&self, socket: Descriptor) -> bool {
        self.control != 0 && socket.is_local()
    }
}
