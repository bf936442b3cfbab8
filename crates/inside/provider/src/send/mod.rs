//! The traced process's side: ask who [`Listeners::of`] an event are, and send it to them.
//!
//! ```
//! use stackloom_model::Present;
//! use stackloom_provider::{Events, send::Listeners};
//!
//! let listeners = Listeners::of(Events::PRESENT);
//! if listeners.any() {
//!     listeners.present(1, &Present::default());
//! }
//! ```
//!
//! Any thread may send, also after a fork, but no signal handler.

#[cfg(target_os = "linux")]
pub mod heap;
mod writer;

use std::borrow::Cow;
use std::cell::RefCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use stackloom_model::{Phase, Present};
use writer::Writer;

use crate::process::Process;
use crate::record::{Body, tag};
pub use crate::record::{MAX_FIELDS, MAX_TEXT};
use crate::shared::{Chunk, SLOTS};
use crate::{Events, PresentNews};

/// The most frames that a stack should have.
pub const MAX_FRAMES: usize = 2048;

/// The program traces its calls of its own accord, so it may wait for the sessions that get them.
pub static PROGRAM_TRACES_CALLS: AtomicBool = AtomicBool::new(false);

pub struct Function {
    /// Consecutive, so that the functions of one program rarely share an entry. Never 0.
    pub(crate) key: u32,
    name: String,
    /// For a function that is not Python code, its module.
    file: String,
    pub(crate) first_line: u32,
    is_python: bool,
}

impl Function {
    pub fn new(name: &str, file: &str, first_line: u32, is_python: bool) -> Self {
        static NEXT_KEY: AtomicU32 = AtomicU32::new(1);
        let (name, file) = (shortened(name).into(), shortened(file).into());
        Self { key: NEXT_KEY.fetch_add(1, Relaxed).max(1), name, file, first_line, is_python }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_python(&self) -> bool {
        self.is_python
    }

    pub fn file(&self) -> &str {
        &self.file
    }

    fn body(&self, number: u32) -> Body<'_> {
        Body {
            small: self.first_line,
            large: u64::from(self.is_python) << 32 | u64::from(number),
            first: self.name.as_bytes(),
            second: self.file.as_bytes(),
        }
    }
}

/// Cuts a text that is longer than [`MAX_TEXT`], and shows that it was cut.
#[inline]
pub fn shortened(text: &str) -> Cow<'_, str> {
    match text.len() {
        ..=MAX_TEXT => text.into(),
        _ => format!("{}…", &text[..text.floor_char_boundary(MAX_TEXT - '…'.len_utf8())]).into(),
    }
}

/// A number that pairs the beginning of a range with its end. Never 0.
pub fn new_range() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// The bit that stands for all of ETW's sessions. Those of the slots are the top one of each byte.
const ETW: u64 = cfg!(windows) as u64;

/// Also writes an event to ETW, if that is among the listeners.
macro_rules! to_etw {
    ($listeners:expr, $write:expr) => {
        #[cfg(windows)]
        if $listeners.0 & ETW != 0 {
            crate::tracelogging::write($write);
        }
    };
}

/// A set of sessions: one bit in the byte of each one's slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Listeners(u64);

impl Listeners {
    pub const NONE: Self = Self(0);

    /// The sessions that want any of `events`. The first call in a process makes it known to them.
    #[inline]
    pub fn of(events: Events) -> Self {
        let within = |process: &Process| Self::within(&process.memory.gate, events);
        let listeners = Process::get().map_or(Self::NONE, within);
        #[cfg(windows)]
        if crate::tracelogging::wanted().any_of(events) {
            return Self(listeners.0 | ETW);
        }
        listeners
    }

    /// Those of these sessions that want a stack with `events`.
    #[inline]
    pub fn wanting_stack(self, events: Events) -> Self {
        let wanting = |process: &Process| Self::within(&process.memory.stacks, events);
        self.and(Process::current().map_or(Self::NONE, wanting))
    }

    #[inline]
    fn within(bytes: &AtomicU64, events: Events) -> Self {
        const EACH: u64 = u64::MAX / 0xff;
        let wanted = bytes.load(Acquire) & (EACH * u64::from(events.0));
        // Sets the top bit of each byte that is not zero.
        Self((((wanted & (EACH * 0x7f)) + EACH * 0x7f) | wanted) & (EACH * 0x80))
    }

    #[inline]
    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    #[cfg(target_os = "linux")]
    fn has_slot(self, slot: usize) -> bool {
        self.0 >> (8 * slot) & 0x80 != 0
    }

    #[inline]
    pub fn any(self) -> bool {
        self.0 != 0
    }

    #[inline]
    pub fn call(self, function: &Function) {
        to_etw!(self, |etw, _| etw.call(function));
        self.each(|writer, now| writer.call(now, function));
    }

    /// Ends the thread's innermost call.
    #[inline]
    pub fn leave(self) {
        to_etw!(self, |etw, _| etw.leave());
        self.each(|writer, now| writer.put(now, tag::RETURN, 0));
    }

    /// `fields` are [`stackloom_model::Tagged`] entries. More than [`MAX_FIELDS`] are left out.
    #[inline]
    pub fn mark(self, name: &str, phase: Phase, range: u64, fields: &[u8]) {
        let name = shortened(name);
        to_etw!(self, |etw, _| etw.mark(&name, phase));
        let second = if fields.len() <= MAX_FIELDS { fields } else { &[] };
        let body = Body { small: phase as u32, large: range, first: name.as_bytes(), second };
        self.body(tag::MARK, body);
    }

    pub fn stack_sample(self, name: &str) {
        to_etw!(self, |etw, _| etw.stack_sample(&shortened(name)));
        self.text(tag::STACK_SAMPLE, name);
    }

    /// Says which asyncio task or greenlet makes the thread's next mark.
    pub fn task(self, name: &str) {
        self.text(tag::TASK, name);
    }

    /// Gives the thread's next event a stack: functions and lines, root first.
    pub fn stack(self, frames: &[(Function, u32)], is_cut: bool) {
        if is_cut {
            self.body(tag::FRAME, Body::default());
        }
        for (function, line) in frames {
            self.body(tag::FRAME, function.body(*line));
        }
    }

    /// Says that tracing begins or ends in this thread. Without it, that is at its first event and
    /// at its end.
    pub fn thread(self, starts: bool) {
        to_etw!(self, |etw, tid| etw.thread(tid, starts));
        let tag = if starts { tag::THREAD_START } else { tag::THREAD_STOP };
        self.each(|writer, now| writer.put(now, tag, 0));
    }

    /// A present that is made now, and of which there is no more to say.
    pub fn present(self, swapchain: u64, present: &Present) {
        self.begin_present(swapchain, 0, present);
    }

    /// Send it as the call begins. [`Self::present_news`] with the same `number` completes it.
    pub fn begin_present(self, swapchain: u64, number: u32, present: &Present) {
        let mut payload = Vec::new();
        present.encode(&mut payload);
        self.body(
            tag::PRESENT,
            Body { small: number, large: swapchain, first: &payload, second: &[] },
        );
    }

    pub fn present_news(self, swapchain: u64, number: u32, news: PresentNews) {
        let news = news.encode();
        let first = bytemuck::bytes_of(&news);
        self.body(tag::PRESENT_NEWS, Body { small: number, large: swapchain, first, second: &[] });
    }

    /// Says that a filter of calls is in force, or that it has matched. The user is told of those
    /// that never match in any process.
    pub fn filter(self, filter: &str, has_matched: bool) {
        let filter = shortened(filter);
        let body = Body { small: has_matched.into(), first: filter.as_bytes(), ..Body::default() };
        self.body(tag::FILTER, body);
    }

    /// Tells the user of something that the trace lacks.
    pub fn note(self, sentence: &str) {
        self.text(tag::NOTE, sentence);
    }

    fn text(self, tag: u8, text: &str) {
        self.body(tag, Body { first: shortened(text).as_bytes(), ..Body::default() });
    }

    #[inline]
    fn body(self, tag: u8, body: Body) {
        self.each(|writer, now| {
            writer.put_body(now, tag, body);
        });
    }

    #[inline]
    fn each(self, mut write: impl FnMut(&mut Writer, u64)) {
        let Some(process) = Process::current().filter(|_| self.any()) else { return };
        // A thread that is being torn down has closed its writers.
        let _ = THREAD.try_with(|thread| {
            let Ok(mut thread) = thread.try_borrow_mut() else { return };
            let (mut left, now) = (self.0 & !ETW, process.now());
            while left != 0 {
                write(thread.writer(process, left.trailing_zeros() as usize / 8 % SLOTS), now);
                left &= left - 1;
            }
        });
    }
}

thread_local! {
    static THREAD: RefCell<Thread> =
        const { RefCell::new(Thread { process: None, writers: [const { None }; SLOTS] }) };
}

struct Thread {
    /// After a fork, this is the parent, whose memory is gone.
    process: Option<&'static Process>,
    writers: [Option<Writer>; SLOTS],
}

impl Thread {
    #[inline]
    fn writer(&mut self, process: &'static Process, slot: usize) -> &mut Writer {
        let serial = process.memory.serials[slot].load(Acquire);
        if !self.belongs_to(process)
            || self.writers[slot].as_ref().is_none_or(|l| l.serial != serial)
        {
            self.close_stale(process, slot);
        }
        self.writers[slot].get_or_insert_with(|| Writer::new(process, slot, serial))
    }

    #[cold]
    fn close_stale(&mut self, process: &'static Process, slot: usize) {
        if !self.belongs_to(process) {
            (self.process, self.writers) = (Some(process), Default::default());
        }
        if let Some(mut old) = self.writers[slot].take() {
            old.close(0);
        }
    }

    #[inline]
    fn belongs_to(&self, process: &Process) -> bool {
        self.process.is_some_and(|own| std::ptr::eq(own, process))
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        if Process::current().is_some_and(|process| self.belongs_to(process)) {
            self.writers.iter_mut().flatten().for_each(|writer| writer.close(Chunk::THREAD_ENDED));
        }
    }
}
