"""What needs an old kernel, or changes the whole machine. `cargo xtask guest-test` runs these."""

import contextlib
import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import support

PYTHON = "/usr/bin/python3"
VERSION = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
HAS_KERNEL_CAPTURE = VERSION >= (5, 15)
CAPTURES = ["kernel", "portable"] if HAS_KERNEL_CAPTURE else ["portable"]
# An emulated CPU is some twenty times slower, and so is each sample.
SLOW_RATE = ["--rate", 50]
DOCUMENTED_CAPABILITIES = ["setpriv", "--bounding-set=-all,+dac_override,+bpf,+perfmon,+sys_ptrace"]

needs_kernel_capture = pytest.mark.skipif(not HAS_KERNEL_CAPTURE, reason="needs Linux 5.15")

SPIN_AND_NAP = """
import time
def spin():
    end = time.thread_time() + 2
    while time.thread_time() < end:
        sum(range(1000))
def nap():
    time.sleep(1)
"""


@pytest.fixture(autouse=True)
def only_in_the_guest():
    assert "stackloom.guest" in Path("/proc/cmdline").read_text().split()


@contextlib.contextmanager
def setting(path, value):
    before = Path(path).read_text()
    Path(path).write_text(str(value))
    try:
        yield
    finally:
        Path(path).write_text(before)


def seconds_in(function):
    functions = support.run_json("report", "--view", "cpu")["functions"]
    return sum(row["total_ns"] for row in functions if row["name"] == function) / 1e9


def with_documented_capabilities(*args, **options):
    command = [*DOCUMENTED_CAPABILITIES, support.STACKLOOM, *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@pytest.mark.parametrize("name", CAPTURES)
def test_a_recording_has_the_time_and_the_wait(name):
    # The portable sampler rests until it has made up for its start, which takes seconds here.
    program = SPIN_AND_NAP + "time.sleep(20); spin(); nap()"
    support.run("record", "--capture", name, *SLOW_RATE, "--", PYTHON, "-c", program)
    assert seconds_in("spin") == pytest.approx(2, rel=0.3)
    waits = support.run_json("report", "--view", "waits")["waits"]
    naps = [wait for wait in waits if wait["reason"] == "sleep" and "nap (" in str(wait["stack"])]
    assert sum(wait["total_ns"] for wait in naps) == pytest.approx(1e9, rel=0.3)


@needs_kernel_capture
def test_a_request_is_found_at_both_ends():
    program = """if True:
        import socket
        listener = socket.create_server(("127.0.0.1", 0))
        client = socket.create_connection(listener.getsockname())
        server, _ = listener.accept()
        client.sendall(b"GET /orders/7 HTTP/1.1\\r\\n\\r\\n")
        server.recv(99)
        server.sendmsg([b"HTTP/1.1 204 No Content\\r\\n", b"\\r\\n"])
        client.recv(99)
    """
    support.run("record", "--capture", "kernel", *SLOW_RATE, "--", PYTHON, "-c", program)
    found = [event for event in support.events() if event["name"] in ("Request", "Outbound")]
    assert [event["name"] for event in found] == ["Request", "Request", "Outbound"]
    assert found[0]["fields"]["name"] == "GET /orders/{id}" and found[2]["fields"]["status"] == 204


@needs_kernel_capture
def test_a_job_of_celery_and_a_file_are_named():
    program = """if True:
        import fcntl, glob, os, pickle, threading, time
        def fast_trace_task(): pass
        reader, writer = os.pipe()
        time.sleep(15)  # For the hooks on pipes, which wait for a celery worker.
        os.write(writer, pickle.dumps((2, (7, None, fast_trace_task, ("shop.count", 1, 2, 3), {}))))
        os.read(reader, 999)
        held = open("ledger.db", "w")
        fcntl.flock(held, fcntl.LOCK_EX)
        threading.Timer(1, held.close).start()
        fcntl.flock(open("ledger.db"), fcntl.LOCK_EX)
        os.write(writer, pickle.dumps((1, (7, None))))
        # This kernel lets its functions be hooked, by programs of the type BPF_PROG_TYPE_TRACING.
        recorders = [open(path).read() for path in glob.glob(f"/proc/{os.getppid()}/fdinfo/*")]
        assert any("prog_type:\\t26\\n" in facts for facts in recorders)
    """
    support.run("record", "--capture", "kernel", *SLOW_RATE, "--", PYTHON, "-c", program)
    why = support.run_json("why")
    assert why["subject"] == "shop.count" and not why["unfinished"]
    assert why["parts"][0]["outbound"]["peer"] == str(Path("ledger.db").resolve())


@pytest.mark.skipif(HAS_KERNEL_CAPTURE, reason="needs a kernel before 5.15")
def test_an_old_kernel_gets_the_portable_capture_and_is_told_why():
    said = support.run("record", "--", "true").stderr
    assert "with the portable capture" in said and "Linux 5.15" in said


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", CAPTURES)
def test_calls_give_the_same_results_while_recorders_are_suspended_and_killed(name):
    folder = support.ROOT / "tests" / "no_harm"
    calls = support.compile_program("calls", folder / "calls.c", "-pthread")
    # Under emulation, the verifier alone takes most of a minute for each recorder.
    seconds_for_each_kind = "5" if name == "kernel" else "1"
    command = ["sh", folder / "compare.sh", support.STACKLOOM, calls, name, seconds_for_each_kind]
    result = subprocess.run(command, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0


@pytest.mark.timeout(900)
def test_the_sampler_is_the_parent_of_a_command_under_yama():
    with setting("/proc/sys/kernel/yama/ptrace_scope", 1):
        tests = support.ROOT / "tests" / "test_yama.py"
        command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", tests]
        assert subprocess.run(command).returncode == 0


@pytest.mark.parametrize("name", CAPTURES)
def test_a_long_fallocate_ends(name):
    """On these kernels each stop undoes the call's work, and the call then starts again."""
    program = "import os; os.posix_fallocate(os.memfd_create('x'), 0, 256 << 20); print('done')"
    rate = SLOW_RATE if name == "kernel" else []
    result = support.run("record", "--capture", name, *rate, "--", PYTHON, "-c", program)
    assert result.stdout == "done\n"


@needs_kernel_capture
@pytest.mark.parametrize("is_online_at_first", [True, False])
def test_a_cpu_that_comes_online_is_sampled(is_online_at_first):
    switch = "/sys/devices/system/cpu/cpu1/online"
    program = f"""{SPIN_AND_NAP}
import os, pathlib
for state in "01":
    pathlib.Path("{switch}").write_text(state)
os.sched_setaffinity(0, [1])
import _decimal
spin()
"""
    with setting(switch, int(is_online_at_first)):
        support.run("record", "--capture", "kernel", *SLOW_RATE, "--", PYTHON, "-c", program)
    assert seconds_in("spin") == pytest.approx(2, rel=0.3)
    loads = [event for event in support.events() if event["name"] == "ImageLoad"]
    assert any("_decimal" in str(event["fields"]) for event in loads)


@needs_kernel_capture
def test_debians_paranoia_is_named_and_its_remedy_works():
    paranoia = "/proc/sys/kernel/perf_event_paranoid"
    record = ["record", "--capture", "kernel", "--", "true"]
    with setting(paranoia, 3):
        refused = with_documented_capabilities(*record)
        findings = json.loads(with_documented_capabilities("doctor", "--json").stdout)
    assert refused.returncode == 1 and "perf_event_paranoid is 3" in refused.stderr
    (kernel,) = (finding for finding in findings if finding["name"] == "kernel capture")
    assert "perf_event_paranoid is 3" in kernel["detail"] and "SYS_ADMIN" in kernel["remedy"]
    with setting(paranoia, 2):
        assert with_documented_capabilities(*record).returncode == 0


@needs_kernel_capture
@pytest.mark.parametrize("allowance_kb, fits", [(516, True), (64, True), (0, False)])
def test_the_rings_fit_the_locked_memory_that_is_allowed(allowance_kb, fits):
    def no_memlock():
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))

    with (
        setting("/proc/sys/kernel/perf_event_paranoid", 2),
        setting("/proc/sys/kernel/perf_event_mlock_kb", allowance_kb),
    ):
        record = ["record", "--capture", "kernel", "--", "true"]
        result = with_documented_capabilities(*record, preexec_fn=no_memlock)
    assert (result.returncode == 0) == fits, result.stderr
    assert ("perf_event_mlock_kb" in result.stderr) != fits


@needs_kernel_capture
def test_a_wait_that_proves_long_gets_its_stack_from_a_kprobe():
    source = """
import time
def nap():
    time.sleep(0.012)
for _ in range(60):
    time.sleep(0.0005)
    nap()
"""
    flags = ["--capture=kernel", "--profile=Default.Light", "--rate=10"]
    said = support.run("record", *flags, "--", PYTHON, "-S", "-c", source).stderr
    assert "may lack its stack" not in said and "not named" not in said
    waits = support.run_json("report", "--view", "waits")["waits"]
    naps = [row for row in waits if row["reason"] == "sleep" and "nap (" in str(row["stack"])]
    assert sum(row["count"] for row in naps if row["woken_by"] == "timer") >= 55
    assert any(event["name"] == "BriefWaits" for event in support.events())
