"""stackloom.record(), stackloom.open(), the pytest plugin and python-etwtrace's surface."""

import importlib
import signal
import sys
import threading
import venv
from pathlib import Path

import pytest
import shapes
import support
from provider_support import calls, mark_counts, marks, run_python, script
from recording_support import until

BUSY = """
import asyncio, gc, threading, time, stackloom
def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass
async def blocker(): time.sleep(0.12)
with stackloom.mark_range("request", user=7):
    thread = threading.Thread(target=spin, args=[0.1], name="worker")
    thread.start()
    spin(0.1)
    thread.join()
with stackloom.InstrumentedTracer():
    asyncio.run(blocker())
for _ in range(3): stackloom.frame()
heap = [[] for _ in range(300_000)]
for _ in range(10): gc.collect()
"""


@pytest.fixture(scope="module")
def stackloom():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(support.python_env()["PYTHONPATH"])
        return importlib.import_module("stackloom")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("busy")
    program = script(BUSY, folder / "busy.py")
    support.run("record", "--", sys.executable, program, cwd=folder, env=support.python_env())
    return folder / "trace.loom"


def test_a_program_records_and_reads_itself(python):
    program = """
        import os, time, stackloom
        def spin():
            end = time.thread_time() + 0.1
            while time.thread_time() < end: sum(range(1000))
        stackloom.mark("before")
        with stackloom.record("own.loom", rate=500, instrument=True) as recording:
            if os.fork() == 0:
                recording.stop()
                os._exit(0)
            os.wait()
            with stackloom.mark_range("inside"):
                spin()
        stackloom.mark("after")
        with stackloom.open("own.loom") as trace:
            assert trace.info().complete and trace.info().sample_period_ns == 2_000_000
            assert [mark.name for mark in trace.report("marks").marks] == ["inside"]
            assert "spin" in [function.name for function in trace.report("cpu").functions]
            assert any(event.kind == "sample" and event.stack for event in trace.events())
    """
    assert run_python(script(program), python=python).stderr == ""
    assert calls("own.loom")["spin"] == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"path": "missing/t.loom"}, "missing"),
        ({"profile": "Defualt"}, "Default"),
        ({"rate": 0}, "rate"),
    ],
)
def test_a_recording_that_cannot_start_says_why(stackloom, arguments, cause):
    with pytest.raises(stackloom.Error, match=cause):
        stackloom.record(**arguments)
    assert not stackloom.is_active() and not list(Path().iterdir())


def test_events_equal_the_commands(stackloom, source):
    with stackloom.open(source) as trace:
        ours = [dict(event) for event in trace.events()]
        narrowed = [event.time_ns for event in trace.filter(mark="request").events()]
    assert narrowed == [event["time_ns"] for event in support.events(source, "--mark=request")]
    theirs = support.events(source)
    assert len(ours) == len(theirs) > 100
    for event, expected in zip(ours, theirs):
        assert event == {"kind": event["kind"], "stack": [], **expected}


def assert_declared(record):
    declared = {
        key for base in type(record).__mro__ for key in getattr(base, "__annotations__", ())
    }
    assert record.keys() <= declared, type(record)
    for key in declared:
        value = getattr(record, key)
        for item in value if isinstance(value, list) else [value]:
            if hasattr(item, "to_dict"):
                assert_declared(item)


def test_reports_equal_the_commands_and_their_types(stackloom, source):
    trace = stackloom.open(source)
    reports = [(trace.info(), ["info"]), (trace.why("request"), ["why", "--mark=request"])]
    reports.append((trace.why(frame="worst"), ["why", "--frame=worst"]))
    for view in "waits", "gil", "tasks", "calls", "marks", "frames":
        reports.append((trace.report(view), ["report", "--view", view]))
    for by in "function", "tree", "line", "own-line", "thread", "module", "tag":
        reports.append((trace.report("cpu", by=by), ["report", "--by", by]))
    for report, command in reports:
        assert report.to_dict() == support.run_json(*command, source)
        assert str(report) == support.run(*command, source).stdout.rstrip("\n")
        assert_declared(report)


def test_the_generated_types_are_current():
    for path, source in shapes.sources().items():
        assert path.read_text() == source, "renew them with `python tests/shapes.py`"


def test_every_view_has_a_type(stackloom, source):
    usage = support.run("report", "--view", "absent", status=2).stderr
    views = usage.partition("possible values: ")[2].partition("]")[0].split(", ")
    assert len(views) >= 9
    for view in None, *views:
        assert_declared(stackloom.open(source).report(view))


@pytest.mark.parametrize("library", ["polars", "pandas"])
def test_a_reports_rows_become_columns(stackloom, source, library):
    report = stackloom.open(source).report("cpu")
    frame = support.package(library).DataFrame(report.functions)
    assert frame["self_ns"].sum() == report.total_ns
    assert list(frame["name"]) == [function.name for function in report.functions]


def test_tables_reach_arrow_polars_and_duckdb(stackloom, source):
    import duckdb
    import polars
    import pyarrow

    trace = stackloom.open(source)
    samples, count = trace.table("samples"), support.run_json("info", source)["samples"]
    assert pyarrow.table(samples).num_rows == polars.DataFrame(samples).height == count > 100
    assert duckdb.sql("select count(*) from samples").fetchall() == [(count,)]
    assert pyarrow.table(samples).column_names == samples.columns
    rows = pyarrow.table(trace.table("marks")).to_pylist()
    assert [row["duration_ns"] for row in rows] == [marks(source)["request"]["total_ns"]]


def test_bad_sources_and_questions_raise(stackloom, source):
    with pytest.raises(FileNotFoundError, match="absent.loom"):
        stackloom.open("absent.loom")
    Path("junk").write_bytes(b"\1" * 100)
    with pytest.raises(stackloom.Error, match="junk"):
        stackloom.open("junk")
    with pytest.raises(ValueError, match="samples"):
        stackloom.open(source).table("sample")
    with pytest.raises(stackloom.Error, match="request"):
        stackloom.open(source).why("reqest")
    Path("cut.loom").write_bytes(source.read_bytes()[:-5])
    with pytest.warns(RuntimeWarning, match="incomplete"):
        stackloom.open("cut.loom").report()


def test_leaving_a_live_loop_stops_the_reading(stackloom, runtime, spinner):
    support.run("start", "spin", "--pid", spinner)

    def threads():
        return len(list(Path("/proc/self/task").iterdir()))

    before = threads()
    with stackloom.open("live:spin") as trace:
        for event in trace.events():
            if event.kind == "sample":
                break
        assert event.pid == spinner
        until(lambda: threads() <= before)
        threading.Timer(0.1, trace.close).start()
        assert all(event.time_ns >= 0 for event in trace.events())


@pytest.mark.parametrize("call", ["trace.report()", "pyarrow.table(trace.table())"])
def test_a_long_call_frees_the_gil_and_hears_ctrl_c(runtime, spinner, spawn, call):
    support.run("start", "spin", "--pid", spinner)
    program = f"""
        import threading, pyarrow, stackloom
        trace = stackloom.open("live:spin")
        pyarrow.table({{"warm": [1]}})
        threading.Timer(0.3, print, ["other thread"], {{"flush": True}}).start()
        try:
            try:
                {call}
            finally:
                for _ in range(100): pass
        except KeyboardInterrupt:
            print("interrupted")
    """
    reset = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    job = spawn(sys.executable, script(program), env=support.python_env(), preexec_fn=reset)
    assert job.stdout.readline() == "other thread\n"
    job.send_signal(signal.SIGINT)
    assert job.communicate(timeout=30)[0] == "interrupted\n"


def test_a_notebook_gets_a_flame_graph(stackloom, source):
    page = stackloom.open(source)._repr_html_()
    assert page.startswith("<iframe sandbox") and page.count("<") == 2 and "spin (busy.py" in page


def test_reports_group_by_stack_tag(stackloom, source):
    def tags(*flags):
        report = support.run_json("report", source, *flags)
        assert sum(tag["self_ns"] for tag in report["tags"]) == report["total_ns"]
        return {tag["tag"]: tag for tag in report["tags"]}

    own = tags("--by", "tag")
    assert own["Python\\Garbage collection"]["self_ns"] > 0 < own["Python\\Import"]["self_ns"]
    assert own == tags("--stacktags", stackloom.get_stacktags_path())
    Path("my.stacktags").write_text(
        '<Tag Name=""><Tag Name="Spin"><Entrypoint Module="busy.py" Method="sp*"/></Tag></Tag>',
        encoding="utf-16",
    )
    functions = support.run_json("report", source, "--view", "cpu")["functions"]
    (spin,) = [function for function in functions if function["name"] == "spin"]
    assert tags("--stacktags", "my.stacktags")["Spin"]["self_ns"] == spin["total_ns"]


@pytest.mark.parametrize("target", [["program.py"], ["-m", "program"]])
def test_python_m_stackloom_runs_and_captures(target):
    script("""
        import sys, threading, time, stackloom
        def late(): time.sleep(0.05); stackloom.mark("late")
        threading.Thread(target=late).start()
        print(__name__, sys.argv[1:], stackloom.is_active())
        sys.exit(3)
    """)
    flags = ["/Instrumented", "--capture", "out.loom", "--", *target, "--", "-x"]
    result = run_python("-m", "stackloom", *flags, status=3)
    assert result.stdout == "__main__ ['--', '-x'] True\n"
    assert calls("out.loom")["late"] == 1 and mark_counts("out.loom") == {"late": 1}


def test_python_m_stackloom_names_its_files():
    lines = run_python("-m", "stackloom", "--profile", "--stacktags", "--info").stdout.splitlines()
    names = {profile["name"] for profile in support.run_json("profiles", lines[0])}
    assert names == {"Default", "Minimal", "ARM64", "Requests"} and Path(lines[1]).exists()
    assert lines[2].startswith(support.run("--version").stdout.strip())
    assert "no script" in run_python("-m", "stackloom", "--", "absent.py", status=2).stderr
    assert "Default" in run_python("-m", "stackloom", "profiles").stdout


def test_enable_and_disable_through_a_pth_file():
    venv.create("env")
    python = "env/bin/python"
    run_python("-m", "stackloom", "--enable", "TRACE", python=python)
    script("import sys\ndef work(): pass\nwork()\nprint('stackloom._tracers' in sys.modules)")

    def traced(**variables):
        env = support.python_env(PYTHONPATH="", **variables)
        support.run("record", "--profile=Minimal", "--", python, "program.py", env=env)
        return "work" in calls()

    assert traced(TRACE="1", TRACE_TYPE="instrumented")
    assert not traced(TRACE="1") and not traced(TRACE="0", TRACE_TYPE="instrumented")
    assert "Removed" in run_python("-m", "stackloom", "--disable", python=python).stdout
    assert not traced(TRACE="1", TRACE_TYPE="instrumented")
