//! Tables, through Arrow's C stream interface.

use std::ffi::OsString;
use std::ops::ControlFlow;
use std::thread::{self, ThreadId};

use arrow_array::ffi_stream::FFI_ArrowArrayStream;
use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_schema::{ArrowError, SchemaRef};
use pyo3::exceptions::{PyKeyboardInterrupt, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use stackloom_export::tables::{Table, Tabulator};
use stackloom_query::Selection;

use crate::job::{Job, Message, parse_selection};

#[pyfunction]
pub fn columns(table: &str) -> PyResult<Vec<String>> {
    let table: Table = table.parse().map_err(PyValueError::new_err)?;
    Ok(table.schema().fields().iter().map(|field| field.name().clone()).collect())
}

#[pyfunction]
pub fn stream<'py>(
    py: Python<'py>,
    selection: Vec<OsString>,
    table: &str,
) -> PyResult<Bound<'py, PyCapsule>> {
    let selection = parse_selection(selection)?;
    let table = table.parse().map_err(PyValueError::new_err)?;
    let batches = Batches { table, selection, job: None, python_thread: thread::current().id() };
    PyCapsule::new_with_value(
        py,
        FFI_ArrowArrayStream::new(Box::new(batches)),
        c"arrow_array_stream",
    )
}

struct Batches {
    table: Table,
    selection: Selection,
    /// Some consumers open a stream only for its schema, so the reading starts at the first batch.
    job: Option<Job<RecordBatch>>,
    /// Only this one may ask for the GIL: it could be holding it while it waits for the others.
    python_thread: ThreadId,
}

fn start(table: Table, selection: Selection) -> Job<RecordBatch> {
    Job::start(move |worker| {
        let mut frontend = worker;
        let reading = selection.open(&mut frontend, table.needs())?;
        let mut tabulator = Tabulator::new(&[table], reading.header(), &reading.filter);
        tabulator.label = selection.source.display().to_string();
        let send = |ready: Vec<_>| ready.into_iter().try_for_each(|(_, rows)| worker.send(rows));
        let (trace, scope) = reading.run(|trace, batch, scope| {
            send(tabulator.feed(trace, batch, scope)).map(ControlFlow::Continue)
        })?;
        send(tabulator.finish(&trace, &scope))
    })
}

impl Iterator for Batches {
    type Item = Result<RecordBatch, ArrowError>;

    fn next(&mut self) -> Option<Self::Item> {
        let job = self.job.get_or_insert_with(|| start(self.table, self.selection.clone()));
        let failure = |text: String| ArrowError::ExternalError(text.replace('\0', "").into());
        if thread::current().id() == self.python_thread {
            return Python::attach(|py| {
                job.next(py).transpose().map(|next| {
                    next.map_err(|error| {
                        let text = error.to_string();
                        // The stream carries only text, so Ctrl-C has to come once more.
                        if error.is_instance_of::<PyKeyboardInterrupt>(py) {
                            // SAFETY: it may be called at any time.
                            unsafe { pyo3::ffi::PyErr_SetInterrupt() };
                        }
                        failure(text)
                    })
                })
            });
        }
        loop {
            match job.wait() {
                Some(Message::Item(rows)) => return Some(Ok(rows)),
                Some(Message::Failure(error)) => return Some(Err(failure(format!("{error:#}")))),
                Some(Message::End) => return None,
                Some(Message::Warning(text)) => eprintln!("stackloom: {text}"),
                None => {}
            }
        }
    }
}

impl RecordBatchReader for Batches {
    fn schema(&self) -> SchemaRef {
        self.table.schema()
    }
}
