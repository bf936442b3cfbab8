//! Events one by one. Each is decoded only as far as it is looked at.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};
use stackloom_analysis::events::{StackNames, fields};
use stackloom_model::{Batch, ByteRange, Header, Kind, Needs, StringId, Thread, Trace, Value};

use crate::job::{Job, exception, parse_selection};

const KEYS: [&str; 11] = [
    "time_ns", "provider", "name", "kind", "pid", "tid", "cpu", "process", "thread", "fields",
    "stack",
];

enum Delivery {
    Header(Box<Header>),
    Batch(Box<Batch>),
}

/// What the events of one reading share. It lasts as long as any of them.
struct Names {
    trace: Trace,
    stacks: StackNames,
}

fn locked<'a, T>(py: Python<'_>, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
    mutex.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner)
}

#[pyclass(module = "stackloom", frozen, weakref)]
pub struct Events {
    job: Job<Delivery>,
    names: Arc<Mutex<Names>>,
    ahead: Mutex<(VecDeque<stackloom_model::Event>, Vec<u8>)>,
}

#[pymethods]
impl Events {
    #[new]
    fn new(selection: Vec<OsString>) -> PyResult<Self> {
        let selection = parse_selection(selection)?;
        let filter = selection.flags.filter().map_err(|error| exception(&error))?;
        let stacks = StackNames::new(filter.plumbing);
        let job = Job::start(move |worker| {
            let mut frontend = worker;
            let reading = selection.open(&mut frontend, Needs::FIELDS)?;
            worker.send(Delivery::Header(Box::new(reading.header().clone())))?;
            let read = reading.run(|_, batch, scope| {
                batch.events.retain(|event| scope.admits(event));
                let batch = Box::new(std::mem::take(batch));
                worker.send(Delivery::Batch(batch)).map(ControlFlow::Continue)
            });
            read.map(drop)
        });
        let names = Arc::new(Mutex::new(Names { trace: Trace::new(Header::default()), stacks }));
        Ok(Self { job, names, ahead: Mutex::default() })
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Event>> {
        let (events, bytes) = &mut *locked(py, &self.ahead);
        loop {
            if let Some(mut event) = events.pop_front() {
                let payload: Box<[u8]> = event.payload.of(bytes).into();
                (event.payload.start, event.attributes) = (0, ByteRange::default());
                return Ok(Some(Event { event, payload, names: Arc::clone(&self.names) }));
            }
            match self.job.next(py)? {
                Some(Delivery::Header(header)) => locked(py, &self.names).trace.header = *header,
                Some(Delivery::Batch(batch)) => {
                    locked(py, &self.names).trace.absorb(&batch);
                    (*events, *bytes) = (batch.events.into(), batch.bytes);
                }
                None => return Ok(None),
            }
        }
    }

    /// Stops the reading.
    fn close(&self) {
        self.job.close();
        if let Ok(mut ahead) = self.ahead.try_lock() {
            *ahead = Default::default();
        }
    }
}

/// One event, with the keys of `stackloom events --json` as attributes and as items.
#[pyclass(module = "stackloom", frozen, mapping)]
pub struct Event {
    event: stackloom_model::Event,
    payload: Box<[u8]>,
    names: Arc<Mutex<Names>>,
}

impl Event {
    fn thread_row(&self, py: Python<'_>) -> Thread {
        locked(py, &self.names).trace.tables[self.event.thread]
    }

    fn string<'py>(&self, py: Python<'py>, id: StringId) -> Bound<'py, PyString> {
        PyString::new(py, &locked(py, &self.names).trace.tables[id])
    }

    fn batch(&self) -> Batch {
        Batch { bytes: self.payload.to_vec(), ..Batch::default() }
    }
}

#[pymethods]
impl Event {
    #[getter]
    fn time_ns(&self, py: Python<'_>) -> u64 {
        locked(py, &self.names).trace.since_start(self.event.time)
    }

    #[getter]
    fn provider<'py>(&self, py: Python<'py>) -> Bound<'py, PyString> {
        PyString::new(py, &locked(py, &self.names).trace.tables[self.event.event_type].provider)
    }

    #[getter]
    fn name<'py>(&self, py: Python<'py>) -> Bound<'py, PyString> {
        PyString::new(py, &locked(py, &self.names).trace.tables[self.event.event_type].name)
    }

    #[getter]
    fn kind(&self) -> &'static str {
        match self.event.kind {
            Kind::Generic => "generic",
            Kind::Sample { .. } => "sample",
            Kind::WaitSample { .. } => "wait-sample",
            Kind::TaskSample { .. } => "task-sample",
            Kind::Switch { .. } => "switch",
            Kind::Waiting { .. } => "waiting",
            Kind::BriefWaits { .. } => "brief-waits",
            Kind::Wake { .. } => "wake",
            Kind::Mark { .. } => "mark",
            Kind::Outbound { .. } => "outbound",
            Kind::WaitTarget { .. } => "wait-target",
            Kind::Call { .. } => "call",
            Kind::Return => "return",
            Kind::Present { .. } => "present",
            Kind::ProcessStart { .. } => "process-start",
            Kind::ProcessEnd { .. } => "process-end",
            Kind::Counter { .. } => "counter",
            Kind::Allocation { .. } => "allocation",
            Kind::Free { .. } => "free",
            Kind::Fault { .. } => "fault",
            Kind::ThreadStart => "thread-start",
            Kind::ThreadEnd => "thread-end",
            Kind::ModuleLoad { .. } => "module-load",
            Kind::ModuleUnload { .. } => "module-unload",
        }
    }

    #[getter]
    fn pid(&self, py: Python<'_>) -> u32 {
        self.thread_row(py).pid
    }

    #[getter]
    fn tid(&self, py: Python<'_>) -> u32 {
        self.thread_row(py).tid
    }

    #[getter]
    fn cpu(&self) -> Option<u16> {
        self.event.cpu
    }

    #[getter]
    fn process<'py>(&self, py: Python<'py>) -> Bound<'py, PyString> {
        self.string(py, self.thread_row(py).process)
    }

    #[getter]
    fn thread<'py>(&self, py: Python<'py>) -> Bound<'py, PyString> {
        self.string(py, self.thread_row(py).name)
    }

    #[getter]
    fn fields<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let (batch, names) = (self.batch(), locked(py, &self.names));
        let record = Value::Record(fields(&self.event, &batch, &names.trace.tables));
        object(py, &record, &|run| PyBytes::new(py, run).into_any())
    }

    #[getter]
    fn stack<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        let (batch, mut names) = (self.batch(), locked(py, &self.names));
        let Names { trace, stacks } = &mut *names;
        PyList::new(py, stacks.decode(&self.event, &batch, trace).stack)
    }

    /// With this, `dict(event)` works.
    fn keys(&self) -> Vec<&'static str> {
        KEYS.into()
    }

    fn __getitem__<'py>(this: &Bound<'py, Self>, key: &str) -> PyResult<Bound<'py, PyAny>> {
        if KEYS.contains(&key) {
            this.getattr(key)
        } else {
            Err(PyKeyError::new_err(key.to_owned()))
        }
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let (provider, name, fields) = (self.provider(py), self.name(py), self.fields(py)?);
        let (time, tid) = (self.time_ns(py), self.tid(py));
        let name = stackloom_model::printable(&format!("{provider}/{name}")).into_owned();
        Ok(format!("<Event {name} time_ns={time} tid={tid} fields={}>", fields.repr()?))
    }
}

/// `bytes` makes the object for a run of bytes.
pub fn object<'py>(
    py: Python<'py>,
    value: &Value,
    bytes: &impl Fn(&[u8]) -> Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    match value {
        Value::Unsigned(number) | Value::Hex(number) => number.into_bound_py_any(py),
        Value::Signed(number) => number.into_bound_py_any(py),
        Value::Float(number) => number.into_bound_py_any(py),
        Value::Bool(flag) => flag.into_bound_py_any(py),
        Value::Text(text) => text.into_bound_py_any(py),
        Value::Bytes(run) => Ok(bytes(run)),
        Value::List(items) => items
            .iter()
            .map(|item| object(py, item, bytes))
            .collect::<PyResult<Vec<_>>>()?
            .into_bound_py_any(py),
        Value::Record(members) => {
            let record = PyDict::new(py);
            for (name, member) in members {
                record.set_item(name, object(py, member, bytes)?)?;
            }
            Ok(record.into_any())
        }
    }
}
