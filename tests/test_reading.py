"""info, events, report and diff: their shapes, their filters and their messages."""

import json
import re
import signal
import subprocess
import sys
import uuid
from collections import Counter
from pathlib import Path

import pytest
import support
from recording_support import status, until
from support import run, run_json

PROGRAM = """
import json, sys, threading, time, stackloom
def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: sum(range(2000))
def first(): spin(0.2)
def second(): spin(float(sys.argv[1]))
def beside(): spin(0.1)
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
helper = threading.Thread(target=beside, name="evil\\x1b[2J\\nname")
with stackloom.mark_range("first"):
    helper.start(); first(); helper.join()
for _ in range(3):
    stackloom.mark("tick")
    with stackloom.mark_range("nap"): time.sleep(0.02)
second()
fib(10)
print(json.dumps({"helper": helper.native_id, "main": threading.get_native_id()}))
"""


def record(folder, name, seconds, *flags):
    (folder / "program.py").write_text(PROGRAM)
    program = [sys.executable, folder / "program.py", seconds]
    result = run("record", "-o", folder / name, *flags, "--", *program, env=support.python_env())
    return folder / name, json.loads(result.stdout)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return record(tmp_path_factory.mktemp("reading"), "a.loom", 0.2)


@pytest.fixture
def trace(recorded):
    return recorded[0]


def totals(*args):
    functions = run_json("report", *args, "--view", "cpu")["functions"]
    return Counter({function["name"]: function["total_ns"] / 1e9 for function in functions})


def test_info_counts_what_events_lists(recorded):
    trace, tids = recorded
    info, events = run_json("info", trace), support.events(trace)
    assert (info["format"], info["complete"], info["events"]) == ("loom", True, len(events))
    assert [process["pid"] for process in info["processes"]] == [tids["main"]]
    listed = Counter((event["provider"], event["name"]) for event in events)
    types = [Counter({(t["provider"], t["name"]): t["count"]}) for t in info["event_types"]]
    assert sum(types, Counter()) == listed
    assert info["samples"] == listed["System", "SampledProfile"] > 300
    times = [event["time_ns"] for event in events]
    assert times == sorted(times) and times[-1] <= info["duration_ns"]
    assert support.events(trace, "--limit", 7) == events[:7]
    assert len(run("events", trace).stdout.splitlines()) == len(events)

    window = ["--from", 0.1, "--to", 0.3, "--tid", tids["main"]]
    inside = [e for e in events if 1e8 <= e["time_ns"] <= 3e8 and e["tid"] == tids["main"]]
    assert support.events(trace, *window) == inside
    assert run_json("info", trace, *window)["events"] == len(inside) > 0


def test_every_grouping_adds_up(trace):
    for by, key in [("function", "functions"), ("line", "lines"), ("module", "modules")]:
        report = run_json("report", trace, "--by", by)
        assert sum(row["self_ns"] for row in report[key]) == report["total_ns"]
    for by, key in [("tree", "tree"), ("thread", "threads")]:
        report = run_json("report", trace, "--by", by)
        roots = [row for row in report[key] if row.get("depth", 0) == 0]
        assert sum(row["total_ns"] for row in roots) == pytest.approx(report["total_ns"], rel=0.02)
    assert run_json("report", trace, "--by", "line")["lines"][0]["line"] == 5
    assert totals(trace)["spin"] == pytest.approx(0.5, rel=0.15)


def test_a_librarys_time_leads_to_the_line_that_called_it():
    steps = "".join(f"def step{n}(): step{n + 1}()\n" for n in range(60))
    work = "def step60():\n    while time.thread_time() < 0.4: sum(range(2000))\n"
    Path("site-packages").mkdir()
    Path("site-packages/library.py").write_text(f"import time\n{steps}{work}")
    Path("app.py").write_text("import library\ndef mine():\n    library.step0()\nmine()\n")
    run("record", "--", sys.executable, "app.py", env={"PYTHONPATH": "site-packages"})

    first = run_json("report", "--by", "own-line")["own_lines"][0]
    assert (first["name"], first["module"], first["line"]) == ("mine", "app.py", 3)
    assert re.search(r"In your own code.*\n.*\n.* app.py:3 +mine\n", run("report").stdout)
    tree = run("report", "--by", "tree").stdout
    assert " step0  library.py" in tree and re.search(r"… 5[89] calls › step(59|60) ", tree)
    assert " step30 " in run("report", "--by", "tree", "--stacks").stdout


def test_filters(recorded):
    trace, tids = recorded
    named = {"first", "second", "beside"}
    assert named & set(totals(trace, "--tid", tids["helper"])) == {"beside"}
    assert named & set(totals(trace, "--mark", "first")) == {"first"}
    assert named & set(totals(trace, "--mark", "first", "--all-threads")) == {"first", "beside"}
    assert not totals(trace, "--pid", 1)
    waits = run_json("report", trace, "--view", "waits", "--mark", "nap")["waits"]
    longest = max(waits, key=lambda wait: wait["blocked_ns"])
    assert (longest["reason"], longest["count"]) == ("sleep", 3)
    evaluator = "_PyEval_EvalFrameDefault"
    assert totals(trace, "--plumbing")[evaluator] > 0.4 > 0.02 > totals(trace)[evaluator]


def test_marks_and_calls(tmp_path):
    trace, _ = record(tmp_path, "calls.loom", 0, "--instrument")
    marks = {mark["name"]: mark for mark in run_json("report", trace, "--view", "marks")["marks"]}
    assert {name: mark["count"] for name, mark in marks.items()} == {
        "first": 1,
        "nap": 3,
        "tick": 3,
    }
    assert 2e7 <= marks["nap"]["p50_ns"] <= marks["nap"]["p99_ns"] == marks["nap"]["max_ns"]
    calls = {row["name"]: row for row in run_json("report", trace, "--view", "calls")["functions"]}
    assert (calls["fib"]["calls"], calls["spin"]["calls"]) == (177, 3)
    assert calls["fib"]["self_ns"] == calls["fib"]["total_ns"]
    assert calls["first"]["total_ns"] >= 2e8 > calls["first"]["self_ns"]
    assert {"cpu", "waits", "calls", "marks"} <= set(run_json("report", trace))
    _title, _findings, tables = run("report", trace).stdout.split("\n\n", 2)
    assert len(tables.splitlines()) <= 50


def test_names_from_a_trace_cannot_command_the_terminal(recorded):
    trace, tids = recorded
    views = [["--by", "thread"], ["--view", "waits"], ["--view", "gil"]]
    commands = [["events"], ["why", "--tid", tids["helper"]], ["why", "--mark", "first"]]
    for command in commands + [["report", *view] for view in views]:
        text = run(*command, trace).stdout
        assert "evil\\u{1b}[2J\\nname" in text and "\x1b" not in text


def test_wrong_calls_and_failures_name_their_cause(trace):
    assert "earlier than" in run("report", trace, "--from", 2, "--to", 1, status=2).stderr
    assert "seconds" in run("report", trace, "--from", "soon", status=2).stderr
    assert "--view cpu" in run("report", trace, "--view", "gil", "--by", "line", status=2).stderr
    assert "--mark" in run("why", trace, "--tid", "1,2", status=2).stderr
    assert '"first", "nap"' in run("report", trace, "--mark", "frist", status=1).stderr
    # Any real id, even 1, can be in the trace as a rival for a CPU.
    nobody = 1 << 23
    assert f"thread {nobody}" in run("why", trace, "--tid", nobody, status=1).stderr
    assert "no trace.loom here" in run("info", status=1).stderr
    assert f"no process {nobody};" in run("report", trace, "--pid", nobody).stderr
    assert "past the trace's end" in run("report", trace, "--view", "cpu", "--from", "99s").stderr
    said = run("report", trace, "--view", "cpu", "--from", 0.01, "--to", 0.02).stderr
    assert "past the" not in said


def test_a_cut_trace_is_read_and_said_to_be_cut(trace, tmp_path):
    (tmp_path / "trace.loom").write_bytes(trace.read_bytes()[:-50])
    result = run("report")
    assert "spin" in result.stdout and result.stderr
    assert run_json("info")["complete"] is False


def test_a_closed_pipe_ends_quietly(trace):
    command = [support.STACKLOOM, "events", trace, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as reader:
        reader.stdout.readline()
        reader.stdout.close()
        assert (reader.wait(), reader.stderr.read()) == (0, b"")


def test_ctrl_c_on_a_live_source_ends_with_a_report():
    name = f"reading-{uuid.uuid4().hex[:8]}"
    with subprocess.Popen([sys.executable, "-c", "def busy():\n while True: pass\nbusy()"]) as busy:
        try:
            run("start", name, "--pid", busy.pid)
            command = [support.STACKLOOM, "report", f"live:{name}", "--view", "cpu", "--json"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as reader:
                until(lambda: status(name)["readers"])
                run("events", f"live:{name}", "--limit", 200)
                reader.send_signal(signal.SIGINT)
                report = json.loads(reader.communicate()[0])
        finally:
            busy.kill()
            run("cancel", name, status=None)
    assert reader.returncode == 0 and "busy" in [row["name"] for row in report["functions"]]


@support.sampled  # Load on the machine is a real difference between two runs.
def test_diff_finds_a_change_and_none_between_equal_runs(trace, tmp_path):
    same, worse = record(tmp_path, "same.loom", 0.2)[0], record(tmp_path, "worse.loom", 0.5)[0]
    assert run_json("diff", trace, same, "--fail-above", 25)["functions"] == []
    assert "No function changed" in run("diff", trace, same).stdout

    changes = {row["name"]: row for row in run_json("diff", trace, worse)["functions"]}
    assert changes["second"]["total_delta_ns"] == pytest.approx(3e8, rel=0.2)
    assert not {"first", "beside"} & set(changes)
    assert "more than 25%" in run("diff", trace, worse, "--fail-above", 25, status=1).stderr
    run("diff", trace, worse, "--fail-above", 100)
    run("diff", worse, trace, "--fail-above", 25, "--svg", "diff.svg")
    assert "second" in (tmp_path / "diff.svg").read_text()
