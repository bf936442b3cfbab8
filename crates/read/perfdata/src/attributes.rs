//! What a perf sample holds beyond the event model, as [`stackloom_model::Event::attributes`].
//!
//! Each part is an entry of bytes, so that a consumer pays only for those that it looks into.

use bytemuck::{Pod, Zeroable};
use stackloom_model::{Cursor, Fields, Tagged, Value};

use crate::format::words;

/// Attributes of a sampled event's type: its `perf_event_attr`, its name as the user wrote it, and
/// the architecture, which gives registers their names.
pub const ATTR: &str = "attr";
pub const EVENT_NAME: &str = "ev_name";
pub const ARCH: &str = "arch";
/// A word for each of the event's counters, by which records refer to it.
pub const EVENT_IDS: &str = "ids";

/// The field of a payload that holds the raw data of an event that is no tracepoint.
pub const RAW_FIELD: &str = "raw";

/// The names of the events that stand for records other than samples.
pub const CONTEXT_SWITCH: &str = "context_switch";
pub const THROTTLE: &str = "throttle";
pub const UNTHROTTLE: &str = "unthrottle";
pub const STAT: &str = "stat";
pub const STAT_INTERVAL: &str = "stat_interval";

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Numbers {
    pub ip: u64,
    pub period: u64,
    pub addr: u64,
    pub physical_address: u64,
    pub weight: u64,
    pub transaction: u64,
    pub data_source: u64,
    pub time_enabled: u64,
    pub time_running: u64,
    pub cpu_mode: u64,
}

/// The kernel's numbers for a sample's counter. One that was not recorded is `u64::MAX`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Ids {
    pub id: u64,
    pub stream_id: u64,
}

/// Every part of `perf_mem_data_src` says "not available".
pub const NO_DATA_SOURCE: u64 = 0x508_0021;

/// A part that was not recorded is empty.
#[derive(Clone, Copy, Default)]
pub struct SampleAttributes<'a> {
    pub numbers: Numbers,
    pub ids: Option<Ids>,
    /// The encoded [`Location`] of `ip`.
    pub location: &'a [u8],
    /// The same for `addr`, if that is an address which can have a name.
    pub addr_location: Option<&'a [u8]>,
    /// Three words for each counter that was read: its id, its value and its lost samples.
    pub counters: &'a [u8],
    /// Encoded [`Branch`]es.
    pub branches: &'a [u8],
    /// A word for each bit in the attr's masks.
    pub interrupt_registers: &'a [u8],
    pub user_registers: &'a [u8],
}

impl<'a> SampleAttributes<'a> {
    #[inline]
    pub(crate) fn encode(&self, out: &mut Tagged) {
        out.bytes("sample", bytemuck::bytes_of(&self.numbers));
        if let Some(ids) = &self.ids {
            out.bytes("ids", bytemuck::bytes_of(ids));
        }
        if let Some(location) = self.addr_location {
            out.bytes("addr_at", location);
        }
        let parts = [
            ("at", self.location),
            ("counters", self.counters),
            ("branches", self.branches),
            ("iregs", self.interrupt_registers),
            ("uregs", self.user_registers),
        ];
        for (name, bytes) in parts.into_iter().filter(|part| !part.1.is_empty()) {
            out.bytes(name, bytes);
        }
    }

    /// Nothing, for an event that is no perf sample.
    #[inline]
    pub fn decode(mut fields: Fields<'a>) -> Option<Self> {
        let ("sample", Value::Bytes(numbers)) = fields.next()? else { return None };
        let mut decoded =
            Self { numbers: bytemuck::try_pod_read_unaligned(numbers).ok()?, ..Self::default() };
        for (name, value) in fields {
            let Value::Bytes(bytes) = value else { continue };
            match name {
                "at" => decoded.location = bytes,
                "ids" => decoded.ids = bytemuck::try_pod_read_unaligned(bytes).ok(),
                "addr_at" => decoded.addr_location = Some(bytes),
                "counters" => decoded.counters = bytes,
                "branches" => decoded.branches = bytes,
                "iregs" => decoded.interrupt_registers = bytes,
                "uregs" => decoded.user_registers = bytes,
                _ => {}
            }
        }
        Some(decoded)
    }
}

/// The little-endian words of a part.
pub fn words_of(part: &[u8]) -> impl Iterator<Item = u64> {
    words(part)
}

/// The mapping that holds an address, and the symbol there, which is never an inlined function.
#[derive(Clone, Copy, Debug, Default)]
pub struct Location<'a> {
    pub path: &'a str,
    pub build_id: &'a str,
    pub map_start: u64,
    pub map_end: u64,
    pub map_offset: u64,
    /// Its name, and the address's offset in it.
    pub symbol: Option<(&'a str, u64)>,
    /// As in [`stackloom_model::Site`].
    pub symbol_start: u64,
    pub symbol_end: u64,
}

impl<'a> Location<'a> {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let (symbol, offset) = self.symbol.unwrap_or_default();
        out.extend(
            [self.map_start, self.map_end, self.map_offset, offset]
                .map(u64::to_le_bytes)
                .as_flattened(),
        );
        for text in [self.path, self.build_id, symbol] {
            put_sized(out, text.as_bytes());
        }
        out.extend([self.symbol_start, self.symbol_end].map(u64::to_le_bytes).as_flattened());
    }

    /// Nothing, for an address outside all mappings.
    pub fn decode(bytes: &'a [u8]) -> Option<Self> {
        let cursor = &mut Cursor::new(bytes);
        let [map_start, map_end, map_offset, offset] =
            [cursor.u64()?, cursor.u64()?, cursor.u64()?, cursor.u64()?];
        let mut text = || str::from_utf8(cursor.sized()?).ok();
        let (path, build_id, symbol) = (text()?, text()?, text()?);
        let symbol = (!symbol.is_empty()).then_some((symbol, offset));
        // Traces that release 0.1.0 converted lack these.
        let symbol_start = cursor.u64().unwrap_or(0);
        let symbol_end = cursor.u64().unwrap_or(0);
        Some(Self {
            path,
            build_id,
            map_start,
            map_end,
            map_offset,
            symbol,
            symbol_start,
            symbol_end,
        })
    }
}

#[derive(Clone, Copy)]
pub struct Branch<'a> {
    pub from: u64,
    pub to: u64,
    /// The bit fields of `perf_branch_entry`.
    pub flags: u64,
    /// Encoded [`Location`]s.
    pub from_location: &'a [u8],
    pub to_location: &'a [u8],
}

impl<'a> Branch<'a> {
    pub fn is_mispredicted(&self) -> bool {
        self.flags & 1 != 0
    }

    pub fn is_predicted(&self) -> bool {
        self.flags & 1 << 1 != 0
    }

    pub fn is_in_transaction(&self) -> bool {
        self.flags & 1 << 2 != 0
    }

    pub fn is_abort(&self) -> bool {
        self.flags & 1 << 3 != 0
    }

    /// Since the branch before.
    pub fn cycles(&self) -> u64 {
        self.flags >> 4 & 0xffff
    }

    /// `PERF_BR_*`.
    pub fn kind(&self) -> u64 {
        self.flags >> 20 & 0xf
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.extend([self.from, self.to, self.flags].map(u64::to_le_bytes).as_flattened());
        put_sized(out, self.from_location);
        put_sized(out, self.to_location);
    }

    pub fn decode_all(bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        let mut cursor = Cursor::new(bytes);
        std::iter::from_fn(move || {
            Some(Self {
                from: cursor.u64()?,
                to: cursor.u64()?,
                flags: cursor.u64()?,
                from_location: cursor.sized()?,
                to_location: cursor.sized()?,
            })
        })
    }
}

fn put_sized(out: &mut Vec<u8>, bytes: &[u8]) {
    out.extend((bytes.len() as u32).to_le_bytes());
    out.extend(bytes);
}
