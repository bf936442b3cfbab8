//! The real calls. They are type-checked against windows-sys, and have not run on real Windows.

mod consume;
mod system;

use std::ffi::c_void;
use std::fs::File;
use std::io::{Error, ErrorKind, Result};
use std::mem::offset_of;
use std::os::windows::ffi::OsStrExt;
use std::ptr::{null, null_mut};

use stackloom_etl::Record;
use stackloom_model::Nanos;
use stackloom_win32::{Process, text, wide};
use uuid::Uuid;
use windows_sys::Win32::Foundation::{
    ERROR_ACTIVE_CONNECTIONS, ERROR_INVALID_PARAMETER, ERROR_MORE_DATA, ERROR_NO_SYSTEM_RESOURCES,
    ERROR_TIMEOUT,
};
use windows_sys::Win32::System::Diagnostics::Etw::*;
use windows_sys::core::GUID;

use crate::{Control, Enable, Etw, Handle, Properties, Statistics};

// The plan writes these structures byte by byte.
const _: () = {
    assert!(offset_of!(EVENT_FILTER_EVENT_ID, Count) == 2);
    assert!(offset_of!(EVENT_FILTER_EVENT_ID, Events) == 4);
    assert!(offset_of!(EVENT_FILTER_EVENT_NAME, Level) == 16);
    assert!(offset_of!(EVENT_FILTER_EVENT_NAME, FilterIn) == 17);
    assert!(offset_of!(EVENT_FILTER_EVENT_NAME, NameCount) == 18);
    assert!(offset_of!(EVENT_FILTER_EVENT_NAME, Names) == 20);
    assert!(offset_of!(EVENT_FILTER_LEVEL_KW, Level) == 16);
    assert!(offset_of!(EVENT_FILTER_LEVEL_KW, FilterIn) == 17);
    assert!(size_of::<EVENT_FILTER_LEVEL_KW>() == 24);
};

/// The most characters in the name of a session or of its file.
const LONGEST_NAME: usize = 1024;
/// How long a provider is given to write its state.
const STATE_PATIENCE_MS: u32 = 2000;

pub struct Windows;

/// The properties, and the room behind them that ETW keeps their names in.
#[repr(C)]
#[derive(Clone)]
struct Block {
    properties: EVENT_TRACE_PROPERTIES,
    name: [u16; LONGEST_NAME + 1],
    file: [u16; LONGEST_NAME + 1],
}

impl Block {
    fn new() -> Self {
        let mut properties = EVENT_TRACE_PROPERTIES::default();
        properties.Wnode.BufferSize = size_of::<Self>() as u32;
        properties.Wnode.Flags = WNODE_FLAG_TRACED_GUID;
        properties.LoggerNameOffset = offset_of!(Self, name) as u32;
        properties.LogFileNameOffset = offset_of!(Self, file) as u32;
        Self { properties, name: [0; _], file: [0; _] }
    }

    fn pointer(&mut self) -> *mut EVENT_TRACE_PROPERTIES {
        std::ptr::from_mut(self).cast()
    }
}

impl Windows {
    /// The GUID of a provider that is registered on this machine.
    pub fn provider_guid(&self, name: &str) -> Option<Uuid> {
        system::providers().get(&name.to_lowercase()).copied()
    }
}

impl Etw for Windows {
    fn now(&self) -> Nanos {
        stackloom_win32::now()
    }

    fn session_names(&self) -> Vec<String> {
        // A machine can be set to allow more than 64, and refuses a list longer than it allows.
        let Some((names, count)) = list_sessions(64) else { return Vec::new() };
        let all = (count > 64).then(|| list_sessions(count)).flatten();
        all.map_or(names, |all| all.0)
    }

    fn is_running(&self, pid: u32) -> bool {
        match Process::open(pid, 0) {
            Ok(process) => !process.has_ended(),
            // Any other refusal is of a process that exists.
            Err(error) => error.raw_os_error() != Some(ERROR_INVALID_PARAMETER as i32),
        }
    }

    fn start(&self, name: &str, wanted: &Properties) -> Result<Handle> {
        system::allow_profiling();
        let mut block = Block::new();
        let properties = &mut block.properties;
        properties.Wnode.Guid = guid(Uuid::new_v4());
        properties.Wnode.ClientContext = wanted.clock;
        properties.BufferSize = wanted.buffer_kb;
        properties.MinimumBuffers = wanted.minimum_buffers;
        properties.MaximumBuffers = wanted.maximum_buffers;
        properties.MaximumFileSize = wanted.maximum_file_mb;
        properties.LogFileMode = wanted.log_file_mode;
        properties.EnableFlags = wanted.enable_flags;
        properties.FlushTimer = wanted.flush_seconds;
        match &wanted.file {
            None => properties.LogFileNameOffset = 0,
            Some(path) => {
                let path: Vec<u16> = path.as_os_str().encode_wide().chain([0]).collect();
                let room = block.file.get_mut(..path.len());
                room.ok_or(ErrorKind::InvalidFilename)?.copy_from_slice(&path);
            }
        }
        let mut handle = CONTROLTRACE_HANDLE { Value: 0 };
        // SAFETY: the name ends in a zero, and the block says its own size.
        match unsafe { StartTraceW(&mut handle, wide(name).as_ptr(), block.pointer()) } {
            ERROR_NO_SYSTEM_RESOURCES => Err(ErrorKind::QuotaExceeded.into()),
            status => check(status).map(|()| handle.Value),
        }
    }

    fn control(&self, name: &str, control: Control) -> Result<Statistics> {
        let code = match control {
            Control::Flush => EVENT_TRACE_CONTROL_FLUSH,
            Control::Stop => EVENT_TRACE_CONTROL_STOP,
        };
        let (mut block, by_name) = (Block::new(), CONTROLTRACE_HANDLE { Value: 0 });
        // SAFETY: the name ends in a zero, and the block says its own size.
        match unsafe { ControlTraceW(by_name, wide(name).as_ptr(), block.pointer(), code) } {
            // It was done, and only the names did not fit.
            ERROR_MORE_DATA => {}
            // It is stopping already.
            ERROR_ACTIVE_CONNECTIONS if control == Control::Stop => {}
            status => check(status)?,
        }
        let now = &block.properties;
        let bytes = |buffers: u32| u64::from(buffers) * u64::from(now.BufferSize) * 1024;
        Ok(Statistics {
            events_lost: now.EventsLost,
            buffers_lost: now.LogBuffersLost.saturating_add(now.RealTimeBuffersLost),
            bytes_in_use: bytes(now.NumberOfBuffers.saturating_sub(now.FreeBuffers)),
            bytes: bytes(now.MaximumBuffers),
        })
    }

    fn swap_sample_interval(&self, interval: u32) -> Result<u32> {
        // Source 0 is the timer, and handle 0 the machine.
        let mut former = TRACE_PROFILE_INTERVAL { Source: 0, Interval: 0 };
        let (machine, size) = (CONTROLTRACE_HANDLE { Value: 0 }, size_of_val(&former) as u32);
        let (class, into) = (TraceSampledProfileIntervalInfo, (&raw mut former).cast());
        // SAFETY: `size` is that of the structure which this class takes.
        check(unsafe { TraceQueryInformation(machine, class, into, size, null_mut()) })?;
        set_information(0, class, &[TRACE_PROFILE_INTERVAL { Source: 0, Interval: interval }])?;
        Ok(former.Interval)
    }

    fn set_kernel_stacks(&self, session: Handle, events: &[(Uuid, u8)]) -> Result<()> {
        let events = events.iter().map(|&(class, opcode)| CLASSIC_EVENT_ID {
            EventGuid: guid(class),
            Type: opcode,
            Reserved: [0; _],
        });
        set_information(session, TraceStackTracingInfo, &events.collect::<Vec<_>>())
    }

    fn set_kernel_flags(&self, session: Handle, groups: [u32; 8]) -> Result<()> {
        set_information(session, TraceSystemTraceEnableFlagsInfo, &groups)
    }

    fn enable(&self, session: Handle, provider: &Enable, code: u32) -> Result<()> {
        let filters = provider.filters.iter().map(|filter| EVENT_FILTER_DESCRIPTOR {
            Ptr: filter.data.as_ptr() as u64,
            Size: filter.data.len() as u32,
            Type: filter.kind,
        });
        let mut filters: Vec<_> = filters.collect();
        let parameters = ENABLE_TRACE_PARAMETERS {
            Version: ENABLE_TRACE_PARAMETERS_VERSION_2,
            EnableProperty: provider.properties,
            EnableFilterDesc: if filters.is_empty() { null_mut() } else { filters.as_mut_ptr() },
            FilterDescCount: filters.len() as u32,
            ..Default::default()
        };
        let is_enabling = code == EVENT_CONTROL_CODE_ENABLE_PROVIDER;
        let parameters = if is_enabling { &raw const parameters } else { null() };
        let patience = if code == EVENT_CONTROL_CODE_CAPTURE_STATE { STATE_PATIENCE_MS } else { 0 };
        let (session, id) = (CONTROLTRACE_HANDLE { Value: session }, guid(provider.guid));
        let Enable { level, keywords, .. } = *provider;
        // SAFETY: the parameters and their filters outlive the call.
        match unsafe {
            EnableTraceEx2(session, &id, code, level, keywords, 0, patience, parameters)
        } {
            // The request stands; only some process was slow to answer it.
            ERROR_TIMEOUT => Ok(()),
            status => check(status),
        }
    }

    fn open(&self, name: &str) -> Result<Handle> {
        consume::open(name)
    }

    fn process(&self, consumer: Handle, take: &mut dyn FnMut(&Record)) -> Result<()> {
        consume::process(consumer, take)
    }

    fn close(&self, consumer: Handle) {
        // SAFETY: it takes no pointer, and may be called while another thread processes.
        unsafe { CloseTrace(PROCESSTRACE_HANDLE { Value: consumer }) };
    }

    fn write_event(&self, provider: Uuid) -> Result<()> {
        let (mut handle, event) = (0, EVENT_DESCRIPTOR { Id: 1, Level: 4, ..Default::default() });
        // SAFETY: there is no callback and no payload, and the handle is used only in between.
        unsafe {
            check(EventRegister(&guid(provider), None, null(), &mut handle))?;
            let status = EventWriteTransfer(handle, &event, null(), null(), 0, null());
            EventUnregister(handle);
            check(status)
        }
    }

    fn open_file(&self, nt_path: &str) -> Result<File> {
        File::open(format!(r"\\?\GLOBALROOT{nt_path}"))
    }
}

/// The names of up to `room` sessions, and how many there are.
fn list_sessions(room: u32) -> Option<(Vec<String>, u32)> {
    let (mut blocks, mut count) = (vec![Block::new(); room as usize], 0);
    let mut pointers: Vec<_> = blocks.iter_mut().map(Block::pointer).collect();
    // SAFETY: there are `room` pointers, each to a block that says its own size.
    let status = unsafe { QueryAllTracesW(pointers.as_mut_ptr(), room, &mut count) };
    let names = blocks.iter().take(count as usize).map(|block| text(&block.name));
    matches!(status, 0 | ERROR_MORE_DATA).then(|| (names.collect(), count))
}

fn set_information<T>(session: Handle, class: TRACE_QUERY_INFO_CLASS, items: &[T]) -> Result<()> {
    let (session, size) = (CONTROLTRACE_HANDLE { Value: session }, size_of_val(items) as u32);
    // SAFETY: the call only reads, and no more than `size` bytes.
    check(unsafe { TraceSetInformation(session, class, items.as_ptr().cast::<c_void>(), size) })
}

fn check(status: u32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::from_raw_os_error(status as i32)) }
}

fn guid(id: Uuid) -> GUID {
    GUID::from_u128(id.as_u128())
}

fn uuid(id: &GUID) -> Uuid {
    Uuid::from_fields(id.data1, id.data2, id.data3, &id.data4)
}
