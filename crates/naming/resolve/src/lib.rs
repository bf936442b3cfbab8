//! Turns a raw stack from a running process into named frames.
//!
//! A capture tells the [`Resolver`] what each process has mapped and what each code object is
//! called. For each [`RawStack`], the resolver unwinds the native frames, puts the Python frames
//! among them, and interns the result. Only `linux` and `windows` know an operating system.

mod assemble;
mod builtins;
mod classify;
mod codes;
mod gc;
mod greenlets;
mod join;
#[cfg(target_os = "linux")]
pub mod linux;
mod mapped;
mod nuitka;
mod raw;
mod resolver;
#[cfg(windows)]
pub mod windows;

pub use mapped::Mapped;
pub use raw::RawStack;
pub use resolver::Resolver;
pub use stackloom_cpython::{Code, CodeKey, Interpreter, PythonFrame, RawStr};
#[cfg(not(windows))]
use stackloom_symbols::Binary;
pub use stackloom_symbols::Registers;
#[cfg(windows)]
use stackloom_symbols::pe::Executable as Binary;
