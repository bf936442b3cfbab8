"""The kernel capture finds the requests and outbound calls of servers that know nothing of it."""

import collections
import time

import pytest
import support
from incident_support import LOOPBACK, backends  # noqa: F401
from kernel_support import stingy_kernel
from request_support import (
    TRACE_ID,
    Server,
    attached,
    decompressed,
    exchanges,
    findings,
    line_of,
    on,
    postgres_pid,
    routes,
)


@pytest.fixture(autouse=True)
def root():
    support.need_root()


@on("kind", ["sync", "threaded", "gevent", "asyncio", "uvloop", "node"], "threaded")
def test_counts_and_statuses_are_exact_under_64_clients(spawn, backends, kind):  # noqa: F811
    server = Server(spawn, backends, kind)
    with attached(server.pid):
        statuses = server.ask_at_once([[f"/orders/{number}" for number in range(5)]] * 64)
    requests, calls = exchanges()
    found = collections.Counter((request["name"], request["status"]) for request in requests)
    assert found == {("GET /orders/{id}", 200): 128, ("GET /orders/{id}", 404): 192}
    assert statuses.count(200) == 128 and not calls


def test_a_request_has_its_edges_its_calls_and_no_secret(spawn, backends):  # noqa: F811
    server = Server(spawn, backends, "threaded")
    headers = {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01", "Cookie": "planted"}
    with attached(server.pid, postgres_pid(backends)):
        before = time.monotonic_ns()
        server.ask(["/stream"])
        streaming = time.monotonic_ns() - before
        server.ask(["/basket/7?token=planted"], headers=headers)
        server.ask(["/orders/1", "/planted@example.com"], "POST", body="planted" * 5000)
    requests, calls = exchanges()

    served = {request["name"]: request for request in requests if request["pid"] == calls[0]["pid"]}
    assert set(served) == {"GET /stream", "GET /basket/{id}", "POST /orders/{id}", "POST /{id}"}
    assert 0.2e9 < served["GET /stream"]["end"] - served["GET /stream"]["start"] < streaming + 0.1e9
    assert served["GET /basket/{id}"]["trace_id"] == TRACE_ID

    select = "SELECT price FROM items WHERE id = ?"
    made = collections.Counter((call["peer"], call["operation"]) for call in calls)
    assert made[f"{LOOPBACK}:{backends['PGPORT']}", select] == 10
    assert made[backends["BROKER"].removeprefix("redis://"), "HGET"] == 1
    assert made[backends["UPSTREAM"].removeprefix("http://"), "GET /rates/{id}"] == 1
    line = line_of("served_wsgi.py", "in a loop")
    selects = [call for call in calls if call["operation"] == select]
    assert all(f"basket ({line})" in call["stack"] for call in selects)
    (sleep,) = (call for call in calls if "pg_sleep" in call["operation"])
    assert sleep["duration_ns"] >= 0.05e9
    assert [request["name"] for request in requests].count(select) == 10

    assert "planted" not in support.run("events", "--json").stdout
    assert b"planted" not in decompressed("trace.loom") and b"pg_sleep" in decompressed(
        "trace.loom"
    )

    why = support.run_json("why", "--request", headers["traceparent"])
    assert why["subject"] == "GET /basket/{id}"
    assert why["fields"] == {
        "trace_id": TRACE_ID,
        "parent_span_id": "00f067aa0ba902b7",
        "status": 200,
    }
    assert support.run_json("why", "--request", TRACE_ID) == why
    assert_redaction_keeps_only_methods_and_handlers(backends)


def assert_redaction_keeps_only_methods_and_handlers(backends):  # noqa: F811
    before = routes()
    support.run("export", "--format=loom", "--redact", "-o", "redacted.loom")
    kept = decompressed("redacted.loom")
    for secret in ["/basket", "/orders", "/rates", "price FROM", "HGET", LOOPBACK, TRACE_ID]:
        assert secret.encode() in decompressed("trace.loom") and secret.encode() not in kept
    after = support.run_json("report", "redacted.loom", "--view", "requests")["requests"]
    figures = [[it[key] for key in ("count", "total_ns", "handler")] for it in before.values()]
    assert [[it[key] for key in ("count", "total_ns", "handler")] for it in after] == figures
    (basket,) = (route for route in after if route["handler"] == "basket")
    assert basket["name"].startswith("GET [route ")


@on("loop", ["asyncio", "uvloop"], "asyncio")
def test_no_request_on_an_event_loop_gets_anothers_queries(spawn, backends, loop):  # noqa: F811
    server = Server(spawn, backends, loop)
    with attached(server.pid):
        server.ask(["/one", "/three"])
        server.ask_at_once([["/one", "/three"] * 2] * 64)
    requests, calls = exchanges()
    assert len(requests) == 258 and len(calls) == 129 * 4
    for request in requests[2:]:
        own = [
            call["operation"].split()[1]
            for call in calls
            if call["task"] == request["task"] and request["start"] <= call["end"] <= request["end"]
        ]
        assert own == (["price"] if request["name"] == "GET /one" else ["id"] * 3)
    assert {name: route["handler"] for name, route in routes().items()} == {
        "GET /one": "one",
        "GET /three": "three",
    }


@on("loop", ["asyncio", "uvloop"], "uvloop")
@on("route", ["on-loop", "on-thread"], "on-thread")
def test_a_query_for_each_item_is_found_on_an_event_loop(spawn, backends, loop, route):  # noqa: F811
    server = Server(spawn, backends, loop)
    server.ask_at_once([[f"/{route}"]] * 4)
    with attached(server.pid):
        server.ask_at_once([[f"/{route}", "/healthy", "/one"] * 5] * 4)
    line = f"{route.replace('-', '_')} ({line_of('served_asgi.py', route)})"
    assert findings("repeated-call") == [
        f"{line} runs the same SELECT 30 times in each GET /{route}."
    ]


UNIX_SERVER = """
import os, socket, time
listener = socket.socket(socket.AF_UNIX)
listener.bind("server.sock")
listener.listen()
client = socket.socket(socket.AF_UNIX)
client.connect("server.sock")
server, _ = listener.accept()
client.sendall(b"GET /answered HTTP/1.1\\r\\n\\r\\n")
server.recv(9, socket.MSG_PEEK)
server.recv(99)
server.sendmsg([b"HTTP/1.1 200 OK\\r\\n", b"", b"Content-Length: 1\\r\\n\\r\\n", b"x"])
client.recvmsg(99)
client.sendall(b"GET /dropped HTTP/1.1\\r\\n\\r\\n")
server.recv(99)
server.close()
client.close()
os.remove("server.sock")
time.sleep(2)
"""


@pytest.mark.parametrize("refused", [None, "sock_send_length"], ids=["this kernel", "before 6.3"])
def test_unix_sockets_and_a_request_that_is_never_answered(refused):
    program = ["--", support.interpreter("system"), "-c", UNIX_SERVER]
    environment = stingy_kernel(ABSENT_TRACEPOINT=refused) if refused else None
    support.run("record", "--capture=kernel", *program, env=environment)
    (answered, dropped), calls = exchanges()
    assert (answered["name"], answered["status"]) == ("GET /answered", 200)
    assert dropped["name"] == "GET /dropped" and dropped["end"] - dropped["start"] < 1.5e9
    assert [(call["peer"], call["operation"]) for call in calls] == [
        ("server.sock", "GET /answered"),
        ("server.sock", "GET /dropped"),
    ]


def test_the_default_profile_by_name_reads_no_traffic():
    program = [
        "--",
        support.interpreter("system"),
        "-c",
        UNIX_SERVER.replace("sleep(2)", "sleep(0)"),
    ]
    support.run("record", "--capture=kernel", "--profile=Default", *program)
    assert exchanges() == ([], [])
    support.run("record", "--capture=kernel", "--profile=Requests", *program)
    assert len(exchanges()[0]) == 2
