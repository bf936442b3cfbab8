"""`why` on programs with a planted cause, and the filters that choose what it explains."""

import datetime
import os
import textwrap
from pathlib import Path

import pytest
import support
from cgroups import limited
from incident_support import Service, backends, planted_line, service_python  # noqa: F401
from recording_support import PYTHON
from support import run, run_json

MS = 1_000_000


def record(source, capture="portable", python=PYTHON, **variables):
    if capture == "kernel":
        support.need_root()
    Path("program.py").write_text(textwrap.dedent(source).lstrip())
    environment = support.python_env(**variables)
    return run("record", "--capture", capture, "--", python, "program.py", env=environment).stdout


def cause(*flags):
    print(run("why", *flags).stdout)
    return run_json("why", *flags)["causes"][0]


def test_a_polled_wait_leads_to_the_thread_that_ended_it():
    source = """
        import select, socket, threading, time, stackloom
        a, b = socket.socketpair()
        def holder(): time.sleep(0.45); b.send(b"x")
        with stackloom.mark_range("request", path="/buy"):
            threading.Thread(target=holder).start()
            while not select.select([a], [], [], 0.1)[0]: pass
    """
    record(source, "kernel")
    first = cause()
    assert first["function"] == "holder" and first["total_ns"] > 400 * MS
    assert any(frame.startswith("holder (") for frame in first["stack"])
    assert run_json("why")["fields"] == {"path": "/buy"}
    (polled,) = [
        it for it in run_json("report", "--view", "waits")["waits"] if it["reason"] == "poll"
    ]
    assert (polled["count"], polled["waker"]["function"]) == (1, "holder")


def test_one_line_in_many_processes_is_one_cause():
    source = """
        import multiprocessing, time, stackloom
        def load(pipe):
            pipe.send("up")
            while pipe.recv(): time.sleep(0.1); pipe.send(1)
        def checkpoint(): time.sleep(0.2)
        context, ends = multiprocessing.get_context("fork"), []
        for _ in range(4):
            near, far = context.Pipe()
            context.Process(target=load, args=(far,), daemon=True).start()
            near.recv(); ends.append(near)
        with stackloom.mark_range("epoch"):
            for end in ends: end.send(1); end.recv()
            checkpoint()
    """
    record(source, "kernel")
    first = cause("--mark", "epoch")
    assert (first["function"], first["processes"]) == ("load", 4)


@support.sampled
def test_a_range_belongs_to_its_greenlet(capture):
    source = """
        import gevent, stackloom
        def slow_upstream(): gevent.sleep(0.6)
        def request():
            with stackloom.mark_range("request"): slow_upstream()
        def innocent():
            while not job.dead: sum(range(20000)); gevent.sleep(0)
        job = gevent.spawn(request)
        gevent.joinall([job, gevent.spawn(innocent)])
    """
    record(source, capture)
    assert cause("--mark", "request")["function"] == "slow_upstream"


@support.sampled
def test_a_range_in_starlettes_middleware_is_followed_into_the_handler(capture):
    source = """
        import asyncio, time, fastapi, stackloom
        app = fastapi.FastAPI()
        @app.middleware("http")
        async def timing(request, call_next):
            with stackloom.mark_range("request", path=request.url.path):
                return await call_next(request)
        async def upstream(): await asyncio.sleep(0.4)
        def legacy(): time.sleep(0.4)
        def resize(): time.sleep(0.4)
        @app.get("/upstream")
        async def a(): await upstream()
        @app.get("/legacy")
        def b(): legacy()
        @app.get("/resize")
        async def c(): await asyncio.to_thread(resize)
        async def get(path):
            async def send(message): pass
            scope = dict(type="http", method="GET", path=path, headers=[], query_string=b"")
            await app(scope, asyncio.Event().wait, send)
        async def main():
            for path in ("/upstream", "/legacy", "/resize"): await asyncio.create_task(get(path))
        asyncio.run(main())
    """
    record(source, capture, service_python())
    for function in ("upstream", "legacy", "resize"):
        assert cause("--field", f"path=/{function}")["function"] == function


def test_a_query_that_waits_for_a_row_is_one_wait_for_the_server(backends):  # noqa: F811
    source = """
        import threading, time, psycopg, stackloom
        mine, other = (psycopg.connect(dbname="postgres") for _ in range(2))
        def holder(): time.sleep(0.6); other.commit()
        other.execute("UPDATE items SET price = 6 WHERE id = 1")
        with stackloom.mark_range("request"):
            threading.Thread(target=holder).start()
            mine.execute("UPDATE items SET price = 7 WHERE id = 1")
    """
    variables = {name: value for name, value in backends.items() if name.startswith("PG")}
    record(source, "kernel", service_python(), **variables)
    # One wait is for BEGIN, and one is polled every 100 ms. The server is not recorded.
    first = cause()
    assert first["place"].startswith("<module> (program.py:7) › psycopg")
    assert first["count"] <= 2 and first["waker"]["process"] == "postgres"


@support.sampled
def test_throttling_is_the_cause_and_no_other_process(spawn, capture):
    job = spawn(PYTHON, "-c", "print(flush=True)\nwhile True: pass")
    job.stdout.readline()
    with limited("cpu", [job.pid], 0.1):
        run("record", "--capture", capture, "--duration", 1.5, "--pid", job.pid)
    first = cause("--tid", job.pid)
    assert (first["throttled_to_millicpus"], first["behind"]) == (100, None)
    assert "was throttled for" in run("report", "--view", "waits").stdout


def test_marks_are_chosen_by_pattern_field_and_time_of_day():
    source = """
        import time, stackloom
        for name, shop, length in [("a?", "x", 1), ("ab", "x", 2), ("ac", "y", 3), ("a[", "y", 1)]:
            time.sleep(0.05); print(time.time()); time.sleep(0.05)
            with stackloom.mark_range(name, shop=shop, size=length): time.sleep(0.05 * length)
    """
    before = [float(line) for line in record(source).split()]

    def subject(*flags, **options):
        return run("why", *flags, **options).stdout.split()[0]

    assert [subject("--mark", text) for text in ("a*", "a?", "?b", "a[")] == [
        "ac",
        "a?",
        "ab",
        "a[",
    ]
    assert [subject("--field", field) for field in ("shop=x", "size=2", "shop=?")] == [
        "ab",
        "ab",
        "ac",
    ]
    assert "shop=z" in run("why", "--field", "shop=z", status=1).stderr
    marks = run_json("report", "--by-field", "shop", "--field", "shop=y")["marks"]
    assert [(mark["name"], mark["value"]) for mark in marks] == [("ac", "y"), ("a[", "y")]

    zone = datetime.timezone(datetime.timedelta(hours=9))
    start, end = (datetime.datetime.fromtimestamp(before[at], zone) for at in (1, 2))
    assert subject("--from", start.isoformat(), "--to", end.isoformat()) == "ab"
    local = ["--from", start.strftime("%H:%M:%S,%f"), "--to", end.strftime("%H:%M:%S.%f")]
    assert subject(*local, env={**os.environ, "TZ": "JST-9"}) == "ab"
    assert "before the trace" in run("why", "--to", "2001-01-01T00:00Z", status=1).stderr


@support.sampled
def test_the_longest_call_of_a_function_is_found_in_samples(capture):
    source = """
        import time
        def fetch(seconds): time.sleep(seconds)
        def handle(seconds):
            start = time.monotonic(); fetch(seconds); print(time.monotonic() - start)
        for seconds in (0.05, 0.3, 0.1): handle(seconds); time.sleep(0.03)
    """
    longest = max(map(float, record(source, capture).split()))
    why = run_json("why", "--function", "handle")
    assert why["duration_ns"] / 1e9 == pytest.approx(longest, rel=0.1)
    assert (why["sampled_edges"], why["causes"][0]["function"]) == (True, "fetch")
    assert "no sample" in run("why", "--function", "absent", status=1).stderr


@support.sampled
@pytest.mark.parametrize(
    "server",
    ["sync", *(pytest.param(s, marks=pytest.mark.exhaustive) for s in ("gevent", "uvicorn"))],
)
def test_the_slowest_request_of_an_unmodified_server(spawn, backends, server, capture):  # noqa: F811
    service = Service(spawn, backends, server, "api" if server == "uvicorn" else "store")
    with service.load("/upstream", pause=0.2):
        run("record", "--capture", capture, "--duration", 2, "--pid", service.job.pid)
    print(run("report", "--view", "requests").stdout)
    slowest = run_json("report", "--view", "requests")["requests"][0]
    assert slowest["count"] >= 2 and 250 * MS < slowest["p50_ns"] < 450 * MS
    # In the first moments the recorder still searches the heap for greenlets.
    assert planted_line("upstream") in cause("--from", 0.7)["place"]
