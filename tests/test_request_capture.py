"""The kernel capture finds the requests and outbound calls of servers that know nothing of it."""

import collections
import contextlib
import http.client
import signal
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import support
from incident_support import LOOPBACK, backends, free_port, service_python  # noqa: F401
from kernel_support import stingy_kernel
from recording_support import until

PROGRAMS = support.ROOT / "tests" / "programs"
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
NODE_SERVER = """
require("http").createServer((request, response) => {
    response.statusCode = /[02468]$/.test(request.url) ? 404 : 200;
    response.write("planted");
    response.end("planted".repeat(3000));
}).listen(process.argv[1], "127.0.0.1");
"""


@pytest.fixture(autouse=True)
def root():
    support.need_root()


class Server:
    def __init__(self, spawn, environment, kind):
        self.port = port = free_port()
        gunicorn = ["-m", "gunicorn", f"--bind={LOOPBACK}:{port}", "served_wsgi:application"]
        uvicorn = ["-m", "uvicorn", "--no-access-log", "--port", port, "served_asgi:application"]
        arguments = {
            "sync": gunicorn,
            "threaded": [*gunicorn, "--threads=4", "--keep-alive=60"],
            "gevent": [*gunicorn, "--worker-class=gevent", "--keep-alive=60"],
            "asyncio": [*uvicorn, "--loop=asyncio"],
            "uvloop": [*uvicorn, "--loop=uvloop"],
            "node": ["-e", NODE_SERVER, port],
        }[kind]
        program = support.tool("node") if kind == "node" else service_python()
        environment = {**environment, "PYTHONPATH": str(PROGRAMS)}
        self.pid = spawn(program, *arguments, env=environment).pid
        until(self.is_up)

    def is_up(self):
        with contextlib.suppress(OSError):
            return self.ask(["/healthy"]) == [200]

    def ask(self, routes, method="GET", **options):
        """All on one connection, if the server keeps it alive."""
        statuses = []
        with contextlib.closing(http.client.HTTPConnection(LOOPBACK, self.port, 60)) as connection:
            for route in routes:
                connection.request(method, route, **options)
                response = connection.getresponse()
                response.read()
                statuses.append(response.status)
        return statuses

    def ask_at_once(self, clients):
        with ThreadPoolExecutor(len(clients)) as pool:
            return [status for statuses in pool.map(self.ask, clients) for status in statuses]


@contextlib.contextmanager
def attached(*pids, flags=()):
    targets = [f"--pid={pid}" for pid in pids]
    command = [support.STACKLOOM, "record", "--capture=kernel", *flags, *targets]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as recorder:
        assert "kernel capture" in recorder.stderr.readline()
        try:
            yield
        finally:
            # A server's last send can return after its client has the answer.
            time.sleep(0.2)
            recorder.send_signal(signal.SIGINT)
            said = recorder.stderr.read()
    assert recorder.returncode == 0, said


def exchanges():
    """The served requests, each with both of its events' fields, and the outbound calls."""
    begun, requests, calls = {}, [], []
    for event in support.events():
        fields = {**event["fields"], "pid": event["pid"], "stack": event.get("stack", [])}
        if event["name"] == "Outbound":
            calls.append({**fields, "end": event["time_ns"]})
        elif event["name"] == "Request" and fields["range"] in begun:
            requests.append({**begun.pop(fields["range"]), **fields, "end": event["time_ns"]})
        elif event["name"] == "Request":
            begun[fields["range"]] = {**fields, "start": event["time_ns"]}
    assert not begun
    return requests, calls


def kinds(*usual):
    every = ["sync", "threaded", "gevent", "asyncio", "uvloop", "node"]
    return [pytest.param(k, marks=[] if k in usual else pytest.mark.exhaustive) for k in every]


@pytest.mark.parametrize("kind", kinds("threaded"))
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
    database = Path(f"/proc/{postgres_pid(backends)}")
    headers = {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01", "Cookie": "planted"}
    with attached(server.pid, database.name):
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
    source = (PROGRAMS / "served_wsgi.py").read_text().splitlines()
    line = 1 + next(number for number, text in enumerate(source) if text.endswith("# in a loop"))
    selects = [call for call in calls if call["operation"] == select]
    assert all(f"basket (served_wsgi.py:{line})" in call["stack"] for call in selects)
    (sleep,) = (call for call in calls if "pg_sleep" in call["operation"])
    assert sleep["duration_ns"] >= 0.05e9
    assert [request["name"] for request in requests].count(select) == 10

    assert "planted" not in support.run("events", "--json").stdout
    assert b"planted" not in decompressed("trace.loom") and b"pg_sleep" in decompressed(
        "trace.loom"
    )


def postgres_pid(backends):  # noqa: F811
    port = backends["PGPORT"]
    return int(
        subprocess.check_output(["pgrep", "--oldest", "--full", f"postgres -D .* -p {port}$"])
    )


def decompressed(path):
    """The bodies of the file's chunks."""
    zstd = support.package("pyarrow").Codec("zstd")
    rest, bodies = Path(path).read_bytes()[12:], []
    while rest:
        is_compressed, stored, size = struct.unpack_from("<xBxxII", rest)
        body, rest = rest[36 : 36 + stored], rest[36 + stored :]
        bodies.append(zstd.decompress(body, size, asbytes=True) if is_compressed else body)
    return b"".join(bodies)


def test_no_request_on_an_event_loop_gets_anothers_queries(spawn, backends):  # noqa: F811
    server = Server(spawn, backends, "asyncio")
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
