//! Which handler an event goes to, and with which fields.

use stackloom_model::{EventType, Field, FieldShape, Fields, Value};
use stackloom_perfevent::{FORMAT_ATTRIBUTE, declared_fields};

/// What perf makes of a tracepoint's field.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FieldKind {
    /// Also a signed number of under 8 bytes, whose sign perf does not extend.
    Unsigned,
    Signed,
    /// A `str`, until a value is not printable.
    Characters,
    Bytes,
}

/// `provider__name`, with `_` for each character that cannot be in a function's name.
pub fn handler_name(event_type: &EventType) -> String {
    let name = format!("{}__{}", event_type.provider, event_type.name);
    match format_of(event_type) {
        // perf leaves a tracepoint's name as it is.
        Some(_) => name,
        None => name.replace(|letter: char| !letter.is_alphanumeric(), "_"),
    }
}

/// The text of a tracepoint's format.
pub fn format_of(event_type: &EventType) -> Option<String> {
    match Fields::tagged(&event_type.attributes).get(FORMAT_ATTRIBUTE)? {
        Value::Text(format) => Some(format.into()),
        _ => None,
    }
}

/// The fields that follow the common ones.
pub fn handler_fields(format: &str) -> Vec<(Field, FieldKind)> {
    let fields = all_fields(format).into_iter();
    fields.skip_while(|(field, _)| field.name.starts_with("common_")).collect()
}

pub fn all_fields(format: &str) -> Vec<(Field, FieldKind)> {
    let kind = |c_type: &str, field: &Field| match field.shape {
        FieldShape::Number | FieldShape::Pointer if field.signed && field.size == 8 => {
            FieldKind::Signed
        }
        FieldShape::Number | FieldShape::Pointer => FieldKind::Unsigned,
        _ if ["char", "u8", "s8"].iter().any(|byte| c_type.contains(byte)) => FieldKind::Characters,
        _ => FieldKind::Bytes,
    };
    declared_fields(format)
        .map(|(c_type, field)| (kind(c_type, &field), field))
        .map(|(kind, field)| (field, kind))
        .collect()
}
