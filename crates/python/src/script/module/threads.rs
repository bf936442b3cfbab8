//! `perf.thread`, and the threads that a session has met so far.

use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyString;
use rustc_hash::FxHashMap;
use stackloom_model::{Tables, ThreadId};

/// A thread of the recording. It follows later changes of its name.
#[pyclass(frozen, name = "thread", module = "stackloom.perf")]
pub struct Thread {
    #[pyo3(get)]
    pid: i32,
    #[pyo3(get)]
    tid: i32,
    parent: AtomicI32,
    latest_cpu: AtomicI32,
    name: Mutex<Py<PyString>>,
}

#[pymethods]
impl Thread {
    fn comm(&self, py: Python<'_>) -> Py<PyString> {
        locked(&self.name).clone_ref(py)
    }

    /// The thread that started this one, or -1.
    #[getter]
    fn ppid(&self) -> i32 {
        self.parent.load(Relaxed)
    }

    /// Where its latest event happened, or -1.
    #[getter]
    fn cpu(&self) -> i32 {
        self.latest_cpu.load(Relaxed)
    }
}

impl Thread {
    fn new(py: Python<'_>, pid: i32, tid: i32, name: &str) -> PyResult<Py<Self>> {
        let name = Mutex::new(PyString::new(py, name).unbind());
        Py::new(py, Self { pid, tid, parent: (-1).into(), latest_cpu: (-1).into(), name })
    }

    pub fn set_parent(&self, tid: i32) {
        self.parent.store(tid, Relaxed);
    }

    #[inline]
    pub fn set_cpu(&self, cpu: i32) {
        self.latest_cpu.store(cpu, Relaxed);
    }
}

/// By tid: each thread, and the row of the tables that gave it its name.
pub struct Threads(Mutex<FxHashMap<i32, (ThreadId, Py<Thread>)>>);

impl Threads {
    /// The idle task is always known.
    pub fn new(py: Python<'_>) -> PyResult<Self> {
        let idle = (ThreadId::NONE, Thread::new(py, 0, 0, "swapper")?);
        Ok(Self(Mutex::new(FromIterator::from_iter([(0, idle)]))))
    }

    #[inline]
    pub fn find(&self, py: Python<'_>, tid: i32) -> Option<Py<Thread>> {
        locked(&self.0).get(&tid).map(|(_, thread)| thread.clone_ref(py))
    }

    /// Brings a thread up to date with its row.
    pub fn meet(&self, py: Python<'_>, id: ThreadId, tables: &Tables) -> PyResult<Py<Thread>> {
        let row = &tables[id];
        let (pid, tid) = (row.pid as i32, row.tid as i32);
        let mut threads = locked(&self.0);
        if let Some((known, thread)) = threads.get_mut(&tid).filter(|it| it.1.get().pid == pid) {
            if std::mem::replace(known, id) != id {
                *locked(&thread.get().name) = PyString::new(py, &tables[row.name]).unbind();
            }
            return Ok(thread.clone_ref(py));
        }
        let thread = Thread::new(py, pid, tid, &tables[row.name])?;
        threads.insert(tid, (id, thread.clone_ref(py)));
        Ok(thread)
    }
}

/// No Python code runs under these locks.
#[inline]
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
