//! What either capture copies from a thread, before anything has a name.

/// The user-mode registers that unwinding needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    pub ip: u64,
    pub sp: u64,
    /// `None` for a blocked thread that was read without stopping it.
    pub fp: Option<u64>,
    /// aarch64's link register.
    pub lr: u64,
}

/// Stands for one code object's names and line table. The capture makes it up, and never gives
/// the same key to different code, even at a reused address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CodeKey(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PythonFrame {
    pub code: CodeKey,
    /// The instruction being run, in bytes from the start of the bytecode.
    pub offset: i32,
    /// Where the interpreter keeps this frame. A coroutine's frame leads to its task.
    pub address: u64,
    /// On the outermost frame that one native call of the evaluator runs, an address inside that
    /// call's native frame (1 before Python 3.11, which has no such record); else 0.
    pub entry: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct RawStack<'a> {
    pub pid: u32,
    /// `None` for a thread with no user mode.
    pub registers: Option<Registers>,
    /// Memory from `registers.sp` upwards.
    pub stack: &'a [u8],
    /// Return addresses, leaf first.
    pub kernel: &'a [u64],
    /// Leaf first.
    pub python: &'a [PythonFrame],
    /// The walk of the Python frames stopped before the outermost one.
    pub python_cut: bool,
}
