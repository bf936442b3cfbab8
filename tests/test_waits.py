"""Waits, wakers, the GIL, asyncio and `why`, against what the programs measured themselves."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import support
from support import record_workload, run, run_json

MS = 1_000_000


def under(rows, function):
    """The rows whose stack has that Python function."""
    return [row for row in rows if any(f.startswith(f"{function} (") for f in row["stack"])]


def seconds(rows, key="total_ns"):
    return sum(row[key] for row in rows) / 1e9


def view(name, *flags):
    return run_json("report", "--view", name, *flags)


@support.sampled
def test_waits_have_their_time_count_reason_and_waker(python, capture):
    truth = record_workload(python, "waits", "--capture", capture)
    report = view("waits")
    assert report["sampled"] == (capture == "portable")
    expected = {
        "wait_sleep": ("sleep", None),
        "wait_lock": ("lock", ("holder", "hold_lock")),
        "wait_pipe": ("pipe", ("writer", "write_pipe")),
    }
    for function, (reason, waker) in expected.items():
        rows = under(report["waits"], function)
        # A sampled wait can gain or lose a period, and more when the sampler is short of a CPU.
        queued = seconds(report["waits"], "runnable_ns")
        slack = 0.001 * truth["rounds"] + queued if report["sampled"] else 0
        assert seconds(rows) == pytest.approx(
            truth["wait"][function], rel=0.03 + slack / seconds(rows)
        )
        own = [row for row in rows if row["reason"] not in ("gil", "preempted", "page-fault")]
        assert {(row["reason"], row["thread"]) for row in own} == {(reason, "MainThread")}
        assert sum(row["count"] for row in own) == truth["rounds"]
        for row in own:
            if report["sampled"]:
                assert (row["woken_by"], row["waker"]) == ("unknown", None)
            elif waker:
                assert (row["woken_by"], row["waker"]["thread"]) == ("thread", waker[0])
                assert under([row["waker"]], waker[1])
            else:
                assert (row["woken_by"], row["waker"]) == ("timer", None)
    assert ("waits are sampled" in run("report", "--view", "waits").stdout) == report["sampled"]


@support.sampled
def test_the_gil_wait_is_blamed_on_the_hog(python, capture):
    truth = record_workload(python, "gil", "--capture", capture)
    report, waits = view("gil"), view("waits", "--tid", truth["tids"]["MainThread"])["waits"]
    if not truth["gil_enabled"]:
        assert seconds(report["threads"], "waited_ns") == 0 and report["holders"] == []
        assert not [row for row in waits if row["reason"] == "gil"]
        return
    main = [row for row in report["threads"] if row["thread"] == "MainThread"]
    # On a busy machine the program's figure also has the time that it queued for a CPU.
    queued = seconds([row for row in waits if row["reason"] != "gil"], "runnable_ns")
    allowed = 0.05 * truth["gil_wait"] + queued
    assert seconds(main, "waited_ns") == pytest.approx(truth["gil_wait"], abs=allowed)
    blamed = [row for row in under(report["holders"], "hog") if row["thread"] == "hog"]
    assert seconds(blamed, "blocked_others_ns") >= 0.95 * seconds(main, "waited_ns")
    slept = [row for row in under(waits, "tick_starved") if row["reason"] == "sleep"]
    assert seconds(slept, "blocked_ns") < 0.3 * truth["wait"]["tick_starved"]


def check_stalls(truth):
    report = view("tasks")
    assert [stall["task"] for stall in report["stalls"]] == ["blocker"] * truth["rounds"]
    assert under(report["stalls"], "blocking_io") == report["stalls"]
    assert seconds(report["stalls"], "duration_ns") == pytest.approx(
        truth["wait"]["blocking_io"], rel=0.1
    )
    polite = [task for task in report["tasks"] if task["name"] == "polite"]
    assert {task["coroutine"] for task in polite} == {"polite"}
    assert seconds(polite, "running_ns") == pytest.approx(truth["cpu"]["polite"], rel=0.25)
    return report


@support.sampled
def test_every_stall_is_blamed_on_the_blocker(python, capture):
    report = check_stalls(record_workload(python, "tasks", "--capture", capture, scale=0.4))
    leaves = [
        task for task in report["tasks"] if task["coroutine"] == "leaf" and task["awaited_by"]
    ]
    assert {tuple(by["coroutine"] for by in task["awaited_by"]) for task in leaves} >= {
        ("branch", "main")
    }


def record_script(source, *flags):
    """Runs in the tests' own interpreter, which has the packages of requirements.txt."""
    Path("program.py").write_text(source)
    return run("record", *flags, "--", sys.executable, "program.py").stdout


@support.sampled
def test_stalls_on_uvloop(capture):
    program = f"""
import asyncio, runpy, uvloop
asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
runpy.run_path({str(support.WORKLOADS / "tasks.py")!r}, run_name="__main__")
"""
    check_stalls(json.loads(record_script(program, "--capture", capture)))


@support.sampled
def test_a_stall_by_cpu_and_one_by_a_callback(capture):
    program = """
import asyncio, time
def crunch():
    end = time.thread_time() + 0.08
    while time.thread_time() < end: sum(range(1000))
def nap(): time.sleep(0.05)
async def greedy():
    crunch()
    await asyncio.sleep(0.05)
async def main():
    await asyncio.create_task(greedy(), name="greedy")
    asyncio.get_running_loop().call_soon(nap)
    await asyncio.sleep(0.1)
asyncio.run(main())
"""
    record_script(program, "--capture", capture)
    first, second = view("tasks")["stalls"]
    assert (first["task"], first["function"], first["reason"]) == ("greedy", "crunch", None)
    assert (second["task"], second["function"], second["reason"]) == ("[callback]", "nap", "sleep")
    assert first["duration_ns"] > 70 * MS and second["duration_ns"] > 35 * MS


@support.sampled
def test_gevent_samples_have_the_running_greenlets_stack(capture):
    program = """
import gevent, time
def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: sum(range(1000))
def light():
    for _ in range(20): spin(0.005); gevent.sleep(0)
def heavy():
    for _ in range(20): spin(0.015); gevent.sleep(0)
gevent.joinall([gevent.spawn(light), gevent.spawn(heavy)])
"""
    record_script(program, "--capture", capture)
    totals = {row["name"]: row["total_ns"] for row in view("cpu")["functions"]}
    assert totals["heavy"] / totals["spin"] == pytest.approx(0.75, abs=0.07)
    assert totals["light"] + totals["heavy"] == pytest.approx(totals["spin"], rel=0.05)


def test_idle_pool_threads_do_not_drown_the_summary(capture):
    program = """
import concurrent.futures, time
def job(): time.sleep(0.02)
def pause(): time.sleep(0.3)
with concurrent.futures.ThreadPoolExecutor(16) as pool:
    concurrent.futures.wait([pool.submit(job) for _ in range(16)])
    pause()
"""
    record_script(program, "--capture", capture)
    waits = view("waits")["waits"]
    assert seconds([row for row in waits if row["idle"]]) > 8 * 0.3
    assert not any(row["idle"] for row in under(waits, "job") + under(waits, "pause"))
    summary = run("report").stdout
    assert "pause (" in summary and "idle threads" in summary
    assert not [line for line in summary.splitlines() if " lock " in line and " _worker (" in line]


def test_deadlocked_threads_are_stuck_and_the_main_thread_is_idle(capture):
    program = """
import threading, time
a, b, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
def transfer():
    with a: both.wait(); b.acquire()
def refund():
    with b: both.wait(); a.acquire()
for job in (transfer, refund): threading.Thread(target=job, daemon=True).start()
for _ in range(10): time.sleep(0.1)
"""
    record_script(program, "--capture", capture)
    places = view("waits")["places"]
    hung = [place for place in places if place["unfinished_threads"] and not place["idle"]]
    assert {(place["function"], place["waker"]) for place in hung} == {
        ("transfer", None),
        ("refund", None),
    }
    assert [place["idle"] for place in places if place["reason"] == "sleep"] == [True]


@support.sampled
def test_the_line_at_which_tasks_queue_has_most_of_their_time(capture):
    program = """
import asyncio
async def handler(pool):
    async with pool:
        await asyncio.sleep(0.05)
async def main():
    pool = asyncio.Semaphore(1)
    await asyncio.gather(*(handler(pool) for _ in range(20)))
asyncio.run(main())
"""
    record_script(program, "--capture", capture)
    work = [place for place in view("tasks")["awaits"] if place["kind"] == "work"]
    assert work[0]["place"].startswith("handler (program.py:4)")
    # Of twenty tasks, the nth queues for n - 1 turns and then has one.
    assert seconds(work[:1]) / seconds(work) == pytest.approx(190 / 210, abs=0.05)


@support.sampled
def test_wall_and_off_cpu_weights_are_exported(capture):
    truth = record_workload(support.interpreter("3.13"), "waits", "--capture", capture, scale=0.5)
    for weight in ("off-cpu", "wall"):
        stacks = support.folded("--weight", weight)
        periods = sum(count for stack, count in stacks if under([{"stack": stack}], "wait_lock"))
        assert periods == pytest.approx(1000 * truth["wait"]["wait_lock"], rel=0.05)


@support.sampled
@pytest.mark.parametrize("flags", [[], ["--profile=Default"]], ids=["summed", "single"])
def test_rationed_stacks_keep_counts_exact(flags):
    support.need_root()
    truth = record_workload(support.interpreter("3.13"), "pingpong", "--capture=kernel", *flags)
    waits = view("waits")["waits"]
    assert sum(row["count"] for row in waits) == pytest.approx(truth["switches"], rel=0.01)
    named = under(waits, "ping") + under(waits, "pong")
    # Summed waits borrow from fewer stacks.
    assert sum(row["count"] for row in named) >= (0.97 if flags else 0.85) * truth["switches"]


def leaves(parts):
    """The parts at the ends of the chains of waits, each with the threads that lead to it."""
    for part in parts:
        inner = part.get("parts", []) if part["state"] == "blocked" else []
        if not inner:
            yield {**part, "via": []}
        for leaf in leaves(inner):
            yield {**leaf, "via": [part["thread"], *leaf["via"]]}


def explain(kind, capture="kernel", version="3.13"):
    """The truth of the slow request, `why` as JSON, and the line that names the cause."""
    if capture == "kernel":
        support.need_root()
    program = [support.interpreter(version), support.WORKLOADS / "causes.py", kind]
    recording = run("record", "--capture", capture, "--", *program, env=support.python_env())
    truth, why = json.loads(recording.stdout), run_json("why", "--mark", "request")
    assert why["duration_ns"] / 1e9 == pytest.approx(truth["elapsed"], rel=0.01, abs=0.005)
    assert seconds(why["parts"]) == pytest.approx(why["duration_ns"] / 1e9)
    # On a busy machine the wait for a CPU can be greater than the planted cause.
    lines = run("why", "--mark", "request").stdout.split("\n\n")[0].splitlines()[1:]
    causes = [line for line in lines if not line.startswith(" ")]
    planted = [c for c in causes if kind == "shortage" or "for a CPU" not in c or "GIL" in c]
    return truth, why, (planted or causes)[0]


@pytest.mark.parametrize(
    "version", ["3.13", *(pytest.param(v, marks=pytest.mark.exhaustive) for v in ("3.9", "3.15"))]
)
@support.sampled
def test_why_follows_a_queue_a_worker_and_a_subprocess(version):
    truth, why, cause = explain("chain", version=version)
    work = [
        part for part in under(list(leaves(why["parts"])), "crunch") if part["state"] == "running"
    ]
    assert seconds(work) == pytest.approx(truth["cause"], rel=0.1)
    assert {tuple(part["via"]) for part in work} == {("MainThread", "worker")}
    assert "was running" in cause and "burn (" in cause


@support.sampled
def test_why_follows_a_socket_to_a_local_server():
    truth, why, cause = explain("socket")
    assert why["parts"][0]["reason"] == "network"
    work = [
        part for part in under(list(leaves(why["parts"])), "render") if part["state"] == "running"
    ]
    assert seconds(work) == pytest.approx(truth["cause"], rel=0.1)
    assert why["pid"] not in {part["pid"] for part in work}
    assert "was running" in cause and "burn (" in cause


@support.sampled
def test_why_says_behind_whom_a_thread_stood():
    truth, why, cause = explain("shortage")
    queued = why["parts"][0]
    assert queued["state"] == "runnable"
    assert seconds([queued]) == pytest.approx(truth["cause"], rel=0.05)
    assert len({part["pid"] for part in under(queued["parts"], "spin")}) == 3
    assert "waited for a CPU, behind" in cause


@support.sampled
def test_why_names_a_disk_sync():
    if "tmpfs" in subprocess.check_output(["stat", "-f", "-c%T", "."], text=True):
        pytest.skip("needs a temporary folder on a disk")
    truth, why, _ = explain("disk")
    synced = [part for part in under(why["parts"], "commit") if part["state"] == "blocked"]
    queued = [part for part in why["parts"] if part["state"] == "runnable"]
    assert synced[0]["reason"] == "io"
    assert seconds(synced) <= 1.05 * truth["cause"] <= 1.15 * seconds(synced + queued)
    assert "/journal in commit (" in run("why", "--mark", "request").stdout


@support.sampled
def test_why_names_the_holder_of_the_gil(capture):
    truth, why, cause = explain("gil", capture)
    waited = [part for part in why["parts"] if part.get("reason") == "gil"]
    queued = [part for part in why["parts"] if part["state"] == "runnable"]
    assert seconds(waited) == pytest.approx(
        truth["cause"], abs=0.1 * truth["cause"] + seconds(queued)
    )
    assert "hog held the GIL" in cause
    assert {part["thread"] for part in under(waited[0]["parts"], "spin")} == {"hog"}


@support.sampled
def test_sampled_why_invents_no_waker():
    truth, why, _ = explain("socket", "portable")
    wait = why["parts"][0]
    assert (wait["reason"], wait["woken_by"], why["sampled"]) == ("network", "unknown", True)
    assert "parts" not in wait and "waker" not in wait
    assert seconds([wait]) == pytest.approx(truth["elapsed"], rel=0.1)


@pytest.mark.parametrize("switches", [[], ["--switch-events"]])
def test_waits_and_why_on_perf_data(switches):
    support.need_root()
    events = ["-e", "sched:sched_switch", "-e", "sched:sched_waking", "-e", "cpu-clock/freq=1000/"]
    program = [support.interpreter("3.13"), support.WORKLOADS / "waits.py", "0.5"]
    command = [
        support.tool("perf"),
        "record",
        "-qo",
        "perf.data",
        "-g",
        *events,
        *switches,
        "--",
        *program,
    ]
    truth = json.loads(subprocess.check_output(command))
    main = truth["tids"]["MainThread"]
    report = view("waits", "perf.data", "--tid", main)
    assert (report["evidence"] == "exact") == bool(switches)
    piped = [row for row in report["waits"] if row["reason"] == "pipe"]
    assert sum(row["count"] for row in piped) == truth["rounds"]
    assert {row["waker"]["tid"] for row in piped} == {truth["tids"]["writer"]}
    assert 0.030 * truth["rounds"] * 0.7 < seconds(piped) <= truth["wait"]["wait_pipe"]

    why = run_json("why", "perf.data", "--tid", main)
    sleepers = {part["tid"] for part in leaves(why["parts"]) if part.get("reason") == "sleep"}
    assert sleepers == set(truth["tids"].values())
