//! A request far slower than its like, and a call that each request makes over and over.

use stackloom_model::{Nanos, is_statement};

use super::waits::waited_for;
use super::{Finding, FindingKind, Found, MS, Rank, Reports, is_at_least};
use crate::requests::{RepeatedCall, RequestTime};
use crate::text::{count, duration, sum};

/// A slow request takes this many times its route's median, and at least this long.
const SLOW_FACTOR: u64 = 10;
const LEAST_SLOW: Nanos = 200 * MS;
/// With fewer requests there is no telling what is typical.
const LEAST_REQUESTS: u64 = 3;
/// Repeated calls matter from this part of their route's time.
const REPEATED_PERCENT: u64 = 10;
/// A route with this part of all requests' time is what the server mostly does.
const LEADING_ROUTE_PERCENT: u64 = 25;

pub(super) fn slow_request(reports: &Reports, found: &mut Found) {
    let is_slow = |route: &&RequestTime| {
        !is_statement(&route.name)
            && route.count >= LEAST_REQUESTS
            && route.max_ns >= LEAST_SLOW.max(route.p50_ns.saturating_mul(SLOW_FACTOR))
    };
    let routes = reports.requests.requests.iter().filter(is_slow);
    let Some(route) = routes.max_by_key(|route| route.max_ns - route.p50_ns) else { return };
    let Some(slowest) = &route.slowest else { return };
    let (max, median) = (duration(route.max_ns), duration(route.p50_ns));
    let mut text = format!("{} took {max} at its slowest; its median is {median}.", route.name);

    let end = slowest.time_ns.saturating_add(route.max_ns);
    let wait = reports.waits.longest.iter().find(|wait| {
        wait.thread.tid == slowest.thread.tid
            && wait.location.is_own
            && (slowest.time_ns..end).contains(&wait.time_ns.saturating_add(wait.duration_ns / 2))
            && wait.duration_ns >= route.max_ns / 2
    });
    if let Some(wait) = wait {
        let (subject, verb) = (wait.location.subject(), waited_for(wait.reason));
        text += &format!(
            " {subject} {verb} for {} of that.",
            duration(wait.duration_ns.min(route.max_ns))
        );
    } else if let Some(handler) = route.handler.as_ref().filter(|&name| *name != route.name) {
        text += &format!(" Its handler is {handler}.");
    }
    let command = match shlex::try_quote(&route.name) {
        Ok(name) => format!("why --request {name}"),
        Err(_) => "why".into(),
    };
    let stack = wait.map(|wait| wait.location.stack.clone()).unwrap_or_default();
    let total_ns = route.max_ns - route.p50_ns;
    found.add(
        Rank::ByTime,
        Finding { kind: FindingKind::SlowRequest, text, total_ns, stack, command },
    );
}

pub(super) fn repeated_call(reports: &Reports, found: &mut Found) {
    let routes = &reports.requests.requests;
    let with_route = |call: &'_ RepeatedCall| {
        let route = routes.iter().position(|route| route.name == call.route)?;
        let matters = call.location.is_own
            && !call.operation.is_empty()
            && is_at_least(call.total_ns, REPEATED_PERCENT, routes[route].total_ns);
        matters.then_some(route)
    };
    let mut repeated = reports.requests.repeated.iter();
    let Some((call, route)) = repeated.find_map(|call| Some((call, &routes[with_route(call)?])))
    else {
        return;
    };
    let what = match call.operation.split(' ').next() {
        Some(verb) if is_statement(&call.operation) => {
            format!("runs the same {}", verb.to_uppercase())
        }
        _ => format!("calls {}", call.operation),
    };
    let which = match is_at_least(call.requests, 80, route.count) {
        true => format!("each {}", route.name),
        false => {
            format!("each of {} of the {} {}", count(call.requests), count(route.count), route.name)
        }
    };
    let times = count((call.calls + call.requests / 2) / call.requests);
    let text = format!("{} {what} {times} times in {which}.", call.location.line());
    // The calls' own time leaves out what making them costs, which is often more.
    let served =
        sum(routes.iter().filter(|route| !is_statement(&route.name)), |route| route.total_ns);
    let leads = is_at_least(route.total_ns, LEADING_ROUTE_PERCENT, served);
    let finding = Finding {
        kind: FindingKind::RepeatedCall,
        text,
        total_ns: call.total_ns,
        stack: call.location.stack.clone(),
        command: "report --view outbound".into(),
    };
    found.explain(&call.location);
    found.add(if leads { Rank::Underlying } else { Rank::ByTime }, finding);
}
