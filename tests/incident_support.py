"""Starts the real servers of the incident suite, and puts them under load."""

import contextlib
import http.client
import http.server
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import pytest
import support
from recording_support import NOBODY, has_ended, identity, until

APPLICATIONS = support.ROOT / "tests" / "incidents"
LOOPBACK = "127.0.0.1"
WORKERS = {
    "sync": ["--workers=2"],
    "threaded": ["--threads=6"],
    "gevent": ["--worker-class=gevent"],
}


def service_python():
    python = support.CACHE / "services" / "bin" / "python"
    return python if python.exists() else support.missing(".ci/setup.d/services.sh")


def planted_line(name):
    """Where the comment `# name` stands, as a report writes a line."""
    (line,) = [
        f"{file.name}:{number}"
        for file in APPLICATIONS.glob("*.py")
        for number, text in enumerate(file.read_text().splitlines(), 1)
        if re.search(f"# {name}$", text)
    ]
    return line


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextlib.contextmanager
def running(*command, stop=signal.SIGINT):
    job = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, cwd="/")
    try:
        yield job
    finally:
        job.send_signal(stop)
        job.wait()


@contextlib.contextmanager
def postgres():
    """Gives the variables by which every driver finds it."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    if not programs or not (programs / "initdb").exists():
        support.missing("postgresql")
    user = identity(NOBODY) if os.geteuid() == 0 else []
    with tempfile.TemporaryDirectory() as folder:
        if user:
            os.chown(folder, NOBODY, NOBODY)
        create = [*user, programs / "initdb", "--username=shop", "--no-sync", folder]
        subprocess.run(create, check=True, capture_output=True, cwd="/")
        port = free_port()
        flags = ["-D", folder, "-F", "-k", folder, "-h", LOOPBACK, "-p", port]
        with running(*user, programs / "postgres", *flags):
            variables = {"PGHOST": LOOPBACK, "PGPORT": str(port), "PGUSER": "shop"}
            table = "CREATE TABLE items AS SELECT id, 5 AS price FROM generate_series(1, 200) id"
            psql = [programs / "psql", "--command", table, "postgres"]
            until(lambda: subprocess.run(psql, env=variables, capture_output=True).returncode == 0)
            yield {**variables, "PGDATA": folder}


class Upstream(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.3 if self.path == "/shipping" else 0.002)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def backends():
    """PostgreSQL, Redis and a slow upstream, as the environment of an application."""
    service_python()
    port = free_port()
    redis = [support.tool("redis-server"), "--bind", LOOPBACK, "--port", port, "--save", ""]
    upstream = http.server.ThreadingHTTPServer((LOOPBACK, 0), Upstream)
    upstream.handle_error = lambda *_: None
    threading.Thread(target=upstream.serve_forever, daemon=True).start()
    with upstream, postgres() as variables, running(*redis):
        until(lambda: is_listening(port))
        yield {
            **variables,
            "BROKER": f"redis://{LOOPBACK}:{port}",
            "UPSTREAM": f"http://{LOOPBACK}:{upstream.server_port}",
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(APPLICATIONS),
        }
        upstream.shutdown()


class Service:
    """An application under gunicorn or uvicorn. What it logs is read slowly, as by a busy agent."""

    def __init__(self, spawn, environment, server, module):
        self.port = free_port()
        if server == "uvicorn":
            command = ["uvicorn", "--no-access-log", "--host", LOOPBACK, "--port", self.port]
        else:
            command = ["gunicorn", f"--bind={LOOPBACK}:{self.port}", *WORKERS[server]]
        command = [service_python(), "-m", *command, f"{module}:application"]
        self.job = spawn(*command, env=environment, stderr=subprocess.PIPE)
        self.log = os.dup(self.job.stderr.fileno())
        threading.Thread(target=self.read_log, daemon=True).start()
        until(lambda: self.get("/healthy") == 200)

    def read_log(self):
        with open(self.log, "rb", buffering=0) as log:
            while log.read(4096):
                time.sleep(0.02)

    def get(self, route, patience=20):
        connection = http.client.HTTPConnection(LOOPBACK, self.port, timeout=patience)
        with contextlib.suppress(OSError, http.client.HTTPException):
            with contextlib.closing(connection):
                connection.request("GET", route)
                return connection.getresponse().status

    def seconds_for(self, route):
        start = time.monotonic()
        self.get(route)
        return time.monotonic() - start

    def processes(self):
        """Those that live, the first one first."""
        listed = subprocess.run(["pgrep", "--session", str(self.job.pid)], capture_output=True)
        pids = sorted(map(int, listed.stdout.split()), key=lambda pid: pid != self.job.pid)
        return [pid for pid in pids if not has_ended(pid)]

    @contextlib.contextmanager
    def load(self, *routes, pause=0.01):
        """A client for each route asks again and again, for a minute at most."""
        done, deadline = threading.Event(), time.monotonic() + 60

        def ask(route):
            while not done.wait(pause) and time.monotonic() < deadline:
                self.get(route)

        for route in routes:
            threading.Thread(target=ask, args=(route,), daemon=True).start()
        try:
            yield
        finally:
            done.set()
