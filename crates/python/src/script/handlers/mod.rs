//! The embedded interface of `perf script`. `stackloom._script` drives it.

mod arguments;
mod callchain;
mod context;
mod dispatch;
mod reuse;
mod sample;

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use stackloom_script::Request;

use self::context::Context;
use self::dispatch::Dispatcher;
use super::feed::{Feed, source_error};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Context>()?;
    module.add_class::<ScriptRunner>()
}

#[pyclass(frozen, module = "stackloom._native")]
struct ScriptRunner {
    feed: Feed,
    #[pyo3(get)]
    context: Py<Context>,
}

#[pymethods]
impl ScriptRunner {
    #[new]
    fn new(py: Python<'_>, request: &str, source: PathBuf) -> PyResult<Self> {
        let request: Request = serde_json::from_str(request).map_err(source_error)?;
        let context = Py::new(py, Context::new(&request.perf))?;
        Ok(Self { feed: Feed::open(py, request, &source)?, context })
    }

    fn stop(&self) {
        self.feed.stop();
    }

    /// Calls the handlers in `names`, and returns what the user should be told of the trace.
    /// `plan` matches a handler's parameters to an event's fields.
    fn run<'py>(
        &self,
        names: Bound<'py, PyDict>,
        plan: Bound<'py, PyAny>,
    ) -> PyResult<Vec<String>> {
        let py = names.py();
        let context = self.context.bind(py).clone();
        let mut dispatcher = Dispatcher::new(&self.feed.request.selection, names, plan, context)?;
        self.feed.run(py, &mut dispatcher)
    }
}
