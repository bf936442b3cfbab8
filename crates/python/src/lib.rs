//! `stackloom._native`: reads traces for the Python API, and runs handlers.
//!
//! It is imported on first use, so that a program which only sends marks never loads it.

mod script;

use pyo3::prelude::*;

#[pymodule(gil_used = false)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    script::register(module)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
