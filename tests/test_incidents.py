"""Planted incidents in real servers: the first two findings name the cause and the user's line."""

import contextlib
import re
from pathlib import Path

import pytest
import support
from cgroups import limited
from incident_support import Service, backends, planted_line, service_python  # noqa: F401
from recording_support import until

GUNICORN = ["sync", "threaded", "gevent"]
# Under gevent a wait is a greenlet's, and so an await.
WAITING = {"wait", "await"}


def on(servers, usual):
    """Each of these servers. Only one of them runs without --exhaustive."""
    marks = {True: (), False: pytest.mark.exhaustive}
    each = [pytest.param(server, marks=marks[server == usual]) for server in servers]
    return pytest.mark.parametrize("server", each)


@pytest.fixture
def serve(spawn, backends):  # noqa: F811
    def start(server, module=None):
        module = module or ("api" if server == "uvicorn" else "store")
        return Service(spawn, backends, server, module)

    return start


def findings(capture, *pids, seconds=1.5):
    targets = [word for pid in pids for word in ("--pid", pid)]
    support.run("record", "--capture", capture, "--duration", seconds, *targets)
    print(support.run("report").stdout)
    return support.run_json("report")["findings"]


def assert_leads(found, kinds, incident):
    line = re.escape(planted_line(incident)) + r"\b"
    assert any(it["kind"] in kinds and re.search(line, it["text"]) for it in found[:2]), found


@support.sampled  # The thresholds are held against sampled shares.
@on([*GUNICORN, "uvicorn"], usual="threaded")
def test_a_healthy_service_raises_no_alarm(serve, server, capture):
    service = serve(server)
    until(lambda: all(service.get("/healthy") == 200 for _ in range(30)))
    with service.load(*["/healthy"] * 3, pause=0.02):
        found = findings(capture, service.job.pid)
    assert {finding["kind"] for finding in found} == {"cpu"}


@on(GUNICORN, usual="sync")
def test_a_query_for_each_item(serve, server, capture):
    service = serve(server)
    with service.load("/n-plus-one"):
        found = findings(capture, service.job.pid)
    assert_leads(found, {"repeated-call" if capture == "kernel" else "cpu"}, "n-plus-one")


@on(GUNICORN, usual="threaded")
def test_a_row_that_a_celery_task_has_locked(serve, spawn, backends, server, capture):  # noqa: F811
    worker = [service_python(), "-m", "celery", "--app=store.queue", "worker", "--concurrency=1"]
    celery = spawn(*worker, "--without-mingle", "--without-gossip", env=backends)
    service = serve(server)
    with service.load("/order", pause=0.4), service.load("/row-lock", "/row-lock"):
        until(lambda: service.seconds_for("/row-lock") > 0.2)
        found = findings(capture, service.job.pid, celery.pid)
    assert_leads(found, WAITING, "row-lock")
    assert_leads(found, {"wait"}, "row-holder")


@on(["threaded", "gevent"], usual="threaded")
def test_an_exhausted_pool_of_sqlalchemy(serve, server, capture):
    service = serve(server, "reports")
    assert service.get("/pool") == 200
    with service.load(*["/pool"] * 5):
        found = findings(capture, service.job.pid)
    assert_leads(found[:1], WAITING, "sqlalchemy-pool")
    assert "sqlalchemy" in found[0]["text"]


def test_an_exhausted_pool_of_asyncpg(serve, capture):
    service = serve("uvicorn")
    with service.load(*["/pool"] * 10):
        found = findings(capture, service.job.pid)
    assert_leads(found[:1], {"await"}, "asyncpg-pool")


def test_a_blocking_call_in_an_async_handler(serve, capture):
    service = serve("uvicorn")
    with service.load("/blocking", "/healthy", "/healthy"):
        found = findings(capture, service.job.pid)
    assert_leads(found[:1], {"stall"}, "blocking")


@on([*GUNICORN, "uvicorn"], usual="sync")
def test_pauses_of_the_collector(serve, server, capture):
    service = serve(server)
    with service.load("/gc"):
        found = findings(capture, service.job.pid)
    assert_leads(found, {"gc"}, "gc")


@on([*GUNICORN, "uvicorn"], usual="gevent")
def test_a_slow_upstream(serve, server, capture):
    service = serve(server)
    with service.load("/upstream", "/upstream"):
        found = findings(capture, service.job.pid)
    assert_leads(found[:1], WAITING, "upstream")


@on([*GUNICORN, "uvicorn"], usual="threaded")
def test_logging_to_a_slow_pipe(serve, server, capture):
    service = serve(server)
    with service.load(*["/logging"] * 3):
        until(lambda: service.seconds_for("/logging") > 0.05)
        found = findings(capture, service.job.pid)
    assert_leads(found, {"stall", *WAITING}, "logging")
    assert "pipe" in found[0]["text"] + found[1]["text"]


def light_cause(route, *pids):
    """What `why` blames for the slowest request of a route, in a `Default.Light` recording."""
    support.need_root()
    targets = [f"--pid={pid}" for pid in pids]
    support.run("record", "--capture=kernel", "--profile=Default.Light", "--duration=2", *targets)
    said = support.run("why", "--request", f"GET {route}").stdout
    print(said)
    return said.split("\n\n")[0]


@support.sampled  # A task's place and a function's share come from few samples.
@pytest.mark.parametrize(
    "server, module, route, clients, incident",
    [
        ("threaded", "store", "/upstream", 2, "upstream"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("gevent", "store", "/upstream", 2, "upstream"),
                ("uvicorn", "api", "/upstream", 2, "upstream"),
                ("uvicorn", "api", "/blocking", 1, "blocking"),
                ("uvicorn", "api", "/pool", 10, "asyncpg-pool"),
                ("threaded", "reports", "/pool", 5, "sqlalchemy-pool"),
                ("sync", "store", "/n-plus-one", 1, "n-plus-one"),
                ("sync", "store", "/gc", 1, "gc"),
                ("threaded", "store", "/logging", 3, "logging"),
            ]
        ),
    ],
)
def test_why_names_the_cause_under_the_light_profile(
    serve, server, module, route, clients, incident
):
    service = serve(server, module)
    assert service.get(route) == 200
    with service.load(*[route] * clients):
        cause = light_cause(route, service.job.pid)
    assert planted_line(incident) in cause
    # Starlette gives all its tasks one name, and the others are in the middle of queries.
    assert "Pool._acquire: SELECT" not in cause


@pytest.mark.exhaustive
def test_why_names_a_locked_row_under_the_light_profile(serve, spawn, backends):  # noqa: F811
    worker = [service_python(), "-m", "celery", "--app=store.queue", "worker", "--concurrency=1"]
    celery = spawn(*worker, "--without-mingle", "--without-gossip", env=backends)
    service = serve("threaded")
    postmaster = (Path(backends["PGDATA"]) / "postmaster.pid").read_text().split()[0]
    with service.load("/order", pause=0.7), service.load("/row-lock"):
        until(lambda: service.seconds_for("/row-lock") > 0.2)
        cause = light_cause("/row-lock", service.job.pid, celery.pid, postmaster)
    assert planted_line("row-lock") in cause and planted_line("row-holder") in cause


@on(["threaded", "gevent", "uvicorn"], usual="threaded")
def test_a_deadlock(serve, server, capture):
    service = serve(server)
    with service.load("/transfer", "/refund"):
        until(lambda: service.get("/transfer", patience=1) is None)
        found = findings(capture, service.job.pid)
    assert_leads(found[:1], {"deadlock"}, "deadlock")
    assert "refund (faults.py" in found[0]["text"]


@on([*GUNICORN, "uvicorn"], usual="sync")
def test_a_cpu_quota(serve, server, capture):
    service = serve(server)
    with limited("cpu", service.processes(), 0.1), service.load("/quota", "/quota"):
        found = findings(capture, service.job.pid)
    assert_leads(found[:1], {"throttled"}, "quota")
    assert "limit is 0.1 CPU" in found[0]["text"]


@on([*GUNICORN, "uvicorn"], usual="threaded")
def test_a_worker_that_is_killed_for_memory(serve, spawn, server, capture):
    service = serve(server)
    workers = service.processes()[1:] or service.processes()
    with contextlib.ExitStack() as stack:
        stack.enter_context(limited("memory", workers, 100 << 20))
        flags = ["--capture", capture, "--control-stdio", "--pid", service.job.pid]
        recorder = spawn(support.STACKLOOM, "record", *flags)
        assert recorder.stdout.readline() == "recording\n"
        stack.enter_context(service.load("/memory", pause=0.03))
        until(lambda: not set(workers) <= set(service.processes()))
    recorder.communicate()
    found = support.run_json("report")["findings"]
    assert_leads(found[:1], {"killed"}, "memory")
    assert "OOM killer" in found[0]["text"] and "100 MB" in found[0]["text"]
