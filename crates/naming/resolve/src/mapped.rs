//! A mapping of code, with what was learned of its file while that could still be opened.

use std::fs::File;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use anyhow::{Result, anyhow};
use stackloom_cpython::{Interpreter, Offsets};
use stackloom_model::{Interner, ModuleId};
use stackloom_symbols::{Arch, Mapping, hex};

use crate::Binary;
use crate::builtins::Builtins;

pub(crate) struct OpenFile {
    pub file: File,
    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux compares it"))]
    pub modified: Option<SystemTime>,
    /// If it was rebuilt from a process's memory, the path that it had there.
    #[cfg(target_os = "linux")]
    pub rebuilt_for: Option<std::path::PathBuf>,
    pub binary: Arc<Binary>,
    /// With the address that `_PyRuntime` has in the file.
    pub python: Option<Result<Interpreter>>,
    pub builtins: OnceLock<Builtins>,
}

impl OpenFile {
    pub fn new(file: File) -> Option<Self> {
        let modified = modified(&file);
        let binary = Arc::new(Binary::open(file.try_clone().ok()?)?);
        // A program that links the interpreter statically need not export it.
        let has_runtime = binary.section_range(".PyRuntime").is_some();
        let address =
            |name: &str| if has_runtime { binary.symbol(name) } else { binary.export(name) };
        let image = |address, into: &mut [u8]| {
            binary.read(address, into.len()).map(|bytes| into.copy_from_slice(&bytes))
        };
        let python = Offsets::detect(address, &image).map(|offsets| match binary.arch() {
            Some(Arch::HOST) => {
                Ok(Interpreter { offsets: offsets?, runtime: address("_PyRuntime").unwrap_or(0) })
            }
            _ => Err(anyhow!("it is built for another architecture")),
        });
        Some(Self {
            file,
            modified,
            #[cfg(target_os = "linux")]
            rebuilt_for: None,
            binary,
            python,
            builtins: OnceLock::new(),
        })
    }
}

pub(crate) fn modified(file: &File) -> Option<SystemTime> {
    file.metadata().ok()?.modified().ok()
}

#[derive(Clone)]
pub struct Mapped {
    pub mapping: Mapping,
    pub(crate) file: Option<Arc<OpenFile>>,
}

impl Mapped {
    /// The interpreter whose code this is, if it is one that can be read.
    pub fn interpreter(&self) -> Option<Interpreter> {
        let in_file = self.file.as_ref()?.python.as_ref()?.as_ref().ok()?;
        Some(Interpreter { runtime: in_file.runtime.wrapping_add(self.bias()?), ..*in_file })
    }

    pub fn module(&self, names: &mut Interner) -> ModuleId {
        let build_id = self.file.as_ref().map_or(&[][..], |file| file.binary.build_id());
        names.module(&self.mapping.path, &hex(build_id))
    }

    pub fn file(&self) -> Option<&File> {
        Some(&self.file.as_ref()?.file)
    }

    /// The address in the process of an exported function that lies in this mapping.
    pub fn export(&self, name: &str) -> Option<u64> {
        let address = self.file.as_ref()?.binary.export(name)?.wrapping_add(self.bias()?);
        self.contains(address).then_some(address)
    }

    pub fn contains(&self, address: u64) -> bool {
        (self.mapping.start..self.mapping.end).contains(&address)
    }

    pub(crate) fn bias(&self) -> Option<u64> {
        self.file.as_ref()?.binary.bias(self.mapping.start, self.mapping.offset)
    }

    /// What to tell the user, if this is an interpreter that cannot be read.
    pub(crate) fn complaint(&self) -> Option<String> {
        let cause = self.file.as_ref()?.python.as_ref()?.as_ref().err()?;
        Some(format!(
            "The interpreter in {} has native frames only, because {cause}; \
             stackloom reads CPython 3.9 to {}.",
            self.mapping.path,
            if cfg!(windows) { "3.14" } else { "3.15" }
        ))
    }
}
