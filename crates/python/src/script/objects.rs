//! Python objects for fields, and the immutable ones that many events share.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyString};
use rustc_hash::FxHashMap;
use stackloom_model::{Field, Placement, StringId, Tables, Value};
use stackloom_script::FieldKind;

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
    trace_unhandled context_switch
}

/// For text that recurs, such as the names of modules and functions.
#[derive(Default)]
pub struct Texts(FxHashMap<Arc<str>, Py<PyString>>);

impl Texts {
    #[inline]
    pub fn get<'py>(&mut self, py: Python<'py>, text: &str) -> Bound<'py, PyString> {
        if let Some(known) = self.0.get(text) {
            return known.bind(py).clone();
        }
        let object = PyString::new(py, text);
        self.0.insert(text.into(), object.clone().unbind());
        object
    }
}

pub struct Strings<'py> {
    py: Python<'py>,
    by_id: Vec<Option<Bound<'py, PyString>>>,
    by_text: Texts,
}

impl<'py> Strings<'py> {
    pub fn new(py: Python<'py>) -> Self {
        Self { py, by_id: Vec::new(), by_text: Texts::default() }
    }

    #[inline]
    pub fn of_id(&mut self, id: StringId, tables: &Tables) -> &Bound<'py, PyString> {
        if self.by_id.len() <= id.index() {
            self.by_id.resize(tables.strings.len(), None);
        }
        self.by_id[id.index()].get_or_insert_with(|| PyString::new(self.py, &tables[id]))
    }

    #[inline]
    pub fn of_text(&mut self, text: &str) -> Bound<'py, PyString> {
        self.by_text.get(self.py, text)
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

/// A tracepoint's field, as perf decodes it. Characters that are not printable change `kind`.
#[inline]
pub fn record_field_object<'py>(
    py: Python<'py>,
    field: &Field,
    kind: &mut FieldKind,
    record: &[u8],
) -> Bound<'py, PyAny> {
    let is_empty = field.size == 0 && field.placement == Placement::Inline;
    let bytes = field.bytes(record).filter(|_| !is_empty).unwrap_or_default();
    match kind {
        FieldKind::Unsigned => int(py, number(bytes)),
        FieldKind::Signed => int(py, number(bytes) as i64),
        FieldKind::Bytes => PyByteArray::new(py, bytes).into_any(),
        FieldKind::Characters => match printable_text(bytes) {
            Some(text) => PyString::new(py, text).into_any(),
            None => {
                *kind = FieldKind::Bytes;
                PyByteArray::new(py, bytes).into_any()
            }
        },
    }
}

#[inline]
fn number(bytes: &[u8]) -> u64 {
    match *bytes {
        [a] => a.into(),
        [a, b] => u16::from_le_bytes([a, b]).into(),
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => bytes.try_into().map_or(0, u64::from_le_bytes),
    }
}

fn printable_text(bytes: &[u8]) -> Option<&str> {
    let text = bytes.strip_suffix(b"\0")?.split(|&byte| byte == 0).next()?;
    text.iter()
        .all(|byte| matches!(byte, b' '..=b'~' | b'\t'..=b'\r'))
        .then(|| str::from_utf8(text).ok())?
}
