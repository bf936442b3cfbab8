//! Turns a raw stack from a running process into named frames.

mod raw;

pub use raw::{CodeKey, PythonFrame, RawStack, Registers};
