"""What recording costs a saturated server, the recorder's own work included. Needs root and wrk.

One server runs under one load throughout. Recorders attach to it in turn for a moment each, and
every such window is compared with the bare ones before and after it.
"""

from __future__ import annotations

import argparse
import contextlib
import http.server
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from harness import ROOT, STACKLOOM, Ratio, paired_ratio, percent_row, row, run

PROGRAMS = ROOT / "bench" / "programs"
WINDOW = 0.3
# By then a recorder has read its symbols, and seen that there is a storm.
SETTLING = 0.45
NOBODY = 65534

KERNEL = ["--capture=kernel"]
PORTABLE = ["--capture=portable"]
LIGHT = "--profile=Default.Light"
RECORDINGS = {
    "floor": [*KERNEL, f"--profile={PROGRAMS / 'timers.wprp'}"],
    "kernel": KERNEL,
    "light": [*KERNEL, LIGHT],
    "portable": PORTABLE,
    "portable-light": [*PORTABLE, LIGHT],
    "default": [*KERNEL, "--profile=Default"],
    "default-requests": [*KERNEL, "--profile=Default", "--profile=Requests"],
    "requests": [*KERNEL, "--profile=Requests"],
}
TITLES = {
    "floor": "the bare timers",
    "kernel": "plain `record`, kernel",
    "light": "`Default.Light`, kernel",
    "portable": "plain `record`, portable",
    "portable-light": "`Default.Light`, portable",
    "default": "`--profile Default`",
    "default-requests": "`Default` and `Requests`",
    "requests": "`--profile Requests`",
}


@dataclass
class Windows:
    """The rates under one recording, and the bare rate around each."""

    rates: list[float] = field(default_factory=list)
    bare: list[float] = field(default_factory=list)

    def lost(self) -> Ratio:
        return paired_ratio(self.rates, self.bare).percent_less()

    def shares(self) -> list[float]:
        return [rate / bare for rate, bare in zip(self.rates, self.bare)]


@dataclass
class Plan:
    """How long a part may take, and which of its recordings are wanted, if not all."""

    seconds: float
    only: Sequence[str]

    def choose(self, limits: Mapping[str, float | None]) -> dict[str, float | None]:
        return {name: limit for name, limit in limits.items() if name in (self.only or limits)}


@contextlib.contextmanager
def running(command: Sequence[object], **options: Any) -> Iterator[int]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet, **options) as job:
        try:
            yield job.pid
        finally:
            job.send_signal(signal.SIGCONT)
            job.terminate()


@contextlib.contextmanager
def recording(name: str, pid: int) -> Iterator[None]:
    command = [STACKLOOM, "record", "-q", "--control-stdio", "-o", "out.loom", f"--pid={pid}"]
    pipe = subprocess.PIPE
    with subprocess.Popen([*command, *RECORDINGS[name]], stdin=pipe, stdout=pipe) as recorder:
        assert recorder.stdout and recorder.stdout.readline()
        yield
        recorder.communicate()
    if recorder.returncode:
        raise subprocess.CalledProcessError(recorder.returncode, recorder.args)


def rate(load: int) -> float:
    """The writes a second of the process that makes the load. wrk makes one for each request."""

    def written() -> tuple[int, float]:
        writes = re.findall(r"syscw: (\d+)", Path(f"/proc/{load}/io").read_text())
        return int(writes[0]), time.perf_counter()

    before, start = written()
    time.sleep(WINDOW)
    after, end = written()
    return (after - before) / (end - start)


def recorded_rate(name: str, target: int, load: int) -> float:
    with recording(name, target):
        time.sleep(SETTLING)
        return rate(load)


def alternate(
    bare: Callable[[], float], jobs: Mapping[str, Callable[[], float]], seconds: float
) -> dict[str, Windows]:
    """Runs rounds of all jobs, in random order, until the time is up."""
    results = {name: Windows() for name in jobs}
    deadline, before = time.monotonic() + seconds, bare()
    while jobs:
        for name in random.sample(list(jobs), len(jobs)):
            results[name].rates.append(jobs[name]())
            after = bare()
            results[name].bare.append((before + after) / 2)
            before = after
        if time.monotonic() > deadline:
            break
    return results


@contextlib.contextmanager
def loaded_server(
    arguments: str, wrapper: Sequence[object] = (), **variables: str
) -> Iterator[tuple[int, int]]:
    """Gives the pids of the server and of its load."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # uvicorn does not set this on a socket that it is handed, and would wait for each ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port, descriptor = listener.getsockname()[1], listener.fileno()
        command = [*wrapper, sys.executable, "-m", *arguments.format(descriptor).split()]
        environment = {**os.environ, "PYTHONPATH": str(PROGRAMS), **variables}
        wrk = ["wrk", "-t1", "-c8", "-d1h", f"http://127.0.0.1:{port}/"]
        with running(command, pass_fds=[descriptor], env=environment) as server:
            with running(wrk) as load:
                deadline = time.monotonic() + 20
                while rate(load) < 100:
                    if time.monotonic() > deadline:
                        raise RuntimeError(f"{arguments} does not answer")
                time.sleep(1)
                yield server, load


def lost_row(what: str, windows: Windows, limit: float | None, unit: str = "requests") -> None:
    beside = f" of {median(windows.bare):,.0f} {unit} a second, in {len(windows.rates)} rounds"
    percent_row(f"Throughput lost, {what}", windows.lost(), limit, beside)


def serve(what: str, arguments: str, limits: Mapping[str, float | None], plan: Plan) -> None:
    limits = plan.choose(limits)
    with loaded_server(arguments) as (server, load), running(["sleep", "1h"]) as idle:
        jobs = {
            name: partial(recorded_rate, name, idle if name == "floor" else server, load)
            for name in limits
        }
        results = alternate(partial(rate, load), jobs, plan.seconds)
    for name, limit in limits.items():
        lost_row(f"{what}, {TITLES[name]}", results[name], limit)
    if {"default", "default-requests"} <= set(results):
        added = paired_ratio(results["default-requests"].shares(), results["default"].shares())
        percent_row(f"What requests add to `Default`, {what}", added.percent_less(), 1.5)


GUNICORN = "gunicorn --threads 4 --graceful-timeout 1 --bind fd://{} "
BESIDE_REQUESTS: dict[str, float | None] = {"default": None, "default-requests": None}


def gunicorn(plan: Plan) -> None:
    limits = {"floor": None, "kernel": 7, "light": 2, "portable": 8, "portable-light": 2}
    serve("gunicorn with 4 threads", GUNICORN + "web:wsgi", {**limits, **BESIDE_REQUESTS}, plan)


def uvicorn(plan: Plan) -> None:
    arguments = "uvicorn --no-access-log --lifespan off --fd {} web:asgi"
    serve("uvicorn", arguments, {"kernel": None, "light": 1, **BESIDE_REQUESTS}, plan)


def outsiders(plan: Plan) -> None:
    """The hooks run for every process. These only make system calls, and are not recorded."""
    on_socket = (
        "import os, socket\n"
        "pair = socket.socketpair()\n"
        "near, far = (end.fileno() for end in pair)\n"
        "while True: os.write(near, b'x'), os.read(far, 1)"
    )
    programs = {
        "dd": "dd if=/dev/zero of=/dev/null bs=1".split(),
        "a loop on a socket": [sys.executable, "-c", on_socket],
    }
    for what, command in programs.items():
        with running(command) as load, running(["sleep", "1h"]) as idle:
            time.sleep(0.2)
            jobs = {"requests": partial(recorded_rate, "requests", idle, load)}
            windows = alternate(partial(rate, load), jobs, plan.seconds / len(programs))
        lost_row(f"{what} outside a recording of requests", windows["requests"], 1, "writes")


@contextlib.contextmanager
def postgres() -> Iterator[str]:
    """Gives the folder of its socket."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    nobody: dict[str, Any] = {"user": NOBODY, "group": NOBODY, "cwd": "/"}
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, NOBODY, NOBODY)
        create = [str(programs / "initdb"), "--username=shop", "--no-sync", folder]
        subprocess.run(create, check=True, capture_output=True, **nobody)
        with running([programs / "postgres", "-D", folder, "-k", folder, "-h", ""], **nobody):
            while subprocess.run([programs / "pg_isready", "-q", "-h", folder]).returncode:
                time.sleep(0.1)
            yield folder


class Collector(http.server.BaseHTTPRequestHandler):
    """Takes OpenTelemetry's spans, and does nothing with them."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def otlp_variables() -> Iterator[dict[str, str]]:
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield {
            "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://127.0.0.1:{collector.server_port}/",
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
            "OTEL_METRICS_EXPORTER": "none",
            "OTEL_LOGS_EXPORTER": "none",
        }
        collector.shutdown()


def opentelemetry(plan: Plan) -> None:
    """Its agent cannot attach, so a second copy of the service has it. Their loads take turns."""
    agent = [Path(sys.executable).with_name("opentelemetry-instrument")]
    service = GUNICORN + "shop:application"
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(postgres())
        variables = stack.enter_context(otlp_variables())
        _, their_load = stack.enter_context(
            loaded_server(service, agent, PGHOST=database, **variables)
        )
        os.kill(their_load, signal.SIGSTOP)
        server, load = stack.enter_context(loaded_server(service, PGHOST=database))

        def instrumented_rate() -> float:
            os.kill(load, signal.SIGSTOP)
            os.kill(their_load, signal.SIGCONT)
            time.sleep(SETTLING)
            found = rate(their_load)
            os.kill(their_load, signal.SIGSTOP)
            os.kill(load, signal.SIGCONT)
            time.sleep(SETTLING)
            return found

        jobs: dict[str, Callable[[], float]] = {"theirs": instrumented_rate}
        jobs["requests"] = partial(recorded_rate, "requests", server, load)
        results = alternate(partial(rate, load), jobs, plan.seconds)
        with recording("requests", server):
            time.sleep(3)
    lost_row("Flask and psycopg, OpenTelemetry's instrumentation", results["theirs"], None)
    tenth = round(results["theirs"].lost() / 10, 1)
    lost_row(f"Flask and psycopg, {TITLES['requests']}", results["requests"], tenth)

    types = json.loads(run([STACKLOOM, "info", "out.loom", "--json"], True).stdout)["event_types"]
    counts = {each["name"]: each["count"] for each in types}
    # A request has an event at either end.
    size = os.path.getsize("out.loom") / (counts["Request"] / 2 + counts["Outbound"])
    row("File size, Flask and psycopg", f"{size:.1f} bytes a request or call", "≤ 40", size <= 40)


# Each with its seconds.
PARTS = {gunicorn: 230, uvicorn: 100, outsiders: 30, opentelemetry: 35}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [part.__name__ for part in PARTS]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(names)}")
    parser.add_argument("--only", nargs="+", default=[], choices=RECORDINGS, help="a server's rows")
    parser.add_argument("--seconds", type=float, help="for each part; four times halve an interval")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"there is no part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part, seconds in PARTS.items():
            if part.__name__ in (arguments.parts or names):
                part(Plan(arguments.seconds or seconds, arguments.only))


if __name__ == "__main__":
    main()
