"""What the portable capture must not disturb, and where it must still work."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import recording_support
import support
from recording_support import as_guest, state, until

guest, runtime, spawn = recording_support.guest, recording_support.runtime, recording_support.spawn

PROGRAMS = support.ROOT / "tests" / "programs"
RECORD = ["record", "--capture", "portable"]
BURN = """
import os, sys, threading, time
def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))
"""
# x86-64's numbers.
PTRACE, PERF_EVENT_OPEN, BPF = 101, 298, 321


def milliseconds_in(function, *source):
    stacks = support.folded(*source)
    return sum(n for stack, n in stacks if any(f.split(" (")[0] == function for f in stack))


def test_no_call_is_interrupted_or_cut_short(capture):
    program = support.compile_program("undisturbed", PROGRAMS / "undisturbed.c", "-pthread")
    result = support.run("record", "--capture", capture, "--rate", 4000, "--", program)
    assert result.stdout == (
        "transfers 0 0 0 0 0 0, batches 0, copies 0, "
        "interrupted 0, short 0, signals 0, statuses 0\n"
    )
    assert milliseconds_in("transfer") > 0


def test_job_control_stops_and_continues_the_program(spawn):
    script = BURN + "print(os.getpid(), flush=True)\nwhile not os.path.exists('done'): burn(0.01)"
    recorder = spawn(support.STACKLOOM, *RECORD, "--", sys.executable, "-c", script)
    pid = int(recorder.stdout.readline())
    for _ in range(20):
        os.kill(pid, signal.SIGSTOP)
        until(lambda: state(pid) == "T")
        os.kill(pid, signal.SIGCONT)
        until(lambda: state(pid) == "R")
    Path("done").touch()
    assert recorder.wait(30) == 0
    assert milliseconds_in("burn") > 0


def test_a_debugger_can_attach_and_python_frames_go_on():
    script = (
        BURN
        + """
import ctypes
def debugged():
    burn(0.3)
go, ready = os.pipe()
if not (child := os.fork()):
    os.read(go, 1)
    debugged()
    os._exit(0)
while ctypes.CDLL(None).ptrace(0x4206, child, 0, 0):  # PTRACE_SEIZE
    pass
os.write(ready, b"x")
sys.exit(os.waitpid(child, 0)[1])
"""
    )
    result = support.run(*RECORD, "--", sys.executable, "-c", script)
    assert "because a debugger" in result.stderr
    assert milliseconds_in("debugged") == pytest.approx(300, rel=0.2)


def test_a_setuid_child_keeps_its_privileges_and_the_user_is_told_it_has_no_stacks(guest):
    Path("who.c").write_text("""#include <stdio.h>
        #include <time.h>
        #include <unistd.h>
        int main(void) { while (clock() < 200000) continue; printf("%d", geteuid()); }""")
    program = support.compile_program(guest / "who", "who.c")
    os.chmod(program, 0o4755)
    result = as_guest(guest, *RECORD, "--", "/bin/sh", "-c", "sleep 0.05; ./who; true")
    # The rare exec that meets a sample loses them, and that is said.
    assert result.stdout == "0" or "may run without its privileges" in result.stderr
    if result.stdout == "0":
        assert "`who` has samples without stacks" in result.stderr
        stacks = support.folded(guest / "trace.loom")
        assert sum(n for stack, n in stacks if stack[0] == "who") == pytest.approx(200, rel=0.3)


def test_another_users_process_is_refused_with_the_remedy(guest, spawn):
    other = spawn("sleep", "100")
    for command in [RECORD, ["dump"]]:
        result = as_guest(guest, *command, "--pid", other.pid, status=1)
        assert f"cannot read process {other.pid}" in result.stderr and "as root" in result.stderr


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="has x86-64's system call numbers")
@pytest.mark.parametrize("denied", [(PERF_EVENT_OPEN, BPF), (PERF_EVENT_OPEN, BPF, PTRACE)])
def test_an_ordinary_user_under_seccomp(guest, denied):
    deny = support.compile_program(guest / "deny", PROGRAMS / "deny.c")
    command = ["record", "--", support.interpreter("system"), "-c", BURN + "burn(0.3)"]
    result = as_guest(guest, *command, before=[deny, ",".join(map(str, denied))])
    assert ("ptrace is not allowed" in result.stderr) == (PTRACE in denied)
    assert milliseconds_in("burn", guest / "trace.loom") == pytest.approx(300, rel=0.2)


def test_an_orphan_is_followed_and_reaped():
    script = (
        BURN
        + """
def orphan():
    burn(0.2)
pids, sender = os.pipe()
if not os.fork():
    if not os.fork():
        os.setsid()
        os.write(sender, b"%d" % os.getpid())
        orphan()
    os._exit(0)
pid = int(os.read(pids, 20))
while os.path.exists(f"/proc/{pid}"):
    time.sleep(0.01)
"""
    )
    support.run(*RECORD, "--", sys.executable, "-c", script)
    assert milliseconds_in("orphan") == pytest.approx(200, rel=0.2)
    assert len(support.run_json("info")["processes"]) in (2, 3)


def test_an_exec_by_a_second_thread_is_followed(capture):
    after = BURN + "def after():\n    burn(0.2)\nafter()\nsys.exit(5)"
    script = (
        BURN
        + """
command = [sys.executable, "-c", sys.argv[1]]
threading.Thread(target=os.execv, args=(sys.executable, command)).start()
time.sleep(100)
"""
    )
    command = [sys.executable, "-c", script, after]
    result = support.run("record", "--capture", capture, "--", *command, status=5)
    assert "debugger" not in result.stderr
    assert milliseconds_in("after") == pytest.approx(200, rel=0.2)


def test_idle_threads_are_counted_and_are_noticed_when_they_work():
    script = (
        BURN
        + """
def idle(event):
    event.wait()
    burn(0.05)
events = [threading.Event() for _ in range(200)]
threads = [threading.Thread(target=idle, args=(event,), daemon=True) for event in events]
for thread in threads:
    thread.start()
start = time.monotonic()
burn(0.5)
for event, thread in zip(events[:8], threads):
    event.set()
    thread.join()
print(time.monotonic() - start)
"""
    )
    elapsed = float(support.run(*RECORD, "--", sys.executable, "-c", script).stdout)
    assert 0.6 * 400 < milliseconds_in("idle") < 1.1 * 400
    waits = support.run_json("report", "--view", "waits")["waits"]
    waited = {wait["tid"] for wait in waits if wait["total_ns"] > 0.8e9 * elapsed}
    assert len(waited) >= 192


def test_waits_are_sampled_with_their_reasons_and_no_wakers():
    truth = support.record_workload(sys.executable, "waits", "--capture", "portable")
    waits = support.run_json("report", "--view", "waits")["waits"]
    assert {(wait["woken_by"], wait["waker"]) for wait in waits} == {("unknown", None)}
    for function, seconds in truth["wait"].items():
        reason = function.removeprefix("wait_")
        own = [w for w in waits if any(frame.startswith(function + " ") for frame in w["stack"])]
        assert {wait["thread"] for wait in own} == {"MainThread"}
        assert max(own, key=lambda wait: wait["total_ns"])["reason"] == reason
        assert sum(wait["total_ns"] for wait in own) / 1e9 == pytest.approx(seconds, rel=0.1)


def test_dump_leaves_a_stopped_process_stopped(spawn):
    job = spawn(sys.executable, "-c", "print(flush=True)\nwhile True: pass")
    job.stdout.readline()
    job.send_signal(signal.SIGSTOP)
    until(lambda: state(job.pid) == "T")
    (thread,) = support.run_json("dump", "--pid", job.pid)["threads"]
    assert (thread["state"], state(job.pid)) == ("stopped", "T")
    assert thread["stack"][0].startswith("<module> (<string>:")


def test_dump_of_no_process():
    ended = subprocess.Popen(["true"])
    ended.wait()
    result = support.run("dump", "--pid", ended.pid, status=1)
    assert f"there is no process {ended.pid}" in result.stderr
