//! An event type as perf would describe it, whatever its source.

use stackloom_model::{EventType, Fields, Value};
use stackloom_perfdata::attributes::{ARCH, ATTR, EVENT_IDS, EVENT_NAME, words_of};
use stackloom_perfdata::{Attr, PROVIDER};

use crate::format_of;

/// The least size of an attr, so that a script finds its fields in an old recording too.
const ATTR_SIZE: usize = 128;
const TYPE_SOFTWARE: u32 = 1;
const TYPE_TRACEPOINT: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// A sample of a clock or a counter.
    Sample,
    /// An event of one of the kernel's tracepoints.
    Tracepoint,
    /// One of perf's records that is no sample.
    Record,
    /// Something that perf does not record, such as a mark or an ETW event.
    Other,
}

pub struct PerfType {
    pub route: Route,
    /// perf took these samples, so the events have its attributes.
    pub is_from_perf: bool,
    /// As the user gave it to `perf record`, or else `provider:name`.
    pub name: String,
    pub attr: Attr,
    /// The kernel's id of each counter that was opened for the event.
    pub ids: Vec<u64>,
    pub arch: String,
    /// The text of a tracepoint's format.
    pub format: Option<String>,
}

impl PerfType {
    pub fn of(event_type: &EventType) -> Self {
        let attribute = |name| Fields::tagged(&event_type.attributes).get(name);
        let text = |name| Some(attribute(name)?.as_str()?.to_string());
        let bytes = |name| match attribute(name)? {
            Value::Bytes(bytes) => Some(bytes),
            _ => None,
        };
        let recorded = bytes(ATTR).and_then(Attr::parse);
        let format = format_of(event_type);
        let route = match &recorded {
            Some(attr) if attr.is_tracepoint() => Route::Tracepoint,
            Some(_) => Route::Sample,
            None if event_type.provider == PROVIDER => Route::Record,
            None if event_type.is_sample => Route::Sample,
            None if format.is_some() => Route::Tracepoint,
            None => Route::Other,
        };
        let name = text(EVENT_NAME).unwrap_or_else(|| match event_type.is_sample {
            true => "cpu-clock".into(),
            false => format!("{}:{}", event_type.provider, event_type.name),
        });
        let is_from_perf = recorded.is_some();
        let mut attr = recorded.unwrap_or_else(|| made_up_attr(event_type));
        attr.bytes.resize(attr.bytes.len().max(ATTR_SIZE), 0);
        let ids = words_of(bytes(EVENT_IDS).unwrap_or_default()).collect();
        Self { route, is_from_perf, name, attr, ids, arch: text(ARCH).unwrap_or_default(), format }
    }
}

/// A software clock for samples, and a tracepoint for the rest.
fn made_up_attr(event_type: &EventType) -> Attr {
    let kind = if event_type.is_sample { TYPE_SOFTWARE } else { TYPE_TRACEPOINT };
    let mut bytes = [kind, ATTR_SIZE as u32].map(u32::to_le_bytes).concat();
    bytes.resize(ATTR_SIZE, 0);
    Attr::parse(&bytes).unwrap_or_default()
}
