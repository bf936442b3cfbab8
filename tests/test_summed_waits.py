"""`Default.Light`, and plain `record` in a storm: brief waits are summed, and long ones kept."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
import support
from recording_support import until
from support import run, run_json

LIGHT = "--profile=Default.Light"

# Two threads trade a byte. Now and then one holds it back, so that the other's wait proves long.
STORM = """
import json, os, resource, sys, threading, time

ROUNDS, EVERY = int(sys.argv[1]), 4001
(there_out, there_in), (back_out, back_in) = os.pipe(), os.pipe()
truth = {}

def hold_back():
    time.sleep(0.03)
    os.write(back_in, b"x")

def wait_long():
    os.read(back_out, 1)

def note():
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    name = threading.current_thread().name
    truth[name] = {"blocked": usage.ru_nvcsw, "preempted": usage.ru_nivcsw}

def answer():
    for number in range(1, ROUNDS):
        os.read(there_out, 1)
        os.write(back_in, b"x") if number % EVERY else hold_back()
    note()

def ask():
    for number in range(1, ROUNDS):
        os.write(there_in, b"x")
        os.read(back_out, 1) if number % EVERY else wait_long()
    note()

threads = [threading.Thread(target=job, name=job.__name__) for job in (answer, ask)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
print(json.dumps({"threads": truth, "long": (ROUNDS - 1) // EVERY}))
"""

# It waits briefly in each of these ways, and then waits for good.
REASONS = """
import os, select, socket, subprocess, sys, threading, time

def echo(read, write):
    while read():
        time.sleep(0.0002)
        write()

(there_out, there_in), (back_out, back_in), (near, far) = os.pipe(), os.pipe(), socket.socketpair()
for ends in [
    (lambda: os.read(there_out, 1), lambda: os.write(back_in, b"x")),
    (lambda: far.recv(1), lambda: far.send(b"x")),
]:
    threading.Thread(target=echo, args=ends, daemon=True).start()

def hang():
    print(flush=True)
    sys.stdin.read()

print(flush=True)
sys.stdin.readline()
for _ in range(100):
    time.sleep(0.0002)
    os.write(there_in, b"x"), os.read(back_out, 1)
    near.send(b"x"), near.recv(1)
    select.select([back_out], [], [], 0.0002)
    threading.Event().wait(0.0002)
hang()
"""


def record_storm(*flags, rounds=40_000):
    support.need_root()
    Path("storm.py").write_text(STORM)
    command = [sys.executable, "storm.py", rounds]
    return json.loads(run("record", "--capture=kernel", *flags, "--", *command).stdout)


def event_counts():
    return Counter({row["name"]: row["count"] for row in run_json("info")["event_types"]})


def has_frame(row, function):
    return any(frame.startswith(f"{function} (") for frame in row["stack"])


def waits_of(thread):
    rows = run_json("report", "--view", "waits")["waits"]
    return [row for row in rows if row["thread"] == thread]


def test_light_keeps_the_count_of_all_waits_and_both_stacks_of_the_long_ones():
    truth = record_storm(LIGHT)
    assert event_counts()["BriefWaits"]
    summed = [event for event in support.events() if event["name"] in ("BriefWaits", "CSwitch")]
    for thread, usage in truth["threads"].items():
        (tid,) = {row["tid"] for row in waits_of(thread)}
        own = [event["fields"] for event in summed if event["tid"] == tid]
        waits = sum(fields.get("count", fields.get("from_tid") == tid) for fields in own)
        # The thread waits a few more times after it has read the kernel's count, and a kernel
        # can skip a hook.
        assert waits == pytest.approx(usage["blocked"] + usage["preempted"], abs=50)

    # On a busy machine the byte can be there before the thread comes to wait for it.
    long = [row for row in waits_of("ask") if row["reason"] == "pipe" and row["max_ns"] > 20e6]
    long = [row for row in long if row["stack"]]  # A recorder that is held up misses one.
    held_back = [row for row in long if row["waker"] and has_frame(row["waker"], "hold_back")]
    assert all(has_frame(row, "wait_long") for row in held_back)
    assert sum(row["count"] for row in held_back) >= truth["long"] / 2


def test_only_a_named_profile_is_sure_to_record_every_switch():
    truth = record_storm("--profile=Default")
    switches = sum(sum(usage.values()) for usage in truth["threads"].values())
    counts = event_counts()
    assert not counts["BriefWaits"] and counts["CSwitch"] >= 0.99 * switches


def test_plain_record_sums_nothing_of_a_calm_program():
    record_storm(rounds=500)
    assert not event_counts()["BriefWaits"]


@pytest.mark.exhaustive  # A busy machine makes no storm.
def test_plain_record_sums_the_brief_waits_of_a_storm():
    truth = record_storm(rounds=100_000)
    assert event_counts()["BriefWaits"]
    counted = sum(row["count"] for row in waits_of("ask"))
    assert counted == pytest.approx(sum(truth["threads"]["ask"].values()), rel=0.01)
    held_back = [row for row in waits_of("ask") if has_frame(row, "wait_long") and row["waker"]]
    named = sum(row["count"] for row in held_back if row["max_ns"] > 20e6)
    # The stack is read while the wait lasts, so a recorder that is held up misses it, and says so.
    missed = run_json("info")["losses"].get("missing_stack", 0)
    assert max(truth["long"] - missed, truth["long"] / 2) <= named <= truth["long"]


def test_summed_waits_have_the_reasons_of_single_ones_and_a_wait_without_end_has_its_stack(
    spawn, runtime
):
    support.need_root()
    job = spawn(sys.executable, "-c", REASONS)
    job.stdout.readline()
    for name, flag in [("light", LIGHT), ("every", "--profile=Default")]:
        run("start", name, "--capture=kernel", flag, "-o", f"{name}.loom", "--pid", job.pid)
    print(file=job.stdin, flush=True)
    job.stdout.readline()
    until(lambda: Path(f"/proc/{job.pid}/syscall").read_text().split()[1:2] == ["0x0"])
    counts = {}
    for name in ("light", "every"):
        run("stop", name)
        rows = run_json("report", f"{name}.loom", "--view", "waits")["waits"]
        assert any(has_frame(row, "hang") and row["unfinished_ns"] for row in rows)
        counts[name] = Counter()
        for event in support.events(f"{name}.loom"):
            fields = event["fields"]
            if event["tid"] == job.pid and event["name"] in ("BriefWaits", "CSwitch"):
                counts[name][fields.get("reason")] += fields.get(
                    "count", fields.get("from_tid") == job.pid
                )
    assert counts["light"]["sleep"] > 0
    for reason in ("sleep", "pipe", "network", "poll", "lock"):
        # The program may not have begun to wait when the first recording began.
        assert counts["light"][reason] == pytest.approx(counts["every"][reason], abs=3)


def test_light_samples_seldom_unless_a_rate_is_given(capture):
    for flags, rate in [([], 99), (["--rate=500"], 500)]:
        run("record", "--capture", capture, LIGHT, *flags, "--", sys.executable, "-c", "pass")
        assert run_json("info")["sample_period_ns"] == 10**9 // rate
