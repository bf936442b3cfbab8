//! The command phase of MySQL's and MariaDB's protocol.

use std::sync::Arc;

use crate::message::{Ending, Request};
use crate::shapes::{Prepared, Shapes};
use crate::sql::Dialect;
use crate::stream::{Framing, Unread};

const HEADER_SIZE: usize = 4;

const COM_QUIT: u8 = 0x01;
const COM_INIT_DB: u8 = 0x02;
const COM_QUERY: u8 = 0x03;
const COM_PING: u8 = 0x0e;
const COM_STMT_PREPARE: u8 = 0x16;
const COM_STMT_EXECUTE: u8 = 0x17;
const COM_STMT_SEND_LONG_DATA: u8 = 0x18;
const COM_STMT_CLOSE: u8 = 0x19;
const COM_STMT_RESET: u8 = 0x1a;
const COM_STMT_FETCH: u8 = 0x1c;
/// What `CLIENT_QUERY_ATTRIBUTES` puts before a query that has none.
const NO_ATTRIBUTES: &[u8] = &[0, 1];
/// With this id MariaDB executes the statement that was prepared last.
const LAST_STATEMENT: u64 = u32::MAX as u64;

/// A packet's whole size, and its number within its command.
fn header(bytes: &[u8]) -> Option<(u64, u8)> {
    let &[low, middle, high, number] = bytes.first_chunk()?;
    Some((HEADER_SIZE as u64 + u64::from(u32::from_le_bytes([low, middle, high, 0])), number))
}

fn statement_id(bytes: &[u8]) -> Option<u64> {
    Some(u32::from_le_bytes(*bytes.first_chunk()?).into())
}

pub fn is_request(unread: Unread) -> bool {
    let commands = [COM_QUERY, COM_STMT_PREPARE, COM_STMT_EXECUTE];
    header(unread.bytes) == Some((unread.size, 0))
        && unread.bytes.get(HEADER_SIZE).is_some_and(|command| commands.contains(command))
}

#[derive(Default)]
pub struct Client {
    prepared: Prepared,
    /// The server's reply will give it its id.
    preparing: Option<Arc<str>>,
}

impl Client {
    pub fn read(
        &mut self,
        unread: Unread,
        shapes: &mut Shapes,
        found: &mut Vec<Request>,
    ) -> Framing {
        let Some((size, number)) = header(unread.bytes) else { return Framing::Incomplete };
        // It goes on with a command: the rest of a huge one, a file or a password.
        if number != 0 {
            return Framing::Message { size };
        }
        let Some(message) = unread.message(size) else { return Framing::Incomplete };
        let Some((&command, body)) = message[HEADER_SIZE..].split_first() else {
            return Framing::Lost;
        };
        let name = match command {
            COM_QUERY => Some(
                shapes.statement(body.strip_prefix(NO_ATTRIBUTES).unwrap_or(body), Dialect::MySql),
            ),
            COM_STMT_PREPARE => {
                let shape = self.preparing.insert(shapes.statement(body, Dialect::MySql));
                self.prepared.insert(LAST_STATEMENT, shape.clone());
                Some(shapes.preparation(shape))
            }
            COM_STMT_EXECUTE => statement_id(body).map(|id| self.prepared.shape(id, shapes)),
            COM_STMT_CLOSE => {
                statement_id(body).into_iter().for_each(|id| self.prepared.remove(id));
                None
            }
            COM_QUIT | COM_STMT_SEND_LONG_DATA => None,
            COM_INIT_DB => Some(shapes.fixed("USE")),
            COM_STMT_RESET => Some(shapes.fixed("RESET")),
            COM_STMT_FETCH => Some(shapes.fixed("FETCH")),
            COM_PING => Some(shapes.fixed("PING")),
            _ => Some(shapes.fixed("COMMAND")),
        };
        found.extend(name.map(|name| Request::new(name, Ending::Silence)));
        Framing::Message { size }
    }

    /// Takes the start of each reply.
    pub fn read_reply(&mut self, unread: Unread) -> Framing {
        const OK: u8 = 0;
        if self.preparing.is_none() {
            return Framing::Lost;
        }
        let Some((&outcome, rest)) = unread.bytes.get(HEADER_SIZE..).and_then(<[u8]>::split_first)
        else {
            return Framing::Incomplete;
        };
        if let (OK, Some(id), Some(shape)) = (outcome, statement_id(rest), self.preparing.take()) {
            self.prepared.insert(id, shape);
        }
        Framing::Lost
    }
}
