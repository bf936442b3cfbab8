//! The `TRACE_EVENT_INFO` and `EVENT_MAP_INFO` structures that merging adds to a file.

use std::sync::Arc;

use uuid::Uuid;

use super::{
    Carried, Extent, Field, Hint, LONGEST_NAME, MOST_FIELDS, Schema, Type, ValueMap, event_name,
};
use crate::Descriptor;
use crate::cursor::Cursor;

const PROPERTIES: usize = 112;
const PROPERTY_SIZE: usize = 24;
const DECODED_BY_MOF: u32 = 1;

const IS_STRUCT: u32 = 0x1;
const LENGTH_IS_A_FIELD: u32 = 0x2;
const COUNT_IS_A_FIELD: u32 = 0x4;
const HAS_FIXED_COUNT: u32 = 0x20;

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Cursor::new(bytes).skip(offset)?.u32()
}

fn name_at(bytes: &[u8], offset: u32) -> String {
    let rest = bytes.get(offset as usize..).filter(|_| offset != 0).unwrap_or_default();
    Cursor::new(&rest[..rest.len().min(LONGEST_NAME)]).wide_text().trim_end().into()
}

impl Carried {
    pub fn learn_event_info(&mut self, info: &[u8]) -> Option<()> {
        let mut cursor = Cursor::new(info);
        let (provider, class, id) = (cursor.guid()?, cursor.guid()?, cursor.u16()?);
        let [version, _channel, _level, opcode] = cursor.array()?;
        let descriptor = match u32_at(info, 48)? {
            DECODED_BY_MOF => Descriptor { provider: class, id: None, opcode, version },
            _ => Descriptor { provider, id: Some(id), opcode, version },
        };
        self.event_infos.insert(descriptor, info.into());
        Some(())
    }

    pub fn learn_value_map(&mut self, payload: &[u8]) -> Option<()> {
        let mut cursor = Cursor::new(payload);
        let (provider, info) = (cursor.guid()?, cursor.rest);
        let (name, flags, count) = (name_at(info, cursor.u32()?), cursor.u32()?, cursor.u32()?);
        cursor.skip(4)?;
        let mut map = ValueMap { is_bit_map: flags & 2 != 0, ..ValueMap::default() };
        for _ in 0..count {
            let (name, value) = (name_at(info, cursor.u32()?), cursor.u32()?);
            map.names.insert(value.into(), name);
        }
        // The other kinds belong to MOF classes and to patterns.
        if flags & 3 != 0 {
            self.value_maps.insert((provider, name), Arc::new(map));
        }
        Some(())
    }

    pub(super) fn event_info(&self, descriptor: &Descriptor) -> Option<Schema> {
        let info = self.event_infos.get(descriptor)?;
        let name = |at| u32_at(info, at).map(|offset| name_at(info, offset));
        let (count, top) = (u32_at(info, 100)? as usize, u32_at(info, 104)? as usize);
        let count = count.min(MOST_FIELDS);
        let properties = info.get(PROPERTIES..)?.as_chunks::<PROPERTY_SIZE>().0.get(..count)?;
        let field = |property: &[u8; PROPERTY_SIZE]| {
            self.field(descriptor.provider, info, Cursor::new(property), count)
        };
        Some(Schema {
            provider: name(52)?,
            name: event_name(&name(68)?, &name(72)?),
            fields: properties.iter().map(field).collect::<Option<_>>()?,
            top: (0..top.min(count)).collect(),
        })
    }

    /// From an `EVENT_PROPERTY_INFO`, one of `total`.
    fn field(
        &self,
        provider: Uuid,
        info: &[u8],
        mut cursor: Cursor,
        total: usize,
    ) -> Option<Field> {
        let (flags, name) = (cursor.u32()?, name_at(info, cursor.u32()?));
        let (in_type, out_type, map) = (cursor.u16()?, cursor.u16()?, cursor.u32()?);
        let (count, length) = (cursor.u16()?, cursor.u16()?);
        let mut field = Field::of_in_type(&name, in_type);
        if flags & COUNT_IS_A_FIELD != 0 {
            field.count = Some(Extent::Field(count.into()));
        } else if flags & HAS_FIXED_COUNT != 0 || count > 1 {
            field.count = Some(Extent::Fixed(count));
        }
        if flags & IS_STRUCT != 0 {
            let (first, members) = (usize::from(in_type), usize::from(out_type));
            let members = (first..total.min(first + members)).collect();
            return Some(Field { of: Type::Struct(members), ..field });
        }
        if flags & LENGTH_IS_A_FIELD != 0 {
            field.length = Some(Extent::Field(length.into()));
        } else if length > 0 {
            field.length.get_or_insert(Extent::Fixed(length));
        }
        field.map = self.value_maps.get(&(provider, name_at(info, map))).cloned();
        field.show_as(match out_type {
            13 => Hint::Bool,
            16..=19 => Hint::Hex,
            22 => Hint::Port,
            23 => Hint::Ipv4,
            24 => Hint::Ipv6,
            25 => Hint::SocketAddress,
            _ => Hint::None,
        });
        Some(field)
    }
}
