//! What either capture copies from a thread, before anything has a name.

use stackloom_cpython::PythonFrame;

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
