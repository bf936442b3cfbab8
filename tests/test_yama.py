"""Under Yama's scope 1, the sampler is the parent of a launched command.

Here the setting is pretended, in a mount namespace. `tests/guest` runs these with the real one.
"""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import leftovers
import pytest
import recording_support
import support
from recording_support import has_ended, state, until

spawn = recording_support.spawn

SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
PRETEND = f"""mount -t tmpfs none /proc/sys/kernel && mkdir {SCOPE.parent} && echo 1 > {SCOPE}
exec "$@" """
SPIN = "import os; print(os.getpid(), os.getppid(), flush=True)\nwhile True: pass"


@pytest.fixture
def record():
    support.need_root()
    command = [support.tool("setpriv"), "--bounding-set=-sys_ptrace", support.STACKLOOM]
    if not (SCOPE.exists() and SCOPE.read_text() == "1\n"):
        command = [support.tool("unshare"), "--mount", "sh", "-c", PRETEND, "sh", *command]
    return [*command, "record", "--capture", "portable"]


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_suspended_recorder_leaves_no_thread_stopped(record, spawn, ending):
    recorder = spawn(*record, "--rate", 4000, "--", sys.executable, "-c", SPIN)
    job, sampler = map(int, recorder.stdout.readline().split())
    assert leftovers.read(f"/proc/{sampler}/comm").strip() == "loom-sampler"
    moments = random.Random(1)
    for _ in range(50):
        time.sleep(moments.uniform(0, 0.01))
        recorder.send_signal(signal.SIGSTOP)
        until(lambda: state(recorder.pid) == "T")
        until(lambda: state(job) == "R", seconds=5)
        recorder.send_signal(signal.SIGCONT)
    recorder.send_signal(ending)
    status = recorder.wait(30)
    until(lambda: has_ended(sampler))
    if ending == signal.SIGKILL:
        assert state(job) == "R"
        os.kill(job, signal.SIGKILL)
    else:
        assert status == 128 + signal.SIGTERM and support.run_json("info")["samples"] > 0


def test_the_status_and_the_orphans_come_through(record):
    orphan = f"{sys.executable} -c 'sum(range(30_000_000))'; echo done > finished"
    script = f"mkfifo finished; ( ({orphan}) & ); cat finished; exit 7"
    result = run(*record, "--", "sh", "-c", script)
    assert (result.returncode, result.stdout) == (7, "done\n")
    assert any("builtin_sum" in " ".join(stack) for stack, _ in support.folded("--plumbing"))


def test_a_command_outlasts_the_recording_and_keeps_its_parent(record):
    source = """if True:
        import os, sys
        parent = os.getppid()
        sys.stdin.read()
        sys.exit(5 if os.getppid() == parent else 1)
    """
    command = [*record, "--duration", "0.1", "--", sys.executable, "-c", source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        assert any("wrote" in line for line in iter(job.stderr.readline, ""))
        job.stdin.close()
        assert job.wait(30) == 5


def test_a_command_that_cannot_run_is_an_error(record):
    result = run(*record, "--", "no-such-program")
    assert result.returncode == 1 and "cannot run no-such-program: not found" in result.stderr
