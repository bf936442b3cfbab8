//! CPython's layouts, and reading its threads, frames and tasks from outside.
//!
//! [`Offsets::detect`] tells which build a binary is. An [`Inspector`] then reads one process
//! through a [`Memory`], which may be a copy of a stopped thread's or the live thing. Nothing read
//! is trusted: garbage gives `None` or a cut walk, never a panic or an endless loop.

mod classes;
mod code;
mod coroutines;
mod detect;
mod frames;
mod gc;
#[cfg_attr(windows, path = "generated_windows.rs")]
mod generated;
mod greenlets;
mod heap;
mod inspector;
mod layout;
mod memory;
mod tasks;
mod threads;
mod throttle;
mod trio;

pub use code::{Code, CodeKey, RawStr};
pub use frames::{PythonFrame, Walk};
pub use gc::GcState;
pub use inspector::{Inspector, Interpreter};
pub use layout::{ABSENT, Layout, Objects, Offsets};
pub use memory::Memory;
pub use tasks::RawTask;
pub use threads::{ThreadClues, ThreadState};
