//! The requests that a server answered, by route, and the calls that it made to other servers.

mod outbound;
mod routes;
mod slow;
#[cfg(test)]
mod tests;
mod traced;

pub use outbound::{Outbound, OutboundAnalysis, OutboundTime};
pub(crate) use routes::RepeatedCall;
pub use routes::{RequestTime, RequestTotals, Requests, SlowCause, Slowest};
pub use slow::RequestsAnalysis;
pub use traced::{SpanContext, TracedPart, TracedRequests};

/// Whether a request is one of HTTP, such as `GET /orders/{id}`. Others are a database's
/// statements, which are parts of some client's request.
pub(crate) fn is_http(name: &str) -> bool {
    name.split_once(' ').is_some_and(|(_, path)| path.starts_with('/'))
}
