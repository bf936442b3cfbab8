//! Follows a schema through a payload, and writes the model's tagged fields.

use std::fmt::Display;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use chrono::{DateTime, SecondsFormat};
use stackloom_model::{Fields, Nanos, Tagged, Value};

use super::{Extent, Field, Schema, Type, ValueMap};
use crate::clock::unix_nanos;
use crate::cursor::{Cursor, utf16};
use crate::{Catalog, Record};

const DEEPEST_STRUCT: u8 = 16;
/// With the names of its fields and values, one byte of a payload can become thousands.
const LARGEST_EVENT: usize = 4 << 20;

/// A record's values, to be looked up by name.
pub struct Decoded(Vec<u8>);

impl Decoded {
    pub fn number(&self, name: &str) -> Option<u64> {
        as_number(&Fields::tagged(&self.0).get(name)?)
    }

    pub fn numbers(&self, name: &str) -> Option<Vec<u64>> {
        match Fields::tagged(&self.0).get(name)? {
            Value::List(items) => items.iter().map(as_number).collect(),
            single => Some(vec![as_number(&single)?]),
        }
    }

    pub fn text(&self, name: &str) -> Option<String> {
        Fields::tagged(&self.0).get(name)?.as_str().map(String::from)
    }
}

/// Windows describes some numbers as a struct of two halves, or as an array of one.
fn as_number(value: &Value) -> Option<u64> {
    match value {
        Value::List(items) if items.len() == 1 => as_number(&items[0]),
        Value::Record(members) => match &members[..] {
            [(_, whole)] => as_number(whole),
            [(_, low), (_, high)] => Some(low.as_u64()? & 0xffff_ffff | high.as_u64()? << 32),
            _ => None,
        },
        Value::Bytes(bytes) => Some(u64::from_le_bytes((*bytes).try_into().ok()?)),
        plain => plain.as_u64(),
    }
}

impl Schema {
    /// Writes the fields as people are shown them, and then as `payload` any bytes that are left.
    /// False if the payload does not fit the schema.
    pub fn show(&self, record: &Record, catalog: &Catalog, out: &mut Tagged) -> bool {
        let mut walk = Walk::new(self, record, Some(catalog));
        walk.full += out.0.len();
        let fits = walk.fields(&self.top, out, 0).is_some();
        let rest = walk.cursor.rest;
        if !rest.is_empty() && (!fits || self.top.is_empty() || rest.iter().any(|&b| b != 0)) {
            out.put("payload", &Value::Bytes(rest));
        }
        fits
    }

    /// The fields that can be decoded, with numbers left as numbers.
    pub fn read(&self, record: &Record) -> Decoded {
        let mut bytes = Vec::with_capacity(256);
        Walk::new(self, record, None).fields(&self.top, &mut Tagged(&mut bytes), 0);
        Decoded(bytes)
    }
}

struct Walk<'a> {
    schema: &'a Schema,
    record: &'a Record<'a>,
    catalog: Option<&'a Catalog>,
    cursor: Cursor<'a>,
    /// The last value of each integer field, for the counts and lengths that refer to it.
    numbers: Vec<u64>,
    /// Values that take no bytes must not make the output endless.
    values_left: usize,
    /// The length of the output at which decoding stops.
    full: usize,
}

impl<'a> Walk<'a> {
    fn new(schema: &'a Schema, record: &'a Record, catalog: Option<&'a Catalog>) -> Self {
        let values_left = schema.fields.len() + 4 * record.payload.len();
        Self {
            schema,
            record,
            catalog,
            cursor: record.cursor(),
            numbers: Vec::new(),
            values_left,
            full: LARGEST_EVENT,
        }
    }

    fn fields(&mut self, indexes: &[usize], out: &mut Tagged, depth: u8) -> Option<()> {
        for &index in indexes {
            let field = &self.schema.fields[index];
            if field.optional && self.cursor.rest.is_empty() {
                break;
            }
            let start = out.0.len();
            match field.count {
                None => self.value(index, &field.name, out, depth)?,
                Some(count) => {
                    let count = self.extent(count)?;
                    self.values_left = self.values_left.checked_sub(1)?;
                    out.list(&field.name, |out| {
                        (0..count).try_for_each(|_| self.value(index, "", out, depth))
                    })?;
                }
            }
            if field.name.is_empty() {
                out.0.truncate(start);
            }
        }
        Some(())
    }

    fn extent(&mut self, extent: Extent) -> Option<usize> {
        match extent {
            Extent::Fixed(number) => Some(number.into()),
            Extent::Field(index) => usize::try_from(*self.numbers.get(index)?).ok(),
            Extent::Prefixed => self.cursor.u16().map(usize::from),
        }
    }

    fn value(&mut self, index: usize, name: &str, out: &mut Tagged, depth: u8) -> Option<()> {
        self.values_left = self.values_left.checked_sub(1).filter(|_| out.0.len() < self.full)?;
        let field = &self.schema.fields[index];
        let value = match &field.of {
            &Type::Unsigned(size) => self.integer(index, size, Value::Unsigned)?,
            &Type::Hex(size) => self.integer(index, size, Value::Hex)?,
            &Type::Bool(size) => self.integer(index, size, |bits| Value::Bool(bits != 0))?,
            &Type::Signed(size) => {
                let spare = 64 - 8 * u32::from(size);
                self.integer(index, size, |bits| Value::Signed((bits << spare) as i64 >> spare))?
            }
            Type::Pointer => self.integer(index, self.record.pointer_size, Value::Hex)?,
            Type::Size => self.integer(index, self.record.pointer_size, Value::Unsigned)?,
            Type::Float => Value::Float(f32::from_bits(self.cursor.u32()?).into()),
            Type::Double => Value::Float(f64::from_bits(self.cursor.u64()?)),
            Type::Wide => Value::Text(utf16(self.string(field, 2)?).into()),
            Type::Narrow => Value::Text(String::from_utf8_lossy(self.string(field, 1)?)),
            Type::Binary => Value::Bytes(self.sized(field.length?, 1)?),
            Type::Guid => text(self.cursor.guid()?),
            Type::FileTime => file_time(self.cursor.u64()?),
            Type::SystemTime => system_time(&mut self.cursor)?,
            Type::Sid => sid(self.cursor.sid()?),
            Type::TokenUser => sid(self.cursor.token_user()?),
            Type::Port => Value::Unsigned(self.cursor.u16()?.swap_bytes().into()),
            Type::Ipv4 => text(Ipv4Addr::from(self.cursor.array::<4>()?)),
            Type::Ipv6 => {
                let bytes = self.sized(field.length.unwrap_or(Extent::Fixed(16)), 1)?;
                <[u8; 16]>::try_from(bytes).map_or(Value::Bytes(bytes), |b| text(Ipv6Addr::from(b)))
            }
            Type::SocketAddress => {
                let bytes = self.sized(field.length?, 1)?;
                socket_address(Cursor::new(bytes)).map_or(Value::Bytes(bytes), text)
            }
            Type::Struct(members) if depth < DEEPEST_STRUCT => {
                return out.record(name, |out| self.fields(members, out, depth + 1));
            }
            Type::Path => {
                let path = utf16(self.string(field, 2)?);
                Value::Text(self.catalog.map(|of| of.dos_path(&path)).unwrap_or(path).into())
            }
            Type::FileKey => {
                let (key, time) = (self.cursor.pointer()?, self.record.time());
                out.put(name, &Value::Hex(key));
                if let Some(catalog) = self.catalog
                    && let Some(path) = catalog.file_names.at(key, time)
                {
                    out.text("FileName", &catalog.dos_path(path));
                }
                return Some(());
            }
            Type::Ticks => milliseconds(self.record.clock.duration(self.cursor.u64()?)),
            Type::Since => {
                let began = self.record.clock.time(self.cursor.u64()?);
                milliseconds(self.record.time().saturating_sub(began))
            }
            Type::SampleFlags => {
                let flags = self.cursor.u8()?;
                out.put("ExecutingDPC", &Value::Bool(flags & 1 != 0));
                out.put("ExecutingISR", &Value::Bool(flags & 2 != 0));
                Value::Unsigned((flags >> 3).into())
            }
            Type::Struct(_) | Type::Unknown => return None,
        };
        out.put(name, &value);
        Some(())
    }

    fn integer(
        &mut self,
        index: usize,
        size: u8,
        plain: impl Fn(u64) -> Value<'a>,
    ) -> Option<Value<'a>> {
        let bits = self.cursor.unsigned(size.into())?;
        self.numbers.resize(self.schema.fields.len(), 0);
        self.numbers[index] = bits;
        let map = self.catalog.and(self.schema.fields[index].map.as_deref());
        Some(map.and_then(|map| map.name(bits)).unwrap_or_else(|| plain(bits)))
    }

    /// `unit` is the size of a character.
    fn sized(&mut self, length: Extent, unit: usize) -> Option<&'a [u8]> {
        let unit = if length == Extent::Prefixed { 1 } else { unit };
        let len = self.extent(length)?.checked_mul(unit)?;
        self.cursor.take(len)
    }

    fn string(&mut self, field: &Field, unit: usize) -> Option<&'a [u8]> {
        let to_nul = |text: &mut Cursor<'a>| if unit == 2 { text.wide() } else { text.until_nul() };
        match field.length {
            None if self.cursor.rest.is_empty() => None,
            None => Some(to_nul(&mut self.cursor)),
            Some(Extent::Prefixed) => self.sized(Extent::Prefixed, unit),
            Some(length) => Some(to_nul(&mut Cursor::new(self.sized(length, unit)?))),
        }
    }
}

impl ValueMap {
    /// Nothing where the names do not say all that the number does.
    fn name(&self, number: u64) -> Option<Value<'_>> {
        if let Some(name) = self.names.get(&number) {
            return (!name.is_empty()).then(|| Value::Text(name.into()));
        }
        let bits = (0..64).map(|bit| number & 1 << bit).filter(|&bit| bit != 0);
        let names: Option<Vec<_>> = bits.map(|bit| self.names.get(&bit).map(|n| &n[..])).collect();
        names
            .filter(|names| self.is_bit_map && !names.is_empty())
            .map(|names| text(names.join("|")))
    }
}

fn text<'a>(value: impl Display) -> Value<'a> {
    Value::Text(value.to_string().into())
}

fn milliseconds(duration: Nanos) -> Value<'static> {
    Value::Float(duration as f64 / 1e6)
}

fn file_time(time: u64) -> Value<'static> {
    let date = i64::try_from(unix_nanos(time)).map(DateTime::from_timestamp_nanos);
    date.map_or(Value::Unsigned(time), |date| {
        text(date.to_rfc3339_opts(SecondsFormat::Nanos, true))
    })
}

fn system_time(cursor: &mut Cursor) -> Option<Value<'static>> {
    let mut parts = Cursor::new(cursor.take(16)?);
    let [year, month, _weekday, day, hour, minute, second, milli] =
        [(); 8].map(|()| parts.u16().unwrap_or(0));
    Some(text(format_args!(
        "{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}.{milli:03}"
    )))
}

fn sid(bytes: &[u8]) -> Value<'static> {
    let Some((head, parts)) = bytes.split_first_chunk::<8>() else { return text("") };
    let authority = u64::from_be_bytes(*head) & 0xffff_ffff_ffff;
    let parts = parts.as_chunks().0.iter().map(|part| format!("-{}", u32::from_le_bytes(*part)));
    text(format_args!("S-{}-{authority}{}", head[0], parts.collect::<String>()))
}

fn socket_address(mut cursor: Cursor) -> Option<SocketAddr> {
    match (cursor.u16()?, cursor.u16()?.swap_bytes()) {
        (2, port) => Some((cursor.array::<4>()?, port).into()),
        (23, port) => Some((cursor.skip(4)?.array::<16>()?, port).into()),
        _ => None,
    }
}
