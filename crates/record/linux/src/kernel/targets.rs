//! The hooks' maps of which processes they trace, and of where their Python is.

use anyhow::{Context, Result};
use aya::maps::{HashMap, IterableMap, Map, MapData};
use stackloom_cpython::Interpreter;

use super::records::{Image, InterpreterEntry, ProcessEntry};

const BPF_ANY: u64 = 0;
const BPF_NOEXIST: u64 = 1;

pub struct Targets {
    pub processes: HashMap<MapData, u32, ProcessEntry>,
    pub interpreters: HashMap<MapData, Image, InterpreterEntry>,
}

impl Targets {
    /// The same maps, for another thread.
    pub fn try_clone(&self) -> Result<Self> {
        let again = |map: &MapData| {
            let descriptor = std::os::fd::AsFd::as_fd(map.fd()).try_clone_to_owned()?;
            anyhow::Ok(Map::HashMap(MapData::from_fd(descriptor)?))
        };
        Ok(Self {
            processes: again(self.processes.map())?.try_into()?,
            interpreters: again(self.interpreters.map())?.try_into()?,
        })
    }

    /// `None` unless the process is traced.
    pub fn process(&self, pid: u32) -> Option<ProcessEntry> {
        self.processes.get(&pid, 0).ok()
    }

    /// If a hook has added it meanwhile, the hook knows better.
    pub fn add(&mut self, pid: u32, awaits_exec: bool, python: Option<&Interpreter>) -> Result<()> {
        let key = Image { pid: pid.into(), image: 0 };
        if let Some(python) = python {
            let _ = self.interpreters.insert(key, interpreter_entry(python), BPF_NOEXIST);
        }
        let entry =
            ProcessEntry { image: 0, mm: 0, awaits_exec: awaits_exec.into(), gil: 0, gil_size: 0 };
        let Err(error) = self.processes.insert(pid, entry, BPF_NOEXIST) else { return Ok(()) };
        let known = self.process(pid);
        if known.is_none_or(|process| process.image != 0) {
            let _ = self.interpreters.remove(&key);
        }
        known.map(drop).ok_or(error).context("too many processes to trace")
    }

    /// The exit hook removes a process, but these entries may have been written after it ran.
    pub fn remove(&mut self, pid: u32, image: u64) {
        let _ = self.interpreters.remove(&Image { pid: pid.into(), image });
        if self.process(pid).is_some_and(|entry| entry.image == 0) {
            let _ = self.processes.remove(&pid);
        }
    }

    /// Says where the interpreter of one run of a program is.
    pub fn set_python(&mut self, pid: u32, image: u64, python: &Interpreter) -> bool {
        self.write_python(pid, image, python, BPF_ANY)
    }

    /// The same, unless that has been said already.
    pub fn suggest_python(&mut self, pid: u32, image: u64, python: &Interpreter) {
        self.write_python(pid, image, python, BPF_NOEXIST);
    }

    fn write_python(&mut self, pid: u32, image: u64, python: &Interpreter, flags: u64) -> bool {
        let key = Image { pid: pid.into(), image };
        let written = self.interpreters.insert(key, interpreter_entry(python), flags).is_ok();
        // No hook would remove the entry of a run that has already ended.
        let goes_on = self.process(pid).is_some_and(|process| process.image == image);
        if written && !goes_on {
            let _ = self.interpreters.remove(&key);
        }
        written && goes_on
    }
}

fn interpreter_entry(python: &Interpreter) -> InterpreterEntry {
    InterpreterEntry { runtime: python.runtime, layout: python.offsets.layout }
}
