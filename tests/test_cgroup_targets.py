"""A cgroup as the target, in each version that this machine mounts."""

import uuid
from pathlib import Path

import cgroups
import pytest
import support
from recording_support import PYTHON, status, until
from support import run

pytestmark = pytest.mark.usefixtures("runtime")

# Its argument is the CPU time that it uses before it is in any group.
PROGRAM = """
import os, sys, time, stackloom
def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end: pass
def work(): burn(0.1)
burn(float(sys.argv[1]))
input("up\\n")
stackloom.mark("working")
if os.fork() == 0:
    work()
    os._exit(0)
work()
os.wait()
input("done\\n")
"""


@pytest.fixture(params=["cgroup", "cgroup2"])
def group(request):
    """It has the group `inner` below it. Ask for it before `spawn`, which then empties it first."""
    support.need_root()
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    roots = [Path(folder) for _, folder, kind, *_ in mounts if kind == request.param]
    roots = [root for root in roots if request.param == "cgroup2" or "cpu" in root.name.split(",")]
    if not roots:
        pytest.skip(f"this machine mounts no {request.param}")
    folder = roots[0] / f"stackloom-test-{uuid.uuid4().hex[:8]}"
    (folder / "inner").mkdir(parents=True)
    yield folder
    until(lambda: cgroups.remove(folder / "inner") and cgroups.remove(folder))


def recorded():
    run("snapshot", "s", "-o", "trace.loom")
    return {process["pid"] for process in support.run_json("info")["processes"]}


def test_a_cgroups_processes_are_recorded_whenever_they_join(group, spawn, capture):
    early, late, outsider = jobs = [
        spawn(PYTHON, "-c", PROGRAM, seconds, env=support.python_env()) for seconds in (0, 0.5, 0)
    ]
    assert [job.stdout.readline() for job in jobs] == ["up\n"] * 3
    (group / "cgroup.procs").write_text(str(early.pid))
    run("start", "s", "--memory", "--capture", capture, "--cgroup", f"/{group.name}")
    assert status("s")["target_cgroup"] == str(group)
    (group / "inner" / "cgroup.procs").write_text(str(late.pid))
    until(lambda: late.pid in recorded())
    for job in jobs:
        print(file=job.stdin, flush=True)
    assert [job.stdout.readline() for job in jobs] == ["done\n"] * 3

    pids = recorded()
    assert len(pids) == 4 and {early.pid, late.pid} < pids
    marks = [event for event in support.events() if event["fields"].get("Mark") == "working"]
    assert {early.pid} <= {mark["pid"] for mark in marks} <= {early.pid, late.pid}
    for pid in pids:
        cpu = support.run_json("report", "--view", "cpu", "--pid", pid)
        assert "work" in [function["name"] for function in cpu["functions"]]
        assert cpu["total_ns"] < 0.5e9


def test_an_empty_cgroup_can_be_recorded_by_its_folder(group):
    run("record", "--cgroup", group, "--duration", 0.2)
    assert support.run_json("info")["processes"] == []


def test_a_wrong_cgroup_or_container_is_refused():
    assert "there is no cgroup" in run("record", "--cgroup", "/absent/x", status=1).stderr
    assert "no running container" in run("record", "--container", "f" * 64, status=1).stderr
    assert "docker ps" in run("record", "--container", "web", status=1).stderr
    run("record", "--cgroup", "/absent/x", "--pid", 1, status=2)
