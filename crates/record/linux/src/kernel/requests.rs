//! Turns the traffic of the traced processes' sockets into served requests and outbound calls.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stackloom_model::{Collector, Nanos};
use stackloom_protocols::{Conversation, Observer, Shapes, Side, TraceParent, Transfer};

use super::celery_tasks::CeleryTasks;
use super::opaque_requests::OpaqueRequests;
use super::records::{Head, SocketBody};
use super::request_events::{OutboundCall, RequestEvents, Sender};

pub const REQUESTS_PROVIDER: &str = "Requests";

/// A reply that has nothing to mark its end is over after this much silence.
pub const SILENCE: Nanos = 50_000_000;
/// No hook reports that a socket was closed. So one with an open exchange is looked at when that
/// is this old, and again whenever it has aged by a further part.
const FIRST_LOOK: Nanos = 50_000_000;
const LOOKS_PER_DOUBLING: u64 = 8;
const SWEEP_INTERVAL: Nanos = 20_000_000;

/// One send or receive.
pub struct Traffic<'a> {
    pub head: &'a Head,
    pub socket: &'a SocketBody,
    pub bytes: &'a [u8],
    /// When its system call began, as far as that is known.
    pub began: Nanos,
    /// For the first send of a turn.
    pub sender: Option<Sender>,
    pub is_python: bool,
}

struct Exchange {
    name: Arc<str>,
    began: Nanos,
    /// Of a served request.
    range: u64,
    /// Of an outbound call.
    caller: Sender,
}

struct Connection {
    inode: u64,
    conversation: Conversation<Exchange>,
    endpoint: Endpoint,
    look_at: Nanos,
    found_closed_at: Option<Nanos>,
}

struct Endpoint {
    pid: u32,
    side: Side,
    /// Empty on a server's side, so that no client's address is kept.
    peer: String,
    sender: Sender,
    request_at: Nanos,
    reply_at: Nanos,
    /// When the last exchange ended. Of calls that are sent together, each begins only then.
    ended_at: Nanos,
}

/// What the connections share.
#[derive(Default)]
struct Shared {
    events: RequestEvents,
    opaque: OpaqueRequests,
}

#[derive(Default)]
pub struct Requests {
    /// By process and by descriptor.
    connections: FxHashMap<u32, FxHashMap<u32, Connection>>,
    celery_tasks: CeleryTasks,
    shapes: Shapes,
    shared: Shared,
    swept_at: Nanos,
    /// The earliest time at which a reply may turn out to have ended.
    earliest_end: Option<Nanos>,
}

impl Requests {
    pub fn follow(&mut self, traffic: Traffic, out: &mut Collector) {
        let Traffic { head, socket, bytes, began, sender, is_python } = traffic;
        let connections = self.connections.entry(head.pid).or_default();
        let connection =
            connections.entry(socket.descriptor).or_insert_with(|| Connection::new(head, socket));
        if connection.inode != socket.inode {
            let closed = std::mem::replace(connection, Connection::new(head, socket));
            closed.close(head.time, &mut self.shared, out);
        }
        let Connection { conversation, endpoint, .. } = connection;
        let is_send = socket.is_send != 0;
        let is_request = is_send == (endpoint.side == Side::Client);
        if is_request {
            // The reply that this shows to be over was the last sender's.
            conversation.fall_silent(&mut Reporter::new(
                endpoint,
                &mut self.shared,
                head.time,
                out,
            ));
            endpoint.request_at = began;
        } else {
            endpoint.reply_at = head.time;
        }
        if let Some(sender) = sender {
            endpoint.sender = sender;
        } else if is_request && endpoint.side == Side::Server
            || endpoint.sender.tid != head.tid && is_send
        {
            endpoint.sender = Sender::of(head);
        }

        let end = &socket.end[..usize::from(socket.end_size).min(socket.end.len())];
        let transfer = Transfer { size: socket.size.into(), start: bytes, end };
        let mut reporter = Reporter::new(endpoint, &mut self.shared, head.time, out);
        match is_request {
            true => conversation.request(&transfer, &mut self.shapes, &mut reporter),
            false => conversation.reply(&transfer, &mut reporter),
        }
        if endpoint.side == Side::Server && is_python {
            let opaque = &mut self.shared.opaque;
            match (conversation.is_opaque(), is_send) {
                (true, true) => opaque.sent(head, socket.inode, sender, out),
                (true, false) => opaque.received(head, socket.inode),
                (false, _) => opaque.close(head.pid, socket.inode, head.time),
            }
        }
        if conversation.has_pending() && conversation.is_replying() {
            self.earliest_end.get_or_insert(head.time);
        }
        connection.look_at = head.time + FIRST_LOOK;
        connection.found_closed_at = None;
    }

    /// Takes the start of a pickle that passed a pipe.
    pub fn follow_job(&mut self, head: &Head, bytes: &[u8], out: &mut Collector) {
        self.celery_tasks.follow(head, bytes, &mut self.shapes, &mut self.shared.events, out);
    }

    /// Ends what has ended without a record to say so. All records up to `reached` have been
    /// followed, and the pending events from number `first_new` on are new since the last call.
    /// Returns the time before which no more events will come.
    pub fn settle(&mut self, first_new: usize, reached: Nanos, out: &mut Collector) -> Nanos {
        if reached >= self.swept_at + SWEEP_INTERVAL {
            self.swept_at = reached;
            self.sweep(reached, out);
        }
        let Shared { events, opaque } = &mut self.shared;
        let needed = opaque.settle(first_new, reached, events, out).into_iter();
        let needed = needed.chain(self.earliest_end).fold(reached, Nanos::min);
        // An end that is found later than this is dated too late, rather than stall the recording.
        events.promised = events.promised.max(needed).max(reached.saturating_sub(4 * SILENCE));
        events.promised
    }

    fn sweep(&mut self, reached: Nanos, out: &mut Collector) {
        self.earliest_end = None;
        for connections in self.connections.values_mut() {
            let is_closed = |_: &u32, it: &mut Connection| {
                it.found_closed_at.is_some_and(|time| time <= reached)
            };
            for (_, connection) in connections.extract_if(is_closed) {
                let time = connection.found_closed_at.unwrap_or(reached);
                connection.close(time, &mut self.shared, out);
            }
            for (&descriptor, connection) in connections {
                let Connection { conversation, endpoint, inode, .. } = connection;
                if reached >= endpoint.reply_at + SILENCE {
                    conversation.fall_silent(&mut Reporter::new(
                        endpoint,
                        &mut self.shared,
                        reached,
                        out,
                    ));
                }
                if !conversation.has_pending() && !self.shared.opaque.is_open(endpoint.pid, *inode)
                {
                    continue;
                }
                if conversation.is_replying() {
                    let earliest = self.earliest_end.get_or_insert(endpoint.reply_at);
                    *earliest = endpoint.reply_at.min(*earliest);
                }
                connection.look_if_closed(descriptor, reached);
            }
        }
    }

    /// Call it when the process ends or runs another program.
    pub fn end_process(&mut self, pid: u32, time: Nanos, out: &mut Collector) {
        for connection in self.connections.remove(&pid).unwrap_or_default().into_values() {
            connection.close(time, &mut self.shared, out);
        }
        self.shared.opaque.forget_process(pid);
        self.celery_tasks.end(pid, time, &mut self.shared.events, out);
    }

    /// Call it when traffic has been missed, or will be: a later reply must not end an old request.
    pub fn end_all(&mut self, time: Nanos, out: &mut Collector) {
        let pids = self.connections.keys().copied().chain(self.celery_tasks.processes());
        for pid in pids.collect::<Vec<_>>() {
            self.end_process(pid, time, out);
        }
        self.earliest_end = None;
    }

    /// At the recording's end, a request that is still being served stays open.
    pub fn finish(&mut self, time: Nanos, out: &mut Collector) {
        for connections in self.connections.values_mut() {
            connections.retain(|_, it| {
                it.endpoint.side == Side::Client || it.conversation.may_have_ended()
            });
        }
        self.celery_tasks = CeleryTasks::default();
        self.end_all(time, out);
        let Shared { events, opaque } = &mut self.shared;
        opaque.settle(out.pending(), time + SILENCE, events, out);
    }
}

impl Connection {
    fn new(head: &Head, socket: &SocketBody) -> Self {
        let side = if socket.is_accepted != 0 { Side::Server } else { Side::Client };
        let endpoint = Endpoint {
            pid: head.pid,
            side,
            peer: if side == Side::Client { peer_of(socket) } else { String::new() },
            sender: Sender::of(head),
            request_at: head.time,
            reply_at: 0,
            ended_at: 0,
        };
        let conversation = Conversation::new(side);
        Self { inode: socket.inode, conversation, endpoint, look_at: 0, found_closed_at: None }
    }

    /// The records of its last transfers may still be on their way, so it is not closed at once.
    fn look_if_closed(&mut self, descriptor: u32, reached: Nanos) {
        if reached < self.look_at || self.found_closed_at.is_some() {
            return;
        }
        let age = reached.saturating_sub(self.endpoint.request_at.max(self.endpoint.reply_at));
        self.look_at = reached + age / LOOKS_PER_DOUBLING;
        let is_open =
            match std::fs::read_link(format!("/proc/{}/fd/{descriptor}", self.endpoint.pid)) {
                Ok(link) => link.as_os_str() == format!("socket:[{}]", self.inode).as_str(),
                Err(error) => error.kind() != std::io::ErrorKind::NotFound,
            };
        self.found_closed_at = (!is_open).then(crate::now);
    }

    fn close(mut self, time: Nanos, shared: &mut Shared, out: &mut Collector) {
        shared.opaque.close(self.endpoint.pid, self.inode, time);
        self.conversation.close(&mut Reporter::new(&mut self.endpoint, shared, time, out));
    }
}

fn peer_of(socket: &SocketBody) -> String {
    let address = match (socket.family.into(), socket.address) {
        (libc::AF_INET, [a, b, c, d, ..]) => IpAddr::from([a, b, c, d]),
        (libc::AF_INET6, bytes) => {
            Ipv6Addr::from(*bytes.first_chunk::<16>().unwrap_or(&[0; 16])).to_canonical()
        }
        // An abstract name begins with a zero.
        (_, [0, name @ ..]) => return format!("@{}", super::records::text(&name)),
        (_, path) => return super::records::text(&path).into(),
    };
    SocketAddr::new(address, u16::from_be(socket.port)).to_string()
}

/// Makes the events of one connection's exchanges.
struct Reporter<'a> {
    endpoint: &'a mut Endpoint,
    shared: &'a mut Shared,
    now: Nanos,
    out: &'a mut Collector,
}

impl<'a> Reporter<'a> {
    fn new(
        endpoint: &'a mut Endpoint,
        shared: &'a mut Shared,
        now: Nanos,
        out: &'a mut Collector,
    ) -> Self {
        Self { endpoint, shared, now, out }
    }

    fn end_at(&mut self, exchange: Exchange, time: Nanos, status: Option<u16>) {
        let Self { endpoint, shared: Shared { events, .. }, out, .. } = self;
        let Exchange { name, began, range, caller } = exchange;
        let time = time.max(began);
        match endpoint.side {
            Side::Server => events.end(endpoint.sender, time, &name, range, status, out),
            Side::Client => {
                let duration = time.saturating_sub(began.max(endpoint.ended_at));
                let call =
                    OutboundCall { operation: &name, peer: &endpoint.peer, duration, status };
                events.call(caller, time, call, out);
            }
        }
        endpoint.ended_at = time;
    }
}

impl Observer for Reporter<'_> {
    type Exchange = Exchange;

    fn begin(&mut self, name: &Arc<str>, traceparent: Option<TraceParent>) -> Exchange {
        let (began, caller) = (self.endpoint.request_at, self.endpoint.sender);
        let range = match self.endpoint.side {
            Side::Server => self.shared.events.begin(caller, began, name, traceparent, self.out),
            Side::Client => 0,
        };
        Exchange { name: name.clone(), began, range, caller }
    }

    fn end(&mut self, exchange: Exchange, status: Option<u16>) {
        self.end_at(exchange, self.endpoint.reply_at, status);
    }

    fn abandon(&mut self, exchange: Exchange) {
        // Nothing says that a message in an unknown protocol wanted an answer.
        if !exchange.name.is_empty() {
            self.end_at(exchange, self.now, None);
        }
    }
}
