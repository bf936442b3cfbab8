//! Calls a `perf script` handler for each event of a source. `stackloom._script` drives it.

mod callchain;
mod context;
mod dispatch;
mod event;
mod objects;
mod reuse;
mod sample;
mod tracepoint;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use stackloom_analysis::{Scope, text};
use stackloom_model::{Progress, Reader};
use stackloom_script::Request;

use self::context::Context;
use self::dispatch::Dispatcher;

pyo3::create_exception!(stackloom, ScriptSourceError, PyOSError, "The source cannot be read.");

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("ScriptSourceError", module.py().get_type::<ScriptSourceError>())?;
    module.add_class::<Context>()?;
    module.add_class::<ScriptRunner>()
}

fn source_error(error: impl Into<anyhow::Error>) -> PyErr {
    ScriptSourceError::new_err(format!("{:#}", error.into()))
}

#[pyclass(frozen, module = "stackloom._native")]
struct ScriptRunner {
    request: Request,
    reader: Mutex<Option<Reader>>,
    stopped: AtomicBool,
    #[pyo3(get)]
    context: Py<Context>,
}

#[pymethods]
impl ScriptRunner {
    /// Opens the source, and starts to decode it.
    #[new]
    fn new(py: Python<'_>, request: &str, source: PathBuf) -> PyResult<Self> {
        let request: Request = serde_json::from_str(request).map_err(source_error)?;
        let reader = py.detach(|| request.open(&source)).map_err(source_error)?;
        let context = Py::new(py, Context::new(&request.perf))?;
        Ok(Self {
            request,
            reader: Mutex::new(Some(reader)),
            stopped: AtomicBool::new(false),
            context,
        })
    }

    fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }

    /// Calls the handlers in `names`, and returns what the user should be told of the trace.
    /// `plan` matches a handler's parameters to an event's fields.
    fn run<'py>(
        &self,
        names: Bound<'py, PyDict>,
        plan: Bound<'py, PyAny>,
    ) -> PyResult<Vec<String>> {
        let (py, context) = (names.py(), self.context.get());
        let reader = self.reader.lock().ok().and_then(|mut reader| reader.take());
        let Some(mut reader) = reader else { return Ok(Vec::new()) };
        let mut scope = Scope::new(self.request.filter.clone(), reader.trace());
        let mut dispatcher =
            Dispatcher::new(&self.request, names, plan, self.context.bind(py).clone())?;
        let is_stopped = || self.stopped.load(Ordering::Relaxed);

        while let Some((trace, slot)) = py.detach(|| reader.next_batch()).map_err(source_error)? {
            scope.advance(trace, slot);
            let batch = Arc::new(std::mem::take(slot));
            context.set_batch(Some(batch.clone()));
            for (index, event) in batch.events.iter().enumerate().take_while(|_| !is_stopped()) {
                if scope.admits(event) {
                    context.set_event(index);
                    let dispatched = dispatcher.dispatch(event, &batch, &trace.tables);
                    dispatched.inspect_err(|_| context.blame(event, &batch, &trace.tables))?;
                }
            }
            context.set_batch(None);
            *slot = Arc::into_inner(batch).unwrap_or_default();
            let is_past = trace.end > scope.bounds().1;
            // Somebody may be waiting for the output of a source that has no known end.
            if reader.progress() == Progress::More(None) {
                py.import("sys")?.getattr("stdout")?.call_method0("flush")?;
            }
            py.check_signals()?;
            if is_stopped() || is_past {
                break;
            }
        }
        let cut_short = reader.progress() == Progress::End { complete: false };
        scope.check(reader.trace()).map_err(source_error)?;
        Ok(text::warnings(reader.trace(), cut_short))
    }
}
