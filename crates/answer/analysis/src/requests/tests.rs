use stackloom_model::WaitReason::{Network, Poll, Sleep};
use stackloom_model::{Event, EventType, Kind, MarkRange, Phase, TaskId, ThreadId};

use super::*;
use crate::findings::FindingKind;
use crate::report::SummaryAnalysis;
use crate::script::{IDLE, Script, US};
use crate::text;
use crate::why::WhyAnalysis;

const SERVER: &str = "handle_request@pkg/gunicorn/workers/sync.py";

fn request(script: &mut Script, span: (u64, u64), thread: ThreadId, name: &str) {
    let name = script.out.names.string(name);
    let range = MarkRange::FIRST_REQUEST + 2 * span.0 + u64::from(thread.0);
    for (time, phase) in [(span.0, Phase::Begin), (span.1, Phase::End)] {
        script.push(time, thread, "", Kind::Mark { name, phase, range, task: TaskId::NONE });
    }
}

fn query(script: &mut Script, span: (u64, u64), thread: ThreadId, stack: &str, waker: ThreadId) {
    script.wait(span, thread, Network, stack, waker);
    let operation = script.out.names.string("SELECT * FROM items WHERE id = ?");
    let peer = script.out.names.string("127.0.0.1:5432");
    let duration = (span.1 - span.0) * US;
    script.push(
        span.1,
        thread,
        stack,
        Kind::Outbound { operation, peer, duration, task: TaskId::NONE, step: 0 },
    );
}

/// Nine requests of twelve queries of 2 ms. In the fifth, one waits 300 ms more, for another request.
fn shop(has_requests: bool) -> Script {
    let mut script = Script::default();
    let [main, other] = script.threads(["main", "other"]);
    let stack = format!("{SERVER};basket@store.py:9;line_items@store.py:19");
    let mut now = 0;
    for number in 0..9 {
        script.wait(
            (now, now + 5_000),
            main,
            Network,
            "run@pkg/gunicorn/workers/sync.py;accept",
            IDLE,
        );
        now += 5_000;
        let start = now;
        for _ in 0..12 {
            query(&mut script, (now, now + 2_000), main, &stack, ThreadId::NONE);
            now += 2_500;
        }
        if number == 4 {
            let span = (now, now + 300_000);
            script.wait(span, other, Sleep, "fraud_check@store.py:31", IDLE);
            query(&mut script, span, main, &format!("{SERVER};basket@store.py:10"), other);
            if has_requests {
                request(&mut script, (span.0 - 9, span.1 + 9), other, "POST /reserve");
            }
            now = span.1 + 500;
        }
        if has_requests {
            request(&mut script, (start, now - 100), main, "GET /basket/{id}");
        }
    }
    script
}

#[test]
fn a_route_has_its_times_and_what_only_its_slow_requests_do() {
    for (has_requests, name) in [(true, "GET /basket/{id}"), (false, "basket")] {
        let requests = shop(has_requests).run(RequestsAnalysis::default());
        let route = &requests.requests[0];
        assert_eq!((&*route.name, route.count, requests.sampled), (name, 9, !has_requests));
        assert_eq!(
            [route.p50_ns, route.max_ns].map(|time| (time / US).div_ceil(10_000)),
            [3, if has_requests { 34 } else { 33 }]
        );
        let [cause] = &route.slow_causes[..] else { panic!("{:?}", route.slow_causes) };
        assert_eq!(
            (&*cause.location.function, cause.slow_ns, cause.typical_ns),
            ("fraud_check", 300_000 * US, 0)
        );
    }
}

#[test]
fn outbound_calls_are_counted_by_line() {
    let outbound = shop(true).run(OutboundAnalysis::default()).outbound;
    let rows: Vec<_> = outbound.iter().map(|row| (row.location.line(), row.count)).collect();
    assert_eq!(rows, [("basket (store.py:10)", 1), ("line_items (store.py:19)", 108)]);
}

#[test]
fn why_takes_the_slowest_request_and_names_the_query_and_the_other_request() {
    let why = shop(true).run(WhyAnalysis::default()).unwrap();
    let mut out = Vec::new();
    text::write_why(&mut out, &why, text::Detail { rows: 25, stacks: false, brief: false })
        .unwrap();
    let expected = "\
Its median is 29.9 ms.
Cause: other, serving POST /reserve, slept in fraud_check (store.py:31): 300 ms, 90.8%
       while main waited for 127.0.0.1:5432 in basket (store.py:10): SELECT * FROM items WHERE id = ?
";
    let said = String::from_utf8(out).unwrap();
    assert!(said.starts_with("GET /basket/{id} took 330 ms") && said.contains(expected), "{said}");
}

#[test]
fn what_a_server_does_for_others_is_a_queue_also_after_it_has_read_the_request() {
    // The server reads the client's GET before or after the other's KEYS, and answers both at once.
    for (get, keys) in [((2_000, 90_050), (2_100, 90_020)), ((90_000, 90_050), (500, 90_020))] {
        let mut script = Script::default();
        let [client, server] = script.threads(["client", "server"]);
        request(&mut script, (1_000, 91_000), client, "GET /cart");
        query(&mut script, (1_900, 90_040), client, "cart@store.py:3", server);
        request(&mut script, get, server, "GET");
        request(&mut script, keys, server, "KEYS");
        script.wait((0, 400), server, Poll, "epoll_wait", IDLE);
        script.wait((91_000, 92_000), server, Poll, "epoll_wait", IDLE);
        let why = script.run(WhyAnalysis::default()).unwrap();
        let queue = &why.causes[0].via[1];
        assert!(queue.queued_at_server && queue.total_ns > 87_000 * US, "{queue:?}");
        assert_eq!(queue.request.as_deref(), Some("GET"));
    }
}

#[test]
fn the_longest_call_of_a_function_is_found_in_samples() {
    let why = shop(false).run(WhyAnalysis::of_function("basket".into())).unwrap();
    assert_eq!((&*why.subject, why.duration_ns, why.sampled_edges), ("basket", 330_000 * US, true));
    assert!(shop(false).run(WhyAnalysis::of_function("asket".into())).is_err());
}

#[test]
fn the_summary_finds_the_repeated_query_and_the_slow_request() {
    let findings = shop(true).run(SummaryAnalysis::new(Default::default())).findings;
    let text = |kind| findings.iter().find(|finding| finding.kind == kind).map(|it| &*it.text);
    let repeated =
        "line_items (store.py:19) runs the same SELECT 12 times in each GET /basket/{id}.";
    let slow = "GET /basket/{id} took 330 ms at its slowest; its median is 29.9 ms. \
                basket (store.py:10) waited on a socket for 300 ms of that.";
    assert_eq!(text(FindingKind::RepeatedCall), Some(repeated));
    assert_eq!(text(FindingKind::SlowRequest), Some(slow));
}

/// Its task is known only at its end, as under asyncio.
fn traced(script: &mut Script, span: (u64, u64), thread: ThreadId, id: &str, task: TaskId) {
    let name = script.out.names.string("GET /");
    let range = MarkRange::FIRST_REQUEST + span.0;
    let event_type = script.out.names.event_type(EventType::new("Requests", "Request"));
    let payload = script.out.tagged(|fields| fields.text("trace_id", id));
    let kind = Kind::Mark { name, phase: Phase::Begin, range, task: TaskId::NONE };
    let time = span.0 * US;
    script.out.push(Event { time, thread, event_type, payload, kind, ..Event::default() });
    script.push(span.1, thread, "", Kind::Mark { name, phase: Phase::End, range, task });
}

#[test]
fn overlapping_requests_get_only_the_time_that_their_tasks_prove() {
    let mut script = Script::default();
    let [event_loop, unknown] = script.threads(["loop", "unknown"]);
    let first = script.new_task("first", TaskId::NONE, "");
    let second = script.new_task("second", TaskId::NONE, "");
    let helper = script.new_task("helper", first, "");
    let background = script.new_task("background", TaskId::NONE, "");
    traced(&mut script, (0, 50_000), event_loop, "1", first);
    traced(&mut script, (10, 60_000), event_loop, "2", second);
    traced(&mut script, (20, 50_000), unknown, "3", TaskId::NONE);
    traced(&mut script, (30, 60_000), unknown, "4", TaskId::NONE);
    script.burn(1000, 9000, unknown, "work");
    let runs =
        [(first, 1, 3), (second, 3, 8), (helper, 8, 9), (background, 9, 30), (first, 51, 55)];
    for (task, from, to) in runs {
        script.task = task;
        script.burn(from * 1000, to * 1000, event_loop, "work");
    }
    let parts = script.run(TracedRequests::default());
    let times = Vec::from_iter(parts.iter().map(|(part, time)| (part.context.trace_id, time / US)));
    assert_eq!(times, [(1, 3000), (2, 5000)]);
}
