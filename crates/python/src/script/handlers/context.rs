//! The context that handlers pass to `perf_trace_context`. It always means the current event.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use stackloom_model::{Batch, Event, Tables, Value};
use stackloom_perfdata::attributes::{Location, SampleAttributes};
use stackloom_perfdata::{Options, RecordedCode};

use crate::script::event::{View, known_line};

#[pyclass(frozen, name = "ScriptContext", module = "stackloom._native")]
pub struct Context {
    event: AtomicUsize,
    state: Mutex<State>,
}

struct State {
    batch: Option<Arc<Batch>>,
    /// Of an event whose frames have their lines already.
    line: Option<(Arc<str>, u32)>,
    code: RecordedCode,
    blamed: Option<String>,
}

impl Context {
    pub fn new(options: &Options) -> Self {
        let state =
            State { batch: None, line: None, code: RecordedCode::new(options), blamed: None };
        Self { event: AtomicUsize::new(0), state: Mutex::new(state) }
    }

    pub fn set_batch(&self, batch: Option<Arc<Batch>>) {
        self.state().batch = batch;
    }

    #[inline]
    pub fn set_event(&self, index: usize) {
        self.event.store(index, Ordering::Relaxed);
    }

    pub fn set_line(&self, view: &View) {
        let line = view.leaf(true).and_then(|leaf| known_line(leaf, view.tables));
        self.state().line = line.map(|(file, line)| (file.clone(), line));
    }

    /// Remembers the event on which a handler failed.
    pub fn blame(&self, event: &Event, batch: &Batch, tables: &Tables) {
        let (event_type, thread) = (&tables[event.event_type], &tables[event.thread]);
        let fields = stackloom_analysis::events::fields(event, batch, tables);
        let fields = fields.iter().filter_map(|(name, value)| match value {
            Value::Text(text) => Some(format!(" {name}={text}")),
            Value::Signed(number) => Some(format!(" {name}={number}")),
            other => Some(format!(" {name}={}", other.as_u64()?)),
        });
        let text = format!(
            "{}:{} at {}.{:09} in {} (pid {}, tid {}){}",
            event_type.provider,
            event_type.name,
            event.time / 1_000_000_000,
            event.time % 1_000_000_000,
            tables[thread.name],
            thread.pid as i32,
            thread.tid as i32,
            String::from_iter(fields),
        );
        self.state().blamed = Some(stackloom_model::printable(&text).into());
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn current<T>(&self, read: impl FnOnce(&Event, &Batch, &mut State) -> Option<T>) -> Option<T> {
        let mut state = self.state();
        let batch = state.batch.clone()?;
        read(batch.events.get(self.event.load(Ordering::Relaxed))?, &batch, &mut state)
    }
}

#[pymethods]
impl Context {
    /// A byte of the tracepoint's record.
    fn record_byte(&self, offset: usize) -> u8 {
        self.current(|event, batch, _| batch.payload(event).get(offset).copied()).unwrap_or(0)
    }

    fn source_line(&self) -> Option<(String, u32)> {
        self.current(|event, batch, state| {
            match SampleAttributes::decode(batch.attributes(event)) {
                Some(sample) => {
                    let (file, line) = state
                        .code
                        .source_line(&Location::decode(sample.location)?, sample.numbers.ip)?;
                    Some((file.into(), line))
                }
                None => state.line.as_ref().map(|(file, line)| (file.to_string(), *line)),
            }
        })
    }

    fn instruction(&self) -> Option<Vec<u8>> {
        self.current(|event, batch, state| {
            let sample = SampleAttributes::decode(batch.attributes(event))?;
            stackloom_script::instruction_at(&sample, &mut state.code)
        })
    }

    #[getter]
    fn blamed(&self) -> Option<String> {
        self.state().blamed.clone()
    }
}
