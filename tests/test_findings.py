"""Findings, on assembled traces whose truth is known, and own code, on real installations."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import support
from assembled import LOCK, NETWORK, PID, SLEEP, Program
from loomfile import HOSTILE, MS, PYTHON

OOM_KILLED = 9


def findings(program):
    program.write("trace.loom")
    return support.run_json("report")["findings"]


def kinds(program):
    return [finding["kind"] for finding in findings(program)]


def test_the_text_opens_with_the_findings_and_their_commands_run():
    program = Program()
    program.run(0, 200, "main:11 parse:21")
    program.wait(200, 900, "main:12 fetch:31 requests/get:5 urllib3/getresponse:9", NETWORK)
    program.write("a b.loom")
    first, second = support.run_json("report", "a b.loom")["findings"]
    assert (first["kind"], first["total_ns"]) == ("wait", 700 * MS)
    assert first["text"] == "fetch (app.py:31) › urllib3 getresponse waited on a socket for 700 ms."
    assert first["stack"][1] == "fetch (app.py:31)"
    assert second["text"] == "parse (app.py:21) used 100% of the CPU (200 ms)."
    lines = support.run("report", "a b.loom").stdout.splitlines()
    assert lines[2] == f"1. {first['text']}" and lines[4] == f"2. {second['text']}"
    for finding in (first, second):
        command = finding["command"].replace("stackloom", support.STACKLOOM, 1)
        assert "app.py" in subprocess.check_output(command, shell=True, text=True)


def test_a_name_in_a_finding_stays_text():
    program = Program()
    program.samples(0, 9, program.main, program.stack(program.frame(HOSTILE, PYTHON, "a.py", 1)))
    program.write("trace.loom")
    assert support.run("report").stdout.splitlines()[2].endswith("of the CPU (9.00 ms).")


def test_brief_queries_are_counted_at_their_line_and_raise_no_alarm():
    program = Program()
    for start in range(0, 1000, 4):
        program.run(start, start + 3, "django/serve:1 items:21 django/get:7")
        program.wait(start + 3, start + 4, "django/serve:1 items:21 psycopg/wait:9", NETWORK)
    (only,) = findings(program)
    assert only["kind"] == "cpu" and "mostly in django" in only["text"]
    assert "waited on a socket 250 times, for 250 ms" in only["text"]


def stuck(*stacks):
    program = Program()
    for number, stack in enumerate(stacks, 1):
        program.wait(0, None, stack, LOCK, program.worker(number))
    program.last_until(2000)
    return program


def test_threads_that_wait_on_locks_to_the_end_are_deadlocked():
    first = findings(stuck("transfer:21 __enter__", "refund:31 __enter__"))[0]
    assert first["kind"] == "deadlock"
    assert "transfer (app.py:21) and refund (app.py:31) have each waited" in first["text"]
    assert "2 threads in transfer" in findings(stuck("transfer:21", "transfer:21"))[0]["text"]


def test_no_deadlock_is_claimed_where_something_else_explains_it():
    assert "deadlock" not in kinds(stuck("transfer:21"))
    assert "deadlock" not in kinds(stuck("a:21 threading/wait:5", "b:31 threading/wait:5"))
    assert "deadlock" not in kinds(stuck("a:21 polars/collect", "b:31 polars/collect"))

    sleeping = stuck("transfer:21", "refund:31")
    sleeping.wait(0, None, "django/serve:1 refresh:41", SLEEP, sleeping.worker(3))
    assert set(kinds(sleeping)) == {"wait"}
    computing = stuck("transfer:21", "refund:31")
    computing.run(0, 2000, "refresh:41", computing.worker(3))
    assert "deadlock" not in kinds(computing)


def test_collections_are_not_put_on_the_line_that_set_them_off():
    program = Program()
    program.run(0, 100, "load:21")
    program.run(100, 310, "load:21 [garbage-collection]")
    program.run(310, 400, "load:21")
    program.run(400, 500, "load:21 [garbage-collection]")
    collection, line = findings(program)
    assert collection["text"].startswith("Garbage collection took 62% of the CPU, in pauses of")
    assert "210 ms" in collection["text"] and "load (app.py:21)" in collection["text"]
    assert (collection["total_ns"], line["total_ns"]) == (310 * MS, 190 * MS)


@pytest.mark.parametrize(
    "status, signal, kind, words",
    [
        (139, 11, "killed", "python 20 was killed by SIGSEGV at 0.100 s. It was last seen in job"),
        (143, 15, "killed", "SIGTERM"),
        (137, 0, "killed", "status 137, which usually means SIGKILL"),
        (3, 0, "failed", "python 20 failed at 0.100 s with status 3"),
    ],
)
def test_a_worker_that_ends_badly(status, signal, kind, words):
    program = Program()
    worker = program.process(20, parent=PID)
    program.run(50, 100, "job:21", worker)
    program.end(100, worker, status, signal)
    program.last_until(5000)
    first = findings(program)[0]
    assert first["kind"] == kind and words in first["text"]


def test_a_victim_of_the_oom_killer_is_placed_by_most_of_its_last_samples():
    program = Program()
    worker = program.process(20, parent=PID)
    program.run(0, 50, "start:11", worker)
    program.run(50, 62, "hoard:21", worker)
    program.run(62, 63, "reply:31", worker)
    program.event(100, 17, "counter", worker, numbers={34: OOM_KILLED, 35: 1})
    program.end(100, worker, 137, 9)
    text = findings(program)[0]["text"]
    assert "ran out of memory" in text and "hoard (app.py:21)" in text


def test_routine_endings_are_no_findings():
    program = Program()
    program.run(0, 50, "main:11")
    program.end(10, program.process(20, parent=PID, name="grep"), 1)
    for pid in (21, 22):
        program.end(30, program.process(pid, parent=PID), 143, 15)
    program.end(5000, program.main, 130, 2)
    assert kinds(program) == ["cpu"]


def test_imports_are_named_by_package():
    program = Program()
    pandas = "<module>:1 importlib/_find_and_load:1 pandas/<module>:3"
    program.run(0, 20, "<module>:1 importlib/_find_and_load:1")
    program.run(20, 200, pandas)
    program.run(200, 300, f"{pandas} importlib/_find_and_load:1 numpy/<module>:5")
    program.run(300, 350, "<module>:2 lazy:21 importlib/_find_and_load:1 yaml/<module>:1")
    program.run(350, 400, "<module>:3")
    imports, line = findings(program)
    assert imports["text"] == (
        "Imports took 350 ms: pandas 300 ms at <module> (app.py:1) "
        "and yaml 50.0 ms at lazy (app.py:21)."
    )
    assert line["text"].startswith("<module> (app.py:3)")
    rows = support.run_json("report", "--view", "imports")["imports"]
    assert [(row["name"], row["self_ns"] / MS, row["total_ns"] / MS) for row in rows] == [
        ("pandas", 200, 300),
        ("numpy", 100, 100),
        ("yaml", 50, 50),
    ]


def test_each_pool_works_for_the_thread_that_is_inside_its_library():
    program = Program()
    other = program.worker(1)
    program.wait(0, 400, "rank:21 polars/collect", LOCK)
    program.wait(0, 400, "join:31 duckdb/execute", LOCK, other)
    program.run(0, 300, "polars/sort", program.worker(2))
    program.run(0, 100, "duckdb/scan", program.worker(3))
    program.run(0, 50, "zmq/poll", program.worker(4))
    program.run(400, 450, "rank:22")
    program.run(400, 450, "polars/spin", program.worker(2))
    program.write("trace.loom")
    lines = support.run_json("report", "--by", "own-line")["own_lines"]
    assert {row["line"]: (row["self_ns"] / MS, row["on_behalf_ns"] / MS) for row in lines} == {
        21: (300, 300),
        31: (100, 100),
        22: (50, 0),
        0: (100, 0),
    }


def test_a_little_work_of_a_pool_does_not_hide_a_long_await():
    program = Program()
    pool = program.worker(1)
    program.wake(0, program.main, pool, program.at("fetch:21 gevent/spawn:5"))
    program.run(0, 30, "fetch:21 gevent/spawn:5")
    program.run(10, 12, "gevent/resolve:9", pool)
    program.awaits(30, 1000, "fetch:21 requests/get:7")
    first, second = findings(program)
    assert first["kind"] == "await" and "fetch (app.py:21)" in first["text"]
    lines = support.run_json("report", "--by", "own-line")["own_lines"]
    assert (second["kind"], lines[0]["on_behalf_ns"]) == ("cpu", 2 * MS)


def test_two_pools_of_one_library_are_told_apart_by_their_wakers():
    program = Program()
    askers = {21: program.main, 31: program.worker(1)}
    for (line, asker), number, work in zip(askers.items(), (2, 3), (300, 100)):
        stack = f"query:{line} duckdb/execute"
        program.wake(0, asker, program.worker(number), program.at(stack))
        program.wait(0, 400, stack, LOCK, asker)
        program.run(0, work, "duckdb/scan", program.worker(number))
    program.write("trace.loom")
    lines = support.run_json("report", "--by", "own-line")["own_lines"]
    assert {row["line"]: row["self_ns"] / MS for row in lines} == {21: 300, 31: 100}


def install(folder, package, **metadata):
    """Leaves what pip would, for a package whose one function spins."""
    (folder / package).mkdir(parents=True)
    (folder / package / "__init__.py").write_text(f"def {package}(): sum(range(3_000_000))")
    info = folder / f"{package}-1.0.dist-info"
    info.mkdir()
    files = {"RECORD": f"{package}/__init__.py,,", "INSTALLER": "pip", **metadata}
    for name, text in files.items():
        (info / name.replace("_json", ".json")).write_text(text)


def test_own_code_is_told_by_how_it_was_installed():
    site, target = Path("lib/site-packages").absolute(), Path("vendor").absolute()
    local = json.dumps({"url": "file:///src/shop", "dir_info": {}})
    install(site, "shop", direct_url_json=local)
    install(site, "from_index")
    install(site, "from_conda", direct_url_json=local, INSTALLER="conda")
    install(target, "vendored")
    names = ["shop", "from_index", "from_conda", "vendored"]
    Path("ml-packages").mkdir()
    calls = "".join(f"    import {name}; {name}.{name}()\n" for name in names)
    Path("ml-packages/job.py").write_text(f"def job():\n{calls}job()")
    environment = {**os.environ, "PYTHONPATH": f"{site}:{target}"}
    support.run("record", "--", sys.executable, "ml-packages/job.py", env=environment)

    def own(*flags):
        rows = support.run_json("report", "--view", "cpu", *flags)["functions"]
        return {row["name"]: row["is_own"] for row in rows if row["name"] in ["job", *names]}

    assert own() == {**dict.fromkeys(names, False), "job": True, "shop": True}
    assert own("--own", "vendored") == {**dict.fromkeys(["job", *names], False), "vendored": True}


def test_a_sampled_wait_asks_from_its_start_though_it_is_told_at_its_end():
    program = Program()
    program.run(0, 10, "load:21 polars/read")
    waiting = {"numbers": {14: 0, 15: LOCK, 12: 0, 13: 2}, "deltas": {10: 250 * MS, 31: 0}}
    program.event(260, 2, "wait", program.main, program.at("rank:31 polars/collect"), **waiting)
    program.run(10, 260, "polars/sort", program.worker(1))
    program.write("trace.loom")
    lines = support.run_json("report", "--by", "own-line")["own_lines"]
    assert {row["line"]: row["self_ns"] / MS for row in lines} == {31: 250, 21: 10}
