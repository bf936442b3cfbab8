//! Reads a source for a script: applies the filters, and sorts the events as perf would.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use stackloom_analysis::{Scope, text};
use stackloom_model::{Batch, Event, Header, Kind, Progress, Reader, Tables};
use stackloom_script::{PerfType, Request, Route};

use super::event::{View, Visibility};

pyo3::create_exception!(stackloom, ScriptSourceError, PyOSError, "The source cannot be read.");

pub fn source_error(error: impl Into<anyhow::Error>) -> PyErr {
    ScriptSourceError::new_err(format!("{:#}", error.into()))
}

/// One of the two interfaces.
pub trait Script {
    /// `types` has an entry for each of the tables' event types.
    fn begin_batch(
        &mut self,
        batch: &Arc<Batch>,
        tables: &Tables,
        types: &[Arc<PerfType>],
    ) -> PyResult<()>;

    /// Gets every event, also those that the filters leave out.
    #[inline]
    fn observe(&mut self, _event: &Event, _batch: &Batch, _tables: &Tables) -> PyResult<()> {
        Ok(())
    }

    /// `index` is the event's in its batch.
    fn deliver(&mut self, index: usize, view: &View, route: Route) -> PyResult<()>;

    /// Letting go of the batch allows its memory to be used again.
    fn end_batch(&mut self);
}

pub struct Feed {
    pub request: Request,
    pub header: Header,
    reader: Mutex<Option<Reader>>,
    stopped: AtomicBool,
}

impl Feed {
    /// Opens the source, and starts to decode it.
    pub fn open(py: Python<'_>, request: Request, source: &Path) -> PyResult<Self> {
        let reader =
            py.detach(|| request.open(source, stackloom_session::OPENER)).map_err(source_error)?;
        Ok(Self {
            request,
            header: reader.trace().header.clone(),
            reader: Mutex::new(Some(reader)),
            stopped: AtomicBool::new(false),
        })
    }

    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
    }

    /// Returns what the user should be told of the trace.
    pub fn run(&self, py: Python<'_>, script: &mut impl Script) -> PyResult<Vec<String>> {
        let reader = self.reader.lock().ok().and_then(|mut reader| reader.take());
        let Some(mut reader) = reader else { return Ok(Vec::new()) };
        let mut scope = Scope::new(self.request.filter.clone(), reader.trace());
        let mut types = Vec::new();
        let is_stopped = || self.stopped.load(Ordering::Relaxed);

        while let Some((trace, slot)) = py.detach(|| reader.next_batch()).map_err(source_error)? {
            scope.advance(trace, slot);
            let tables = &trace.tables;
            let batch = Arc::new(std::mem::take(slot));
            let new_types = &tables.types[types.len()..];
            types.extend(new_types.iter().map(|it| Arc::new(PerfType::of(it))));
            script.begin_batch(&batch, tables, &types)?;
            for (index, event) in batch.events.iter().enumerate().take_while(|_| !is_stopped()) {
                // These readings belong to no thread's activity.
                if matches!(event.kind, Kind::Counter { .. }) {
                    continue;
                }
                script.observe(event, &batch, tables)?;
                let of_type = &types[event.event_type.index()];
                let visibility = self.visibility(of_type);
                let view = View { event, batch: &batch, tables, visibility };
                let route = match event.kind {
                    Kind::Sample { .. } if !of_type.is_from_perf => Route::Sample,
                    _ => of_type.route,
                };
                if scope.admits(event) && (route == Route::Record || self.selects(&view)) {
                    script.deliver(index, &view, route)?;
                }
            }
            script.end_batch();
            *slot = Arc::into_inner(batch).unwrap_or_default();
            let is_past = trace.end > scope.bounds().1;
            // Somebody may be waiting for the output of a source that has no known end.
            if reader.progress() == Progress::More(None) {
                let stdout = py.import("sys")?.getattr("stdout")?;
                if !stdout.is_none() {
                    stdout.call_method0("flush")?;
                }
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

    #[inline]
    fn visibility(&self, of_type: &PerfType) -> Visibility {
        let depth = self.request.max_stack.unwrap_or(usize::MAX);
        // perf's limit is not on the chain as a whole, and its reader has applied it.
        if of_type.is_from_perf && depth > 0 {
            return Visibility::ALL;
        }
        let plumbing = self.request.filter.plumbing;
        Visibility { plumbing, inlined: !self.request.perf.no_inline, depth }
    }

    #[inline]
    fn selects(&self, view: &View) -> bool {
        let selection = &self.request.selection;
        selection.admits(view.event, view.tables)
            && (!selection.looks_at_location() || selection.admits_location(view.sample().1))
    }
}
