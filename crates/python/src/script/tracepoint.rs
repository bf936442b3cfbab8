//! The fields of the events that go to `subsystem__event` handlers.

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyString};
use stackloom_analysis::events::fields;
use stackloom_model::{Field, Kind, Placement, State, ThreadId};
use stackloom_script::{FieldKind, SWITCH_FIELDS, WAKE_FIELDS};

use super::event::View;
use super::objects::{Strings, field_object, int};

/// The priority of an ordinary Linux thread.
const DEFAULT_PRIORITY: u32 = 120;
const MAX_SIGNATURES: usize = 16;

type Objects<'py> = Vec<Bound<'py, PyAny>>;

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

    /// The fields of an event that is no tracepoint can differ from one to the next.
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

/// A tracepoint's values, as perf decodes them.
#[inline]
pub fn push_record_fields<'py>(
    py: Python<'py>,
    fields: &mut [(Field, FieldKind)],
    record: &[u8],
    out: &mut Objects<'py>,
) {
    for (field, kind) in fields {
        let is_empty = field.size == 0 && field.placement == Placement::Inline;
        let bytes = field.bytes(record).filter(|_| !is_empty).unwrap_or_default();
        out.push(match kind {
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
        });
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

/// The fields that `stackloom events` shows.
pub fn push_model_fields<'py>(
    py: Python<'py>,
    view: &View,
    signature: &mut Signature<'py>,
    strings: &mut Strings<'py>,
    out: &mut Objects<'py>,
) -> PyResult<()> {
    let fields = fields(view.event, view.batch, view.tables);
    signature.set_names(fields.iter().map(|field| field.0), strings);
    fields.iter().try_for_each(|field| field_object(py, &field.1).map(|object| out.push(object)))
}

/// A switch or a wake, with the fields of Linux's tracepoint.
pub fn push_scheduler_fields<'py>(
    py: Python<'py>,
    view: &View,
    signature: &mut Signature<'py>,
    strings: &mut Strings<'py>,
    out: &mut Objects<'py>,
) {
    let is_switch = matches!(view.event.kind, Kind::Switch { .. });
    signature.set_names(
        if is_switch { &SWITCH_FIELDS[..] } else { &WAKE_FIELDS }.iter().copied(),
        strings,
    );
    let mut thread = |id: ThreadId| {
        let thread = &view.tables[id];
        let name =
            strings.of_text(if id.is_none() { "swapper" } else { &view.tables[thread.name] });
        [name.into_any(), int(py, thread.tid), int(py, DEFAULT_PRIORITY)]
    };
    match view.event.kind {
        Kind::Switch { from, to, state, .. } => {
            let state = match state {
                State::Runnable => 0,
                State::Blocked => 1,
                State::Exited => 0x10,
            };
            out.extend(thread(from).into_iter().chain([int(py, state)]).chain(thread(to)));
        }
        Kind::Wake { target, .. } => {
            out.extend(thread(target).into_iter().chain([int(py, view.cpu())]))
        }
        _ => {}
    }
}
