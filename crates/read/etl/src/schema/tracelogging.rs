//! The schema that a TraceLogging event carries with it.

use super::{Extent, Field, Hint, Schema, Type};
use crate::cursor::Cursor;

const STRUCT: u8 = 24;
const MORE: u8 = 0x80;

impl Schema {
    /// A damaged schema gives the fields before the damage.
    pub fn of_tracelogging(bytes: &[u8]) -> Option<Self> {
        let mut cursor = Cursor::new(bytes);
        skip_tags(cursor.skip(2)?)?;
        let mut schema = Self { name: cursor.text().into(), ..Self::default() };
        // The structs that still lack members, and how many.
        let mut open: Vec<(usize, u8)> = Vec::new();
        while !cursor.rest.is_empty() {
            let Some((field, members)) = field(&mut cursor) else { break };
            let index = schema.fields.len();
            schema.fields.push(field);
            while open.pop_if(|(_, lacking)| *lacking == 0).is_some() {}
            match open.last_mut() {
                Some((parent, lacking)) => {
                    if let Type::Struct(members) = &mut schema.fields[*parent].of {
                        members.push(index);
                    }
                    *lacking -= 1;
                }
                None => schema.top.push(index),
            }
            open.push((index, members));
        }
        Some(schema)
    }
}

fn skip_tags(cursor: &mut Cursor) -> Option<()> {
    while cursor.u8()? & MORE != 0 {}
    Some(())
}

/// Also gives the number of following fields that are its members.
fn field(cursor: &mut Cursor) -> Option<(Field, u8)> {
    let (name, in_byte) = (cursor.text(), cursor.u8()?);
    let out_byte = if in_byte & MORE != 0 { cursor.u8()? } else { 0 };
    if out_byte & MORE != 0 {
        skip_tags(cursor)?;
    }
    let (in_type, out_type) = (in_byte & 0x1f, out_byte & !MORE);
    let mut field = Field::of_in_type(if name.is_empty() { "_" } else { &name }, in_type.into());
    match in_byte & 0x60 {
        0x20 => field.count = Some(Extent::Fixed(cursor.u16()?)),
        0x40 => field.count = Some(Extent::Prefixed),
        0x60 => {
            // The payload is in some other serializer's format, which is described here.
            let len = cursor.u16()?;
            cursor.skip(len.into())?;
            return Some((Field { of: Type::Binary, length: Some(Extent::Prefixed), ..field }, 0));
        }
        _ => {}
    }
    if in_type == STRUCT {
        return Some((Field { of: Type::Struct(Vec::new()), ..field }, out_type));
    }
    if field.of == Type::Binary {
        field.length = Some(Extent::Prefixed);
    }
    field.show_as(match out_type {
        3 => Hint::Bool,
        4 => Hint::Hex,
        7 => Hint::Port,
        8 => Hint::Ipv4,
        9 => Hint::Ipv6,
        10 => Hint::SocketAddress,
        _ => Hint::None,
    });
    Some((field, 0))
}
