//! What the samples of one `perf.evsel` have in common.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use stackloom_model::Field;
use stackloom_script::{FieldKind, PerfType, all_fields};

/// Where a sample's own fields come from.
pub enum FieldSource {
    None,
    /// A tracepoint's fields, and the index of each by its name.
    Record(Vec<(Field, FieldKind)>, Py<PyDict>),
    /// Those that `stackloom events` shows.
    Model,
    /// Those of the scheduler's tracepoint that a switch or a wake stands in for.
    Scheduler,
}

pub struct Evsel {
    /// The `perf.evsel`.
    pub object: Py<PyAny>,
    pub of_type: Arc<PerfType>,
    pub fields: FieldSource,
}

impl Evsel {
    /// `make` builds the Python object. A tracepoint's fields take the place of `fields`.
    pub fn new(
        make: &Bound<'_, PyAny>,
        name: &str,
        of_type: Arc<PerfType>,
        fields: FieldSource,
    ) -> PyResult<Arc<Self>> {
        let py = make.py();
        let object = make.call1((name, &of_type.attr.bytes[..], &of_type.ids))?.unbind();
        let fields = match &of_type.format {
            Some(format) => {
                let fields = all_fields(format);
                let indexes = PyDict::new(py);
                // Of two fields with one name, the first counts.
                for (index, (field, _)) in fields.iter().enumerate().rev() {
                    indexes.set_item(PyString::intern(py, &field.name), index)?;
                }
                FieldSource::Record(fields, indexes.unbind())
            }
            None => fields,
        };
        Ok(Arc::new(Self { object, of_type, fields }))
    }
}
