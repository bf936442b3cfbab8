//! Turns a raw stack from a running process into named frames.

mod raw;

pub use raw::{RawStack, Registers};
pub use stackloom_cpython::{Code, CodeKey, Interpreter, PythonFrame, RawStr};
