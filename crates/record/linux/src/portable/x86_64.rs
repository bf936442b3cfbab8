//! The registers of a stopped thread on x86-64, and how to make it repeat a system call.

use stackloom_resolve::Registers;

use super::call::Call;

/// Whether a stopped thread's registers tell all of the call that it is leaving.
pub const SHOWS_CALLS: bool = true;
/// `mov eax, SYS_execve; syscall; mov edi, 127; mov eax, SYS_exit_group; syscall`
pub const EXEC_OR_EXIT: [u8; 24] = [
    0xb8, 59, 0, 0, 0, 0x0f, 0x05, 0xbf, 127, 0, 0, 0, 0xb8, 231, 0, 0, 0, 0x0f, 0x05, 0, 0, 0, 0,
    0,
];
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

    /// The number of a call that may have ended early, and that [`Self::call`] cannot show.
    pub fn hidden_call(&self, _tid: u32) -> Option<i64> {
        None
    }

    /// With the arguments that [`EXEC_OR_EXIT`] takes. `None` for a 32-bit program.
    pub fn with_exec_arguments(
        mut self,
        path: u64,
        arguments: u64,
        variables: u64,
    ) -> Option<Self> {
        self.0.rdi = path;
        self.0.rsi = arguments;
        self.0.rdx = variables;
        (self.0.cs == CODE_SEGMENT_64).then_some(self)
    }

    /// The thread steps back, and makes `call` in place of the one that it is leaving.
    pub fn making(mut self, call: Call) -> Self {
        let registers = &mut self.0;
        [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9] =
            call.arguments;
        registers.rax = call.number.cast_unsigned();
        registers.orig_rax = u64::MAX;
        registers.rip = registers.rip.wrapping_sub(SYSCALL_INSTRUCTION_SIZE);
        self
    }
}
