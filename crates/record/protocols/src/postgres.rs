//! PostgreSQL's frontend/backend protocol, version 3.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use crate::message::{Ending, Request};
use crate::shapes::{Prepared, Shapes};
use crate::sql::Dialect;
use crate::stream::{Framing, Transfer, Unread};

const HEADER_SIZE: usize = 5;
const READY_FOR_QUERY: u8 = b'Z';

/// A message's type and its whole size.
fn header(bytes: &[u8]) -> Option<(u8, u64)> {
    let (&kind, rest) = bytes.split_first()?;
    Some((kind, 1 + u64::from(u32::from_be_bytes(*rest.first_chunk()?))))
}

/// Whether this is a query, a parse or a bind, and then whole messages as far as they were seen.
pub fn is_request(unread: Unread) -> bool {
    let mut position = 0;
    while let Some((kind, size)) = unread.bytes.get(position as usize..).and_then(header) {
        let kinds: &[u8] = if position == 0 { b"QPBC" } else { b"QPBCDESH" };
        if !kinds.contains(&kind) || size < HEADER_SIZE as u64 {
            return false;
        }
        position += size;
    }
    position == unread.size || position > 0 && position < unread.size && !unread.can_wait
}

/// Whether it asks for TLS or GSSAPI, or is the first message of a session.
pub fn is_startup(unread: Unread) -> bool {
    let [a, b, c, d, ref code @ ..] = *unread.bytes else { return false };
    u64::from(u32::from_be_bytes([a, b, c, d])) == unread.size
        && matches!(code, [0, 3, 0, ..] | [0x04, 0xd2, 0x16, 0x2f | 0x30])
}

#[derive(Default)]
pub struct Client {
    prepared: Prepared,
    /// The statement that was parsed last, if nothing has been executed since.
    parsed: Option<Arc<str>>,
    bound: Option<Arc<str>>,
    /// An execution whose batch has not been ended yet.
    executed: Option<Arc<str>>,
}

impl Client {
    pub fn read(
        &mut self,
        unread: Unread,
        shapes: &mut Shapes,
        found: &mut Vec<Request>,
    ) -> Framing {
        let Some((kind, size)) = header(unread.bytes) else {
            // The end of a large batch was not seen.
            if !unread.can_wait {
                self.end_batch(Ending::Ready, shapes, found);
            }
            return Framing::Incomplete;
        };
        let Some(message) = unread.message(size) else { return Framing::Incomplete };
        let Some(body) = message.get(HEADER_SIZE..) else { return Framing::Lost };
        let mut strings = body.split(|&byte| byte == 0);
        let mut string = || strings.next().unwrap_or_default();
        let id_of = |name: &[u8]| FxBuildHasher.hash_one(name);
        match kind {
            b'Q' => {
                let shape = shapes.statement(string(), Dialect::Postgres);
                found.push(Request::new(shape, Ending::Ready));
            }
            b'P' => {
                let id = id_of(string());
                let shape = shapes.statement(string(), Dialect::Postgres);
                self.prepared.insert(id, shape.clone());
                self.parsed = Some(shape);
            }
            b'B' => {
                let _portal = string();
                self.bound = Some(self.prepared.shape(id_of(string()), shapes));
            }
            b'E' => {
                self.parsed = None;
                let earlier = std::mem::replace(&mut self.executed, self.bound.clone());
                found.extend(earlier.map(|shape| Request::new(shape, Ending::WithNext)));
            }
            b'C' => {
                if let Some(name) = string().strip_prefix(b"S") {
                    self.prepared.remove(id_of(name));
                }
            }
            b'S' => self.end_batch(Ending::Ready, shapes, found),
            // A flush is answered without `ReadyForQuery`.
            b'H' => self.end_batch(Ending::Silence, shapes, found),
            b'D' | b'X' | b'F' | b'd' | b'c' | b'f' => {}
            _ => return Framing::Lost,
        }
        Framing::Message { size }
    }

    fn end_batch(&mut self, ending: Ending, shapes: &mut Shapes, found: &mut Vec<Request>) {
        // Without an execution, what follows a bind was too long to be seen.
        let executed = self.executed.take().or(self.bound.take());
        self.bound = None;
        let parsed = self.parsed.take();
        let name = executed.or_else(|| Some(shapes.preparation(&parsed?)));
        found.extend(name.map(|name| Request::new(name, ending)));
    }
}

/// Also says whether the message ends a reply.
pub fn read_reply(unread: Unread) -> (Framing, bool) {
    match header(unread.bytes) {
        Some((kind, size)) => (Framing::Message { size }, kind == READY_FOR_QUERY),
        None => (Framing::Incomplete, false),
    }
}

pub fn ends_with_ready(transfer: &Transfer) -> bool {
    matches!(transfer.end, [.., READY_FOR_QUERY, 0, 0, 0, 5, b'I' | b'T' | b'E'])
}
