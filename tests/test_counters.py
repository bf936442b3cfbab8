"""What every recording reads from the kernel: charged CPU time, memory and cgroups' limits."""

import signal
import time

import loomfile
import pytest
from cgroups import limited, remove
from recording_support import NOBODY, PYTHON, as_guest, identity, status, until
from support import STACKLOOM, events, interpreter, package, run, run_json

MB = 1 << 20
CHARGED_CPU_TIME = 10
BURN = """
import time
def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
"""


def counters(name, *source, pid=None):
    found = (event for event in events(*source) if event["fields"].get("counter") == name)
    return [event["fields"]["value"] for event in found if pid in (None, event["pid"])]


@pytest.fixture
def attach(spawn, capture):
    """Records a program that has printed a line. `finish` lets it go on to its end."""

    def start(program):
        job = spawn(PYTHON, "-c", program)
        job.stdout.readline()
        flags = ["--capture", capture, "--control-stdio", "--pid", job.pid]
        recorder = spawn(STACKLOOM, "record", *flags)
        assert recorder.stdout.readline() == "recording\n"

        def finish():
            said = job.communicate("\n", timeout=60)[0]
            assert recorder.wait(60) == 0
            return said

        job.finish = finish
        return job

    return start


def test_the_charged_time_is_the_kernels_even_of_brief_children(capture):
    program = (
        BURN
        + """
import os
for _ in range(40):
    if not os.fork():
        burn(0.01)
        os._exit(0)
    os.wait()
burn(0.3)
print(sum(os.times()[:4]), flush=True)
os._exit(0)
"""
    )
    used = float(run("record", "--capture", capture, "--", PYTHON, "-c", program).stdout)
    info = run_json("info")
    assert info["charged_cpu_ns"] / 1e9 == pytest.approx(used, abs=0.06)
    assert info["sampled_cpu_ns"] == run_json("report", "--view", "cpu")["total_ns"]
    assert "by the kernel's account" in run("info").stdout


def test_time_from_before_the_recording_is_not_charged(attach):
    program = (
        BURN
        + """
import os
if not os.fork():
    burn(0.4)
    os._exit(0)
os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
burn(0.4)
input("up\\n")
os.wait()
burn(0.3)
time.sleep(0.3)
"""
    )
    attach(program).finish()
    info = run_json("info")
    assert 0.3e9 <= info["charged_cpu_ns"] < 0.4e9
    assert "unaccounted_cpu" not in info["losses"]


def test_time_while_sampling_is_off_is_not_charged(spawn, runtime, capture):
    job = spawn(PYTHON, "-c", BURN + "while True: burn(float(input('ready\\n')))")
    job.stdout.readline()
    run("start", "s", "-o", "trace.loom", "--capture", capture, "--pid", job.pid)
    for change, seconds in [("disable", 0.4), ("enable", 0.2), ("disable", 0.3)]:
        run(change, "s", "SampledProfile")
        print(seconds, file=job.stdin, flush=True)
        job.stdout.readline()
    assert "unaccounted_cpu" not in status("s")["losses"]
    run("stop", "s")
    assert 0.2e9 <= run_json("info")["charged_cpu_ns"] < 0.25e9


def test_every_reader_names_a_gap_once():
    trace = loomfile.Trace()
    thread = trace.thread(1, 1, "app", "main")
    trace.samples(0, 1000, thread, trace.stack(trace.frame("work")))
    for end in range(0, 2001, 100):
        numbers = {34: CHARGED_CPU_TIME, 35: 100_000_000 if end else 0}
        trace.event(end, 17, "counter", thread, numbers=numbers)
    trace.write("trace.loom")
    run("export", "-f", "loom", "-o", "copy.loom")
    for source in "trace.loom", "copy.loom":
        assert run_json("info", source)["losses"] == {"unaccounted_cpu": 1000}
        result = run("report", source)
        assert "1,000 ms of the CPU time" in result.stdout + result.stderr
    run("export", "-f", "loom", "--from", 0.25, "--to", 0.9, "-o", "whole-part.loom")
    assert run_json("info", "whole-part.loom")["losses"] == {}


def test_memory_is_stored_when_it_changes(attach):
    program = f"""
import mmap, re, time
input("up\\n")
shared = mmap.mmap(-1, {20 * MB})
shared.write(b"x" * len(shared))
hoard = b"x" * {100 * MB}
time.sleep(0.4)
del hoard
for _ in range(100):
    time.sleep(0.01)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    peak = int(attach(program).finish()) * 1024
    anonymous = counters("resident-anonymous")
    assert 100 * MB < max(anonymous) < 120 * MB and anonymous[-1] < 20 * MB
    assert len(anonymous) < 10
    assert max(counters("resident-shared")) == pytest.approx(20 * MB, abs=MB)
    assert max(counters("resident-peak")) == pytest.approx(peak, abs=MB)


def throttled_seconds(group):
    stat = dict(line.split() for line in (group / "cpu.stat").read_text().splitlines())
    return int(stat.get("throttled_time", 0)) / 1e9 + int(stat.get("throttled_usec", 0)) / 1e6


def test_a_user_sees_the_throttling_of_a_parent_cgroup_that_the_process_moves_under(spawn, guest):
    program = "print(flush=True)\nwhile True: pass"
    job = spawn(*identity(NOBODY), interpreter("system"), "-c", program, cwd=guest)
    job.stdout.readline()
    as_guest(guest, "start", "s", "-o", "t.loom", "--pid", job.pid)
    trace = guest / "t.loom"
    with limited("cpu", [], 0.1) as group:
        (group / "inner").mkdir()
        try:
            (group / "inner" / "cgroup.procs").write_text(str(job.pid))
            until(lambda: counters("cpu-quota", trace))
            time.sleep(1.5)
            as_guest(guest, "stop", "s")
            total = throttled_seconds(group)
        finally:
            job.kill()
            job.wait()
            (group / "inner").rmdir()
    assert counters("cpu-quota", trace) == [100]
    steps = counters("throttled-time", trace, pid=job.pid)
    # The move is noticed within about half a second.
    assert total - 1 < sum(steps) / 1e9 <= total and len(steps) >= 8


def test_only_the_victim_of_the_oom_killer_is_called_one(attach):
    program = f"""
import json, os, time
def child(work):
    if not (pid := os.fork()):
        work()
    return pid
def leak():
    hoard = []
    while True:
        hoard.append(b"x" * {4 * MB})
        time.sleep(0.03)
input("up\\n")
leaker, bystander = child(leak), child(lambda: time.sleep(60))
os.waitpid(leaker, 0)
time.sleep(0.2)
os.kill(bystander, {signal.SIGKILL})
os.waitpid(bystander, 0)
print(leaker)
"""
    job = attach(program)
    with limited("memory", [job.pid], 64 * MB):
        leaker = int(job.finish())
    kills = [event for event in events() if event["fields"].get("counter") == "oom-killed"]
    assert [event["pid"] for event in kills] == [leaker]
    assert counters("memory-limit", pid=leaker)[-1] == 64 * MB


def test_processes_are_selected_by_their_cgroup_container_and_unit(capture):
    container = "0123456789abcdef" * 4
    inside = 'echo $$ > "$0/cgroup.procs"; exec "$1" -c "$2"'
    with limited("memory", [], 1 << 30) as group:
        scope = group / f"docker-{container}.scope"
        scope.mkdir()
        try:
            script = f"""sh -c '{inside}' "$0" "$1" "$2"; "$1" -c "$3" """
            programs = [f"{BURN}def {name}(): burn(0.2)\n{name}()" for name in ("boxed", "loose")]
            run("record", "--capture", capture, "--", "sh", "-c", script, scope, PYTHON, *programs)
        finally:
            until(lambda: remove(scope))
    (boxed,) = (
        process for process in run_json("info")["processes"] if process["container_id"] == container
    )
    assert boxed["cgroup"] == f"/{group.name}/{scope.name}" and boxed["systemd_unit"] == scope.name
    for flag in ["--container", container[:12]], ["--cgroup", group.name], ["--unit", scope.name]:
        names = {row["name"] for row in run_json("report", "--view", "cpu", *flag)["functions"]}
        assert "boxed" in names and "loose" not in names
    assert "no process of the trace" in run("report", "--container", "ffff", status=1).stderr
    run("export", "-f", "parquet", "-o", "tables")
    query = f"select pid from 'tables/processes/*.parquet' where container_id = '{container}'"
    assert set(package("duckdb").sql(query).fetchall()) == {(boxed["pid"],)}
