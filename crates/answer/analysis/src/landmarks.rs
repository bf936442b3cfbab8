//! Functions of Python and of well-known libraries whose presence on a stack says what is going on.

use stackloom_model::{Function, GC_FRAME, Tables, base_name};

use crate::imports::is_import;

/// Which of them a stack passes through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Landmarks {
    pub collects_garbage: bool,
    pub imports: bool,
    pub runs_notebook_cell: bool,
    /// Of PyTorch's `DataLoader`: in the loop that takes its batches, and in one of its workers.
    pub awaits_batch: bool,
    pub makes_batch: bool,
}

impl Landmarks {
    pub fn among<'a>(tables: &Tables, functions: impl Iterator<Item = &'a Function>) -> Self {
        let mut found = Self::default();
        for function in functions {
            let qualified_name = &*tables[function.name];
            found.collects_garbage |= qualified_name == GC_FRAME;
            found.imports |= is_import(tables, function);
            if function.is_own() {
                continue;
            }
            // Before Python 3.11 a method's name lacks its class.
            let name = qualified_name.rsplit('.').next().unwrap_or_default();
            match (base_name(&tables[function.file]), name) {
                ("interactiveshell.py", "run_code") => found.runs_notebook_cell = true,
                ("dataloader.py", "_get_data" | "_try_get_data") => found.awaits_batch = true,
                ("fetch.py", "fetch") => found.makes_batch = true,
                _ => {}
            }
        }
        found
    }
}
