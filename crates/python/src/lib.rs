//! `stackloom._native`: reads traces for the Python API, and runs handlers.
//!
//! It is imported on first use, so that a program which only sends marks never loads it.

mod events;
mod job;
mod reports;
mod script;
mod tables;

use pyo3::prelude::*;

#[pymodule(gil_used = false)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    script::register(module)?;
    module.add_class::<events::Event>()?;
    module.add_class::<events::Events>()?;
    module.add_function(wrap_pyfunction!(reports::check, module)?)?;
    module.add_function(wrap_pyfunction!(reports::answer, module)?)?;
    module.add_function(wrap_pyfunction!(reports::flame_graph, module)?)?;
    module.add_function(wrap_pyfunction!(tables::columns, module)?)?;
    module.add_function(wrap_pyfunction!(tables::stream, module)?)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))
}
