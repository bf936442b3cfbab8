//! Runs both kinds of perf script over any source.
//!
//! `feed` reads the source and says what each event is to perf. `handlers` gives the events to the
//! functions of an embedded script, and `module` to the callbacks of a `perf.session`.

mod event;
mod feed;
mod handlers;
mod module;
mod objects;

use pyo3::prelude::*;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("ScriptSourceError", module.py().get_type::<feed::ScriptSourceError>())?;
    handlers::register(module)?;
    module::register(module)
}
