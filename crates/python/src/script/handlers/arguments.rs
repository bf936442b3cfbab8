//! The fields of the events that go to `subsystem__event` handlers.

use pyo3::prelude::*;
use pyo3::types::PyString;
use stackloom_model::Value;

use crate::script::objects::{Strings, field_object};

const MAX_SIGNATURES: usize = 16;

/// The names of the fields that a handler gets, and how it gets them.
#[derive(Default)]
pub struct Signature<'py> {
    pub names: Vec<Bound<'py, PyString>>,
    /// The handler that was planned for, and the position of each argument among those on offer.
    pub plan: Option<(Bound<'py, PyAny>, Vec<Option<usize>>)>,
    /// Those of earlier events, since planning takes longer than most handlers.
    others: Vec<Self>,
}

impl<'py> Signature<'py> {
    pub fn new(names: Vec<Bound<'py, PyString>>) -> Self {
        Self { names, ..Self::default() }
    }

    /// For an event that is no tracepoint, whose fields can differ from one to the next.
    pub fn push_fields(
        &mut self,
        py: Python<'py>,
        fields: &[(&str, Value)],
        strings: &mut Strings<'py>,
        arguments: &mut Vec<Bound<'py, PyAny>>,
    ) -> PyResult<()> {
        self.set_names(fields.iter().map(|field| field.0), strings);
        for (_, value) in fields {
            arguments.push(field_object(py, value)?);
        }
        Ok(())
    }

    fn set_names<'a>(&mut self, names: impl Iterator<Item = &'a str>, strings: &mut Strings<'py>) {
        let names: Vec<_> = names.map(|name| strings.of_text(name)).collect();
        let fits =
            |it: &Self| names.iter().map(Bound::as_ptr).eq(it.names.iter().map(Bound::as_ptr));
        if fits(self) {
            return;
        }
        let mut others = std::mem::take(&mut self.others);
        let next = match others.iter().position(fits) {
            Some(known) => others.swap_remove(known),
            None => Self { names, ..Self::default() },
        };
        others.truncate(MAX_SIGNATURES);
        others.push(std::mem::replace(self, next));
        self.others = others;
    }
}
