//! Single events, with their fields decoded.

use std::fmt::Write;

use rustc_hash::FxHashMap;
use serde::ser::{Serialize, SerializeMap, Serializer};
use stackloom_model::{
    Allocator, Batch, Counter, Event, FrameId, Gil, Kind, Phase, State, Tables, TaskId, ThreadId,
    Trace, Value, WaitReason, Waker,
};

use crate::{PathId, Paths};

/// The word that JSON uses for a value.
pub trait Word: Copy {
    fn word(self) -> &'static str;
}

macro_rules! words {
    ($($name:ident { $($variant:ident => $word:literal),* })*) => {
        $(impl Word for $name {
            fn word(self) -> &'static str {
                match self { $(Self::$variant => $word,)* }
            }
        })*
    };
}

words! {
    Counter {
        Unknown => "unknown", CpuQuota => "cpu-quota", ThrottledTime => "throttled-time",
        ResidentAnonymous => "resident-anonymous", ResidentFile => "resident-file",
        ResidentShared => "resident-shared", Swapped => "swapped", ResidentPeak => "resident-peak",
        MemoryLimit => "memory-limit", OomKilled => "oom-killed",
        ChargedCpuTime => "charged-cpu-time", StolenTime => "stolen-time"
    }
    State { Blocked => "blocked", Runnable => "runnable", Exited => "exited" }
    WaitReason {
        Other => "other", Sleep => "sleep", Lock => "lock", Gil => "gil", Io => "io",
        Network => "network", Pipe => "pipe", Poll => "poll", Child => "child",
        PageFault => "page-fault", Preempted => "preempted"
    }
    Waker { Unknown => "unknown", Thread => "thread", Timer => "timer", Interrupt => "interrupt" }
    Gil { Unknown => "unknown", Held => "held", Released => "released" }
    Allocator { Malloc => "malloc", Python => "python", Mapping => "mapping" }
    Phase { Instant => "instant", Begin => "begin", End => "end" }
}

/// An event's fields: those of its payload or, where it has none, what its kind says. A mark has
/// both, since its payload holds only the user's own fields; a present's lacks its swap chain.
pub fn fields<'a>(
    event: &Event,
    batch: &'a Batch,
    tables: &'a Tables,
) -> Vec<(&'a str, Value<'a>)> {
    let mut own = KindFields { tables, fields: Vec::new() };
    if event.payload.len == 0
        || matches!(event.kind, Kind::Mark { .. } | Kind::Present { .. } | Kind::Outbound { .. })
    {
        own.describe(event.kind);
    }
    let mut fields = own.fields;
    let described = fields.len();
    for (name, value) in batch.fields(event, tables) {
        match fields[..described].iter_mut().find(|field| field.0 == name) {
            // The user's field keeps its name, and the mark's own steps aside.
            Some(own) if own.1 != value => {
                own.0 = match own.0 {
                    "name" => "mark_name",
                    "phase" => "mark_phase",
                    "task" => "mark_task",
                    _ => "mark_range",
                }
            }
            Some(_) => continue,
            None => {}
        }
        fields.push((name, value));
    }
    fields
}

struct KindFields<'a> {
    tables: &'a Tables,
    fields: Vec<(&'a str, Value<'a>)>,
}

impl<'a> KindFields<'a> {
    fn describe(&mut self, kind: Kind) {
        let tables = self.tables;
        match kind {
            Kind::Generic | Kind::Return | Kind::ThreadStart | Kind::ThreadEnd => self,
            Kind::Sample { duration, period, task, gil, .. } => {
                self.number("duration_ns", duration).number("period", period).python(task, gil)
            }
            Kind::WaitSample { duration, state, reason, task, gil, .. } => {
                self.number("duration_ns", duration).wait(state, reason).python(task, gil)
            }
            Kind::TaskSample { duration, task } => {
                self.number("duration_ns", duration).python(task, Gil::Unknown)
            }
            Kind::Switch { from, to, state, reason, gil, task, weight, .. } => {
                self.tid("from_tid", from).tid("to_tid", to);
                if !from.is_none() {
                    self.wait(state, reason).number("weight", weight.into());
                }
                self.python(task, gil)
            }
            Kind::Waiting { state, reason, gil, task } => {
                self.wait(state, reason).python(task, gil)
            }
            Kind::BriefWaits { stretch, reason, count, blocked, runnable } => {
                self.text("reason", reason.word()).number("count", count.into());
                self.number("blocked_ns", blocked.into()).number("runnable_ns", runnable.into());
                self.number("stretch_ns", stretch)
            }
            Kind::Wake { target, by } => self.tid("target_tid", target).text("woken_by", by.word()),
            Kind::Mark { name, phase, range, task } => {
                self.text("name", &tables[name]).text("phase", phase.word());
                if phase != Phase::Instant {
                    self.number("range", range);
                }
                if !task.is_none() {
                    self.text("task", &tables[tables[task].name]);
                }
                self
            }
            Kind::WaitTarget { name } => self.text("target", &tables[name]),
            Kind::Outbound { operation, peer, duration, task, .. } => {
                self.text("operation", &tables[operation]).text("peer", &tables[peer]);
                self.number("duration_ns", duration).python(task, Gil::Unknown)
            }
            Kind::Call { frame } => {
                let function = tables.function_of(frame);
                self.text("function", &tables[function.name]).text("file", &tables[function.file])
            }
            Kind::Present { swapchain } => self.put("swapchain", Value::Hex(swapchain)),
            Kind::ProcessStart { parent, command } => {
                self.number("parent_pid", parent.into()).text("command", &tables[command])
            }
            Kind::ProcessEnd { status, signal: 0 } => {
                self.put("status", Value::Signed(status.into()))
            }
            Kind::ProcessEnd { status, signal } => {
                self.put("status", Value::Signed(status.into())).number("signal", signal.into())
            }
            Kind::Counter { counter, value } => {
                self.text("counter", counter.word()).number("value", value)
            }
            Kind::Allocation { block, bytes, count, allocator, is_earlier } => {
                self.number("block", block).number("bytes", bytes).number("count", count.into());
                self.text("allocator", allocator.word()).number("earlier", is_earlier.into())
            }
            Kind::Free { block, bytes } => self.number("block", block).number("bytes", bytes),
            Kind::Fault { bytes, is_copy } => {
                self.number("bytes", bytes).number("copied", is_copy.into())
            }
            Kind::ModuleLoad { module, start, size } => {
                self.text("path", &tables[tables[module].path]);
                self.put("start", Value::Hex(start)).number("size", size)
            }
            Kind::ModuleUnload { module, start } => {
                self.text("path", &tables[tables[module].path]).put("start", Value::Hex(start))
            }
        };
    }

    fn put(&mut self, name: &'static str, value: Value<'a>) -> &mut Self {
        self.fields.push((name, value));
        self
    }

    fn number(&mut self, name: &'static str, number: u64) -> &mut Self {
        self.put(name, Value::Unsigned(number))
    }

    fn text(&mut self, name: &'static str, text: &'a str) -> &mut Self {
        self.put(name, Value::Text(text.into()))
    }

    fn tid(&mut self, name: &'static str, thread: ThreadId) -> &mut Self {
        self.number(name, self.tables[thread].tid.into())
    }

    fn wait(&mut self, state: State, reason: WaitReason) -> &mut Self {
        self.text("state", state.word()).text("reason", reason.word())
    }

    fn python(&mut self, task: TaskId, gil: Gil) -> &mut Self {
        if !task.is_none() {
            let tables = self.tables;
            self.text("task", &tables[tables[task].name]);
            let awaiters = crate::tasks::awaiters(tables, task).map(|(awaiter, stack)| {
                let frames = tables.frames_of(stack);
                let mut frames: Vec<_> =
                    frames.map(|frame| Value::Text(tables.frame_text(frame).into())).collect();
                frames.reverse();
                let name = Value::Text((*tables[tables[awaiter].name]).into());
                Value::Record(vec![("task", name), ("stack", Value::List(frames))])
            });
            if !tables[task].awaited_by.is_none() {
                self.put("awaited_by", Value::List(awaiters.collect()));
            }
        }
        if gil != Gil::Unknown {
            self.text("gil", gil.word());
        }
        self
    }
}

/// Gives the stacks of events as text, and writes each frame's only once.
pub struct StackNames {
    paths: Paths,
    /// By frame id; empty until it is asked for.
    texts: Vec<String>,
    leaf_first: Vec<FrameId>,
    own_frames: FxHashMap<PathId, FrameId>,
}

impl StackNames {
    pub fn new(plumbing: bool) -> Self {
        Self {
            paths: Paths::new(plumbing),
            texts: Vec::new(),
            leaf_first: Vec::new(),
            own_frames: FxHashMap::default(),
        }
    }

    /// The event, ready to be serialized or printed.
    pub fn decode<'a>(
        &'a mut self,
        event: &Event,
        batch: &'a Batch,
        trace: &'a Trace,
    ) -> Decoded<'a> {
        let tables = &trace.tables;
        let path = self.paths.of(tables, event.stack);
        self.texts.resize(tables.frames.len(), String::new());
        self.leaf_first.clear();
        self.leaf_first.extend(self.paths.frames(path));
        for &frame in &self.leaf_first {
            if self.texts[frame.index()].is_empty() {
                self.texts[frame.index()] = tables.frame_text(frame);
            }
        }
        let own = self
            .own_frames
            .entry(path)
            .or_insert_with(|| self.paths.leaf(self.paths.own_code(tables, path)));
        let (thread, event_type) = (&tables[event.thread], &tables[event.event_type]);
        Decoded {
            time_ns: trace.since_start(event.time),
            provider: &event_type.provider,
            name: &event_type.name,
            pid: thread.pid,
            tid: thread.tid,
            cpu: event.cpu,
            process: &tables[thread.process],
            thread: &tables[thread.name],
            fields: fields(event, batch, tables),
            stack: self.leaf_first.iter().rev().map(|frame| &*self.texts[frame.index()]).collect(),
            own_frame: &self.texts[own.index()],
        }
    }
}

#[derive(serde::Serialize)]
pub struct Decoded<'a> {
    /// From the trace's start.
    pub time_ns: u64,
    pub provider: &'a str,
    pub name: &'a str,
    pub pid: u32,
    pub tid: u32,
    pub cpu: Option<u16>,
    pub process: &'a str,
    pub thread: &'a str,
    #[serde(serialize_with = "serialize_fields")]
    pub fields: Vec<(&'a str, Value<'a>)>,
    /// Root first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stack: Vec<&'a str>,
    /// The innermost frame of the program's own code, or empty.
    #[serde(skip)]
    pub own_frame: &'a str,
}

pub fn serialize_fields<S: Serializer>(
    fields: &[(&str, Value)],
    out: S,
) -> Result<S::Ok, S::Error> {
    let mut map = out.serialize_map(Some(fields.len()))?;
    for (name, value) in fields {
        map.serialize_entry(name, &JsonValue(value))?;
    }
    map.end()
}

/// Addresses are numbers, and bytes are a string of hex digits.
struct JsonValue<'a>(&'a Value<'a>);

impl Serialize for JsonValue<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Value::Unsigned(number) | Value::Hex(number) => out.serialize_u64(*number),
            Value::Signed(number) => out.serialize_i64(*number),
            Value::Float(number) => out.serialize_f64(*number),
            Value::Bool(flag) => out.serialize_bool(*flag),
            Value::Text(text) => out.serialize_str(text),
            Value::Bytes(bytes) => out.serialize_str(&hex(bytes)),
            Value::List(items) => out.collect_seq(items.iter().map(JsonValue)),
            Value::Record(members) => serialize_fields(members, out),
        }
    }
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    let mut digits = String::with_capacity(2 * bytes.len());
    for byte in bytes {
        let _ = write!(digits, "{byte:02x}");
    }
    digits
}
