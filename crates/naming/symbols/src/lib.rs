//! Address spaces, unwinding and symbol lookup, for running processes and for recordings.
//!
//! [`Symbols`] is told of each mapping, fork, exec and exit, in time order. It then unwinds copies
//! of stacks and turns addresses into interned frames. It opens nothing by itself: the caller's
//! [`Files`] decide which file stands for a mapping, and are asked at the first address in it.

mod background;
mod bytes;
mod cache;
mod compiled_python;
mod curl;
mod debug_files;
mod debuginfod;
mod demangle;
mod dwarf;
mod dwarf_units;
mod elf;
mod image;
mod jit;
mod kallsyms;
mod naming;
pub mod pe;
mod space;
mod symbols;
mod table;
mod unwind;

pub use demangle::demangle;
pub use elf::{Binary, rebuild_elf};
pub use kallsyms::Kallsyms;
pub use naming::{Detail, GENERATED_CODE, KERNEL_PATH};
pub use space::Mapping;
pub use symbols::{Files, KERNEL_PID, OpenLater, Symbols};
pub use unwind::{Arch, NativeFrame, Registers};

/// A build id as tools print it.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
