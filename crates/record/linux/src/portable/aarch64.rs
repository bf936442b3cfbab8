//! The registers of a stopped thread on aarch64.
//!
//! By the time of a stop, the kernel has put a call's result over its first argument and has
//! forgotten its number. So no call can be repeated here but those that the kernel repeats.

use stackloom_cpython::Memory;
use stackloom_resolve::Registers;

use super::call::{Call, INTERRUPTED};
use crate::remote::Remote;

/// Whether a stopped thread's registers tell all of the call that it is leaving.
pub const SHOWS_CALLS: bool = false;
const SVC: u32 = 0xd400_0001;
/// `mov x0, x3; mov x8, SYS_execve; svc 0; mov x0, 127; mov x8, SYS_exit_group; svc 0`
pub const EXEC_OR_EXIT: [u32; 6] = [0xaa03_03e0, 0xd280_1ba8, SVC, 0xd280_0fe0, 0xd280_0bc8, SVC];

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

    /// The number of a call that may have ended early, and that [`Self::call`] cannot show.
    pub fn hidden_call(&self, tid: u32) -> Option<i64> {
        let [result, _, count, ..] = self.0.regs;
        let may_be_early = result.cast_signed() == INTERRUPTED || (1..count).contains(&result);
        let instruction = || Remote::default().begin(tid).u32(self.0.pc.wrapping_sub(4));
        (may_be_early && instruction() == Some(SVC)).then_some(self.0.regs[8].cast_signed())
    }

    /// With the arguments that [`EXEC_OR_EXIT`] takes. The kernel has yet to put a result in x0.
    pub fn with_exec_arguments(
        mut self,
        path: u64,
        arguments: u64,
        variables: u64,
    ) -> Option<Self> {
        self.0.regs[1..4].copy_from_slice(&[arguments, variables, path]);
        Some(self)
    }

    pub fn making(self, _call: Call) -> Self {
        self
    }
}
