//! The registers of a stopped thread on x86-64, and how to make it repeat a system call.

use stackloom_resolve::Registers;

use super::transfer::Call;

/// A result of the kernel's own, which makes it repeat the call unless a handler runs.
const ERESTARTNOHAND: i64 = 514;
const SYSCALL_INSTRUCTION_SIZE: u64 = 2;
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

    /// The system call that the thread is leaving, and its result.
    pub fn call(&self) -> Option<(Call, i64)> {
        let libc::user_regs_struct { orig_rax, rdi, rsi, rdx, r10, r8, r9, rax, cs, .. } = self.0;
        let call = Call { number: orig_rax.cast_signed(), arguments: [rdi, rsi, rdx, r10, r8, r9] };
        (call.number >= 0 && cs == CODE_SEGMENT_64).then_some((call, rax.cast_signed()))
    }

    pub fn with_result(mut self, result: i64) -> Self {
        self.0.rax = result.cast_unsigned();
        self
    }

    /// The call fails with `EINTR` if a signal handler runs first, and is else made again.
    pub fn repeating(self) -> Self {
        self.with_result(-ERESTARTNOHAND)
    }

    /// The thread steps back, and makes `call` in place of the one that it is leaving.
    pub fn making(mut self, call: Call) -> Self {
        let registers = &mut self.0;
        [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9] =
            call.arguments;
        (registers.rax, registers.orig_rax) = (call.number.cast_unsigned(), u64::MAX);
        registers.rip = registers.rip.wrapping_sub(SYSCALL_INSTRUCTION_SIZE);
        self
    }
}
