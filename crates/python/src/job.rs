//! Reads a source on a thread of its own, so that Python's can wait without the GIL, and hear Ctrl-C.

use std::ffi::CString;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use pyo3::exceptions::{PyFileNotFoundError, PyPermissionError, PyRuntimeWarning};
use pyo3::prelude::*;
use stackloom_analysis::{Analysis, Filter, Scope, text};
use stackloom_model::{Batch, Nanos, Needs, Progress, Reader, Trace, printable};
use stackloom_session::OpenOptions;

pyo3::import_exception!(stackloom._error, Error);

const SIGNAL_PERIOD: Duration = Duration::from_millis(50);

/// A source and its filters: the attributes of `stackloom._trace.Selection`.
#[derive(Clone, FromPyObject)]
pub struct Selection {
    pub source: PathBuf,
    pids: Vec<u32>,
    tids: Vec<u32>,
    start_ns: Option<Nanos>,
    end_ns: Option<Nanos>,
    mark: Option<String>,
    all_threads: bool,
    plumbing: bool,
}

impl Selection {
    pub fn filter(&self) -> Filter {
        let Self { pids, tids, start_ns, end_ns, mark, all_threads, plumbing, .. } = self.clone();
        Filter { pids, tids, from: start_ns, to: end_ns, mark, all_threads, plumbing }
    }

    pub fn open(&self, needs: Needs) -> Result<Reader> {
        let options = OpenOptions::new(self.filter().needs(needs));
        Ok(Reader::new(stackloom_session::open(&self.source, &options)?))
    }
}

pub enum Message<T> {
    Item(T),
    Warning(String),
    Failure(anyhow::Error),
    End,
}

/// The reading thread's end of a [`Job`].
pub struct Worker<T> {
    pub selection: Selection,
    results: SyncSender<Message<T>>,
    is_closed: Arc<AtomicBool>,
}

impl<T> Worker<T> {
    pub fn send(&self, item: T) -> Result<()> {
        ensure!(self.results.send(Message::Item(item)).is_ok(), "the trace was closed");
        Ok(())
    }

    /// Gives `consume` each batch, and then warns of what the trace lacks.
    pub fn read(
        &self,
        mut reader: Reader,
        mut consume: impl FnMut(&Trace, &mut Batch, &Scope) -> Result<()>,
    ) -> Result<(Trace, Scope)> {
        let is_live = stackloom_session::live_name(&self.selection.source).is_some();
        let mut scope = Scope::new(self.selection.filter(), reader.trace());
        while let Some((trace, batch)) = reader.next_batch()? {
            ensure!(!self.is_closed.load(Relaxed), "the trace was closed");
            scope.advance(trace, batch);
            consume(trace, batch, &scope)?;
            if is_live && trace.end > scope.bounds().1 {
                break;
            }
        }
        let is_cut = reader.progress() == Progress::End { complete: false };
        let trace = reader.into_trace();
        let lost = trace.losses.iter().filter(|(loss, _)| loss.is_event());
        let lost =
            lost.map(|(loss, &count)| format!("{} {}", text::count(count), loss.describe(count)));
        for warning in lost.chain(is_cut.then(|| "the trace is incomplete".into())) {
            // Nobody is left to warn if this fails.
            let _ = self.results.send(Message::Warning(warning));
        }
        scope.check(&trace)?;
        Ok((trace, scope))
    }

    pub fn analyse<A: Analysis>(
        &self,
        needs: Needs,
        mut analysis: A,
    ) -> Result<(A::Output, Trace)> {
        let (trace, scope) = self.read(self.selection.open(needs)?, |trace, batch, scope| {
            analysis.feed(trace, batch, scope);
            Ok(())
        })?;
        Ok((analysis.finish(&trace, &scope), trace))
    }
}

/// Dropping it stops the reading.
pub struct Job<T> {
    results: Mutex<Option<Receiver<Message<T>>>>,
    is_closed: Arc<AtomicBool>,
}

impl<T: Send + 'static> Job<T> {
    pub fn start(
        selection: Selection,
        work: impl FnOnce(&Worker<T>) -> Result<()> + Send + 'static,
    ) -> Self {
        let ((results, receiver), is_closed) = (sync_channel(2), Arc::<AtomicBool>::default());
        let worker = Worker { selection, results, is_closed: Arc::clone(&is_closed) };
        std::thread::spawn(move || {
            let last = work(&worker).map_or_else(Message::Failure, |()| Message::End);
            let _ = worker.results.send(last);
        });
        Self { results: Mutex::new(Some(receiver)), is_closed }
    }

    /// For work that has one result.
    pub fn run(
        py: Python<'_>,
        selection: Selection,
        work: impl FnOnce(&Worker<T>) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let job = Self::start(selection, |worker| worker.send(work(worker)?));
        Ok(job.next(py)?.expect("the work gives a result or an error"))
    }

    /// `None` if nothing came in a short while.
    pub fn wait(&self) -> Option<Message<T>> {
        let mut results = self.results.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(receiver) = results.as_ref().filter(|_| !self.is_closed.load(Relaxed)) else {
            *results = None;
            return Some(Message::End);
        };
        let message = match receiver.recv_timeout(SIGNAL_PERIOD) {
            _ if self.is_closed.load(Relaxed) => Message::End,
            Ok(message) => message,
            Err(RecvTimeoutError::Timeout) => return None,
            Err(_) => Message::Failure(anyhow::anyhow!("the reading stopped unexpectedly")),
        };
        if matches!(message, Message::End | Message::Failure(_)) {
            *results = None;
        }
        Some(message)
    }

    pub fn next(&self, py: Python<'_>) -> PyResult<Option<T>> {
        loop {
            py.check_signals()?;
            match py.detach(|| self.wait()) {
                Some(Message::Item(item)) => return Ok(Some(item)),
                Some(Message::Warning(text)) => {
                    let category = py.get_type::<PyRuntimeWarning>();
                    PyErr::warn(py, &category, &CString::new(text)?, 2)?;
                }
                Some(Message::Failure(error)) => return Err(exception(&error)),
                Some(Message::End) => return Ok(None),
                None => {}
            }
        }
    }

    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        // A thread that is waiting will see the flag instead.
        if let Ok(mut results) = self.results.try_lock() {
            *results = None;
        }
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        self.is_closed.store(true, Relaxed);
    }
}

pub fn exception(error: &anyhow::Error) -> PyErr {
    let lines: Vec<_> =
        format!("{error:#}").lines().map(|line| printable(line).into_owned()).collect();
    let message = lines.join("\n");
    match error.chain().find_map(|cause| cause.downcast_ref().map(std::io::Error::kind)) {
        Some(ErrorKind::NotFound) => PyFileNotFoundError::new_err(message),
        Some(ErrorKind::PermissionDenied) => PyPermissionError::new_err(message),
        _ => Error::new_err(message),
    }
}
