"""What the portable capture must not disturb, and where it must still work."""

import json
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
PTRACE, PERF_EVENT_OPEN, PROCESS_VM_READV, BPF = 101, 298, 310, 321


def milliseconds_in(function, *source):
    stacks = support.folded(*source)
    return sum(n for stack, n in stacks if any(f.split(" (")[0] == function for f in stack))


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


@support.sampled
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


@support.sampled
def test_a_setuid_child_keeps_its_privileges_and_the_user_is_told_it_has_no_stacks(guest):
    Path("who.c").write_text("""#include <stdio.h>
        #include <time.h>
        #include <unistd.h>
        int main(void) { while (clock() < 200000) continue; printf("%d", geteuid()); }""")
    program = support.compile_program(guest / "who", "who.c")
    os.chmod(program, 0o4755)
    result = as_guest(guest, *RECORD, "--", "/bin/sh", "-c", "sleep 0.05; ./who; true")
    assert result.stdout == "0"
    assert "`who` has samples without stacks" in result.stderr
    stacks = support.folded(guest / "trace.loom")
    assert sum(n for stack, n in stacks if stack[0] == "who") == pytest.approx(200, rel=0.3)


def test_another_users_process_is_refused_with_the_remedy(guest, spawn):
    other = spawn("sleep", "100")
    for command in [RECORD, ["dump"]]:
        result = as_guest(guest, *command, "--pid", other.pid, status=1)
        assert f"cannot read process {other.pid}" in result.stderr and "as root" in result.stderr


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="has x86-64's system call numbers")
@pytest.mark.parametrize("denied", [(), (PTRACE,), (PROCESS_VM_READV,)])
@support.sampled
def test_an_ordinary_user_under_seccomp(guest, denied):
    deny = support.compile_program(guest / "deny", PROGRAMS / "deny.c")
    command = ["record", "--", support.interpreter("system"), "-c", BURN + "burn(0.3)"]
    calls = ",".join(map(str, (PERF_EVENT_OPEN, BPF, *denied)))
    result = as_guest(guest, *command, before=[deny, calls])
    assert ("ptrace is not allowed" in result.stderr) == (PTRACE in denied)
    assert milliseconds_in("burn", guest / "trace.loom") == pytest.approx(300, rel=0.2)


@support.sampled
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


@support.sampled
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


@support.sampled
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


@support.sampled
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


def test_dump_includes_descendants(spawn):
    script = """if True:
        import os, time
        def grandchild():
            print(os.getppid(), os.getpid(), flush=True)
            while True: pass
        if not os.fork() and not os.fork(): grandchild()
        time.sleep(100)
    """
    job = spawn(sys.executable, "-c", script)
    pids = list(map(int, job.stdout.readline().split()))
    (child,) = support.run_json("dump", "--pid", job.pid)["children"]
    (grandchild,) = child["children"]
    assert [child["pid"], grandchild["pid"], grandchild["children"]] == [*pids, []]
    assert any(frame.startswith("grandchild (") for frame in grandchild["threads"][0]["stack"])
    assert f", child of {pids[0]}: " in support.run("dump", "--pid", job.pid).stdout


IDLE_BESIDE_BUSY = """
import sys, threading
threading.stack_size(256 << 10)
def park():
    threading.Event().wait()
def spin():
    print(flush=True)
    while True: sum(range(1000))
for _ in range(int(sys.argv[1])):
    threading.Thread(target=park, daemon=True).start()
spin()
"""


@support.sampled
@pytest.mark.parametrize(("threads", "descriptors"), [(2000, 4096), (600, 256)])
def test_a_crowd_of_idle_threads_hides_nothing(spawn, threads, descriptors):
    job = spawn(sys.executable, "-c", IDLE_BESIDE_BUSY, threads)
    job.stdout.readline()
    limited = [support.tool("prlimit"), f"--nofile={descriptors}", support.STACKLOOM]
    subprocess.run([*limited, *RECORD, "--duration", "2", "--pid", str(job.pid)], check=True)
    assert support.run_json("info")["lost_events"] == 0
    events = support.events()
    own = [event for event in events if event["tid"] == job.pid and "Sampled" in event["name"]]
    samples = [event["time_ns"] for event in own if event["name"] == "SampledProfile"]
    assert len(samples) > 50 and samples[0] - events[0]["time_ns"] < 1e9
    assert milliseconds_in("spin") > 0
    parked = [e for e in events if any(f.startswith("park (") for f in e.get("stack", []))]
    assert len({event["tid"] for event in parked}) == threads


def test_a_second_recorder_is_not_called_a_debugger(spawn):
    """The first holds the thread for as long as it has the rest of a write to see to."""
    job = spawn(sys.executable, "-c", "import os; input(); os.write(1, bytes(1 << 30))")
    spawn(support.STACKLOOM, *RECORD, "-o", "first.loom", "--pid", job.pid)
    until(Path("first.loom").exists)
    print(file=job.stdin, flush=True)
    while "TracerPid:\t0\n" in Path(f"/proc/{job.pid}/status").read_text():
        os.read(job.stdout.fileno(), 1 << 20)
    second = spawn(support.STACKLOOM, *RECORD, "--pid", job.pid, stderr=subprocess.PIPE)
    until(Path("trace.loom").exists)
    while os.read(job.stdout.fileno(), 1 << 20):
        pass
    said = second.stderr.read()
    assert "another stackloom recording" in said and "debugger" not in said


def test_the_end_of_a_process_that_its_parent_reaps_at_once():
    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 15):
        pytest.skip("needs Linux 6.15")
    script = "sh -c 'sleep 0.2; kill -KILL $$'; sh -c 'sleep 0.2; exit 3'; sleep 0.1"
    support.run(*RECORD, "--", "sh", "-c", script)
    ends = [event["fields"] for event in support.events() if event["name"] == "ProcessDelete"]
    assert [end["status"] for end in ends if end["status"] > 0] == [128 + signal.SIGKILL, 3]


def test_a_process_goes_by_the_title_that_it_sets():
    script = (
        BURN
        + """
import ctypes
def work(title):
    burn(0.02)
    ctypes.CDLL(None).prctl(15, title, 0, 0, 0)  # PR_SET_NAME, as setproctitle does
    burn(0.3)
if not os.fork():
    work(b"srv: worker")
    os._exit(0)
work(b"srv: master")
os.wait()
"""
    )
    support.run(*RECORD, "--", sys.executable, "-c", script)
    names = {stack[0] for stack, _ in support.folded()}
    assert names >= {"srv: master", "srv: worker"}


def test_a_thread_of_c_keeps_its_name_when_it_calls_python(capture):
    script = (
        BURN
        + """
import ctypes
libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
@ctypes.CFUNCTYPE(None)
def callback():
    libc.prctl(15, b"audio-io", 0, 0, 0)
    print(threading.current_thread().name)
    burn(0.3)
libc.pthread_create(ctypes.byref(thread), None, callback, None)
libc.pthread_join(thread, None)
"""
    )
    result = support.run("record", "--capture", capture, "--", sys.executable, "-c", script)
    assert result.stdout == "Dummy-1\n"
    threads = {row["thread"] for row in support.run_json("report", "--view", "gil")["threads"]}
    assert "audio-io" in threads and "Dummy-1" not in threads


def test_attaching_after_the_main_thread_has_exited(capture, spawn):
    script = (
        BURN
        + """
import ctypes
def survivor():
    burn(100)
threading.Thread(target=survivor, name="last").start()
ctypes.CDLL(None).pthread_exit(None)
"""
    )
    job = spawn(sys.executable, "-c", script)
    until(lambda: state(job.pid) == "Z")
    support.run("record", "--capture", capture, "--duration", 0.5, "--pid", job.pid)
    assert milliseconds_in("survivor") > 0
    dump = support.run_json("dump", "--pid", job.pid)
    (thread,) = dump["threads"]
    assert thread["name"] == "last" and dump["command"].startswith(sys.executable)
    assert any(frame.startswith("survivor (") for frame in thread["stack"])


@support.sampled
@pytest.mark.exhaustive
def test_cost_and_shares_with_ten_times_as_many_busy_threads_as_cores(spawn):
    def slowness(*recorder):
        command = [*recorder, sys.executable, support.WORKLOADS / "split.py", "0.7"]
        truth = json.loads(subprocess.check_output(command))
        return truth["elapsed"] / sum(truth["cpu"].values()), truth["cpu"]

    # In the session of the test, since the scheduler may share CPUs out by session.
    spin = ["sh", "-c", "while :; do :; done"]
    for _ in range(10 * len(os.sched_getaffinity(0))):
        spawn(*spin, start_new_session=False, preexec_fn=os.setpgrp)
    bare, _ = slowness()
    recorded, truth = slowness(support.STACKLOOM, *RECORD, "--")
    assert recorded < 1.2 * bare
    found = {function: milliseconds_in(function) for function in truth}
    for function, seconds in truth.items():
        share = seconds / sum(truth.values())
        assert found[function] / sum(found.values()) == pytest.approx(share, abs=0.03)


@support.sampled
@pytest.mark.parametrize("user", [0, recording_support.NOBODY])
def test_in_gvisor(guest, user):
    """It has no `syscall` or `schedstat` files and no `process_vm_readv`, and it has Yama."""
    script = BURN + "def nap():\n    time.sleep(0.3)\nnap()\nburn(0.5)\nsys.exit(3)"
    sandbox = [support.tool("runsc"), "--network=none", "--ignore-cgroups"]
    sandbox += [f"--root={guest}/runsc", "do", "--force-overlay=false"]
    command = [guest / "stackloom", "record", "--", support.interpreter("system"), "-c", script]
    command = [*sandbox, *recording_support.identity(user), *command]
    result = subprocess.run(command, cwd=guest, capture_output=True, text=True, timeout=100)
    assert result.returncode == 3, result.stderr
    trace = guest / "trace.loom"
    assert milliseconds_in("burn", trace) > 350
    assert any("Py_RunMain" in stack for stack, _ in support.folded(trace, "--plumbing"))
    waits = support.run_json("report", trace, "--view", "waits")["waits"]
    napped = sum(wait["total_ns"] for wait in waits if wait["function"] == "nap")
    assert napped == pytest.approx(0.3e9, rel=0.5)
