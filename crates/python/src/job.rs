//! Reads a source on a thread of its own, so that Python's can wait without the GIL, and hear Ctrl-C.

use std::ffi::{CString, OsString};
use std::io::ErrorKind;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use pyo3::exceptions::{PyFileNotFoundError, PyPermissionError, PyRuntimeWarning, PyValueError};
use pyo3::prelude::*;
use stackloom_model::{Progress, Source, printable};
use stackloom_query::{Frontend, Selection};
use stackloom_session::OpenOptions;

pyo3::import_exception!(stackloom._error, Error);

const SIGNAL_PERIOD: Duration = Duration::from_millis(50);
/// The `stacklevel` of warnings.
const CALLER_OF_API: i32 = 2;

#[derive(Parser)]
#[command(no_binary_name = true)]
struct SelectionArguments {
    #[command(flatten)]
    selection: Selection,
}

/// `stackloom._trace` spells its keywords as the command's arguments.
pub fn parse<T: Parser>(arguments: Vec<OsString>) -> PyResult<T> {
    T::try_parse_from(arguments).map_err(|error| exception(&error.into()))
}

pub fn parse_selection(arguments: Vec<OsString>) -> PyResult<Selection> {
    let SelectionArguments { selection } = parse(arguments)?;
    selection.flags.filter().map_err(|error| exception(&error))?;
    Ok(selection)
}

pub enum Message<T> {
    Item(T),
    Warning(String),
    Failure(anyhow::Error),
    End,
}

/// The reading thread's end of a [`Job`].
pub struct Worker<T> {
    results: SyncSender<Message<T>>,
    is_closed: Arc<AtomicBool>,
}

impl<T> Worker<T> {
    pub fn send(&self, item: T) -> Result<()> {
        ensure!(self.results.send(Message::Item(item)).is_ok(), "the trace was closed");
        Ok(())
    }
}

/// A shared reference is enough, so the work can send its results while it reads.
impl<T> Frontend for &Worker<T> {
    fn open(&mut self, source: &Path, options: &OpenOptions) -> Result<Box<dyn Source>> {
        stackloom_session::open(source, options)
    }

    fn progress(&mut self, _: Progress) -> Result<ControlFlow<()>> {
        ensure!(!self.is_closed.load(Relaxed), "the trace was closed");
        Ok(ControlFlow::Continue(()))
    }

    fn ended(&mut self, warnings: Vec<String>) {
        for warning in warnings {
            // Nobody is left to warn if this fails.
            let _ = self.results.send(Message::Warning(warning));
        }
    }
}

/// Dropping it stops the reading.
pub struct Job<T> {
    results: Mutex<Option<Receiver<Message<T>>>>,
    is_closed: Arc<AtomicBool>,
}

impl<T: Send + 'static> Job<T> {
    pub fn start(work: impl FnOnce(&Worker<T>) -> Result<()> + Send + 'static) -> Self {
        let (results, receiver) = sync_channel(2);
        let is_closed = Arc::<AtomicBool>::default();
        let worker = Worker { results, is_closed: Arc::clone(&is_closed) };
        std::thread::spawn(move || {
            let last = work(&worker).map_or_else(Message::Failure, |()| Message::End);
            let _ = worker.results.send(last);
        });
        Self { results: Mutex::new(Some(receiver)), is_closed }
    }

    /// For work that has one result.
    pub fn run(
        py: Python<'_>,
        work: impl FnOnce(&Worker<T>) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let job = Self::start(|worker| worker.send(work(worker)?));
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
                    PyErr::warn(py, &category, &CString::new(text)?, CALLER_OF_API)?;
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
    if let Some(wrong_call) = error.downcast_ref::<clap::Error>() {
        // Its usage line and its advice to try --help are for the command.
        let text = wrong_call.to_string();
        let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        return PyValueError::new_err(cause.trim_end().to_owned());
    }
    let lines: Vec<_> =
        format!("{error:#}").lines().map(|line| printable(line).into_owned()).collect();
    let message = lines.join("\n");
    match error.chain().find_map(|cause| cause.downcast_ref().map(std::io::Error::kind)) {
        Some(ErrorKind::NotFound) => PyFileNotFoundError::new_err(message),
        Some(ErrorKind::PermissionDenied) => PyPermissionError::new_err(message),
        _ => Error::new_err(message),
    }
}
