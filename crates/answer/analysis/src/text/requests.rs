//! Requests by route, and calls to other servers.

use std::io::{Result, Write};

use super::{Detail, Table, count, counted, duration, place, sum};
use crate::requests::{Outbound, Requests};

pub fn write_requests(out: &mut dyn Write, requests: &Requests, detail: Detail) -> Result<()> {
    let routes = &requests.requests;
    if routes.is_empty() {
        return writeln!(
            out,
            "No requests were seen. The kernel capture (--sudo) finds those of any HTTP server."
        );
    }
    let sampled = if requests.sampled { " (sampled)" } else { "" };
    writeln!(
        out,
        "Requests: {}{sampled}",
        count(sum(routes, |route| route.count + route.unfinished))
    )?;
    let mut table = Table::new(&[">total", ">count", ">p50", ">p99", ">max", "request"]);
    for route in routes.iter().take(detail.rows) {
        let mut name = route.name.to_string();
        let handler = route.handler.as_ref().filter(|&handler| *handler != route.name);
        name.extend(handler.map(|handler| format!(" › {handler}")));
        if route.sampled && !requests.sampled {
            name += " (sampled)";
        }
        if route.unfinished > 0 {
            name += &format!(" (and {} that did not end)", count(route.unfinished));
        }
        let [total, p50, p99, max] =
            [route.total_ns, route.p50_ns, route.p99_ns, route.max_ns].map(duration);
        table.row([total, count(route.count), p50, p99, max, name]);
        for cause in &route.slow_causes {
            let (slow, typical) = (duration(cause.slow_ns), duration(cause.typical_ns));
            table.note(&format!(
                "  {slow} of a slow one, and {typical} of a typical one: {}",
                cause.text
            ));
            detail.add_stack(&mut table, &cause.location);
        }
    }
    table.write(out)?;
    detail.write_rest(out, routes.len())?;
    if detail.brief {
        return Ok(());
    }
    if routes.iter().any(|route| route.sampled) {
        writeln!(
            out,
            "  Samples miss most requests under 20 ms, and can take two in a row for one.\n  \
             With --sudo, all those of HTTP/1 and of Celery's prefork pool are recorded."
        )?;
    }
    writeln!(out, "  `stackloom why --request NAME` explains the slowest of a name.")
}

pub fn write_outbound(out: &mut dyn Write, outbound: &Outbound, detail: Detail) -> Result<()> {
    let rows = &outbound.outbound;
    if rows.is_empty() {
        return writeln!(out, "No calls to other servers. They need the kernel capture (--sudo).");
    }
    let calls = counted(sum(rows, |row| row.count), "call");
    writeln!(out, "Outbound: {calls}, which took {}", duration(sum(rows, |row| row.total_ns)))?;
    let mut table = Table::new(&[">total", ">count", ">longest", "peer", "where"]);
    for row in rows.iter().take(detail.rows) {
        let (total, longest) = (duration(row.total_ns), duration(row.max_ns));
        table.row([&*total, &count(row.count), &longest, &row.peer, place(&row.location)]);
        if !row.operation.is_empty() {
            table.note(&format!("  {}", super::shortened(&row.operation)));
        }
        detail.add_stack(&mut table, &row.location);
    }
    table.write(out)?;
    detail.write_rest(out, rows.len())
}
