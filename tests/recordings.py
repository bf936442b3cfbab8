"""perf recordings of the project's own programs, made once per test session."""

import os
import subprocess

import pytest
import support

WAIT_EVENTS = "sched:sched_switch,sched:sched_waking"
MANY_EVENTS = (
    f"{WAIT_EVENTS},sched:sched_process_exec,raw_syscalls:*,syscalls:sys_*_futex,kmem:kmalloc,"
    "irq:softirq_*,timer:hrtimer_start,skb:kfree_skb,skb:consume_skb,net:net_dev_*,net:netif_rx"
)

# The flags of `perf record`, and the workload's mode.
KINDS = {
    "plain": ("-e cpu-clock -c 1000000 --sample-cpu", "cpu"),
    "fp": ("-e cpu-clock -c 1000000 -g", "cpu"),
    "dwarf": ("-e cpu-clock -c 1000000 --call-graph dwarf", "cpu"),
    "cut": ("-e cpu-clock -c 1000000 --call-graph dwarf,64", "cpu"),
    "zstd": ("-e cpu-clock -c 1000000 -g -z", "cpu"),
    "threads": ("-e cpu-clock -c 1000000 -g --threads", "cpu"),
    "signal": ("-e cpu-clock -c 1000000 --call-graph dwarf,16384", "signal"),
    "group": ("-e {page-faults,cpu-clock}:S -c 3 -d -I", ""),
    "tracepoints": (f"-e {MANY_EVENTS} -g --switch-events", "waits"),
    "waits": (f"-e {WAIT_EVENTS} --call-graph dwarf --switch-events", "waits"),
    "latin-1": ("-e cpu-clock -c 1000000", "latin-1"),
}


def perf(*args, **options):
    command = [support.tool("perf"), *map(str, args)]
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


def record(output, flags, *command):
    support.need_root()
    quiet = ["--no-buildid-cache", "--no-bpf-event"]
    return perf("record", *quiet, "-o", output, *flags.split(), "--", *command)


def compile_native(output, *flags):
    # In DWARF 5, binutils before 2.41 gives perf the wrong file for a function from a header.
    flags = ["-O2", "-gdwarf-4", "-fno-omit-frame-pointer", "-pthread", *flags]
    source = support.WORKLOADS / "native.c"
    subprocess.run([support.tool("cc"), *flags, "-o", output, source], check=True)
    return os.path.abspath(output)


@pytest.fixture(scope="session")
def native(tmp_path_factory):
    return compile_native(tmp_path_factory.mktemp("native") / "native")


@pytest.fixture(scope="session")
def recording(native, tmp_path_factory):
    """Gives the path of the recording of a kind."""
    folder = tmp_path_factory.mktemp("recordings")

    def path_of(kind):
        if not (folder / kind).exists():
            flags, mode = KINDS[kind]
            record(folder / kind, flags, native, mode)
        return folder / kind

    return path_of


@pytest.fixture
def live_native(native):
    """The source `live:NAME` of a session that records the native program as it spins."""
    name = f"native-{os.getpid()}"
    with subprocess.Popen([native, "endless"]) as program:
        try:
            support.run("start", name, "--pid", program.pid)
            yield f"live:{name}"
        finally:
            support.run("cancel", name, status=None)
            program.kill()
