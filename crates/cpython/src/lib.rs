//! CPython's layouts, and walking its frames from outside.

mod detect;
mod generated;
mod layout;
mod memory;

pub use layout::{ABSENT, Layout, Objects, Offsets};
pub use memory::Memory;
