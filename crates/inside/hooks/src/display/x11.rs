//! The Present extension's `CompleteNotify` events, which any client may select on a window.
//!
//! Mesa's hardware drivers present through it, and give a swap chain's Nth present the serial N.
//! Other drivers cause no such events, and then no frame gets a display time.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;

use stackloom_provider::PresentNews;

use super::{Report, Window, displayed};
use crate::linker::{Address, Library};
use crate::table::Table;

const COMPLETE_NOTIFY_MASK: u32 = 2;
const KIND_PIXMAP: u8 = 0;
const MODE_SKIP: u8 = 2;
/// Looking at the queue is a system call, so one that is of no use is emptied once in this many.
const IDLE_PERIOD: u32 = 256;

/// By connection and window. A selection is never undone: the program may have reopened the
/// display, where the same id means something else. So a window's later swap chains reuse it.
static QUEUES: Table<(Address, u32), Address> = Table::new();

#[repr(C, packed)]
struct CompleteNotify {
    head: [u8; 10],
    kind: u8,
    mode: u8,
    selection_and_window: [u32; 2],
    serial: u32,
    microseconds: i64,
}

struct Xcb {
    extension: Address,
    extension_data: unsafe extern "C" fn(Address, Address) -> *const [u8; 12],
    generate_id: unsafe extern "C" fn(Address) -> u32,
    select_input: unsafe extern "C" fn(Address, u32, u32, u32) -> u32,
    discard_reply: unsafe extern "C" fn(Address, u32),
    register: unsafe extern "C" fn(Address, Address, u32, *mut u32) -> Address,
    poll: unsafe extern "C" fn(Address, Address) -> *mut CompleteNotify,
    of_display: Option<unsafe extern "C" fn(Address) -> Address>,
}

impl Xcb {
    /// A driver that uses the extension has loaded these libraries.
    fn get() -> Option<&'static Self> {
        static FOUND: OnceLock<Xcb> = OnceLock::new();
        if let Some(found) = FOUND.get() {
            return Some(found);
        }
        let library = Library::loaded(c"libxcb-present.so.0")?;
        // SAFETY: the types are those of xcb's headers. A cookie is a struct of one integer.
        let found = unsafe {
            Self {
                extension: library.find(c"xcb_present_id")?,
                extension_data: library.function(c"xcb_get_extension_data")?,
                generate_id: library.function(c"xcb_generate_id")?,
                select_input: library.function(c"xcb_present_select_input_checked")?,
                discard_reply: library.function(c"xcb_discard_reply")?,
                register: library.function(c"xcb_register_for_special_xge")?,
                poll: library.function(c"xcb_poll_for_special_event")?,
                of_display: Library::loaded(c"libX11-xcb.so.1")
                    .and_then(|library| library.function(c"XGetXCBConnection")),
            }
        };
        Some(FOUND.get_or_init(|| found))
    }

    fn place(&self, window: Window) -> Option<(Address, u32)> {
        match window {
            Window::Xlib { display: 0, .. } | Window::Wayland { .. } => None,
            // SAFETY: the program is using this display.
            Window::Xlib { display, id } => Some((unsafe { self.of_display?(display) }, id)),
            Window::Xcb { connection, id } => Some((connection, id)),
        }
    }

    fn queue(&self, (connection, window): (Address, u32)) -> Option<Address> {
        const IS_PRESENT: usize = 8;
        // SAFETY: the program is using this connection. A request to a missing extension would
        // close it. The error for a drawable that is no window is discarded, and never reaches it.
        let select = || unsafe {
            (self.extension_data)(connection, self.extension)
                .as_ref()
                .filter(|reply| reply[IS_PRESENT] != 0)?;
            let id = (self.generate_id)(connection);
            let queue = (self.register)(connection, self.extension, id, null_mut());
            (queue != 0).then(|| {
                let cookie = (self.select_input)(connection, id, window, COMPLETE_NOTIFY_MASK);
                (self.discard_reply)(connection, cookie);
                QUEUES.set((connection, window), queue);
                queue
            })
        };
        QUEUES.get((connection, window)).or_else(select)
    }
}

pub struct Feedback {
    xcb: &'static Xcb,
    window: Window,
    queue: Option<Address>,
    awaited: VecDeque<u32>,
    has_matched: bool,
    has_given_up: bool,
    calls: u32,
}

impl Feedback {
    pub fn new(window: Window) -> Option<Self> {
        let (xcb, awaited) = (Xcb::get()?, VecDeque::new());
        let queue = QUEUES.get(xcb.place(window)?);
        Some(Self {
            xcb,
            window,
            queue,
            awaited,
            has_matched: false,
            has_given_up: false,
            calls: 0,
        })
    }

    pub fn request(&mut self, number: u32) {
        if self.queue.is_none() && !self.has_given_up {
            self.queue = self.xcb.place(self.window).and_then(|place| self.xcb.queue(place));
            self.has_given_up = self.queue.is_none();
        }
        if !self.has_given_up {
            self.awaited.push_back(number);
        }
    }

    pub fn last_awaited(&self) -> Option<u32> {
        self.awaited.back().copied()
    }

    pub fn collect(&mut self, report: Report) {
        self.calls = self.calls.wrapping_add(1);
        if self.awaited.is_empty() && !self.calls.is_multiple_of(IDLE_PERIOD) {
            return;
        }
        while let Some(event) = self.next_event() {
            match self.awaited.iter().position(|&number| number == { event.serial }) {
                _ if event.kind != KIND_PIXMAP => {}
                Some(position) => {
                    self.awaited.remove(position);
                    self.has_matched = true;
                    let time = event.microseconds.wrapping_mul(1000);
                    let news = match event.mode {
                        MODE_SKIP => PresentNews::Dropped,
                        _ => displayed(libc::CLOCK_MONOTONIC, time),
                    };
                    report(event.serial, news);
                }
                // The driver has begun to count afresh, so its serials would name the wrong frames.
                None if self.has_matched && event.serial == 1 => self.give_up(report),
                None => {}
            }
        }
        // The recording is held back while a frame is awaited, and most silent drivers stay silent.
        if self.awaited.len() >= if self.has_matched { 64 } else { 12 } {
            self.give_up(report);
        }
    }

    fn next_event(&self) -> Option<CompleteNotify> {
        let (queue, (connection, _)) = (self.queue?, self.xcb.place(self.window)?);
        // SAFETY: xcb never frees a queue by itself. Only one type of event has been selected, and
        // each is the caller's to free.
        unsafe {
            let event = (self.xcb.poll)(connection, queue);
            let copy = (!event.is_null()).then(|| event.read());
            libc::free(event.cast::<c_void>());
            copy
        }
    }

    pub fn give_up(&mut self, report: Report) {
        self.has_given_up = true;
        self.awaited.drain(..).for_each(|number| report(number, PresentNews::Unanswered));
    }
}
