//! The headers under which records are stored in a buffer.

use uuid::Uuid;

use crate::cursor::Cursor;
use crate::providers::kernel_class;
use crate::{Clock, Descriptor, Items, Record};

/// The records of one buffer. They end early where they are damaged.
pub struct Records<'a> {
    bytes: &'a [u8],
    offset: usize,
    /// Filled in place, since moving each record costs as much as parsing it. A WPP message
    /// without a time keeps that of the record before.
    record: Record<'a>,
}

impl<'a> Records<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8], clock: &'a Clock, cpu: u16, ticks: u64) -> Self {
        let record = Record { cpu, ..Record::bare(clock, ticks, Descriptor::default(), &[]) };
        Self { bytes, offset: 0, record }
    }

    /// After the last record: whether anything but padding follows.
    pub fn is_damaged(&self) -> bool {
        self.bytes.get(self.offset..).is_some_and(|rest| rest.iter().take(4).any(|&b| b != 0xff))
    }

    /// The next record, and the bytes that it was parsed from.
    #[inline(always)]
    pub fn advance(&mut self) -> Option<(&Record<'a>, &'a [u8])> {
        let bytes = self.bytes.get(self.offset..)?;
        let first: [u8; 8] = *bytes.first_chunk()?;
        let kind = first[2];
        let size_at = if first[3] == 0xc0 && matches!(kind, 1..=4 | 0x10 | 0x11) { 4 } else { 0 };
        let size = usize::from(u16::from_le_bytes([first[size_at], first[size_at + 1]]));
        let (mut cursor, record) = (Cursor::new(bytes.get(8..size)?), &mut self.record);
        (record.pid, record.tid, record.items) = (None, None, Items::default());
        (record.level, record.task, record.keywords, record.activity) = (0, 0, 0, Uuid::nil());
        record.pointer_size = if matches!(kind, 1 | 3 | 0x0a | 0x0b | 0x10 | 0x12) { 4 } else { 8 };
        match (first[3], kind) {
            (0xc0, 1..=4 | 0x10 | 0x11) => kernel(first, &mut cursor, record)?,
            (0xc0, 0x12 | 0x13) => modern(first, &mut cursor, record)?,
            (0xc0, 0x0a | 0x0b | 0x14 | 0x15) => classic(first, &mut cursor, record)?,
            (0x90, _) => cursor = message(first, cursor, record)?,
            _ => return None,
        }
        record.payload = cursor.rest;
        self.offset += size.next_multiple_of(8);
        Some((record, &bytes[..size]))
    }
}

#[inline(always)]
fn ids(cursor: &mut Cursor, record: &mut Record) -> Option<()> {
    let known = |id| (id != u32::MAX).then_some(id);
    (record.tid, record.pid) = (known(cursor.u32()?), known(cursor.u32()?));
    Some(())
}

/// The system, compact and perfinfo headers.
#[inline(always)]
fn kernel(first: [u8; 8], cursor: &mut Cursor, record: &mut Record) -> Option<()> {
    let [version, extras, kind, _, _, _, opcode, group] = first;
    if kind <= 4 {
        ids(cursor, record)?;
    }
    record.ticks = cursor.u64()?;
    // The thread's CPU times, hardware counters and a PEBS index may follow.
    let words = usize::from(kind <= 2) + usize::from(extras & 7) + usize::from(extras >> 7);
    cursor.skip(8 * words)?;
    let provider = kernel_class(group, opcode);
    record.descriptor = Descriptor { provider, id: None, opcode, version };
    Some(())
}

/// The classic header, and the instance header that extends it.
#[inline(always)]
fn classic(first: [u8; 8], cursor: &mut Cursor, record: &mut Record) -> Option<()> {
    let [_, _, kind, _, opcode, level, version, _] = first;
    ids(cursor, record)?;
    (record.ticks, record.level) = (cursor.u64()?, level);
    record.descriptor = Descriptor { provider: cursor.guid()?, id: None, opcode, version };
    cursor.skip(if matches!(kind, 0x0b | 0x15) { 32 } else { 8 })?;
    Some(())
}

/// The header of manifest and TraceLogging events.
#[inline(always)]
fn modern<'a>(first: [u8; 8], cursor: &mut Cursor<'a>, record: &mut Record<'a>) -> Option<()> {
    ids(cursor, record)?;
    record.ticks = cursor.u64()?;
    let (provider, id) = (cursor.guid()?, cursor.u16()?);
    let [version, _channel, level, opcode] = cursor.array()?;
    record.descriptor = Descriptor { provider, id: Some(id), opcode, version };
    (record.level, record.task, record.keywords) = (level, cursor.u16()?, cursor.u64()?);
    record.activity = cursor.skip(8)?.guid()?;
    let mut has_item = first[4] & 1 == 1;
    while has_item {
        let (size, item_type) = (usize::from(cursor.u16()?), cursor.u16()?);
        has_item = cursor.u16()? & 1 == 1;
        let len = usize::from(cursor.u16()?);
        record.items.add(item_type, cursor.take(size.checked_sub(8)?)?.get(..len)?);
    }
    Some(())
}

/// A WPP message, whose options say which parts of a header it has. Gives what follows them.
fn message<'a>(first: [u8; 8], mut cursor: Cursor<'a>, record: &mut Record) -> Option<Cursor<'a>> {
    record.descriptor = Descriptor::default();
    let (number, options) = (u16::from_le_bytes([first[4], first[5]]), first[6]);
    if options & 0x01 != 0 {
        cursor.skip(4)?;
    }
    if options & 0x04 != 0 {
        record.descriptor.provider = Uuid::from_fields(cursor.u32()?, 0, 0, &[0; 8]);
    } else if options & 0x02 != 0 {
        record.descriptor.provider = cursor.guid()?;
    }
    if options & 0x08 != 0 {
        record.ticks = cursor.u64()?;
    }
    if options & 0x20 != 0 {
        ids(&mut cursor, record)?;
    }
    match u8::try_from(number) {
        Ok(opcode) => record.descriptor.opcode = opcode,
        Err(_) => record.descriptor.id = Some(number),
    }
    Some(cursor)
}

/// Appends a CSwitch record under a perfinfo header.
pub fn write_switch(out: &mut Vec<u8>, ticks: u64, payload: &[u8; 24]) {
    out.extend_from_slice(&[2, 0, 0x11, 0xc0, 40, 0, 36, 5]);
    out.extend_from_slice(&ticks.to_le_bytes());
    out.extend_from_slice(payload);
}
