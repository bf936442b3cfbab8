"""The Windows and aarch64 builds read every kind of trace as this machine's build does."""

import json
import re
import shutil
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import support
from cross import platforms

OUTSIDE = {
    "etl": "corpus/etl/filtrace_diskio.etl",
    "perf": "corpus/perf-data/quipper/perf.data.callgraph-3.8",
    "frames": "corpus/frames/formats/presentmon-2.3.0.csv",
}
NONCE = re.compile(rb'nonce(-|=")[0-9a-f]{32}')
READINGS = [
    "info --json",
    "events --json",
    "report",
    "report --json",
    "report --view cpu --by tree",
    "export --format folded -o -",
]


@pytest.fixture(params=["windows", "arm"])
def foreign(request):
    return getattr(platforms, f"on_{request.param}")()


@pytest.fixture(scope="session")
def own_trace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    program = """if True:
        import stackloom, time
        for _ in range(3):
            with stackloom.mark_range("round"):
                sum(range(1_000_000)), time.sleep(0.02), stackloom.frame()
    """
    command = [sys.executable, "-c", program]
    support.run("record", "--", *command, cwd=folder, env=support.python_env())
    return folder / "trace.loom"


@pytest.fixture(params=["loom", *OUTSIDE])
def source(request, own_trace):
    origin = own_trace if request.param == "loom" else support.shared(OUTSIDE[request.param])
    return shutil.copy(origin, "träce 1")


def assert_same(foreign, *args):
    expected = support.run(*args, status=None)
    found = platforms.run(foreign, *args, status=expected.returncode)
    assert found.stdout.splitlines() == expected.stdout.splitlines(), args
    return found.stdout


def test_readings(foreign, source):
    outputs = [assert_same(foreign, *reading.split(), source) for reading in READINGS]
    assert all(outputs[:4])


def test_questions_and_profiles(foreign, own_trace):
    shutil.copy(own_trace, "trace.loom")
    for question in ["why --mark round", "why --frame worst", "diff trace.loom trace.loom", "top"]:
        assert assert_same(foreign, *question.split())
    assert assert_same(foreign, "profiles", "--source")


@pytest.mark.parametrize("kind", ["svg", "speedscope", "pprof", "perfetto", "firefox", "html"])
def test_exports(foreign, own_trace, kind):
    shutil.copy(own_trace, "trace.loom")
    support.run("export", "--format", kind, "-o", "expected")
    platforms.run(foreign, "export", "--format", kind, "-o", "found")
    found, expected = (Path(name).read_bytes() for name in ["found", "expected"])
    assert NONCE.sub(b"", found) == NONCE.sub(b"", expected)


def test_the_viewer_gives_the_same_answer(foreign, own_trace):
    shutil.copy(own_trace, "trace.loom")
    question = {"profile": {"selected": {"tracks": [], "weight": "cpu"}, "inverted": False}}

    def answer(command):
        with platforms.start(command, "view", "--no-open") as viewer:
            try:
                address = viewer.stdout.readline().strip() + "ask"

                def ask(question):
                    body = json.dumps(question).encode()
                    return json.load(urllib.request.urlopen(address, body, timeout=60))

                while ask({"summary": {}})["progress"] != "done":
                    time.sleep(0.05)
                return ask(question)
            finally:
                viewer.kill()

    assert answer(foreign) == answer([support.STACKLOOM])


def test_script_on_windows(source, monkeypatch):
    monkeypatch.setenv("STACKLOOM_PYTHON", sys.executable)
    handler = shutil.copy(support.ROOT / "tests" / "handlers" / "count_by_symbol.py", "handler.py")
    assert_same(platforms.on_windows(), "script", "-i", source, "-s", handler)


def test_a_handler_on_windows_prints_any_name_into_a_pipe(own_trace):
    Path("handler.py").write_text('def trace_end(): print("größe 項")')
    trace = platforms.windows_path(own_trace)
    found = platforms.run(platforms.on_windows(), "script", "-i", trace, "-s", "handler.py")
    assert found.stdout.splitlines()[-1] == "größe 項"


@pytest.mark.parametrize("version", platforms.WINDOWS_PYTHONS)
def test_the_python_api_on_windows(own_trace, version):
    program = """if True:
        import json, sys, stackloom
        with stackloom.open(sys.argv[1]) as trace:
            print(json.dumps([trace.report("cpu").to_dict(), sum(1 for _ in trace.events())]))
    """
    path = platforms.windows_path(own_trace)
    found = platforms.run(platforms.python_on_windows(version), "-c", program, path).stdout
    report = support.run_json("report", "--view", "cpu", own_trace)
    assert json.loads(found) == [report, len(support.events(own_trace))]
