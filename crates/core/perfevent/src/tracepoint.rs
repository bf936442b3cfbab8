//! A tracepoint's `format` file.

use anyhow::{Context, Result};
use stackloom_model::{EventType, Field, FieldShape, Layout, Placement, Tagged};

/// The attribute of a tracepoint's [`EventType`] that holds its format.
pub const FORMAT_ATTRIBUTE: &str = "format";
const MAX_FIELDS: usize = 1024;

/// The type of the events whose payload is a record of this tracepoint, starting at
/// `common_type`. The layout leaves out the common fields.
pub fn tracepoint_type(subsystem: &str, format: &str) -> Result<EventType> {
    let entry = |key: &str| format.lines().find_map(|line| line.strip_prefix(key)).map(str::trim);
    let name = entry("name:").context("the tracepoint's format has no name")?;
    let fields = declared_fields(format).map(|field| field.1);
    let mut attributes = Vec::new();
    Tagged(&mut attributes).text(FORMAT_ATTRIBUTE, format);
    Ok(EventType {
        id: entry("ID:").and_then(|id| id.parse().ok()),
        layout: Layout::Record(fields.filter(|field| !field.name.starts_with("common_")).collect()),
        attributes,
        ..EventType::new(subsystem, name)
    })
}

/// Every field of a format, with its C type.
pub fn declared_fields(format: &str) -> impl Iterator<Item = (&str, Field)> {
    format.lines().filter_map(parse_field).take(MAX_FIELDS)
}

/// `field:char comm[16]; offset:8; size:16; signed:0;`
fn parse_field(line: &str) -> Option<(&str, Field)> {
    let mut parts = line.split(';').map(str::trim);
    let declaration = parts.next()?.strip_prefix("field")?.split_once(':')?.1;
    let mut number = || parts.next()?.split_once(':')?.1.trim().parse::<u32>().ok();
    let (offset, size, signed) = (number()?, number()?, number() == Some(1));

    let (declaration, length) = match declaration.strip_suffix(']') {
        Some(array) => array.split_once('[').map(|(head, length)| (head, Some(length)))?,
        None => (declaration, None),
    };
    let (c_type, name) = declaration.split_at(declaration.rfind([' ', '*'])? + 1);
    let placement = match c_type.split(' ').next()? {
        "__data_loc" => Placement::DataLoc,
        "__rel_loc" => Placement::RelLoc,
        _ => Placement::Inline,
    };
    let shape = if length.is_none() && placement == Placement::Inline && size > 0 {
        if c_type.contains('*') { FieldShape::Pointer } else { FieldShape::Number }
    } else if c_type.contains("char") && !c_type.contains("unsigned") && !c_type.contains('*') {
        FieldShape::Text
    } else {
        let by_length = length.and_then(|length| size.checked_div(length.parse().ok()?));
        FieldShape::Array { element_size: by_length.unwrap_or_else(|| size_of_type(c_type)) }
    };
    Some((c_type.trim(), Field { name: name.into(), offset, size, signed, shape, placement }))
}

fn size_of_type(c_type: &str) -> u32 {
    let sizes = [("64", 8), ("long", 8), ("32", 4), ("16", 2), ("short", 2), (" int", 4)];
    sizes.iter().find(|(hint, _)| c_type.contains(hint)).map_or(1, |entry| entry.1)
}

#[cfg(test)]
mod tests {
    use stackloom_model::{Fields, Value};

    use super::*;

    #[test]
    fn a_format_decodes_its_record() {
        let format = "name: open\nID: 7\nformat:\n\
            \tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;\n\n\
            \tfield:short ret;\toffset:2;\tsize:2;\tsigned:1;\n\
            \tfield:__data_loc char[] path;\toffset:4;\tsize:4;\tsigned:0;\n\
            \tfield:u16 ports[2];\toffset:8;\tsize:4;\tsigned:0;\n\
            \tfield:const char *at;\toffset:12;\tsize:4;\tsigned:0;\n\n\
            print fmt: \"%d\", REC->ret\n";
        let event_type = tracepoint_type("fs", format).unwrap();
        assert_eq!((event_type.name.as_str(), event_type.id), ("open", Some(7)));
        let record = b"\x07\0\xfe\xff\x10\0\x03\0\x50\0\x16\0\x09\0\0\0/a\0";
        assert_eq!(
            Fields::new(&event_type.layout, record).collect::<Vec<_>>(),
            [
                ("ret", Value::Signed(-2)),
                ("path", Value::Text("/a".into())),
                ("ports", Value::List(vec![Value::Unsigned(80), Value::Unsigned(22)])),
                ("at", Value::Hex(9)),
            ]
        );
    }
}
