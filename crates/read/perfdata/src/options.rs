//! What the user may choose about a reading.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Options {
    /// Stands for the root of the file system in which the recording was made.
    pub symfs: Option<PathBuf>,
    /// A copy of the recorded kernel's `/proc/kallsyms`.
    pub kallsyms: Option<PathBuf>,
    /// The event whose samples stand for CPU time.
    pub event: Option<String>,
    /// Leave out inlined functions, and read no DWARF.
    pub no_inline: bool,
    pub script: Option<ScriptStacks>,
}

/// Asks for stacks exactly as `perf script` hands them to a handler: just the recorded call chain,
/// with callers named by their return addresses, and inlined frames only where DWARF unwound it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ScriptStacks {
    /// The most frames of the recorded chain, and again of the unwound stack.
    pub max_stack: usize,
    pub interface: Interface,
}

/// The two ways in which perf has given its events to Python.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Interface {
    /// Functions with fixed names, in a script that perf embeds.
    #[default]
    Handlers,
    /// A program that imports `perf`, from Linux 7.4 on. It gets no inlined frames, the place of
    /// every data address, and each reading of `perf stat` as it was stored.
    Module,
}
