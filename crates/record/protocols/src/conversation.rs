//! Pairs the requests of one connection with their replies.

use std::collections::VecDeque;

use crate::message::{Ending, HttpMethod, Request, TraceParent};
use crate::shapes::Shapes;
use crate::stream::{Framing, Stream, Transfer, Unread};
use crate::{http, mysql, postgres, redis, uwsgi};

/// Further requests that are sent ahead of their replies are not followed.
const MAX_PENDING: usize = 16 << 10;
/// A server may read a message's first bytes alone, and those do not tell its protocol.
const SHORTEST_RECOGNISED: usize = 16;

/// Which end of the connection the traffic is seen at.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Server,
}

pub trait Observer {
    /// What it keeps of an exchange from its beginning to its end.
    type Exchange;

    /// The name is empty if the protocol is unknown.
    fn begin(
        &mut self,
        name: &std::sync::Arc<str>,
        traceparent: Option<TraceParent>,
    ) -> Self::Exchange;

    /// The last of the reply that was given to the conversation was the last of this exchange.
    fn end(&mut self, exchange: Self::Exchange, status: Option<u16>);

    /// The exchange is over, and no reply has come.
    fn abandon(&mut self, exchange: Self::Exchange);
}

#[derive(Default)]
enum Protocol {
    #[default]
    Unknown,
    Http,
    Uwsgi,
    Postgres(Box<postgres::Client>),
    MySql(Box<mysql::Client>),
    Redis,
    /// Such as a WebSocket, whose messages are no requests.
    Upgraded,
}

impl Protocol {
    fn of(unread: Unread) -> Self {
        if http::is_request(unread) {
            Self::Http
        } else if uwsgi::is_request(unread) {
            Self::Uwsgi
        } else if postgres::is_request(unread) {
            Self::Postgres(Box::default())
        } else if redis::is_request(unread) {
            Self::Redis
        } else if mysql::is_request(unread) {
            Self::MySql(Box::default())
        } else {
            Self::Unknown
        }
    }
}

struct Pending<E> {
    /// `None` if it is followed but not reported.
    exchange: Option<E>,
    ending: Ending,
    status: Option<u16>,
}

pub struct Conversation<E> {
    side: Side,
    protocol: Protocol,
    requests: Stream,
    replies: Stream,
    pending: VecDeque<Pending<E>>,
    /// Some of the oldest pending exchange's reply has passed.
    is_replying: bool,
    /// The last transfer was part of a reply.
    was_reply: bool,
    found: Vec<Request>,
}

impl<E> Conversation<E> {
    pub fn new(side: Side) -> Self {
        Self {
            side,
            protocol: Protocol::Unknown,
            requests: Stream::default(),
            replies: Stream::default(),
            pending: VecDeque::new(),
            is_replying: false,
            was_reply: false,
            found: Vec::new(),
        }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Whether nothing that has passed was in a protocol that can be read.
    pub fn is_opaque(&self) -> bool {
        matches!(self.protocol, Protocol::Unknown)
    }

    pub fn is_replying(&self) -> bool {
        self.is_replying
    }

    /// Whether a reply may have ended without anything to show it. See [`Self::fall_silent`].
    pub fn may_have_ended(&self) -> bool {
        self.is_replying && self.pending.back().is_some_and(|last| last.ending == Ending::Silence)
    }

    /// Takes bytes on their way from the client to the server.
    pub fn request(
        &mut self,
        transfer: &Transfer,
        shapes: &mut Shapes,
        observer: &mut impl Observer<Exchange = E>,
    ) {
        self.fall_silent(observer);
        let is_turn = std::mem::take(&mut self.was_reply);
        // A response that has lost its framing is over when the client asks again.
        if is_turn && self.is_replying && self.replies.is_lost() && begins_http_request(transfer) {
            self.end_oldest(observer);
        }
        if self.pending.is_empty() {
            self.replies = Stream::default();
            if is_turn && self.requests.is_lost() {
                self.requests = Stream::default();
            }
        }
        self.find_requests(transfer, shapes);
        for Request { name, traceparent, ending, is_waiting } in self.found.drain(..) {
            if self.pending.len() < MAX_PENDING {
                let is_reported = self.side == Side::Client || !is_waiting;
                let exchange = is_reported.then(|| observer.begin(&name, traceparent));
                self.pending.push_back(Pending { exchange, ending, status: None });
            }
        }
    }

    fn find_requests(&mut self, transfer: &Transfer, shapes: &mut Shapes) {
        let Self { side, protocol, requests, found, .. } = self;
        requests.read(transfer, |unread| {
            if matches!(protocol, Protocol::Unknown) {
                *protocol = Protocol::of(unread);
            }
            match protocol {
                Protocol::Http => http::read_request(unread, shapes, found),
                Protocol::Uwsgi => uwsgi::read_request(unread, shapes, found),
                Protocol::Postgres(client) => client.read(unread, shapes, found),
                Protocol::MySql(client) => client.read(unread, shapes, found),
                Protocol::Redis => redis::read_request(unread, shapes, found),
                Protocol::Upgraded => Framing::Lost,
                Protocol::Unknown if *side == Side::Client => {
                    let name = if postgres::is_startup(unread) { "CONNECT" } else { "" };
                    found.push(Request::new(shapes.fixed(name), Ending::Silence));
                    Framing::Lost
                }
                Protocol::Unknown if unread.bytes.len() < SHORTEST_RECOGNISED => {
                    Framing::Incomplete
                }
                // A server may never answer such bytes, and would then seem to be slow.
                Protocol::Unknown => Framing::Lost,
            }
        });
    }

    /// Takes bytes on their way from the server to the client.
    pub fn reply(&mut self, transfer: &Transfer, observer: &mut impl Observer<Exchange = E>) {
        self.was_reply = true;
        if matches!(self.protocol, Protocol::Unknown) {
            self.requests = Stream::default();
        }
        if self.pending.is_empty() {
            return;
        }
        self.is_replying = true;
        match &mut self.protocol {
            Protocol::Http | Protocol::Uwsgi => self.http_reply(transfer, observer),
            Protocol::Postgres(_) => self.postgres_reply(transfer, observer),
            Protocol::MySql(client) => {
                self.replies.read(transfer, |unread| client.read_reply(unread))
            }
            Protocol::Unknown | Protocol::Redis | Protocol::Upgraded => {}
        }
    }

    fn http_reply(&mut self, transfer: &Transfer, observer: &mut impl Observer<Exchange = E>) {
        let Self { protocol, replies, pending, .. } = self;
        let mut unanswered = pending.iter_mut().filter(|it| it.status.is_none()).peekable();
        replies.read(transfer, |unread| {
            let Some(next) = unanswered.peek_mut() else { return Framing::Lost };
            let method =
                if let Ending::Http(method) = next.ending { method } else { HttpMethod::Other };
            let (framing, response) = http::read_response(unread, method);
            if let Some(response) = response {
                next.status = Some(response.status);
                unanswered.next();
                if response.is_upgrade {
                    *protocol = Protocol::Upgraded;
                }
            }
            framing
        });
        if self.replies.is_lost() && http::ends_with_last_chunk(transfer) {
            self.replies = Stream::default();
        }
        let answered = self.pending.iter().take_while(|it| it.status.is_some()).count();
        let last_goes_on = self.replies.is_lost() || self.replies.is_within_message();
        for _ in usize::from(last_goes_on)..answered {
            self.end_oldest(observer);
        }
        self.is_replying = last_goes_on && self.has_pending();
    }

    fn postgres_reply(&mut self, transfer: &Transfer, observer: &mut impl Observer<Exchange = E>) {
        let mut batches = 0;
        self.replies.read(transfer, |unread| {
            let (framing, is_ready) = postgres::read_reply(unread);
            batches += usize::from(is_ready);
            framing
        });
        // How many batches ended unseen is unknown. An open one would shift all later times.
        if self.replies.is_lost() && postgres::ends_with_ready(transfer) {
            self.replies = Stream::default();
            batches = usize::MAX;
        }
        while batches > 0
            && let Some(oldest) = self.pending.front()
        {
            batches -= usize::from(oldest.ending == Ending::Ready);
            self.end_oldest(observer);
        }
    }

    fn end_oldest(&mut self, observer: &mut impl Observer<Exchange = E>) {
        self.is_replying = false;
        if let Some(Pending { exchange: Some(exchange), status, .. }) = self.pending.pop_front() {
            observer.end(exchange, status);
        }
    }

    /// Ends the exchanges whose reply has begun and has nothing to mark its end. Call it when
    /// nothing has passed for a while.
    pub fn fall_silent(&mut self, observer: &mut impl Observer<Exchange = E>) {
        if self.may_have_ended() {
            while self.has_pending() {
                self.end_oldest(observer);
            }
        }
    }

    /// The connection is closed, or cannot be followed any further.
    pub fn close(mut self, observer: &mut impl Observer<Exchange = E>) {
        self.fall_silent(observer);
        if self.is_replying {
            self.end_oldest(observer);
        }
        let unanswered = self.pending.into_iter().filter_map(|pending| pending.exchange);
        unanswered.for_each(|exchange| observer.abandon(exchange));
    }
}

fn begins_http_request(transfer: &Transfer) -> bool {
    http::is_request(Unread { bytes: transfer.start, size: transfer.size, can_wait: false })
}
