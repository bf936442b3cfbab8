//! What the command asks of the interpreter.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use stackloom_analysis::Filter;
use stackloom_model::{Needs, Reader};
use stackloom_perfdata::{Options, ScriptStacks};
use stackloom_session::{EtlOptions, OpenOptions};

use crate::Selection;

const PERF_MAX_STACK: usize = 127;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub etl: EtlOptions,
    pub perf: Options,
    /// The filters that all readers share. Processes and threads are in `selection`.
    pub filter: Filter,
    pub selection: Selection,
    /// Without it, perf.data keeps to perf's limit and other sources give whole stacks.
    pub max_stack: Option<usize>,
}

impl Request {
    pub fn open(&self, source: &Path) -> Result<Reader> {
        let script = Some(ScriptStacks { max_stack: self.max_stack.unwrap_or(PERF_MAX_STACK) });
        let perf = Options { script, ..self.perf.clone() };
        let options = OpenOptions { needs: Needs::ALL, etl: self.etl.clone(), perf };
        Ok(Reader::new(stackloom_session::open(source, &options)?))
    }
}
