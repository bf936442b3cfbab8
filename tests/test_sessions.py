"""Named sessions: control, the flight recorder, live readers, and who may do what."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import support
from recording_support import (
    A_TRACE,
    NOBODY,
    PYTHON,
    as_guest,
    has_ended,
    profile,
    state,
    status,
    until,
)
from support import STACKLOOM, events, run, run_json

pytestmark = pytest.mark.usefixtures("runtime")

# For each number that it reads, makes that many system calls, each with its serial number.
SEEKER = """
import os, random, sys
def ancient(count, file=os.open("/dev/null", 0), serial=[0]):
    for _ in range(count):
        os.lseek(file, serial[0] << 32 | random.getrandbits(32), 0)
        serial[0] += 1
print("up", flush=True)
for line in sys.stdin:
    ancient(int(line))
    print("done", flush=True)
"""


@pytest.fixture
def seeker(spawn):
    support.need_root()
    job = spawn(PYTHON, "-c", SEEKER)
    job.stdout.readline()

    def seek(count):
        print(count, file=job.stdin, flush=True)
        job.stdout.readline()

    def flags(stack):
        providers = [f'Name="syscalls:sys_enter_lseek" Stack="{stack}"']
        return ["--profile", profile(["ProcessThread"], providers=providers), "--pid", job.pid]

    seek.pid, seek.flags = job.pid, flags
    return seek


def serials(recorded):
    return [e["fields"]["offset"] >> 32 for e in recorded if e["name"] == "sys_enter_lseek"]


def marks(recorded):
    return [event["fields"]["Mark"] for event in recorded if event["name"] == "Mark"]


def test_a_file_session_from_start_to_stop(capture):
    run("start", "s", "-o", "s.loom", "--capture", capture, "--", "sleep", 60)
    running = status("s")
    assert (running["mode"], running["lost_events"]) == ("File", 0)
    assert running["buffers_in_use"] <= running["buffers_total"]
    run("mark", "s", "halfway")
    assert "s.loom" in run("snapshot", "s", "-o", "x.loom", status=1).stderr
    run("stop", "s", "-o", "copy.loom")
    assert run_json("status") == [] and state(running["target_pid"]) in "RSD"
    os.kill(running["target_pid"], signal.SIGKILL)
    assert run_json("info", "s.loom")["complete"] and marks(events("s.loom")) == ["halfway"]
    assert Path("copy.loom").read_bytes() == Path("s.loom").read_bytes()
    until(lambda: has_ended(running["pid"]))


def test_cancel_puts_the_previous_trace_back(spinner):
    Path("s.loom").write_bytes(A_TRACE)
    run("start", "s", "-o", "s.loom", "--pid", spinner)
    run("cancel", "s")
    assert os.listdir() == ["s.loom"] and Path("s.loom").read_bytes() == A_TRACE
    assert "no session is named s" in run("stop", "s", status=1).stderr


def test_a_name_is_refused_while_in_use_and_reclaimed_after_death(spinner, runtime):
    run("start", "s", "--pid", spinner)
    pid = status("s")["pid"]
    refusal = run("start", "s", "--", "touch", "ran", status=1).stderr
    assert f"pid {pid}" in refusal and "stackloom stop s" in refusal and not os.listdir()
    os.kill(pid, signal.SIGKILL)
    until(lambda: "no session" in run("status", "s", status=None).stderr)
    run("start", "s", "--pid", spinner)
    os.kill(status("s")["pid"], signal.SIGKILL)
    until(lambda: run_json("status") == [] and not list(runtime.glob("*/*.session")))


def test_a_failed_start_leaves_no_session_and_runs_no_command(runtime):
    strict = profile(["SampledProfile"], providers=['Name="sched:absent" Strict="true"'])
    run("start", "s", "-o", "s.loom", "--profile", strict, "--", "touch", "ran", status=1)
    assert "cannot run" in run("start", "s", "--memory", "--", "./absent", status=1).stderr
    assert run_json("status") == [] and os.listdir() == [strict]
    assert not list(runtime.glob("*/*.session"))


def test_a_session_ends_with_its_target_but_a_ring_waits_to_be_saved():
    run("start", "file", "-o", "f.loom", "--", "true")
    run("start", "ring", "--memory", "--", "true")
    run("start", "both", "--memory", "-o", "b.loom", "--", "true")
    until(lambda: [(s["name"], bool(s["ended"])) for s in run_json("status")] == [("ring", True)])
    assert "the target ended" in run("stop", "file").stderr
    assert "cannot write" in run("stop", "ring", "-o", "/dev/full", status=1).stderr
    run("stop", "ring")
    assert all(run_json("info", name)["events"] for name in ("f.loom", "b.loom", "trace.loom"))


def test_providers_turn_on_and_off_in_one_of_two_sessions(spinner, capture):
    def samples(name, since):
        run("snapshot", name, "-o", "now.loom")
        names = [e["fields"].get("Mark", e["name"]) for e in events("now.loom")]
        return names[names.index(since) if since else 0 :].count("SampledProfile")

    run("start", "quiet", "--memory", "--providers-off", "--capture", capture, "--pid", spinner)
    run("start", "loud", "--memory", "--capture", capture, "--pid", spinner)
    until(lambda: samples("loud", None) > 50)
    assert samples("quiet", None) == 0
    run("enable", "quiet", "sampledprofile")
    run("disable", "loud", "SampledProfile")
    assert status("loud")["providers"]["SampledProfile"] is False
    run("mark", "loud", "off")
    until(lambda: samples("quiet", None) > 50)
    # The portable capture may already have asked the thread to stop for one more.
    assert samples("loud", "off") <= (capture == "portable")
    assert 'did you mean "CSwitch"' in run("disable", "loud", "CSwich", status=1).stderr


def test_tracepoints_can_be_added_to_a_running_session(seeker):
    run("start", "s", "-o", "s.loom", "--profile", "Minimal", "--pid", seeker.pid)
    for change in ("enable", "disable", "enable"):
        seeker(2)
        run(change, "s", "syscalls:sys_enter_lseek")
    run("enable", "s", "syscalls:*lseek")
    seeker(2)
    run("stop", "s")
    assert serials(events("s.loom")) == [2, 3, 6, 7]


def test_a_ring_that_has_wrapped_many_times_still_resolves(seeker):
    run("start", "s", "--memory", "--ring-size", 0.0625, *seeker.flags(stack=True))
    for _ in range(60):
        seeker(1000)
        time.sleep(0.01)
    run("snapshot", "s", "-o", "early.loom")
    seeker(1000)
    lost = status("s")["lost_events"]
    run("stop", "s", "-o", "late.loom")
    early, late = events("early.loom"), events("late.loom")
    assert 1000 < len(early) < 15_000 and os.path.getsize("early.loom") < 100_000
    assert [process["pid"] for process in run_json("info", "early.loom")["processes"]] == [
        seeker.pid
    ]
    assert any(frame.startswith("ancient ") for frame in early[len(early) // 2]["stack"])
    if not lost:
        assert serials(early)[-1] == 59_999
        assert serials(late) == list(range(serials(late)[0], 61_000))


def test_a_wait_that_began_before_the_ring_did_is_in_its_snapshot(spawn):
    support.need_root()
    program = """
import itertools, threading, time
def hang():
    time.sleep(600)
threading.Thread(target=hang, name="hung").start()
for number in itertools.count():
    exec(f"def f{number}(): time.sleep(0.0002)\\nf{number}()", {"time": time})
"""
    job = spawn(PYTHON, "-c", program)
    run("start", "s", "--memory", "--ring-size", 0.0625, "--pid", job.pid)

    def has_wrapped():
        run("snapshot", "s")
        return run_json("info")["duration_ns"] + 6e9 < status("s")["duration_ns"]

    until(lambda: time.sleep(0.5) or has_wrapped())
    waits = run_json("report", "--view", "waits")["waits"]
    (hung,) = (wait for wait in waits if wait["thread"] == "hung")
    assert any(frame.startswith("hang ") for frame in hung["stack"])
    assert hung["total_ns"] == pytest.approx(run_json("info")["duration_ns"], rel=0.01)


def test_readers_join_at_any_time_and_end_with_the_session(spawn, spinner, capture):
    run("start", "s", "--capture", capture, "--pid", spinner)
    readers = []
    for number in range(2):
        with open(f"{number}.json", "w") as out:
            readers.append(spawn(STACKLOOM, "events", "live:s", "--json", stdout=out))
        until(lambda: len(status("s")["readers"]) == len(readers))
        run("mark", "s", f"joined {number}")
        until(lambda number=number: f"joined {number}" in Path(f"{number}.json").read_text())
    report = spawn(STACKLOOM, "report", "live:s", "--view", "cpu", "--json")
    until(lambda: len(status("s")["readers"]) == 3)
    assert len(events("live:s", "--limit", 300)) == 300
    latency = status("s")["latency_ns"]
    assert 0 < latency["p50"] <= latency["p99"] <= latency["max"]
    run("stop", "s")
    assert [reader.wait(30) for reader in readers] == [0, 0]
    seen = [map(json.loads, Path(f"{number}.json").read_text().splitlines()) for number in range(2)]
    assert list(map(marks, seen)) == [["joined 0", "joined 1"], ["joined 1"]]
    assert "spin" in [function["name"] for function in json.load(report.stdout)["functions"]]


def test_a_slow_reader_stalls_nothing_and_is_told_what_it_missed(spawn, seeker):
    run("start", "s", "-o", "s.loom", *seeker.flags(stack=False))
    slow, dead = (spawn(STACKLOOM, "info", "live:s", "--json") for _ in range(2))
    until(lambda: len(status("s")["readers"]) == 2)
    slow.send_signal(signal.SIGSTOP)
    dead.kill()
    made = 0
    while not status("s")["missed_by_readers"]:
        seeker(100_000)
        made += 100_000
    run("stop", "s")
    slow.send_signal(signal.SIGCONT)
    heard, kept = json.load(slow.stdout), run_json("info", "s.loom")
    for info in (heard, kept):
        counts = {kind["name"]: kind["count"] for kind in info["event_types"]}
        assert counts["sys_enter_lseek"] + info["lost_events"] == made
    assert heard["lost_events"] > kept["lost_events"]


def test_only_the_owner_and_root_reach_a_session(guest, spinner):
    as_guest(guest, "start", "theirs", "--memory", "--", "sleep", 30)
    run("start", "roots", "--memory", "--pid", spinner)
    for user, visible, hidden in [(NOBODY, ["theirs"], "roots"), (NOBODY - 1, [], "theirs")]:
        listed = json.loads(as_guest(guest, "status", "--json", user=user).stdout)
        assert [session["name"] for session in listed] == visible
        for name in (hidden, f"0/{hidden}", f"{NOBODY}/{hidden}"):
            for args in (["cancel", name], ["mark", name, "x"], ["events", f"live:{name}"]):
                assert "no session" in as_guest(guest, *args, user=user, status=1).stderr
    target = status("theirs")["target_pid"]
    run("stop", "theirs", "-o", "theirs.loom")
    os.kill(target, signal.SIGKILL)
    assert os.stat("theirs.loom").st_uid == 0 and run_json("info", "theirs.loom")["complete"]


def test_a_folder_of_another_users_is_not_used(runtime):
    support.need_root()
    (runtime / "stackloom-0").mkdir(0o700)
    os.chown(runtime / "stackloom-0", NOBODY, NOBODY)
    assert "not a folder of yours" in run("start", "s", "--", "true", status=1).stderr


REQUESTS = """
import stackloom, sys, time
print("up", flush=True)
for line in sys.stdin:
    with stackloom.mark_range("request"):
        stackloom.frame()
        time.sleep(float(line))
        stackloom.frame()
    print("done", flush=True)
"""


@pytest.mark.parametrize("rule", ["mark:request>300ms", "frame>300ms"])
def test_a_rule_saves_the_ring_once_in_its_interval(spawn, rule):
    job = spawn(PYTHON, "-c", REQUESTS, env=support.python_env())
    job.stdout.readline()
    flags = ["--memory", "--snapshot-on", rule, "--snapshot-interval", 60, "--frames"]
    run("start", "s", *flags, "--pid", job.pid)
    print("0\n0\n0.35\n0.35", file=job.stdin, flush=True)
    until(lambda: status("s")["snapshots_skipped"] and status("s")["snapshots"])
    assert os.listdir() == ["s-0001.loom"]
    # The snapshot for a frame need not hold the end of the range around it.
    view, rows = ("marks", "marks") if rule.startswith("mark") else ("frames", "swapchains")
    (slow,) = run_json("report", "s-0001.loom", "--view", view)[rows]
    assert slow["max_ns"] >= 300e6


def test_snapshots_stay_within_their_limit(seeker):
    rule = ["--snapshot-on", "mark:now", "--snapshot-interval", 0, "--snapshot-limit", 0.25]
    run("start", "s", "--memory", *rule, *seeker.flags(stack=False))
    seeker(10_000)
    until(lambda: run("mark", "s", "now") and status("s")["notes"])
    sizes = [path.stat().st_size for path in Path().glob("s-*.loom")]
    assert len(sizes) >= 2 and sum(sizes) <= 1 << 18


def test_status_does_not_deny_a_suspended_session(spinner):
    run("start", "s", "--pid", spinner)
    pid = status("s")["pid"]
    os.kill(pid, signal.SIGSTOP)
    result = run("status")
    os.kill(pid, signal.SIGCONT)
    assert f"session s (pid {pid})" in result.stderr and "suspended" in result.stderr
    assert result.stdout == ""


def start_program(spawn, program, *flags):
    """Starts the session s on a program that has printed a line, and lets the program go on."""
    Path("app.py").write_text(program)
    job = spawn(PYTHON, "app.py", env=support.python_env())
    job.stdout.readline()
    run("start", "s", *flags, "--pid", job.pid)
    print(file=job.stdin, flush=True)
    return job


OPEN_REQUEST = """
import os, stackloom, threading, time
def flood():
    for _ in range(20):
        for _ in range(200):
            stackloom.mark("tick", pad=os.urandom(100))
        time.sleep(0.05)
def handle():
    worker = threading.Thread(target=flood)
    worker.start()
    worker.join()
input("up\\n")
with stackloom.mark_range("request", path="/slow"):
    handle()
input()
"""


def test_a_snapshot_has_the_request_that_began_before_its_ring(spawn, capture):
    flags = ["--memory", "--ring-size", 0.125, "--snapshot-on", "mark:request>200ms"]
    job = start_program(spawn, OPEN_REQUEST, *flags, "--capture", capture)
    (snapshot,) = until(lambda: status("s")["snapshots"])
    trigger = run_json("info", snapshot)["trigger"]
    assert (trigger["rule"], trigger["tid"]) == ("mark:request>200ms", job.pid)
    assert trigger["time_ns"] < 1e9 <= trigger["duration_ns"]
    why = run_json("why", snapshot, "--mark", "request")
    assert why["duration_ns"] == trigger["time_ns"]
    assert run_json("why", snapshot)["trigger"] == trigger["rule"]
    assert any(frame.startswith("handle ") for frame in why["parts"][0]["stack"])
    assert "/slow" in [event["fields"].get("path") for event in events(snapshot)]
    assert "mark:request>200ms" in run("info", snapshot).stdout


def test_a_reader_that_joins_late_sees_no_wait_from_before_it_joined(spawn):
    support.need_root()
    start_program(spawn, "import time\ninput('up\\n')\nwhile True: time.sleep(0.05)")
    until(lambda: status("s")["duration_ns"] > 1.5e9)
    joined = time.monotonic()
    reader = spawn(STACKLOOM, "report", "live:s", "--view", "waits", "--json")
    until(lambda: status("s")["readers"])
    time.sleep(0.3)
    run("stop", "s")
    waited = sum(wait["total_ns"] for wait in json.load(reader.stdout)["waits"])
    # The last batch before it joined can be a fifth of a second old.
    assert 0.25 < waited / 1e9 < time.monotonic() - joined + 0.5


INCIDENTS = """
import asyncio, os, queue, signal, threading, time
async def handler():
    await asyncio.sleep(0.1)
    time.sleep(0.4)
    await asyncio.sleep(0.1)
def polled():
    results = queue.Queue()
    threading.Timer(0.9, results.put, [1]).start()
    while True:
        try:
            return results.get(timeout=0.1)
        except queue.Empty:
            pass
print("up", flush=True)
asyncio.run(handler()) if os.read(0, 1) else None
polled()
if not os.fork():
    hoard = b"x" * (100 << 20)
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(60)
"""


def test_rules_that_need_no_marks(spawn, capture):
    rules = ["stall>300ms", "wait>800ms", "memory>80MB", "killed"]
    flags = [f"--snapshot-on={rule}" for rule in [*rules, "oom"]]
    job = start_program(spawn, INCIDENTS, "--memory", "--capture", capture, *flags)
    until(lambda: len(status("s")["snapshots"]) == len(rules))
    triggers = [run_json("info", path)["trigger"] for path in status("s")["snapshots"]]
    stall, wait, memory, killed = sorted(triggers, key=lambda found: rules.index(found["rule"]))
    assert (stall["tid"], wait["tid"]) == (job.pid, job.pid)
    assert 0.3e9 < stall["duration_ns"] < 0.8e9 < wait["duration_ns"]
    assert memory["pid"] == killed["pid"] != job.pid


TICKS = """
import os, stackloom, time
input("up\\n")
with stackloom.mark_range("whole"):
    for number in range(100):
        for _ in range(20):
            stackloom.mark("tick", number=number, pad=os.urandom(200))
        time.sleep(0.015)
"""


def ticks(source):
    return [e["fields"]["number"] for e in events(source) if e["fields"].get("Mark") == "tick"]


def test_rotated_traces_are_whole_and_their_folder_is_one_source(spawn, capture):
    start_program(spawn, TICKS, "--rotate", 0.4, "-o", "out", "--capture", capture)
    until(lambda: not run_json("status"))
    files = sorted(Path("out").iterdir())
    assert len(files) >= 4 and all(file.suffix == ".loom" for file in files)
    infos = [run_json("info", file) for file in files]
    assert all(info["complete"] and info["processes"] for info in infos)
    assert {info["duration_ns"] for info in infos[:-1]} == {400_000_000}
    whole = run_json("info", "out")
    for key in "duration_ns", "samples":
        assert whole[key] == sum(info[key] for info in infos)
    assert whole["complete"]
    assert (
        ticks("out")
        == [tick for file in files for tick in ticks(file)]
        == sorted([*range(100)] * 20)
    )
    assert run_json("why", "out", "--mark", "whole")["duration_ns"] >= 1.5e9
    inside = run_json("why", files[2], "--mark", "whole")
    assert (inside["time_ns"], inside["unfinished"]) == (0, True)


def test_a_budget_removes_the_oldest_traces_and_nothing_else(spawn):
    os.mkdir("out")
    Path("out/s-000001.loom").write_text("precious")
    Path("out/other.loom").write_bytes(A_TRACE)
    for _ in range(2):
        start_program(spawn, TICKS, "--rotate", 60, "-o", "out", "--keep", 0.3)
        until(lambda: not run_json("status"))
    precious, *own = sorted(Path("out").glob("s-*"))
    assert precious.read_text() == "precious" and Path("out/other.loom").exists()
    assert 0.1 < sum(file.stat().st_size for file in own) / 2**20 <= 0.3
    kept = ticks("out")
    assert 0 < len(kept) < 2000 and kept == sorted([*range(100)] * 20)[-len(kept) :]


def test_cancel_and_a_failed_start_leave_no_rotated_trace(spinner):
    run("start", "s", "--rotate", 0.1, "-o", "out", "--", "./absent", status=1)
    assert os.listdir("out") == []
    run("start", "s", "--rotate", 0.1, "-o", "out", "--pid", spinner)
    until(lambda: len(os.listdir("out")) > 2)
    assert "writes a folder" in run("stop", "s", "-o", "copy.loom", status=1).stderr
    run("cancel", "s")
    assert os.listdir("out") == []
