//! Event layouts. Wherever one comes from, it becomes a [`Schema`], which one decoder follows.

mod built_in;
mod decode;
mod event_info;
mod manifest;
mod notation;
mod tracelogging;

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use uuid::Uuid;

pub use self::built_in::provider_name;
pub use self::decode::Decoded;
use crate::Descriptor;

/// A carried layout is copied for each type that uses it. Windows allows an event 128 fields.
const MOST_FIELDS: usize = 256;
const LONGEST_NAME: usize = 512;

/// A name that is stored once may be copied for each field or type that refers to it.
pub fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(LONGEST_NAME)]
}

#[derive(Clone, Debug, Default)]
pub struct Schema {
    /// Empty where the layout's source does not say.
    pub provider: String,
    pub name: String,
    fields: Vec<Field>,
    /// Indexes the fields that are not members of a struct.
    top: Vec<usize>,
}

#[derive(Clone, Debug)]
struct Field {
    /// Empty for padding.
    name: Box<str>,
    of: Type,
    /// How many elements there are, if it is an array.
    count: Option<Extent>,
    /// Of a string, in characters, or of binary data. A string without one ends at its NUL.
    length: Option<Extent>,
    map: Option<Arc<ValueMap>>,
    /// Older versions of the event end before it.
    optional: bool,
}

impl Field {
    fn new(name: &str, of: Type) -> Self {
        Self { name: name.into(), of, count: None, length: None, map: None, optional: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Extent {
    Fixed(u16),
    /// The value of the field with this index.
    Field(usize),
    /// A 16-bit number precedes the data. For a string it counts bytes.
    Prefixed,
}

#[derive(Clone, Debug, PartialEq)]
enum Type {
    Unsigned(u8),
    Signed(u8),
    Hex(u8),
    Bool(u8),
    Pointer,
    /// A number of a pointer's size.
    Size,
    Float,
    Double,
    Wide,
    Narrow,
    Binary,
    Guid,
    FileTime,
    SystemTime,
    Sid,
    TokenUser,
    Port,
    Ipv4,
    Ipv6,
    SocketAddress,
    Struct(Vec<usize>),
    /// An NT path.
    Path,
    /// A pointer that the trace's FileIO events give a name to.
    FileKey,
    /// A number of ticks, and a raw timestamp, both shown as the milliseconds that have passed.
    Ticks,
    Since,
    /// The flag byte of a sample.
    SampleFlags,
    /// Its size is unknown, so decoding ends here.
    Unknown,
}

impl Field {
    /// From a `TDH_IN_TYPE`, with which TraceLogging's types agree.
    fn of_in_type(name: &str, in_type: u16) -> Self {
        let of = match in_type {
            1 | 22 | 300 | 304 | 306 => Type::Wide,
            2 | 23 | 301 | 305 | 307 => Type::Narrow,
            3 | 5 | 7 | 9 => Type::Signed(1 << ((in_type - 3) / 2)),
            4 | 6 | 8 | 10 => Type::Unsigned(1 << ((in_type - 4) / 2)),
            11 => Type::Float,
            12 => Type::Double,
            13 => Type::Bool(4),
            14 | 25 => Type::Binary,
            15 => Type::Guid,
            16 => Type::Pointer,
            17 => Type::FileTime,
            18 => Type::SystemTime,
            19 => Type::Sid,
            20 => Type::Hex(4),
            21 => Type::Hex(8),
            308 => Type::Size,
            310 => Type::TokenUser,
            _ => Type::Unknown,
        };
        let length = match in_type {
            22 | 23 | 25 | 300 | 301 => Some(Extent::Prefixed),
            306 | 307 => Some(Extent::Fixed(1)),
            _ => None,
        };
        Self { length, ..Self::new(name, of) }
    }

    fn show_as(&mut self, hint: Hint) {
        self.of = match (hint, self.of.clone()) {
            (Hint::Hex, Type::Unsigned(size) | Type::Signed(size)) => Type::Hex(size),
            (Hint::Bool, Type::Unsigned(size)) => Type::Bool(size),
            (Hint::Port, Type::Unsigned(2)) => Type::Port,
            (Hint::Ipv4, Type::Unsigned(4)) => Type::Ipv4,
            (Hint::Ipv6, Type::Binary) => {
                self.length.get_or_insert(Extent::Fixed(16));
                Type::Ipv6
            }
            (Hint::SocketAddress, Type::Binary) => Type::SocketAddress,
            (_, same) => same,
        };
    }
}

/// What the out-types, which differ between the sources of layouts, can ask for.
#[derive(Clone, Copy)]
enum Hint {
    None,
    Hex,
    Bool,
    Port,
    Ipv4,
    Ipv6,
    SocketAddress,
}

#[derive(Debug, Default)]
struct ValueMap {
    is_bit_map: bool,
    names: BTreeMap<u64, String>,
}

/// The layouts that a trace carries in records of their own, as they were stored.
#[derive(Default)]
pub struct Carried {
    event_infos: FxHashMap<Descriptor, Box<[u8]>>,
    value_maps: FxHashMap<(Uuid, String), Arc<ValueMap>>,
    /// By provider, process and the number of the chunk.
    manifest_chunks: BTreeMap<(Uuid, u32, u16), manifest::Chunk>,
    manifests: FxHashMap<Uuid, manifest::Manifest>,
}

impl Carried {
    /// The best layout of an event. `own` is its TraceLogging schema, if it has one.
    pub fn schema(&mut self, descriptor: &Descriptor, own: &[u8]) -> Option<Schema> {
        if let Some(schema) = Schema::of_tracelogging(own) {
            return Some(schema);
        }
        let built_in = Schema::built_in(descriptor);
        // The kernel's own descriptions lack what is joined in here, such as file names.
        if built_in.is_some() && descriptor.id.is_none() {
            return built_in;
        }
        let carried = self.event_info(descriptor).or_else(|| self.manifest_event(descriptor));
        match (carried, built_in) {
            // An event has one name, whether or not its file was merged.
            (Some(carried), Some(built_in)) => Some(Schema { name: built_in.name, ..carried }),
            (carried, built_in) => carried.or(built_in),
        }
    }
}

/// `Task/Opcode`, as Microsoft's tools name a manifest's event.
fn event_name(task: &str, opcode: &str) -> String {
    let (task, opcode) = (task.trim(), opcode.trim().trim_start_matches("win:"));
    match (task, opcode) {
        (_, "" | "Info") => task.into(),
        ("", _) => opcode.into(),
        _ => format!("{task}/{opcode}"),
    }
}
