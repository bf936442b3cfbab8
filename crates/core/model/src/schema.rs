//! Event types: what a source calls an event, and how its payload is laid out.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EventType {
    /// An ETW provider, a tracepoint's subsystem, or one of our own.
    pub provider: String,
    pub name: String,
    pub guid: Option<Uuid>,
    pub id: Option<u32>,
    pub opcode: Option<u8>,
    /// Whether `info` counts these among the samples.
    pub is_sample: bool,
    pub layout: Layout,
    /// [`crate::Tagged`] facts about the type, such as perf's `attr` and a tracepoint's format.
    pub attributes: Vec<u8>,
}

impl EventType {
    pub fn new(provider: &str, name: &str) -> Self {
        Self { provider: provider.into(), name: name.into(), ..Self::default() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Layout {
    /// Names and values, written by [`crate::Tagged`].
    #[default]
    Tagged,
    /// A little-endian C struct, as in a tracepoint.
    Record(Vec<Field>),
    /// Bytes that nothing here can decode.
    Opaque,
    /// A [`crate::Present`].
    Present,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    pub offset: u32,
    pub size: u32,
    pub signed: bool,
    pub shape: FieldShape,
    pub placement: Placement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FieldShape {
    Number,
    Pointer,
    Text,
    Array { element_size: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Placement {
    Inline,
    /// The field holds a 16-bit offset into the record and a 16-bit length: `__data_loc`.
    DataLoc,
    /// The same, with the offset counted from the field's end: `__rel_loc`.
    RelLoc,
}

impl Field {
    /// The bytes of this field's value, if the payload holds them.
    pub fn bytes<'a>(&self, payload: &'a [u8]) -> Option<&'a [u8]> {
        let rest = payload.get(self.offset as usize..)?;
        let base = match self.placement {
            // A flexible array member has no size of its own.
            Placement::Inline if self.size == 0 => return Some(rest),
            Placement::Inline => return rest.get(..self.size as usize),
            Placement::DataLoc => 0,
            Placement::RelLoc => self.offset as usize + 4,
        };
        let location = u32::from_le_bytes(*rest.first_chunk()?) as usize;
        payload.get(base + (location & 0xffff)..)?.get(..location >> 16)
    }
}
