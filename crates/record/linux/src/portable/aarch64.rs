//! The registers of a stopped thread on aarch64.
//!
//! By the time of a stop, the kernel has put a call's result over its first argument and has
//! forgotten its number. So no call can be repeated here but those that the kernel repeats.

use stackloom_resolve::Registers;

use super::transfer::Call;

#[derive(Clone, Copy)]
pub struct Context(pub libc::user_regs_struct);

impl Context {
    pub fn registers(&self) -> Registers {
        Registers { ip: self.0.pc, sp: self.0.sp, fp: Some(self.0.regs[29]), lr: self.0.regs[30] }
    }

    /// The thread pointer is not `pthread_self()` here.
    pub fn thread_pointer(&self) -> Option<u64> {
        None
    }

    pub fn call(&self) -> Option<(Call, i64)> {
        None
    }

    pub fn with_result(mut self, result: i64) -> Self {
        self.0.regs[0] = result.cast_unsigned();
        self
    }

    pub fn repeating(self) -> Self {
        self
    }

    pub fn making(self, _call: Call) -> Self {
        self
    }
}
