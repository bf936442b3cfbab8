//! Makes the events of served requests and of outbound calls.

use stackloom_model::{
    Collector, Event, EventType, Generation, Kind, Loss, MarkRange, Nanos, PerGeneration, Phase,
    StackId, TaskId, TypeId,
};
use stackloom_protocols::TraceParent;

use super::records::Head;
use super::requests::REQUESTS_PROVIDER;

/// Who sent something.
#[derive(Clone, Copy, Default)]
pub struct Sender {
    pub pid: u32,
    pub tid: u32,
    pub stack: StackId,
    pub task: TaskId,
    /// As that of [`Kind::Outbound`].
    pub step: u16,
    /// That of the ids.
    pub generation: Generation,
}

impl Sender {
    pub fn of(head: &Head) -> Self {
        Self { pid: head.pid, tid: head.tid, ..Self::default() }
    }
}

pub struct OutboundCall<'a> {
    pub operation: &'a str,
    pub peer: &'a str,
    pub duration: Nanos,
    pub status: Option<u16>,
}

#[derive(Clone, Copy)]
enum Direction {
    Served,
    Outbound,
}

#[derive(Default)]
pub struct RequestEvents {
    served: u64,
    /// No event may be dated before this.
    pub promised: Nanos,
    types: PerGeneration<[TypeId; 2]>,
}

impl RequestEvents {
    /// Returns the number of the request's range.
    pub fn begin(
        &mut self,
        reader: Sender,
        time: Nanos,
        name: &str,
        traceparent: Option<TraceParent>,
        out: &mut Collector,
    ) -> u64 {
        let range = MarkRange::FIRST_REQUEST + self.served;
        self.served += 1;
        let (event, task) = self.event_of(Direction::Served, reader, time, out);
        let kind = Kind::Mark { name: out.names.string(name), phase: Phase::Begin, range, task };
        let payload = out.tagged(|fields| {
            let Some(TraceParent { trace_id, parent_span_id }) = traceparent else { return };
            fields.text("trace_id", &format!("{trace_id:032x}"));
            if let Some(id) = parent_span_id {
                fields.text("parent_span_id", &format!("{id:016x}"));
            }
        });
        out.push(Event { kind, payload, ..event });
        range
    }

    pub fn end(
        &mut self,
        replier: Sender,
        time: Nanos,
        name: &str,
        range: u64,
        status: Option<u16>,
        out: &mut Collector,
    ) {
        let (event, task) = self.event_of(Direction::Served, replier, time, out);
        let kind = Kind::Mark { name: out.names.string(name), phase: Phase::End, range, task };
        push_with_status(Event { kind, ..event }, status, out);
    }

    pub fn call(&mut self, caller: Sender, end: Nanos, call: OutboundCall, out: &mut Collector) {
        let (event, task) = self.event_of(Direction::Outbound, caller, end, out);
        let [operation, peer] = [call.operation, call.peer].map(|text| out.names.string(text));
        let kind =
            Kind::Outbound { operation, peer, duration: call.duration, task, step: caller.step };
        push_with_status(Event { kind, ..event }, call.status, out);
    }

    /// An event of the sender's. Its stack and task are gone if the tables have been renewed since.
    fn event_of(
        &mut self,
        direction: Direction,
        sender: Sender,
        time: Nanos,
        out: &mut Collector,
    ) -> (Event, TaskId) {
        let time = time.max(self.promised);
        let event_type = &mut self.types.get(&out.names)[direction as usize];
        if event_type.is_none() {
            let name = ["Request", "Outbound"][direction as usize];
            *event_type = out.names.event_type(EventType::new(REQUESTS_PROVIDER, name));
        }
        // The process's first thread stands in for one that has ended.
        let known = out.threads.get(&sender.tid).or(out.threads.get(&sender.pid)).copied();
        let thread = known.unwrap_or_else(|| out.names.thread(sender.pid, sender.tid, "", ""));
        let event = Event { time, thread, event_type: *event_type, ..Event::default() };
        if sender.generation == out.names.generation() {
            return (Event { stack: sender.stack, ..event }, sender.task);
        }
        out.lose(Loss::MissingStack, (!sender.stack.is_none()).into(), time, time);
        (event, TaskId::NONE)
    }
}

fn push_with_status(event: Event, status: Option<u16>, out: &mut Collector) {
    let payload = out.tagged(|fields| {
        if let Some(status) = status {
            fields.unsigned("status", status.into());
        }
    });
    out.push(Event { payload, ..event });
}
