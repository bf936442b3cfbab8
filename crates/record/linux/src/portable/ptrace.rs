//! The system calls of a tracer.

use std::mem::zeroed;

use nix::errno::Errno;

use super::arch::Context;

/// Only the stops of this thread's tracees, and not the children of its process's other threads.
pub const OWN_TRACEES: i32 = libc::__WALL | libc::__WNOTHREAD;
/// What gVisor's `waitid` gives as the fatal signal of a tracee that has only stopped.
const NO_SIGNAL: i32 = 0x7f;

/// For requests whose arguments are numbers.
fn request(request: u32, tid: u32, address: u64, data: u64) -> nix::Result<()> {
    // SAFETY: such a request touches no memory of this process.
    Errno::result(unsafe { libc::ptrace(request as _, tid, address, data) }).map(drop)
}

pub fn attach(tid: u32) -> nix::Result<()> {
    let options = libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACESYSGOOD;
    request(libc::PTRACE_SEIZE as _, tid, 0, options as u64)
}

pub fn interrupt(tid: u32) -> nix::Result<()> {
    request(libc::PTRACE_INTERRUPT as _, tid, 0, 0)
}

/// Lets the thread run until it enters or leaves a system call. This and [`run`] fail only for a
/// thread that has been killed.
pub fn run_to_call(tid: u32) {
    let _ = request(libc::PTRACE_SYSCALL as _, tid, 0, 0);
}

pub fn run(tid: u32) {
    let _ = request(libc::PTRACE_CONT as _, tid, 0, 0);
}

pub fn detach(tid: u32, signal: i32) -> nix::Result<()> {
    request(libc::PTRACE_DETACH as _, tid, 0, signal as u64)
}

/// Writes to the memory of a stopped thread, even to its code.
pub fn write(tid: u32, address: u64, words: &[u64]) -> nix::Result<()> {
    let mut places = (address..).step_by(size_of::<u64>()).zip(words);
    places.try_for_each(|(place, &word)| request(libc::PTRACE_POKEDATA as _, tid, place, word))
}

fn move_context(request: u32, tid: u32, context: &mut Context) -> bool {
    let mut place =
        libc::iovec { iov_base: (&raw mut context.0).cast(), iov_len: size_of::<Context>() };
    // SAFETY: the kernel reads or writes at most `iov_len` bytes, and any bytes are registers.
    unsafe { libc::ptrace(request as _, tid, libc::NT_PRSTATUS as usize, &raw mut place) == 0 }
}

pub fn context(tid: u32) -> Option<Context> {
    // SAFETY: the struct is all integers.
    let mut context = Context(unsafe { zeroed() });
    move_context(libc::PTRACE_GETREGSET as _, tid, &mut context).then_some(context)
}

pub fn set_context(tid: u32, mut context: Context) {
    move_context(libc::PTRACE_SETREGSET as _, tid, &mut context);
}

pub struct Change {
    pub tid: u32,
    pub has_ended: bool,
    /// For a tracee's stop, the signal and above it the ptrace event.
    pub status: i32,
    /// Which kind of change it is, such as `CLD_EXITED`.
    code: i32,
}

/// `waitid`, for one thread or for any.
pub fn wait(tid: Option<u32>, options: i32) -> nix::Result<Option<Change>> {
    let (kind, id) = tid.map_or((libc::P_ALL, 0), |tid| (libc::P_PID, tid));
    // SAFETY: all zeros are a valid `siginfo_t`, and `waitid` fills the fields of a child's change.
    unsafe {
        let mut info: libc::siginfo_t = zeroed();
        Errno::result(libc::waitid(kind, id, &mut info, options))?;
        let status = info.si_status();
        let has_ended = match info.si_code {
            libc::CLD_KILLED => status != NO_SIGNAL,
            code => matches!(code, libc::CLD_EXITED | libc::CLD_DUMPED),
        };
        let change = Change { tid: info.si_pid() as u32, has_ended, status, code: info.si_code };
        Ok((change.tid != 0).then_some(change))
    }
}

/// The status of a child that has ended, as `waitpid` would give it. The child is not reaped.
pub fn exit_status(pid: u32) -> Option<i32> {
    const CORE_DUMPED: i32 = 0x80;
    let change = wait(Some(pid), libc::WEXITED | libc::WNOHANG | libc::WNOWAIT).ok()??;
    change.has_ended.then_some(match change.code {
        libc::CLD_EXITED => change.status << 8,
        libc::CLD_DUMPED => change.status | CORE_DUMPED,
        _ => change.status,
    })
}

/// A stop of a tracee. It is looked at before it is taken, because of gVisor's `waitid`.
pub fn next_stop(options: i32) -> nix::Result<Option<Change>> {
    let stops = libc::WSTOPPED | OWN_TRACEES;
    let Some(change) = wait(None, options | stops | libc::WNOWAIT)? else { return Ok(None) };
    if change.status != NO_SIGNAL {
        // It is gone only if the thread has been killed meanwhile.
        return Ok(wait(Some(change.tid), stops | libc::WNOHANG).unwrap_or(None));
    }
    let mut status = 0;
    // SAFETY: the call writes only the status.
    unsafe { libc::waitpid(change.tid as i32, &mut status, libc::WNOHANG | OWN_TRACEES) };
    Ok(Some(Change { status: status >> 8, ..change }))
}

/// Says whether a held thread is gone. The status of `own_child` is left to whoever started it.
pub fn reap(tid: u32, own_child: Option<u32>, whose: i32) -> bool {
    let exits = libc::WEXITED | libc::WNOHANG | whose;
    match wait(Some(tid), exits | libc::WNOWAIT) {
        Ok(Some(change)) if change.has_ended => {
            if own_child != Some(tid) {
                let _ = wait(Some(tid), exits);
            }
            true
        }
        outcome => outcome.is_err(),
    }
}
