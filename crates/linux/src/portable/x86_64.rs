//! The registers of a stopped thread on x86-64, and how to make it repeat a system call.

use stackloom_resolve::Registers;

/// The kernel's own results, which make it repeat the call: always, or unless a handler runs.
const ERESTARTNOINTR: i64 = 513;
const ERESTARTNOHAND: i64 = 514;
const CODE_SEGMENT_64: u64 = 0x33;

#[derive(Clone, Copy)]
pub struct Context(pub libc::user_regs_struct);

impl Context {
    pub fn registers(&self) -> Registers {
        Registers { ip: self.0.rip, sp: self.0.rsp, fp: Some(self.0.rbp), lr: self.0.rdi }
    }

    /// `pthread_self()`.
    pub fn thread_pointer(&self) -> Option<u64> {
        Some(self.0.fs_base).filter(|&pointer| pointer != 0)
    }

    /// The number, first arguments and result of the system call that the thread is leaving.
    pub fn call(&self) -> Option<(i64, [u64; 4], i64)> {
        let libc::user_regs_struct { orig_rax, rdi, rsi, rdx, r10, rax, cs, .. } = self.0;
        let call = (orig_rax.cast_signed(), [rdi, rsi, rdx, r10], rax.cast_signed());
        (call.0 >= 0 && cs == CODE_SEGMENT_64).then_some(call)
    }

    pub fn with_result(mut self, result: i64) -> Self {
        self.0.rax = result.cast_unsigned();
        self
    }

    /// The call fails with `EINTR` if a signal handler runs first, and is else made again.
    pub fn repeating(self) -> Self {
        self.with_result(-ERESTARTNOHAND)
    }

    /// The call is made again, with other arguments.
    pub fn repeating_with(mut self, arguments: [u64; 4]) -> Self {
        [self.0.rdi, self.0.rsi, self.0.rdx, self.0.r10] = arguments;
        self.with_result(-ERESTARTNOINTR)
    }
}
