//! Python objects that many events share, which are all immutable.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyString};
use rustc_hash::FxHashMap;
use stackloom_model::{StringId, Tables, Value};

macro_rules! keys {
    ($($key:ident)*) => {
        /// Interned, as the keys of perf's dictionaries are.
        #[allow(non_snake_case)]
        pub struct Keys<'py> {
            $(pub $key: Bound<'py, PyString>,)*
        }

        impl<'py> Keys<'py> {
            pub fn new(py: Python<'py>) -> Self {
                Self { $($key: PyString::intern(py, stringify!($key)),)* }
            }
        }
    };
}

keys! {
    ev_name attr sample raw_buf comm dso dso_bid dso_map_start dso_map_end symbol symoff callchain
    brstack brstacksym iregs uregs pid tid cpu ip time period phys_addr addr time_enabled time_running
    values weight transaction datasrc datasrc_decode cpumode addr_correlates_sym addr_dso addr_dso_bid
    addr_dso_map_start addr_dso_map_end addr_symbol addr_symoff sym start end binding name sym_off
    sym_srcline common_cpu common_s common_ns common_pid common_comm common_callchain process_event
    trace_unhandled context_switch sched__sched_switch sched__sched_wakeup sched__sched_waking
}

pub struct Strings<'py> {
    py: Python<'py>,
    by_id: Vec<Option<Bound<'py, PyString>>>,
    by_text: FxHashMap<Arc<str>, Bound<'py, PyString>>,
}

impl<'py> Strings<'py> {
    pub fn new(py: Python<'py>) -> Self {
        Self { py, by_id: Vec::new(), by_text: FxHashMap::default() }
    }

    #[inline]
    pub fn of_id(&mut self, id: StringId, tables: &Tables) -> &Bound<'py, PyString> {
        if self.by_id.len() <= id.index() {
            self.by_id.resize(tables.strings.len(), None);
        }
        self.by_id[id.index()].get_or_insert_with(|| PyString::new(self.py, &tables[id]))
    }

    /// For text that recurs, such as the names of modules and functions.
    #[inline]
    pub fn of_text(&mut self, text: &str) -> Bound<'py, PyString> {
        if let Some(known) = self.by_text.get(text) {
            return known.clone();
        }
        self.by_text.entry(text.into()).or_insert(PyString::new(self.py, text)).clone()
    }
}

#[inline]
pub fn int<
    'py,
    T: IntoPyObject<'py, Output = Bound<'py, pyo3::types::PyInt>, Error = std::convert::Infallible>,
>(
    py: Python<'py>,
    number: T,
) -> Bound<'py, PyAny> {
    let Ok(object) = number.into_pyobject(py);
    object.into_any()
}

/// A field of an event that is no tracepoint.
pub fn field_object<'py>(py: Python<'py>, value: &Value) -> PyResult<Bound<'py, PyAny>> {
    crate::events::object(py, value, &|run| PyByteArray::new(py, run).into_any())
}
