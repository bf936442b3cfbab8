"""A program gives the same results bare and recorded, whatever happens to the recorder."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import leftovers
import pytest
import support
from recording_support import as_guest, has_ended, state, until

FOLDER = support.ROOT / "tests" / "no_harm"
PORTABLE = ["record", "--capture", "portable", "--rate", 4000]


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    program = tmp_path_factory.mktemp("no_harm") / "calls"
    return support.compile_program(program, FOLDER / "calls.c", "-pthread")


def spoilt_kinds(lines):
    results = dict(line.split(": ") for line in lines)
    assert len(results) >= 22
    return {kind for kind in results if results[kind] not in ("0 spoilt", "unavailable")}


def compare(calls, capture, seconds, *kinds):
    """The program's lines, and how many recorders it met."""
    command = [FOLDER / "compare.sh", support.STACKLOOM, calls, capture, str(seconds), *kinds]
    result = subprocess.run(["sh", *command], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout
    *lines, recorders = result.stdout.splitlines()
    return lines, int(recorders.split()[0])


def test_no_call_is_interrupted_or_cut_short(calls):
    result = support.run(*PORTABLE, "--", calls, 0.2)
    assert spoilt_kinds(result.stdout.splitlines()) == set()
    # It was not by leaving the threads alone.
    stacks = support.folded()
    assert {"keep_sending", "endless_reads", "allocation"} <= {f for s, _ in stacks for f in s}


@pytest.mark.parametrize("seconds", [0.2, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_recorders_that_are_suspended_and_killed(calls, capture, seconds):
    lines, recorders = compare(calls, capture, seconds)
    assert spoilt_kinds(lines) <= ({"descriptors_awaited"} if capture == "portable" else set())
    assert recorders >= 2


def test_a_recorder_spoils_at_most_one_call_that_cannot_be_repaired(calls):
    (line,), recorders = compare(calls, "portable", 1, "descriptors_awaited")
    assert int(line.split()[1]) <= recorders


def test_a_call_that_cannot_be_repaired_costs_native_frames_and_says_so():
    source = """if True:
        import os, socket, time
        ours, theirs = socket.socketpair()
        if not os.fork():
            time.sleep(0.2)
            for _ in range(300): theirs.sendall(bytes(1 << 20))
            os._exit(0)
        def receive():
            return {len(ours.recvmsg(1 << 20, 64, socket.MSG_WAITALL)[0]) for _ in range(300)}
        def later():
            end = time.thread_time() + 0.6
            while time.thread_time() < end: sum(range(1000))
        print(receive())
        later()
    """
    result = support.run(*PORTABLE, "--", sys.executable, "-c", source)
    assert result.stdout == f"{{{1 << 20}}}\n"
    assert "native frames, because stopping the thread could have disturbed it" in result.stderr
    stacks = [" ".join(stack) for stack, _ in support.folded()]
    assert any("receive" in stack for stack in stacks)
    assert any("later" in stack and "sum" in stack for stack in stacks)


def test_a_suspended_recorder_leaves_no_thread_stopped(spawn):
    job = spawn(sys.executable, "-c", "print(flush=True)\nwhile True: pass")
    job.stdout.readline()
    recorder = spawn(support.STACKLOOM, *PORTABLE, "--pid", job.pid)
    until(Path("trace.loom").exists)
    moments = random.Random(1)
    for _ in range(50):
        time.sleep(moments.uniform(0, 0.01))
        os.killpg(recorder.pid, signal.SIGSTOP)
        until(lambda: state(recorder.pid) == "T")
        until(lambda: state(job.pid) == "R", seconds=5)
        os.killpg(recorder.pid, signal.SIGCONT)
    recorder.terminate()
    assert recorder.wait(30) == 0 and support.run_json("info")["samples"] > 0


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_transfer_outlasts_its_recorder(spawn, ending):
    """The one write is sampled, and then stands still until the recorder has gone."""
    size = 1 << 30
    source = f"import os; input(); os._exit(os.write(1, bytes({size})) != {size})"
    job = spawn(sys.executable, "-c", source)
    recorder = spawn(support.STACKLOOM, *PORTABLE, "--pid", job.pid)
    until(Path("trace.loom").exists)
    print(file=job.stdin, flush=True)

    def tracer():
        return int(leftovers.read(f"/proc/{job.pid}/status").split("TracerPid:")[1].split()[0])

    total = len(os.read(job.stdout.fileno(), 1 << 20))
    while not (sampler := tracer()):
        total += len(os.read(job.stdout.fileno(), 1 << 20))
    recorder.send_signal(ending)
    recorder.wait(30)
    while count := len(os.read(job.stdout.fileno(), 1 << 20)):
        total += count
    assert (total, job.wait(30)) == (size, 0)
    until(lambda: has_ended(sampler))


def test_an_exec_that_meets_a_sample_keeps_its_privileges(guest):
    Path("who.c").write_text("""#include <stdlib.h>
        #include <unistd.h>
        int main(int n, char **words) { return geteuid() || n != 20000 || !getenv("A"); }""")
    # Copying many arguments is what makes an exec long enough to be met.
    Path("run.c").write_text("""#include <stdio.h>
        #include <sys/wait.h>
        #include <time.h>
        #include <unistd.h>
        static char *words[20001];
        int main(void) {
            int lost = 0, status;
            for (int at = 0; at < 20000; at++) words[at] = "word";
            for (int round = 0; round < 60; round++) {
                if (!fork()) {
                    while (clock() < 5000) continue;
                    execve("./who", words, (char *[]){"A=1", NULL});
                }
                lost += wait(&status) < 0 || status;
            }
            printf("%d lost", lost);
        }""")
    os.chmod(support.compile_program(guest / "who", "who.c"), 0o4755)
    result = as_guest(guest, *PORTABLE, "--", support.compile_program(guest / "run", "run.c"))
    assert result.stdout == "0 lost" and "privileges" not in result.stderr
