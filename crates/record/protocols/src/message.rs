//! What the parsers of all protocols report.

use std::sync::Arc;

/// That of W3C Trace Context.
pub type TraceId = u128;

/// A message that awaits a reply.
pub struct Request {
    /// Its shape. That of an unknown protocol is empty.
    pub name: Arc<str>,
    pub trace_id: Option<TraceId>,
    pub ending: Ending,
    /// It asks the server to wait for something, so its length says nothing about the server.
    pub is_waiting: bool,
}

impl Request {
    pub fn new(name: Arc<str>, ending: Ending) -> Self {
        Self { name, trace_id: None, ending, is_waiting: false }
    }
}

/// How the end of a reply is recognised.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Http(HttpMethod),
    /// By PostgreSQL's `ReadyForQuery`.
    Ready,
    /// It ends with the request that follows it, as one batch.
    WithNext,
    /// Only afterwards: the next request begins, or nothing more comes.
    Silence,
}

/// As far as it bears on the reply's length.
#[derive(Clone, Copy, PartialEq)]
pub enum HttpMethod {
    Head,
    Connect,
    Other,
}
