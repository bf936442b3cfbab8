"""Starts servers that know nothing of stackloom, records them, and lists what was found."""

import contextlib
import http.client
import signal
import ssl
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import support
from incident_support import LOOPBACK, free_port, service_python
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


def make_certificate():
    """Returns the flags with which a server takes it."""
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem".split()
    name = ["-subj", "/CN=shop", "-addext", f"subjectAltName=IP:{LOOPBACK}"]
    command = [support.tool("openssl"), "req", "-x509", *key, *name, "-out", "certificate.pem"]
    subprocess.run(command, check=True, capture_output=True)
    return ["--certfile=certificate.pem", "--keyfile=key.pem"]


class Server:
    def __init__(self, spawn, environment, kind, is_tls=False):
        self.port = port = free_port()
        self.is_tls = is_tls
        keys = make_certificate() if is_tls else []
        gunicorn = ["-m", "gunicorn", f"--bind={LOOPBACK}:{port}", *keys, "served_wsgi:application"]
        uvicorn = ["-m", "uvicorn", "--no-access-log", "--port", port, "served_asgi:application"]
        uvicorn += [flag.replace("--", "--ssl-") for flag in keys]
        hypercorn = ["-m", "hypercorn", "--workers=0", f"--bind={LOOPBACK}:{port}", *keys]
        arguments = {
            "sync": gunicorn,
            "threaded": [*gunicorn, "--threads=4", "--keep-alive=60"],
            "gevent": [*gunicorn, "--worker-class=gevent", "--keep-alive=60"],
            "asyncio": [*uvicorn, "--loop=asyncio"],
            "uvloop": [*uvicorn, "--loop=uvloop"],
            "hypercorn": [*hypercorn, "served_asgi:application"],
            "node": ["-e", NODE_SERVER, port],
        }[kind]
        program = support.tool("node") if kind == "node" else service_python()
        environment = {**environment, "PYTHONPATH": str(PROGRAMS)}
        self.pid = spawn(program, *arguments, env=environment).pid
        until(self.is_up)

    def is_up(self):
        with contextlib.suppress(OSError):
            return self.ask(["/healthy"]) == [200]

    def connect(self):
        if not self.is_tls:
            return http.client.HTTPConnection(LOOPBACK, self.port, 60)
        context = ssl.create_default_context(cafile="certificate.pem")
        return http.client.HTTPSConnection(LOOPBACK, self.port, timeout=60, context=context)

    def ask(self, routes, method="GET", **options):
        """All on one connection, if the server keeps it alive."""
        statuses = []
        with contextlib.closing(self.connect()) as connection:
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
def attached(*pids, flags=(), capture="kernel", env=None):
    targets = [f"--pid={pid}" for pid in pids]
    command = [support.STACKLOOM, "record", f"--capture={capture}", *flags, *targets]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as recorder:
        assert f"{capture} capture" in recorder.stderr.readline()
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


def postgres_pid(backends):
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


def line_of(file, comment):
    """Where a comment stands in one of the programs, as a report writes a line."""
    source = (PROGRAMS / file).read_text().splitlines()
    (number,) = (number for number, text in enumerate(source, 1) if text.endswith(f"# {comment}"))
    return f"{file}:{number}"


def routes():
    found = support.run_json("report", "--view", "requests")["requests"]
    return {route["name"]: route for route in found}


def findings(kind):
    return [it["text"] for it in support.run_json("report")["findings"] if it["kind"] == kind]


def on(name, every, *usual):
    """Each of these cases. Only the usual ones run without --exhaustive."""
    cases = [pytest.param(it, marks=[] if it in usual else pytest.mark.exhaustive) for it in every]
    return pytest.mark.parametrize(name, cases)
