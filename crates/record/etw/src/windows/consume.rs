//! `EVENT_RECORD`s as the records that a merged `.etl` file would hold.

use std::cell::Cell;
use std::ffi::c_void;
use std::io::{Error, Result};
use std::ptr::{null, null_mut};

use rustc_hash::FxHashSet;
use stackloom_etl::providers::{EVENT_METADATA, SYSTEM_CONFIG_EX};
use stackloom_etl::{Descriptor, Items, Record};
use stackloom_win32::wide;
use uuid::Uuid;
use windows_sys::Win32::Foundation::{ERROR_CANCELLED, ERROR_WMI_INSTANCE_NOT_FOUND};
use windows_sys::Win32::System::Diagnostics::Etw::*;

use super::{check, system, uuid};
use crate::Handle;

/// The opcodes under which merging adds a volume's drive letter, and an event's layout.
const VOLUME_MAPPING: u8 = 35;
const EVENT_INFO: u8 = 32;

struct Receiver<'a> {
    take: &'a mut dyn FnMut(&Record),
    /// The events whose layout has been asked for.
    described: FxHashSet<Descriptor>,
}

thread_local! {
    /// The [`Receiver`], while this thread is in `ProcessTrace`, which calls back on it.
    static RECEIVER: Cell<*mut c_void> = const { Cell::new(null_mut()) };
}

pub fn open(name: &str) -> Result<Handle> {
    let mut name = wide(name);
    let mut log = EVENT_TRACE_LOGFILEW { LoggerName: name.as_mut_ptr(), ..Default::default() };
    log.Anonymous1.ProcessTraceMode = PROCESS_TRACE_MODE_REAL_TIME
        | PROCESS_TRACE_MODE_EVENT_RECORD
        | PROCESS_TRACE_MODE_RAW_TIMESTAMP;
    log.Anonymous2.EventRecordCallback = Some(on_record);
    // SAFETY: the name ends in a zero, and the call copies what it keeps.
    match unsafe { OpenTraceW(&mut log) }.Value {
        u64::MAX => Err(Error::last_os_error()),
        handle => Ok(handle),
    }
}

pub fn process(consumer: Handle, take: &mut dyn FnMut(&Record)) -> Result<()> {
    for (device, drive) in system::volumes() {
        let names = [wide(&device), wide(&drive)].concat();
        let payload: Vec<u8> = names.into_iter().flat_map(u16::to_le_bytes).collect();
        take(&made_up(SYSTEM_CONFIG_EX, VOLUME_MAPPING, 0, &payload));
    }
    let mut receiver = Receiver { take, described: FxHashSet::default() };
    RECEIVER.set((&raw mut receiver).cast());
    // SAFETY: there is one handle, and no bounds in time.
    let status =
        unsafe { ProcessTrace(&PROCESSTRACE_HANDLE { Value: consumer }, 1, null(), null()) };
    RECEIVER.set(null_mut());
    match status {
        // The consumer was closed, or the session had stopped.
        ERROR_CANCELLED | ERROR_WMI_INSTANCE_NOT_FOUND => Ok(()),
        status => check(status),
    }
}

unsafe extern "system" fn on_record(event: *mut EVENT_RECORD) {
    // SAFETY: the receiver is set only while it lives, and nothing else uses it meanwhile. ETW
    // keeps the event and all that it points to valid until this returns.
    unsafe {
        let Some(receiver) = RECEIVER.get().cast::<Receiver>().as_mut() else { return };
        let record = record_of(&*event);
        let has_manifest = record.descriptor.id.is_some() && record.items.schema.is_empty();
        if has_manifest
            && receiver.described.insert(record.descriptor)
            && let Some(layout) = system::event_information(&*event)
        {
            (receiver.take)(&made_up(EVENT_METADATA, EVENT_INFO, record.ticks, &layout));
        }
        (receiver.take)(&record);
    }
}

/// # Safety
/// The pointers in `event` must be valid for the lengths beside them.
unsafe fn record_of(event: &EVENT_RECORD) -> Record<'_> {
    let (header, described) = (&event.EventHeader, &event.EventHeader.EventDescriptor);
    let has = |flag: u32| u32::from(header.Flags) & flag != 0;
    let known = |id| (id != u32::MAX).then_some(id);
    let mut items = Items::default();
    // SAFETY: the caller vouches for the pointers, and the union holds only integers.
    let (payload, processor) = unsafe {
        for item in slice(event.ExtendedData, event.ExtendedDataCount) {
            items.add(item.ExtType, slice(item.DataPtr as *const u8, item.DataSize));
        }
        let processor = event.BufferContext.Anonymous.ProcessorIndex;
        (slice(event.UserData.cast::<u8>(), event.UserDataLength), processor)
    };
    Record {
        clock: system::clock(),
        ticks: header.TimeStamp as u64,
        cpu: if has(EVENT_HEADER_FLAG_PROCESSOR_INDEX) { processor } else { processor & 0xff },
        pid: known(header.ProcessId),
        tid: known(header.ThreadId),
        descriptor: Descriptor {
            provider: uuid(&header.ProviderId),
            id: (!has(EVENT_HEADER_FLAG_CLASSIC_HEADER)).then_some(described.Id),
            opcode: described.Opcode,
            version: described.Version,
        },
        level: described.Level,
        task: described.Task,
        keywords: described.Keyword,
        activity: uuid(&header.ActivityId),
        pointer_size: if has(EVENT_HEADER_FLAG_32_BIT_HEADER) { 4 } else { 8 },
        items,
        payload,
    }
}

/// # Safety
/// As [`std::slice::from_raw_parts`], but an empty one may start at null.
unsafe fn slice<'a, T>(start: *const T, len: u16) -> &'a [T] {
    // SAFETY: the caller vouches for it.
    if start.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(start, len.into()) } }
}

fn made_up(provider: Uuid, opcode: u8, ticks: u64, payload: &[u8]) -> Record<'_> {
    Record::bare(
        system::clock(),
        ticks,
        Descriptor { provider, opcode, ..Descriptor::default() },
        payload,
    )
}
