//! python-etwtrace's TraceLogging events, so that WPR and WPA show marks and calls.
//!
//! This half makes their bytes, on any system. `registration` hands them to ETW.

#[cfg(windows)]
mod registration;
#[cfg(test)]
mod tests;

#[cfg(windows)]
pub use registration::{wanted, write};
use rustc_hash::FxHashSet;
use stackloom_model::Phase;

use crate::Events;
use crate::send::Function;

/// The provider's metadata: its length, and its name.
const TRAITS: &[u8] = b"\x09\x00Python\0";

// The in-types of `TraceLoggingProvider.h`. A 64-bit pointer is written as a number in hex.
const TEXT: u8 = 1;
const INT32: u8 = 7;
const UINT64: u8 = 10;
const POINTER: u8 = 21;

const START: u8 = 1;
const STOP: u8 = 2;

#[derive(Default)]
pub struct Event {
    level: u8,
    keyword: u64,
    opcode: u8,
    /// Its own length, the event's tags and name, and each field's name and type.
    metadata: Vec<u8>,
    data: Vec<u8>,
}

impl Event {
    fn begin(&mut self, kind: Events, opcode: u8) -> &mut Self {
        let name;
        ((name, self.level, self.keyword), self.opcode) = (kind.descriptor(), opcode);
        self.data.clear();
        self.metadata.clear();
        self.metadata.extend([0; 3].into_iter().chain(name.bytes()).chain([0]));
        self
    }

    fn field(&mut self, name: &str, in_type: u8, data: impl IntoIterator<Item = u8>) -> &mut Self {
        self.metadata.extend(name.bytes().chain([0, in_type]));
        let len = self.metadata.len() as u16;
        self.metadata[..2].copy_from_slice(&len.to_le_bytes());
        self.data.extend(data);
        self
    }

    fn int(&mut self, name: &str, value: u32) -> &mut Self {
        self.field(name, INT32, value.to_le_bytes())
    }

    fn pointer(&mut self, name: &str, value: u32) -> &mut Self {
        self.field(name, POINTER, u64::from(value).to_le_bytes())
    }

    /// A zero ends the text, so one within it would shift the fields that follow.
    fn text(&mut self, name: &str, text: &str) -> &mut Self {
        let units = text.encode_utf16().map(|unit| if unit == 0 { 0xfffd } else { unit });
        self.field(name, TEXT, units.chain([0]).flat_map(u16::to_le_bytes))
    }
}

/// One thread's events, each of which goes to `send`.
pub struct Writer<Sink> {
    send: Sink,
    event: Event,
    /// The functions that the listening sessions have been told of.
    defined: FxHashSet<u32>,
    open_calls: Vec<u32>,
}

impl<Sink: FnMut(&Event)> Writer<Sink> {
    /// Code that is compiled in a loop must not grow the set for ever.
    const MOST_DEFINED: usize = 1 << 16;

    fn new(send: Sink) -> Self {
        Self {
            send,
            event: Event::default(),
            defined: FxHashSet::default(),
            open_calls: Vec::new(),
        }
    }

    pub fn mark(&mut self, name: &str, phase: Phase) {
        let opcode = match phase {
            Phase::Instant => 0,
            Phase::Begin => START,
            Phase::End => STOP,
        };
        (self.send)(self.event.begin(Events::MARK, opcode).text("Mark", name));
    }

    pub fn stack_sample(&mut self, name: &str) {
        (self.send)(self.event.begin(Events::STACK_SAMPLE, 0).text("Mark", name));
    }

    pub fn thread(&mut self, tid: u32, starts: bool) {
        let opcode = if starts { START } else { STOP };
        (self.send)(self.event.begin(Events::THREAD, opcode).int("ThreadID", tid));
    }

    /// A function has no code of its own here, and the caller's line is not known: those are 0.
    pub fn call(&mut self, function: &Function) {
        if self.defined.len() >= Self::MOST_DEFINED {
            self.defined.clear();
        }
        if self.defined.insert(function.key) {
            let event = self.event.begin(Events::FUNCTION, 0).pointer("FunctionID", function.key);
            event.pointer("BeginAddress", 0).pointer("EndAddress", 0);
            event.int("LineNumber", function.first_line).text("SourceFile", function.file());
            event.text("Name", function.name()).int("IsPythonCode", function.is_python().into());
            (self.send)(event);
        }
        let caller = self.open_calls.last().copied().unwrap_or(0);
        self.open_calls.push(function.key);
        let event = self.event.begin(Events::PUSH, 0).pointer("FunctionID", function.key);
        (self.send)(event.pointer("Caller", caller).field("CallerLine", UINT64, [0; 8]));
    }

    pub fn leave(&mut self) {
        if let Some(key) = self.open_calls.pop() {
            (self.send)(self.event.begin(Events::POP, 0).pointer("FunctionID", key));
        }
    }
}
