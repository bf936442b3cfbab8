//! The Python provider's registration with ETW. It has not run on real Windows.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::null;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32};

use windows_sys::Win32::System::Diagnostics::Etw::*;
use windows_sys::core::GUID;

use super::{Event, TRAITS, Writer};
use crate::{Events, PYTHON_GUID};

/// Marks an event as one that describes itself.
const TRACELOGGING_CHANNEL: u8 = 11;

static WANTED: AtomicU8 = AtomicU8::new(0);
/// Counts the sessions' requests. After each, some session may not know the functions.
static REQUESTS: AtomicU32 = AtomicU32::new(0);

/// Never given back: Python does not unload an extension module.
static HANDLE: LazyLock<REGHANDLE> = LazyLock::new(|| {
    let (guid, mut handle) = (GUID::from_u128(PYTHON_GUID.as_u128()), 0);
    // SAFETY: the callback lasts as long as the process, and the length is that of the traits.
    unsafe {
        if EventRegister(&guid, Some(on_request), null(), &mut handle) == 0 {
            let (traits, len) = (TRAITS.as_ptr().cast(), TRAITS.len() as u32);
            EventSetInformation(handle, EventProviderSetTraits, traits, len);
        }
    }
    handle
});

/// The level and the keywords are those of all sessions together.
extern "system" fn on_request(
    _: *const GUID,
    code: u32,
    level: u8,
    keywords: u64,
    _: u64,
    _: *const EVENT_FILTER_DESCRIPTOR,
    _: *mut c_void,
) {
    let admits = |_: &str, own_level, keyword| {
        (level == 0 || own_level <= level) && (keywords == 0 || keywords & keyword != 0)
    };
    REQUESTS.fetch_add(1, Relaxed);
    match code {
        EVENT_CONTROL_CODE_DISABLE_PROVIDER => WANTED.store(0, Relaxed),
        EVENT_CONTROL_CODE_ENABLE_PROVIDER => WANTED.store(Events::matching(admits).0, Relaxed),
        _ => {}
    }
}

/// What ETW's sessions listen to. The first call registers the provider.
#[inline]
pub fn wanted() -> Events {
    LazyLock::force(&HANDLE);
    Events(WANTED.load(Relaxed))
}

type ThreadWriter = Writer<fn(&Event)>;

/// Gives `events` this thread's writer, and the thread's id.
#[cold]
pub fn write(events: impl FnOnce(&mut ThreadWriter, u32)) {
    thread_local! {
        static WRITER: RefCell<(u32, ThreadWriter)> = RefCell::new((0, Writer::new(send)));
    }
    // A thread that is being torn down has no writer.
    let _ = WRITER.try_with(|writer| {
        let ((known_requests, writer), requests) =
            (&mut *writer.borrow_mut(), REQUESTS.load(Relaxed));
        if std::mem::replace(known_requests, requests) != requests {
            writer.defined.clear();
        }
        // SAFETY: it has no arguments.
        events(writer, unsafe { windows_sys::Win32::System::Threading::GetCurrentThreadId() });
    });
}

fn send(event: &Event) {
    let descriptor = EVENT_DESCRIPTOR {
        Channel: TRACELOGGING_CHANNEL,
        Level: event.level,
        Opcode: event.opcode,
        Keyword: event.keyword,
        ..Default::default()
    };
    let parts = [
        (TRAITS, EVENT_DATA_DESCRIPTOR_TYPE_PROVIDER_METADATA),
        (&event.metadata, EVENT_DATA_DESCRIPTOR_TYPE_EVENT_METADATA),
        (&event.data, EVENT_DATA_DESCRIPTOR_TYPE_NONE),
    ];
    let parts = parts.map(|(bytes, kind)| EVENT_DATA_DESCRIPTOR {
        Ptr: bytes.as_ptr() as u64,
        Size: bytes.len() as u32,
        Anonymous: EVENT_DATA_DESCRIPTOR_0 { Reserved: kind },
    });
    // SAFETY: the parts outlive the call. A session counts the events that it has no room for.
    unsafe { EventWriteTransfer(*HANDLE, &descriptor, null(), null(), 3, parts.as_ptr()) };
}
