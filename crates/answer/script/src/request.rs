//! What the command asks of the interpreter.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use stackloom_analysis::Filter;
use stackloom_model::{Needs, Reader};
use stackloom_open::{EtlOptions, OpenOptions, Opener};
use stackloom_perfdata::{Interface, Options, ScriptStacks};

use crate::Selection;

const PERF_MAX_STACK: usize = 127;

#[derive(Default, Serialize, Deserialize)]
pub struct Request {
    pub interface: Interface,
    pub etl: EtlOptions,
    pub perf: Options,
    /// The filters that all readers share. Processes and threads are in `selection`.
    pub filter: Filter,
    pub selection: Selection,
    /// Without it, perf.data keeps to perf's limit and other sources give whole stacks.
    pub max_stack: Option<usize>,
}

impl Request {
    pub fn open(&self, source: &Path, open: Opener) -> Result<Reader> {
        let max_stack = self.max_stack.unwrap_or(PERF_MAX_STACK);
        let script = Some(ScriptStacks { max_stack, interface: self.interface });
        let perf = Options { script, ..self.perf.clone() };
        let options = OpenOptions { needs: Needs::ALL, etl: self.etl.clone(), perf };
        Ok(Reader::new(open(source, &options)?))
    }
}
