//! Finds the requests in a socket's traffic, and names them without their secrets.
//!
//! An *exchange* is a request and its reply. A [`Conversation`] takes what passes over one
//! connection, on either side of it, and tells an [`Observer`] when each exchange begins and ends.
//! It may join in the middle, and may be given only the start and the end of a large transfer.
//!
//! Nothing leaves this crate but *shapes*: a route with `{id}` for its variable parts, a statement
//! with `?` for its values, or a command's name. A shape is built from what is known to be safe,
//! so bytes that cannot be understood give a shorter shape, and never a longer one.

mod celery;
mod conversation;
mod http;
mod message;
mod mysql;
mod postgres;
mod redis;
mod route;
mod shapes;
mod sql;
mod stream;
#[cfg(test)]
mod tests;
mod uwsgi;

pub use celery::PoolMessage;
pub use conversation::{Conversation, Observer, Side};
pub use message::TraceParent;
pub use shapes::Shapes;
pub use stream::Transfer;
