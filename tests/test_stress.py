"""Hard cases for both captures. STACKLOOM_STRESS=10 makes each ten times as large."""

import collections
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
import recording_support as recording
import support
from recording_support import PYTHON

SCALE = int(os.environ.get("STACKLOOM_STRESS", 1))


def test_many_short_processes(capture):
    count = 500 * SCALE
    script = f"for n in $(seq {count}); do /bin/true; done; echo done"
    assert support.run("record", "--capture", capture, "--", "sh", "-c", script).stdout == "done\n"
    info = support.run_json("info")
    assert info["complete"] and info["lost_events"] == 0
    if capture == "kernel":
        assert sum(process["name"] == "true" for process in info["processes"]) == count
        stacks = [event["stack"] for event in support.events() if "stack" in event]
        assert sum(stack[0] == "[cut]" for stack in stacks) <= 0.02 * len(stacks)


def test_a_library_that_is_unloaded_and_replaced_keeps_each_name(capture):
    for name in ("first", "second"):
        spin = f"void {name}_spin(void) {{ for (volatile long n = 0; n < 4e8; n++); }}"
        compiler = [support.tool("cc"), "-shared", "-fPIC", "-xc", "-", "-o", f"{name}.so"]
        subprocess.run(compiler, input=spin, text=True, check=True)
    source = """if True:
        import _ctypes, ctypes, os
        def use_first(library): library.first_spin()
        def use_second(library): library.second_spin()
        for name, use in (("first", use_first), ("second", use_second)):
            os.replace(f"{name}.so", "plugin.so")
            library = ctypes.CDLL("./plugin.so")
            use(library)
            _ctypes.dlclose(library._handle)
    """
    support.run("record", "--capture", capture, "--", PYTHON, "-c", source)
    pairs = collections.Counter()
    for stack, count in support.folded():
        callers = [frame.split()[0] for frame in stack if frame.startswith("use_")]
        pairs.update({(*callers, frame): count for frame in stack if frame.endswith("_spin")})
    assert set(pairs) == {("use_first", "first_spin"), ("use_second", "second_spin")}
    assert min(pairs.values()) > 30


def test_a_reused_pid_is_another_process(capture):
    support.need_root()
    source = """if True:
        import os, time
        def elder(): sum(range(10_000_000))
        for number in range(2):
            with open("/proc/sys/kernel/ns_last_pid", "w") as last:
                last.write("499")
            if (pid := os.fork()) == 0:
                if number:
                    os.execvp("sh", ["sh", "-c", "while [ $((n += 1)) -lt 99999 ]; do :; done"])
                elder()
                os._exit(0)
            print(os.waitpid(pid, 0)[0], flush=True)
            # A real pid comes round again only after others.
            os.system("true")
            time.sleep(0.05)
    """
    alone = [support.tool("unshare"), "--pid", "--fork", "--mount-proc", support.STACKLOOM]
    command = [*alone, "record", "--capture", capture, "--", PYTHON, "-c", source]
    assert subprocess.check_output(command, text=True).split() == ["500", "500"]
    stacks = support.folded("--pid", 500)
    in_shell = [stack for stack, _ in stacks if stack[0] == "sh"]
    in_elder = [stack for stack, _ in stacks if any("elder" in frame for frame in stack)]
    assert in_shell and in_elder and not any(stack[0] == "sh" for stack in in_elder)


@pytest.mark.parametrize("victim", ["recorder", "target", "reader"])
def test_a_kill_at_any_moment_harms_nothing_else(capture, victim, spawn, runtime):
    moments = random.Random(1)
    shared_memory = set(os.listdir("/dev/shm"))
    for _ in range(4 * SCALE):
        target = spawn(PYTHON, "-c", recording.SPINNER)
        target.stdout.readline()
        support.run("start", "s", "--capture", capture, "-o", "s.loom", "--pid", target.pid)
        recorder = recording.status("s")["pid"]
        reader = spawn(support.STACKLOOM, "events", "live:s", stdout=subprocess.DEVNULL)
        time.sleep(moments.uniform(0, 0.15))
        pids = {"recorder": recorder, "target": target.pid, "reader": reader.pid}
        os.kill(pids[victim], signal.SIGKILL)
        if victim == "reader":
            support.run("stop", "s")
        recording.until(lambda recorder=recorder: recording.has_ended(recorder))
        reader.wait(30)

        assert support.run_json("info", "s.loom")["complete"] == (victim != "recorder")
        assert support.run_json("status") == []
        if victim != "target":
            assert recording.state(target.pid) in "RS"
            assert "TracerPid:\t0\n" in Path(f"/proc/{target.pid}/status").read_text()
        target.kill()
    assert set(os.listdir("/dev/shm")) <= shared_memory
