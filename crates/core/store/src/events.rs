//! The columns of an events chunk.
//!
//! Each event has a head of two bytes: its kind, and flags that say which common columns hold a
//! value for it. Most values repeat, so a traced call takes little more than its head and its time.

use anyhow::{Result, ensure};
use stackloom_model::*;

use crate::chunk::{Head, kind};
use crate::codes::Code;
use crate::columns::{self, Column, Cursor, id};

pub const MAX_EVENTS: u32 = 1 << 16;

/// So many are cleared and then filled, while they are in the nearest cache.
const EVENTS_AT_ONCE: usize = 64;

const HEADS: usize = 0;
const TIME: usize = 1;
const THREAD: usize = 2;
const STACK: usize = 3;
const TYPE: usize = 4;
const CPU: usize = 5;
const PAYLOAD_LEN: usize = 6;
const PAYLOAD: usize = 7;
const ATTRIBUTES_LEN: usize = 8;
const ATTRIBUTES: usize = 9;
const DURATION: usize = 10;
const PERIOD: usize = 11;
const TASK: usize = 12;
const GIL: usize = 13;
const STATE: usize = 14;
const REASON: usize = 15;
const FROM: usize = 16;
const TO: usize = 17;
const WEIGHT: usize = 18;
const TARGET: usize = 19;
const WAKER: usize = 20;
const TEXT: usize = 21;
const PHASE: usize = 22;
const RANGE: usize = 23;
const FRAME: usize = 24;
const SWAPCHAIN: usize = 25;
const PARENT: usize = 26;
const STATUS: usize = 27;
const MODULE: usize = 28;
const ADDRESS: usize = 29;
const SIZE: usize = 30;
const STEP: usize = 31;
const MARK_TASK: usize = 32;
const SIGNAL: usize = 33;
const COUNTER: usize = 34;
const VALUE: usize = 35;
const OPERATION: usize = 36;
const PEER: usize = 37;
const LENGTH: usize = 38;
const WAITS: usize = 39;
const BLOCKED: usize = 40;
const RUNNABLE: usize = 41;
const STRETCH: usize = 42;
const SUMMED_REASON: usize = 43;
const BLOCK: usize = 44;
const BYTES: usize = 45;
const BLOCK_COUNT: usize = 46;
const ALLOCATOR: usize = 47;
const FLAG: usize = 48;
const COUNT: usize = 49;

const NEW_THREAD: u8 = 1;
const NEW_CPU: u8 = 2;
const NEW_TYPE: u8 = 4;
const HAS_STACK: u8 = 8;
const HAS_PAYLOAD: u8 = 16;
const HAS_ATTRIBUTES: u8 = 32;

/// What an event has unless its flags say otherwise.
struct Previous {
    thread: ThreadId,
    cpu: Option<u16>,
    /// By kind.
    types: [TypeId; 256],
}

impl Default for Previous {
    fn default() -> Self {
        Self { thread: ThreadId::NONE, cpu: None, types: [TypeId::NONE; 256] }
    }
}

pub struct EventColumns {
    columns: [Column; COUNT],
    previous: Previous,
    pub head: Head,
}

impl Default for EventColumns {
    fn default() -> Self {
        let head = Head { first: Nanos::MAX, ..Head::of(kind::EVENTS) };
        Self { columns: columns::empty(), previous: Previous::default(), head }
    }
}

impl EventColumns {
    pub fn len(&self) -> usize {
        columns::len(&self.columns)
    }

    pub fn payload_len(&self) -> usize {
        self.columns[PAYLOAD].bytes.len() + self.columns[ATTRIBUTES].bytes.len()
    }

    pub fn take(&mut self) -> (Head, Vec<u8>) {
        let head = Head { first: self.head.first.min(self.head.reached), ..self.head };
        self.head = Head { first: Nanos::MAX, reached: head.reached, ..Head::of(kind::EVENTS) };
        self.previous = Previous::default();
        (head, columns::join(&mut self.columns))
    }

    #[inline]
    pub fn push(&mut self, event: &Event, bytes: &[u8]) {
        let kind = self.push_kind(event.kind);
        let Self { columns, previous, head } = self;
        let mut flags = 0;
        if previous.thread != event.thread {
            previous.thread = event.thread;
            columns[THREAD].put(event.thread.0);
            flags |= NEW_THREAD;
        }
        if previous.cpu != event.cpu {
            previous.cpu = event.cpu;
            columns[CPU].put(event.cpu.map_or(0, |cpu| u32::from(cpu) + 1));
            flags |= NEW_CPU;
        }
        if previous.types[usize::from(kind)] != event.event_type {
            previous.types[usize::from(kind)] = event.event_type;
            columns[TYPE].put(event.event_type.0);
            flags |= NEW_TYPE;
        }
        if !event.stack.is_none() {
            columns[STACK].put(event.stack.0);
            flags |= HAS_STACK;
        }
        if event.payload.len != 0 {
            columns[PAYLOAD_LEN].put(event.payload.len);
            columns[PAYLOAD].bytes.extend_from_slice(event.payload.of(bytes));
            flags |= HAS_PAYLOAD;
        }
        if event.attributes.len != 0 {
            columns[ATTRIBUTES_LEN].put(event.attributes.len);
            columns[ATTRIBUTES].bytes.extend_from_slice(event.attributes.of(bytes));
            flags |= HAS_ATTRIBUTES;
        }
        columns[HEADS].bytes.extend_from_slice(&[kind, flags]);
        columns[TIME].put_delta(event.time);
        head.events += 1;
        head.first = head.first.min(event.time);
        head.reached = head.reached.max(event.time);
    }

    /// Writes the kind's own values, and gives its number.
    #[inline(always)]
    fn push_kind(&mut self, kind: Kind) -> u8 {
        let columns = &mut self.columns;
        macro_rules! put {
            ($number:literal $(, $column:ident = $value:expr)*) => {{
                $(columns[$column].put($value);)*
                $number
            }};
        }
        macro_rules! wait {
            ($state:ident, $reason:ident, $gil:ident, $task:ident) => {
                columns[STATE].put($state.code());
                columns[REASON].put($reason.code());
                columns[GIL].put($gil.code());
                columns[TASK].put($task.0);
            };
        }
        match kind {
            Kind::Generic => 0,
            Kind::Sample { duration, period, task, gil, step } => {
                columns[STEP].put_delta(step);
                columns[DURATION].put_delta(duration);
                columns[PERIOD].put_delta(period.wrapping_sub(duration));
                put!(1, TASK = task.0, GIL = gil.code())
            }
            Kind::WaitSample { duration, state, reason, task, gil, step } => {
                columns[STEP].put_delta(step);
                columns[DURATION].put_delta(duration);
                wait!(state, reason, gil, task);
                2
            }
            Kind::TaskSample { duration, task } => {
                columns[DURATION].put_delta(duration);
                put!(3, TASK = task.0)
            }
            Kind::Switch { from, to, state, reason, gil, task, weight, step } => {
                columns[STEP].put_delta(step);
                wait!(state, reason, gil, task);
                put!(4, FROM = from.0, TO = to.0, WEIGHT = weight)
            }
            Kind::Waiting { state, reason, gil, task } => {
                wait!(state, reason, gil, task);
                5
            }
            Kind::Wake { target, by } => put!(6, TARGET = target.0, WAKER = by.code()),
            Kind::Mark { name, phase, range, task } => {
                columns[RANGE].put_delta(range);
                put!(7, TEXT = name.0, PHASE = phase.code(), MARK_TASK = task.0)
            }
            Kind::Call { frame } => put!(8, FRAME = frame.0),
            Kind::Return => 9,
            Kind::Present { swapchain } => put!(10, SWAPCHAIN = swapchain),
            Kind::ProcessStart { parent, command } => {
                self.head.lasting = true;
                put!(11, PARENT = parent, TEXT = command.0)
            }
            Kind::ProcessEnd { status, signal } => {
                self.head.lasting = true;
                put!(12, STATUS = status as u32, SIGNAL = signal)
            }
            Kind::Counter { counter, value } => put!(17, COUNTER = counter.code(), VALUE = value),
            Kind::Outbound { operation, peer, duration, task, step } => {
                columns[STEP].put_delta(step);
                put!(
                    18,
                    OPERATION = operation.0,
                    PEER = peer.0,
                    LENGTH = duration,
                    MARK_TASK = task.0
                )
            }
            Kind::BriefWaits { stretch, reason, count, blocked, runnable } => {
                columns[STRETCH].put_delta(stretch);
                columns[SUMMED_REASON].put(reason.code());
                put!(19, WAITS = count, BLOCKED = blocked, RUNNABLE = runnable)
            }
            Kind::WaitTarget { name } => put!(20, TEXT = name.0),
            Kind::Allocation { block, bytes, count, allocator, is_earlier } => {
                columns[BLOCK].put_delta(block);
                columns[ALLOCATOR].put(allocator.code());
                put!(21, BYTES = bytes, BLOCK_COUNT = count, FLAG = is_earlier)
            }
            Kind::Free { block, bytes } => {
                columns[BLOCK].put_delta(block);
                put!(22, BYTES = bytes)
            }
            Kind::Fault { bytes, is_copy } => put!(23, BYTES = bytes, FLAG = is_copy),
            Kind::ThreadStart => 13,
            Kind::ThreadEnd => 14,
            Kind::ModuleLoad { module, start, size } => {
                self.head.lasting = true;
                put!(15, MODULE = module.0, ADDRESS = start, SIZE = size)
            }
            Kind::ModuleUnload { module, start } => {
                self.head.lasting = true;
                put!(16, MODULE = module.0, ADDRESS = start)
            }
        }
    }
}

/// Appends a chunk's events to `batch`. After an error, those appended so far are sound.
pub fn decode(body: &[u8], tables: &Tables, batch: &mut Batch) -> Result<()> {
    let columns = columns::split::<COUNT>(body)?;
    let heads = columns[HEADS].bytes.as_chunks().0;
    ensure!(heads.len() <= MAX_EVENTS as usize, "a chunk has too many events");
    let mut decoder = Decoder {
        payloads: ByteRange::append(&mut batch.bytes, columns[PAYLOAD].bytes),
        attributes: ByteRange::append(&mut batch.bytes, columns[ATTRIBUTES].bytes),
        previous: Previous::default(),
        columns,
        tables,
    };
    batch.events.reserve(heads.len());
    for heads in heads.chunks(EVENTS_AT_ONCE) {
        let first = batch.events.len();
        batch.events.resize(first + heads.len(), Event::default());
        for (index, &head) in (first..).zip(heads) {
            if let Err(error) = decoder.fill(&mut batch.events[index], head) {
                batch.events.truncate(index);
                return Err(error);
            }
        }
    }
    Ok(())
}

struct Decoder<'a> {
    columns: [Cursor<'a>; COUNT],
    tables: &'a Tables,
    previous: Previous,
    payloads: ByteRange,
    attributes: ByteRange,
}

impl Decoder<'_> {
    /// It writes each field in its place. Copying an event that has just been put together from
    /// small fields stalls the processor, for longer than all the rest takes.
    #[inline(always)]
    fn fill(&mut self, event: &mut Event, [number, flags]: [u8; 2]) -> Result<()> {
        let Self { columns, tables, previous, payloads, attributes } = self;
        macro_rules! get {
            ($column:ident) => {
                columns[$column].get()
            };
            ($column:ident as enum) => {
                Code::from_code(get!($column))
            };
            ($column:ident, $id:ident in $table:ident) => {
                $id(id(get!($column), &tables.$table)?)
            };
        }
        match number {
            1 => {
                let duration = columns[DURATION].get_delta();
                let period = columns[PERIOD].get_delta().wrapping_add(duration);
                let task = get!(TASK, TaskId in tasks);
                let step = columns[STEP].get_delta() as u16;
                event.kind = Kind::Sample { duration, period, task, gil: get!(GIL as enum), step };
            }
            4 => {
                event.kind = Kind::Switch {
                    step: columns[STEP].get_delta() as u16,
                    from: get!(FROM, ThreadId in threads),
                    to: get!(TO, ThreadId in threads),
                    state: get!(STATE as enum),
                    reason: get!(REASON as enum),
                    gil: get!(GIL as enum),
                    task: get!(TASK, TaskId in tasks),
                    weight: get!(WEIGHT) as u32,
                }
            }
            6 => {
                let target = get!(TARGET, ThreadId in threads);
                event.kind = Kind::Wake { target, by: get!(WAKER as enum) };
            }
            8 => event.kind = Kind::Call { frame: get!(FRAME, FrameId in frames) },
            9 => event.kind = Kind::Return,
            // The rarer kinds may be copied.
            _ => {
                event.kind = match number {
                    2 => Kind::WaitSample {
                        step: columns[STEP].get_delta() as u16,
                        duration: columns[DURATION].get_delta(),
                        state: get!(STATE as enum),
                        reason: get!(REASON as enum),
                        task: get!(TASK, TaskId in tasks),
                        gil: get!(GIL as enum),
                    },
                    3 => Kind::TaskSample {
                        duration: columns[DURATION].get_delta(),
                        task: get!(TASK, TaskId in tasks),
                    },
                    5 => Kind::Waiting {
                        state: get!(STATE as enum),
                        reason: get!(REASON as enum),
                        gil: get!(GIL as enum),
                        task: get!(TASK, TaskId in tasks),
                    },
                    7 => Kind::Mark {
                        name: get!(TEXT, StringId in strings),
                        phase: get!(PHASE as enum),
                        range: columns[RANGE].get_delta(),
                        task: get!(MARK_TASK, TaskId in tasks),
                    },
                    10 => Kind::Present { swapchain: get!(SWAPCHAIN) },
                    11 => Kind::ProcessStart {
                        parent: get!(PARENT) as u32,
                        command: get!(TEXT, StringId in strings),
                    },
                    12 => {
                        Kind::ProcessEnd { status: get!(STATUS) as i32, signal: get!(SIGNAL) as u8 }
                    }
                    13 => Kind::ThreadStart,
                    14 => Kind::ThreadEnd,
                    15 => Kind::ModuleLoad {
                        module: get!(MODULE, ModuleId in modules),
                        start: get!(ADDRESS),
                        size: get!(SIZE),
                    },
                    16 => {
                        let module = get!(MODULE, ModuleId in modules);
                        Kind::ModuleUnload { module, start: get!(ADDRESS) }
                    }
                    17 => Kind::Counter { counter: get!(COUNTER as enum), value: get!(VALUE) },
                    18 => Kind::Outbound {
                        operation: get!(OPERATION, StringId in strings),
                        peer: get!(PEER, StringId in strings),
                        duration: get!(LENGTH),
                        task: get!(MARK_TASK, TaskId in tasks),
                        step: columns[STEP].get_delta() as u16,
                    },
                    19 => Kind::BriefWaits {
                        stretch: columns[STRETCH].get_delta(),
                        reason: get!(SUMMED_REASON as enum),
                        count: get!(WAITS) as u32,
                        blocked: get!(BLOCKED) as u32,
                        runnable: get!(RUNNABLE) as u32,
                    },
                    20 => Kind::WaitTarget { name: get!(TEXT, StringId in strings) },
                    21 => Kind::Allocation {
                        block: columns[BLOCK].get_delta(),
                        bytes: get!(BYTES),
                        count: get!(BLOCK_COUNT) as u32,
                        allocator: get!(ALLOCATOR as enum),
                        is_earlier: get!(FLAG) != 0,
                    },
                    22 => Kind::Free { block: columns[BLOCK].get_delta(), bytes: get!(BYTES) },
                    23 => Kind::Fault { bytes: get!(BYTES), is_copy: get!(FLAG) != 0 },
                    _ => Kind::Generic,
                }
            }
        }
        if flags & NEW_THREAD != 0 {
            previous.thread = get!(THREAD, ThreadId in threads);
        }
        if flags & NEW_CPU != 0 {
            previous.cpu = get!(CPU).checked_sub(1).map(|cpu| cpu as u16);
        }
        if flags & NEW_TYPE != 0 {
            previous.types[usize::from(number)] = get!(TYPE, TypeId in types);
        }
        event.time = columns[TIME].get_wide_delta();
        event.thread = previous.thread;
        event.event_type = previous.types[usize::from(number)];
        event.cpu = previous.cpu;
        if flags & HAS_STACK != 0 {
            event.stack = StackId(id(columns[STACK].get_wide(), &tables.stacks)?);
        }
        if flags & HAS_PAYLOAD != 0 {
            event.payload = cut(payloads, get!(PAYLOAD_LEN))?;
        }
        if flags & HAS_ATTRIBUTES != 0 {
            event.attributes = cut(attributes, get!(ATTRIBUTES_LEN))?;
        }
        Ok(())
    }
}

/// Takes `len` bytes from the front of `rest`.
fn cut(rest: &mut ByteRange, len: u64) -> Result<ByteRange> {
    ensure!(len <= rest.len.into(), "a payload runs past its chunk");
    let span = ByteRange { start: rest.start, len: len as u32 };
    *rest = ByteRange { start: span.start + span.len, len: rest.len - span.len };
    Ok(span)
}
