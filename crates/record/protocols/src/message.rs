//! What the parsers of all protocols report.

use std::sync::Arc;

/// What a `traceparent` header of W3C Trace Context says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    pub trace_id: u128,
    pub parent_span_id: Option<u64>,
}

impl TraceParent {
    /// From `00-TRACE-PARENT-FLAGS`.
    pub(crate) fn parse(header: &str) -> Option<Self> {
        let mut parts = header.split('-').skip(1);
        let mut number = |length: usize| {
            let digits = parts.next().filter(|digits| digits.len() == length)?;
            u128::from_str_radix(digits, 16).ok().filter(|&id| id != 0)
        };
        Some(Self { trace_id: number(32)?, parent_span_id: number(16).map(|id| id as u64) })
    }
}

/// A message that awaits a reply.
pub struct Request {
    /// Its shape. That of an unknown protocol is empty.
    pub name: Arc<str>,
    pub traceparent: Option<TraceParent>,
    pub ending: Ending,
    /// It asks the server to wait for something, so its length says nothing about the server.
    pub is_waiting: bool,
}

impl Request {
    pub fn new(name: Arc<str>, ending: Ending) -> Self {
        Self { name, traceparent: None, ending, is_waiting: false }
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

impl HttpMethod {
    pub fn of(method: &str) -> Self {
        match method {
            "HEAD" => Self::Head,
            "CONNECT" => Self::Connect,
            _ => Self::Other,
        }
    }
}
