//! What either capture copies from a thread, before anything has a name.

use stackloom_cpython::PythonFrame;
use stackloom_symbols::Registers;

#[derive(Clone, Copy, Debug, Default)]
pub struct RawStack<'a> {
    pub pid: u32,
    /// `None` for a thread with no user mode.
    pub registers: Option<Registers>,
    /// Memory from `registers.sp` upwards.
    pub stack: &'a [u8],
    /// Leaf first.
    pub python: &'a [PythonFrame],
    /// The walk of the Python frames stopped before the outermost one.
    pub python_cut: bool,
}
