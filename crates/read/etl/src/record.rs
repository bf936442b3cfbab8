//! One ETW record, whichever header it came under and whatever delivered it.

use std::hash::{BuildHasher, Hash, Hasher};

use rustc_hash::FxBuildHasher;
use stackloom_model::Nanos;
use uuid::Uuid;

use crate::Clock;
use crate::cursor::Cursor;

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub clock: &'a Clock,
    pub ticks: u64,
    pub cpu: u16,
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    pub descriptor: Descriptor,
    pub level: u8,
    pub task: u16,
    pub keywords: u64,
    pub activity: Uuid,
    /// Of the code that wrote the record: a 32-bit process has 4 in a 64-bit trace.
    pub pointer_size: u8,
    pub items: Items<'a>,
    pub payload: &'a [u8],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Descriptor {
    /// A provider's GUID, or a classic event's class.
    pub provider: Uuid,
    /// Classic events have none, and go by their opcode.
    pub id: Option<u16>,
    pub opcode: u8,
    pub version: u8,
}

/// A record's extended data. What it lacks is empty.
#[derive(Clone, Copy, Default)]
pub struct Items<'a> {
    pub related_activity: Option<Uuid>,
    pub schema: &'a [u8],
    pub provider_traits: &'a [u8],
    pub stack: Option<Cursor<'a>>,
}

impl<'a> Items<'a> {
    /// Takes an item of the given `EVENT_HEADER_EXT_TYPE_*`.
    pub fn add(&mut self, item_type: u16, data: &'a [u8]) {
        // A stack starts with an id that matches its halves.
        let stack = |pointer_size| Some(Cursor::with_pointers(data.get(8..)?, pointer_size));
        match item_type {
            1 => self.related_activity = Cursor::new(data).guid(),
            5 => self.stack = stack(4),
            6 => self.stack = stack(8),
            11 => self.schema = data,
            12 => self.provider_traits = data,
            _ => {}
        }
    }
}

/// Equal for records of one type and layout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TypeKey {
    pub descriptor: Descriptor,
    /// TraceLogging events often share one descriptor, and differ only in their schemas.
    schema_hash: u64,
}

/// Every record is looked up by its key, so that is hashed as one word.
impl Hash for TypeKey {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Descriptor { provider, id, opcode, .. } = self.descriptor;
        let number = u64::from(id.unwrap_or(0)) << 8 | u64::from(opcode);
        hasher.write_u64(provider.as_u64_pair().0 ^ number ^ self.schema_hash);
    }
}

impl TypeKey {
    /// All of it, in registers. Comparing keys as they lie in memory loads several fields at
    /// once that were just stored one by one, and that stalls the processor.
    #[inline(always)]
    pub(crate) fn words(&self) -> [u64; 4] {
        let Descriptor { provider, id, opcode, version } = self.descriptor;
        let id = id.map_or(0, |id| u64::from(id) + 1);
        let number = u64::from(opcode) | id << 8 | u64::from(version) << 32;
        let (front, back) = provider.as_u64_pair();
        [front, back, number, self.schema_hash]
    }
}

impl<'a> Record<'a> {
    /// A 64-bit record whose header names no thread.
    #[inline]
    pub fn bare(clock: &'a Clock, ticks: u64, descriptor: Descriptor, payload: &'a [u8]) -> Self {
        Self {
            clock,
            ticks,
            cpu: 0,
            pid: None,
            tid: None,
            descriptor,
            level: 0,
            task: 0,
            keywords: 0,
            activity: Uuid::nil(),
            pointer_size: 8,
            items: Items::default(),
            payload,
        }
    }

    #[inline]
    pub fn time(&self) -> Nanos {
        self.clock.time(self.ticks)
    }

    #[inline]
    pub(crate) fn cursor(&self) -> Cursor<'a> {
        Cursor::with_pointers(self.payload, self.pointer_size.into())
    }

    #[inline(always)]
    pub(crate) fn type_key(&self) -> TypeKey {
        let schema_hash = match self.items.schema {
            [] => 0,
            schema => FxBuildHasher.hash_one(schema),
        };
        TypeKey { descriptor: self.descriptor, schema_hash }
    }
}
