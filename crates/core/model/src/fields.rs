//! Decoded fields, and the self-describing encoding for payloads that are not C structs.
//!
//! An entry is a name (one length byte, then UTF-8), a tag byte and a value. Numbers take eight
//! little-endian bytes. All else is a 32-bit length and that many bytes; in a list or a record
//! those are entries again.

use std::borrow::Cow;

use crate::{Field, FieldShape, Layout, Present};

#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Unsigned(u64),
    Signed(i64),
    /// An address or a mask.
    Hex(u64),
    Float(f64),
    Bool(bool),
    Text(Cow<'a, str>),
    Bytes(&'a [u8]),
    List(Vec<Value<'a>>),
    Record(Vec<(&'a str, Value<'a>)>),
}

impl Value<'_> {
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::Unsigned(number) | Self::Hex(number) => Some(number),
            Self::Signed(number) => Some(number as u64),
            Self::Bool(flag) => Some(flag.into()),
            _ => None,
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }
}

const UNSIGNED: u8 = 0;
const SIGNED: u8 = 1;
const HEX: u8 = 2;
const FLOAT: u8 = 3;
const BOOL: u8 = 4;
const TEXT: u8 = 5;
const BYTES: u8 = 6;
const LIST: u8 = 7;
const RECORD: u8 = 8;

/// Lists and records nested deeper than this are given as bytes.
const MAX_NESTING: u8 = 32;
const MAX_OVERLAP: usize = 4;

/// Appends entries to a buffer.
pub struct Tagged<'a>(pub &'a mut Vec<u8>);

impl Tagged<'_> {
    pub fn put(&mut self, name: &str, value: &Value) -> &mut Self {
        match value {
            Value::Unsigned(number) => self.number(name, UNSIGNED, *number),
            Value::Signed(number) => self.number(name, SIGNED, *number as u64),
            Value::Hex(number) => self.number(name, HEX, *number),
            Value::Float(number) => self.number(name, FLOAT, number.to_bits()),
            Value::Bool(flag) => self.number(name, BOOL, (*flag).into()),
            Value::Text(text) => self.text(name, text),
            Value::Bytes(bytes) => self.bytes(name, bytes),
            Value::List(items) => self.list(name, |out| {
                for item in items {
                    out.put("", item);
                }
            }),
            Value::Record(members) => self.record(name, |out| {
                for (name, member) in members {
                    out.put(name, member);
                }
            }),
        }
        self
    }

    pub fn unsigned(&mut self, name: &str, number: u64) {
        self.number(name, UNSIGNED, number);
    }

    pub fn text(&mut self, name: &str, text: &str) {
        self.sized(name, TEXT, |out| out.0.extend_from_slice(text.as_bytes()));
    }

    #[inline]
    pub fn bytes(&mut self, name: &str, bytes: &[u8]) {
        self.sized(name, BYTES, |out| out.0.extend_from_slice(bytes));
    }

    /// The names of the entries that `items` writes are ignored.
    pub fn list<T>(&mut self, name: &str, items: impl FnOnce(&mut Self) -> T) -> T {
        self.sized(name, LIST, items)
    }

    pub fn record<T>(&mut self, name: &str, members: impl FnOnce(&mut Self) -> T) -> T {
        self.sized(name, RECORD, members)
    }

    fn head(&mut self, name: &str, tag: u8) {
        let name = &name[..name.floor_char_boundary(255)];
        self.0.push(name.len() as u8);
        self.0.extend_from_slice(name.as_bytes());
        self.0.push(tag);
    }

    fn number(&mut self, name: &str, tag: u8, bits: u64) {
        self.head(name, tag);
        self.0.extend_from_slice(&bits.to_le_bytes());
    }

    fn sized<T>(&mut self, name: &str, tag: u8, body: impl FnOnce(&mut Self) -> T) -> T {
        self.head(name, tag);
        self.0.extend_from_slice(&[0; 4]);
        let start = self.0.len();
        let result = body(self);
        let len = (self.0.len() - start) as u32;
        self.0[start - 4..start].copy_from_slice(&len.to_le_bytes());
        result
    }
}

/// The names and values in a payload. It ends early where the payload is damaged.
pub struct Fields<'a> {
    layout: &'a Layout,
    bytes: &'a [u8],
    position: usize,
    nesting: u8,
    /// How many more bytes a record's fields may cover. They can overlap, but not without end.
    room: usize,
}

impl<'a> Fields<'a> {
    pub fn new(layout: &'a Layout, payload: &'a [u8]) -> Self {
        Self { layout, bytes: payload, position: 0, nesting: 0, room: MAX_OVERLAP * payload.len() }
    }

    pub fn tagged(bytes: &'a [u8]) -> Self {
        Self::new(&Layout::Tagged, bytes)
    }

    pub fn get(mut self, name: &str) -> Option<Value<'a>> {
        self.find(|field| field.0 == name).map(|field| field.1)
    }

    fn next_tagged(&mut self) -> Option<(&'a str, Value<'a>)> {
        let (&name_len, rest) = self.bytes.split_first()?;
        let (name, rest) = rest.split_at_checked(name_len.into())?;
        let (&tag, rest) = rest.split_first()?;
        let (body, rest) = if tag < TEXT {
            rest.split_at_checked(8)?
        } else {
            let (len, rest) = rest.split_first_chunk()?;
            rest.split_at_checked(u32::from_le_bytes(*len) as usize)?
        };
        self.bytes = rest;
        let inner = Self { nesting: self.nesting + 1, ..Self::tagged(body) };
        let value = match tag {
            UNSIGNED => integer(body, false),
            SIGNED => integer(body, true),
            HEX => Value::Hex(bits(body)),
            FLOAT => Value::Float(f64::from_bits(bits(body))),
            BOOL => Value::Bool(bits(body) != 0),
            TEXT => Value::Text(String::from_utf8_lossy(body)),
            LIST if self.nesting < MAX_NESTING => Value::List(inner.map(|item| item.1).collect()),
            RECORD if self.nesting < MAX_NESTING => Value::Record(inner.collect()),
            _ => Value::Bytes(body),
        };
        Some((str::from_utf8(name).ok()?, value))
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = (&'a str, Value<'a>);

    fn next(&mut self) -> Option<Self::Item> {
        match self.layout {
            Layout::Tagged => self.next_tagged(),
            Layout::Record(fields) => {
                let field = fields.get(self.position)?;
                self.position += 1;
                let bytes = field.bytes(self.bytes)?;
                self.room = self.room.checked_sub(bytes.len())?;
                Some((&field.name, record_value(field, bytes)))
            }
            Layout::Present => {
                self.position += 1;
                Present::decode(self.bytes).fields().nth(self.position - 1)
            }
            Layout::Opaque => {
                let bytes = std::mem::take(&mut self.bytes);
                (!bytes.is_empty()).then_some(("payload", Value::Bytes(bytes)))
            }
        }
    }
}

fn record_value<'a>(field: &Field, bytes: &'a [u8]) -> Value<'a> {
    match field.shape {
        FieldShape::Number if (1..=8).contains(&bytes.len()) => integer(bytes, field.signed),
        FieldShape::Pointer if bytes.len() <= 8 => Value::Hex(bits(bytes)),
        FieldShape::Text => {
            let end = bytes.iter().position(|&byte| byte == 0).unwrap_or(bytes.len());
            Value::Text(String::from_utf8_lossy(&bytes[..end]))
        }
        FieldShape::Array { element_size: size @ 2..=8 } => Value::List(
            bytes.chunks_exact(size as usize).map(|item| integer(item, field.signed)).collect(),
        ),
        _ => Value::Bytes(bytes),
    }
}

fn bits(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

fn integer(bytes: &[u8], signed: bool) -> Value<'static> {
    let spare = 64 - 8 * bytes.len() as u32;
    if signed {
        Value::Signed((bits(bytes) << spare) as i64 >> spare)
    } else {
        Value::Unsigned(bits(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Placement;

    fn example() -> Vec<(&'static str, Value<'static>)> {
        let point = Value::Record(vec![("x", Value::Float(0.5)), ("on", Value::Bool(true))]);
        vec![
            ("count", Value::Signed(-3)),
            ("naïve", Value::Text("é".into())),
            ("points", Value::List(vec![point, Value::Hex(16), Value::Bytes(b"\0\xff")])),
        ]
    }

    fn encoded() -> Vec<u8> {
        let mut bytes = Vec::new();
        for (name, value) in example() {
            Tagged(&mut bytes).put(name, &value);
        }
        bytes
    }

    #[test]
    fn tagged_values_come_back() {
        assert_eq!(Fields::tagged(&encoded()).collect::<Vec<_>>(), example());
    }

    #[test]
    fn a_cut_payload_gives_the_fields_before_the_cut() {
        let bytes = encoded();
        for end in 0..bytes.len() {
            let fields: Vec<_> = Fields::tagged(&bytes[..end]).collect();
            assert!(fields.len() < 3 && example().starts_with(&fields));
        }
    }

    #[test]
    fn a_record_extends_signs_and_follows_data_loc() {
        let field = |name: &str, offset, size, shape, placement| Field {
            name: name.into(),
            offset,
            size,
            signed: true,
            shape,
            placement,
        };
        let layout = Layout::Record(vec![
            field("ret", 0, 2, FieldShape::Number, Placement::Inline),
            field("path", 2, 4, FieldShape::Text, Placement::DataLoc),
        ]);
        let fields: Vec<_> = Fields::new(&layout, b"\xfe\xff\x06\0\x03\0/a\0").collect();
        assert_eq!(fields, [("ret", Value::Signed(-2)), ("path", Value::Text("/a".into()))]);
    }
}
