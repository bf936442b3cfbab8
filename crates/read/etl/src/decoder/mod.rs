//! Turns records, given in time order, into the model's events.

mod naming;
pub mod python;
mod queue;
mod stacks;
mod threads;
mod types;

use std::ops::RangeInclusive;

use rustc_hash::FxHashMap;
use stackloom_model::{
    ByteRange, Collector, Event, Gil, Interner, Kind, Loss, Nanos, Needs, Phase, Present, Tables,
    Tagged, TaskId, ThreadId, Translator, TypeId, Value, WaitReason, Waker,
};
use stackloom_symbols::pe::PeSearch;
use uuid::Uuid;

use self::naming::Namer;
use self::python::PythonEvents;
use self::queue::{Held, Queue};
use self::threads::Threads;
use self::types::Types;
use crate::catalog::RawStackId;
use crate::cursor::utf16;
use crate::graphics::Presents;
use crate::kernel;
use crate::providers::{Edge, RecordKind};
use crate::record::TypeKey;
use crate::{Catalog, Record};

pub struct Decoder {
    /// A live source teaches it each record before pushing that.
    pub catalog: Catalog,
    /// The catalog's edition that the caches are right for.
    edition: u64,
    needs: Needs,
    types: Types,
    threads: Threads,
    namer: Namer,
    queue: Queue,
    python: PythonEvents,
    presents: Presents,
    /// By stack key: for which times of use it means which stack.
    keys: FxHashMap<u64, (RangeInclusive<Nanos>, RawStackId)>,
    /// The sampling interval, and until when it holds.
    interval: (Nanos, Nanos),
    /// The thread on each CPU, for the records that name none.
    running: FxHashMap<u16, u32>,
    /// By tid, whether the thread's last wait was a plain delay.
    sleeping: FxHashMap<u32, bool>,
    scratch: Vec<u8>,
}

/// What a record means, and to whom.
struct Meaning {
    kind: Kind,
    pid: Option<u32>,
    tid: Option<u32>,
    address: u64,
}

impl Decoder {
    pub fn new(catalog: Catalog, needs: Needs, symbols: PeSearch) -> Self {
        Self {
            edition: catalog.edition,
            catalog,
            needs,
            types: Types::default(),
            threads: Threads::default(),
            namer: Namer::new(needs, symbols),
            queue: Queue::default(),
            python: PythonEvents::default(),
            presents: Presents::default(),
            keys: FxHashMap::default(),
            interval: (0, 0),
            running: FxHashMap::default(),
            sleeping: FxHashMap::default(),
            scratch: Vec::new(),
        }
    }

    /// Takes the next record, and pushes the earlier events that are whole by now.
    #[inline]
    pub fn push(&mut self, record: &Record, out: &mut Collector) {
        let time = record.time();
        if self.edition != self.catalog.edition {
            (self.edition, self.interval) = (self.catalog.edition, (0, 0));
            self.threads.forget();
            self.namer.forget();
        }
        self.release(time, out);
        let decoded = match RecordKind::of(&record.descriptor) {
            RecordKind::KeyDefinition => Some(()),
            RecordKind::Stack => self.take_stack(record, time, out),
            RecordKind::DotnetStack => self.take_dotnet_stack(record),
            record_kind => self.take_event(record, record_kind, time, out),
        };
        if decoded.is_none() {
            out.lose(Loss::Undecodable, 1, time, time);
        }
    }

    /// Pushes the events that are whole, given that no record before `now` is still to come.
    #[inline]
    pub fn release(&mut self, now: Nanos, out: &mut Collector) {
        self.join_late_stacks(now, out);
        loop {
            let is_whole = |held: &Held| match held.event.kind {
                Kind::Present { .. } => self.presents.oldest_is_settled(now),
                _ => true,
            };
            if !self.queue.ready(now).is_some_and(is_whole) && !self.queue.is_full() {
                break;
            }
            self.release_oldest(out);
        }
    }

    /// The time of the oldest event that has not been pushed yet.
    pub fn held_since(&self) -> Option<Nanos> {
        self.queue.oldest().map(|held| held.event.time)
    }

    /// After the last record: pushes one of the events that are left, if there is one.
    pub fn flush_one(&mut self, out: &mut Collector) -> bool {
        self.join_late_stacks(Nanos::MAX, out);
        self.release_oldest(out).is_some()
    }

    /// Keeps an endless session's memory flat. It moves the ids that it holds from `old` to the
    /// new tables `names`, and forgets what was over by `time`.
    pub fn start_generation(&mut self, time: Nanos, old: &Tables, names: &mut Interner) {
        let mut ids = Translator::default();
        self.queue.events().for_each(|event| ids.event(event, old, names));
        self.types.ids().for_each(|id| *id = ids.event_type(*id, old, names));
        self.python.move_names(|name| ids.string(name, old, names));
        // These hold the numbers of raw stacks, which change below.
        self.keys.clear();
        self.catalog.forget_before(time);
        self.catalog.keep_stacks(self.queue.stacks());
    }

    /// Tells what the search for symbols met.
    pub fn finish(&mut self, out: &mut Collector) {
        self.namer.search.take_notes().into_iter().for_each(|note| out.note(note));
    }

    /// Gives each process a thread, also those that only the closing rundown tells of.
    pub(crate) fn declare_processes(&self, out: &mut Collector) {
        for (pid, name) in self.catalog.processes() {
            out.names.thread(pid, pid, name, name);
        }
    }

    pub(crate) fn name_provider(&mut self, provider: Uuid, traits: &[u8]) {
        self.types.name_provider(provider, traits);
    }

    /// A type's id, and how many of its records have become events.
    pub(crate) fn event_count(
        &mut self,
        key: TypeKey,
        schema: &[u8],
        out: &mut Collector,
    ) -> (TypeId, u64) {
        let known = self.types.of(key, schema, &[], &mut self.catalog.carried, &mut out.names);
        (known.id, known.events)
    }

    fn take_event(
        &mut self,
        record: &Record,
        record_kind: RecordKind,
        time: Nanos,
        out: &mut Collector,
    ) -> Option<()> {
        let mut meaning =
            Meaning { kind: Kind::Generic, pid: record.pid, tid: record.tid, address: 0 };
        let mut decoded = self.understand(record, record_kind, time, &mut meaning, out);

        let (items, carried) = (&record.items, &mut self.catalog.carried);
        let known = self.types.of(
            record.type_key(),
            items.schema,
            items.provider_traits,
            carried,
            &mut out.names,
        );
        if record_kind == RecordKind::Python {
            let kind = self.python.kind(record, &known.schema, &self.catalog, &mut out.names);
            (meaning.kind, decoded) = (kind.unwrap_or_default(), kind.map(drop));
        }
        let Meaning { kind, pid, tid, address } = meaning;
        let thread = self.threads.of(pid, tid, time, &self.catalog, &mut out.names);
        let mut event = Event { time, thread, cpu: Some(record.cpu), ..Event::default() };

        if record_kind == RecordKind::Graphics {
            let before = self.presents.begun();
            decoded = self.presents.follow(record, &known.schema);
            for _ in before..self.presents.begun() {
                let event = Event { kind: Kind::Present { swapchain: 0 }, ..event };
                self.queue.push(Held { event, tid, ..Held::default() }, &[]);
            }
        }
        if matches!(kind, Kind::Generic) && !self.needs.generic {
            return decoded;
        }

        known.events += 1;
        self.scratch.clear();
        if self.needs.fields
            && !known.schema.show(record, &self.catalog, &mut Tagged(&mut self.scratch))
        {
            decoded = None;
        }
        event.payload = ByteRange { start: 0, len: self.scratch.len() as u32 };
        if self.needs.addresses {
            write_attributes(record, &mut Tagged(&mut self.scratch));
            event.attributes.len = self.scratch.len() as u32 - event.payload.len;
        }
        (event.event_type, event.kind) = (known.id, kind);
        // A process or a thread is started by another, to which the stack belongs.
        let is_about_another = matches!(
            record_kind,
            RecordKind::Process(_) | RecordKind::Thread(_) | RecordKind::Image(_)
        );
        let tid = if is_about_another { record.tid } else { tid };
        let mut held = Held { event, tid, address, ..Held::default() };
        if let Some(frames) = items.stack.filter(|_| self.needs.stacks) {
            held.user = self.catalog.raw_stacks.read(frames);
        }
        self.queue.push(held, &self.scratch);
        decoded
    }

    /// `None` if the payload is too short for its kind, which leaves the event generic.
    #[inline]
    fn understand(
        &mut self,
        record: &Record,
        record_kind: RecordKind,
        time: Nanos,
        meaning: &mut Meaning,
        out: &mut Collector,
    ) -> Option<()> {
        let (catalog, names) = (&self.catalog, &mut out.names);
        let mut thread = |tid| match tid {
            0 => ThreadId::NONE,
            _ => self.threads.of(None, Some(tid), time, catalog, names),
        };
        match record_kind {
            RecordKind::Sample => {
                let sample = kernel::Sample::of(record)?;
                (meaning.pid, meaning.tid) = (None, Some(sample.tid));
                if time >= self.interval.1 {
                    self.interval = catalog.sample_interval(time);
                }
                if !sample.is_idle {
                    let (duration, task, gil) = (self.interval.0, TaskId::NONE, Gil::Unknown);
                    meaning.kind = Kind::Sample { duration, period: duration, task, step: 0, gil };
                    meaning.address = sample.address;
                }
                if !catalog.is_kernel(sample.address) {
                    // A user half that has not come by now is lost; the next is another stack's.
                    self.queue.leave_kernel(sample.tid, time, RawStackId::default());
                }
            }
            RecordKind::Switch => {
                let switch = kernel::Switch::of(record)?;
                let (from, to) = (thread(switch.old_tid), thread(switch.new_tid));
                let (state, reason) = switch.meaning();
                self.running.insert(record.cpu, switch.new_tid);
                self.sleeping.insert(switch.old_tid, reason == WaitReason::Sleep);
                let (gil, task) = (Gil::Unknown, TaskId::NONE);
                meaning.kind =
                    Kind::Switch { from, to, state, reason, gil, task, step: 0, weight: 1 };
                (meaning.pid, meaning.tid) = (None, Some(switch.new_tid));
            }
            RecordKind::Ready => {
                let ready = kernel::Ready::of(record)?;
                meaning.tid = record.tid.or_else(|| self.running.get(&record.cpu).copied());
                let by = match (meaning.tid, ready.from_dpc) {
                    (None, false) => Waker::Unknown,
                    (Some(1..), false) => Waker::Thread,
                    // Timers expire in a DPC, on whichever thread happens to run.
                    _ if self.sleeping.get(&ready.tid) == Some(&true) => Waker::Timer,
                    _ => Waker::Interrupt,
                };
                meaning.kind = Kind::Wake { target: thread(ready.tid), by };
            }
            RecordKind::Process(edge) => {
                let process = kernel::Process::of(record)?;
                (meaning.pid, meaning.tid) = (Some(process.pid), None);
                meaning.kind = match edge {
                    Edge::Start | Edge::WasThere => {
                        let command = names.string(&utf16(process.command));
                        Kind::ProcessStart { parent: process.parent, command }
                    }
                    Edge::StillThere => Kind::Generic,
                    Edge::End => Kind::ProcessEnd { status: process.exit_status, signal: 0 },
                };
            }
            RecordKind::Thread(edge) => {
                let thread = kernel::Thread::of(record)?;
                (meaning.pid, meaning.tid) = (Some(thread.pid), Some(thread.tid));
                if edge == Edge::Start {
                    self.queue.leave_kernel(thread.tid, time, RawStackId::default());
                    meaning.kind = Kind::ThreadStart;
                } else if edge == Edge::End {
                    meaning.kind = Kind::ThreadEnd;
                }
            }
            RecordKind::ThreadName => {
                let thread = kernel::Thread::of(record)?;
                (meaning.pid, meaning.tid) = (Some(thread.pid), Some(thread.tid));
            }
            RecordKind::Image(edge) => {
                let image = kernel::Image::of(record)?;
                let (pid, start, size) = (image.pid, image.base, image.size);
                (meaning.pid, meaning.tid) =
                    (Some(pid), record.tid.filter(|_| record.pid == Some(pid)));
                let module = match catalog.image(pid, &catalog.life(pid, time), start, time) {
                    Some((owner, found)) if found.start == start => {
                        let identity = catalog.identity(owner, &found);
                        names.module(&identity.path, &identity.build_id())
                    }
                    _ => names.module(&utf16(image.path), ""),
                };
                meaning.kind = match edge {
                    Edge::Start | Edge::WasThere => Kind::ModuleLoad { module, start, size },
                    Edge::StillThere => Kind::Generic,
                    Edge::End => Kind::ModuleUnload { module, start },
                };
            }
            RecordKind::Mark => {
                let name = names.string(&record.cursor().text());
                meaning.kind =
                    Kind::Mark { name, phase: Phase::Instant, range: 0, task: TaskId::NONE };
            }
            _ => {
                if let Some(requester) = kernel::requester(record) {
                    (meaning.pid, meaning.tid) = requester;
                }
            }
        }
        Some(())
    }

    fn release_oldest(&mut self, out: &mut Collector) -> Option<()> {
        let held = self.queue.pop(out)?;
        let mut event = held.event;
        if let Kind::Present { .. } = event.kind {
            let (swapchain, frames) = self.presents.take_oldest().unwrap_or_default();
            for frame in frames {
                let event_type = out.names.event_type(Present::event_type("stackloom"));
                let payload = out.present(&frame);
                out.push(Event { kind: Kind::Present { swapchain }, event_type, payload, ..event });
            }
            return Some(());
        }
        if self.needs.stacks {
            event.stack = self.stack(&held, out);
        }
        out.push(event);
        Some(())
    }
}

fn write_attributes(record: &Record, out: &mut Tagged) {
    out.unsigned("version", record.descriptor.version.into());
    out.unsigned("ticks", record.ticks);
    if record.descriptor.id.is_some() {
        out.unsigned("level", record.level.into());
        out.unsigned("task", record.task.into());
        out.put("keywords", &Value::Hex(record.keywords));
    }
    let activity = Some(record.activity).filter(|activity| !activity.is_nil());
    for (name, id) in [("activity", activity), ("related_activity", record.items.related_activity)]
    {
        if let Some(id) = id {
            out.text(name, &id.to_string());
        }
    }
}
