//! The requests that a server answered, by route, and the calls that it made to other servers.

mod callers;
mod outbound;
mod pool_jobs;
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
