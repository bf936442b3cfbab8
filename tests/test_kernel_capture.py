"""What only the kernel capture does: exact switches, wakers, and counting what it loses."""

import collections
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import support
from kernel_support import stingy_kernel


@pytest.fixture(autouse=True)
def root():
    support.need_root()


def record(source, *flags, python=sys.executable, **options):
    Path("program.py").write_text(textwrap.dedent(source))
    command = ["record", "--capture", "kernel", *flags, "--", python, "program.py"]
    return support.run(*command, **options).stdout


def waits_in(function):
    waits = support.run_json("report", "--view", "waits")["waits"]
    return [
        wait
        for wait in waits
        if wait["reason"] not in ("preempted", "gil")
        and any(frame.startswith(f"{function} (") for frame in wait["stack"])
    ]


def test_every_switch_is_kept_in_a_storm():
    flags = ["--capture=kernel", "--profile=Default"]
    truth = support.record_workload(sys.executable, "pingpong", *flags, scale=0.4)
    assert support.run_json("info")["lost_events"] == 0
    running, switches = {}, 0
    for event in support.events():
        if event["name"] == "ThreadCreate":
            running[event["tid"]] = None
        elif event["name"] == "ThreadDelete":
            del running[event["tid"]]
        elif event["name"].endswith("CSwitch"):
            for side, runs in (("from_tid", False), ("to_tid", True)):
                if (tid := event["fields"][side]) in running:
                    assert running[tid] != runs
                    running[tid] = runs
                    switches += not runs
    # The rest are those of the interpreter's start and end.
    assert truth["switches"] <= switches <= truth["switches"] + 2000


@pytest.mark.parametrize("flags", [[], ["--profile=Default"]], ids=["summed", "single"])
def test_long_waits_keep_both_stacks_in_a_storm(flags):
    source = """
        import os, threading, time
        there, back = os.pipe(), os.pipe()
        if os.fork() == 0:
            os.close(there[1])
            while os.read(there[0], 1):
                os.write(back[1], b"x")
            os._exit(0)
        def storm():
            while True:
                os.write(there[1], b"x")
                os.read(back[0], 1)
        if (stormer := os.fork()) == 0:
            storm()
        parcel = os.pipe()
        def deliver():
            for _ in range(8):
                time.sleep(0.15)
                os.write(parcel[1], b"x")
        def receive():
            for _ in range(8):
                os.read(parcel[0], 1)
        threading.Thread(target=deliver, name="courier").start()
        receive()
        os.kill(stormer, 9)
    """
    record(source, *flags)
    assert not flags or any(event["name"] == "Waiting" for event in support.events())
    waits = waits_in("receive")
    assert sum(wait["count"] for wait in waits) == 8
    for wait in waits:
        assert (wait["reason"], wait["waker"]["thread"]) == ("pipe", "courier")
        assert any(frame.startswith("deliver (") for frame in wait["waker"]["stack"])


def test_a_waker_outside_the_recording_is_named_but_not_read():
    reader, writer = os.pipe()
    outsider = "read line; sleep 0.2; echo; read line"
    with subprocess.Popen(["sh", "-c", outsider], stdin=reader, stdout=subprocess.PIPE) as shell:
        source = f"""
            import os
            def listen():
                os.write({writer}, b"\\n")
                os.read(0, 1)
            listen()
        """
        record(source, stdin=shell.stdout, pass_fds=[writer])
        os.close(writer)
    (wait,) = waits_in("listen")
    assert (wait["waker"]["thread"], wait["waker"]["stack"]) == ("sh", [])
    assert [process["pid"] for process in support.run_json("info")["processes"]] != [shell.pid]


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_local_sender_is_the_waker_of_a_socket(timeout):
    record(f"""
        import socket, threading, time
        server = socket.create_server(("127.0.0.1", 0))
        client = socket.create_connection(server.getsockname(), {timeout})
        def answer():
            connection, _ = server.accept()
            time.sleep(0.2)
            connection.send(b"x")
            time.sleep(0.1)
        def ask():
            client.recv(1)
        threading.Thread(target=answer, name="server").start()
        ask()
    """)
    (wait,) = waits_in("ask")
    assert (wait["reason"], wait["waker"]["thread"]) == ("network", "server")


BESIDE_A_HOG = """
import os, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
if (hog := os.fork()) == 0:
    while True: pass
def nap():
    for _ in range(20):
        time.sleep(0.005)
nap()
os.kill(hog, 9)
"""


def test_a_timer_is_not_blamed_on_the_thread_that_it_interrupts():
    record(BESIDE_A_HOG)
    woken_by = collections.Counter()
    for wait in waits_in("nap"):
        woken_by[wait["woken_by"]] += wait["count"]
    assert woken_by["timer"] >= 18 and not woken_by["thread"]


@pytest.mark.parametrize("version", ["system", "3.13"])
def test_the_first_line_has_python_frames_while_the_recorder_reads_symbols(version):
    Path("program.py").write_text("import time\ndef first():\n    time.sleep(0.002)\nfirst()\n")
    # The command's own development build has debug information that takes long to read.
    fixture = support.ROOT / "tests" / "fixtures" / "version-1.loom"
    wrapper = ["sh", "-c", '"$0" report "$1"; exec "$2" program.py', support.STACKLOOM, fixture]
    support.run("record", "--capture", "kernel", "--", *wrapper, support.interpreter(version))
    assert "sleep" in {wait["reason"] for wait in waits_in("first")}


def test_code_too_large_for_the_hooks_keeps_its_name_and_lines():
    lines = 20_000
    body = "".join(f"    x = n + {line}\n" for line in range(lines))
    record(f"def größe_计算(n):\n{body}    while n: n -= 1\ngröße_计算(10_000_000)\n")
    leaves = collections.Counter()
    for stack, count in support.folded():
        leaves.update({frame: count for frame in stack if frame.startswith("größe_计算")})
    assert leaves.most_common(1)[0][0] == f"größe_计算 (program.py:{lines + 2})"


def test_an_exec_from_a_thread_goes_on_as_the_same_process():
    Path("second.py").write_text("def after():\n    sum(range(20_000_000))\nafter()\n")
    record("""
        import os, sys, threading, time
        threading.Thread(target=os.execv, args=(sys.executable, ["python", "second.py"])).start()
        time.sleep(30)
    """)
    events = support.events()
    names = collections.Counter(event["name"] for event in events)
    assert names["ThreadCreate"] == names["ThreadDelete"]
    assert (names["ProcessCreate"], names["ProcessDelete"]) == (2, 1)
    after = [event for event in events if "after (second.py:2)" in event.get("stack", [])]
    assert len(after) > 50 and all(event["tid"] == event["pid"] for event in after)


def test_kept_and_lost_events_add_up_when_the_recorder_stalls():
    calls = 600_000
    Path("calls.wprp").write_text("""
        <WindowsPerformanceRecorder Version="1.0"><Profiles>
          <EventCollector Id="C" Name="C"/>
          <EventProvider Id="P" Name="syscalls:sys_enter_getpgid"/>
          <Profile Id="T.Verbose.File" Name="T" DetailLevel="Verbose" LoggingMode="File">
            <Collectors><EventCollectorId Value="C">
              <EventProviders><EventProviderId Value="P"/></EventProviders>
            </EventCollectorId></Collectors>
          </Profile>
        </Profiles></WindowsPerformanceRecorder>""")
    source = f"""
        import os, time
        recorder = os.getppid()
        os.kill(recorder, {signal.SIGSTOP})
        for _ in range({calls}):
            os.getpgid(0)
        os.kill(recorder, {signal.SIGCONT})
        time.sleep(0.5)
    """
    record(source, "--profile", "calls.wprp")
    info = support.run_json("info")
    kept = sum(kind["count"] for kind in info["event_types"] if "getpgid" in kind["name"])
    assert 0 < kept < calls == kept + info["lost_events"]


def test_attaching_shows_a_wait_that_began_before():
    source = "import sys\ndef stuck():\n    print(flush=True)\n    sys.stdin.read()\nstuck()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as target:
        target.stdout.readline()
        support.run("record", "--capture", "kernel", "--duration", 0.5, "--pid", target.pid)
    (wait,) = waits_in("stuck")
    assert wait["reason"] == "pipe" and wait["total_ns"] > 0.3e9


def test_a_thousand_threads_keep_their_names_and_stacks():
    output = record("""
        import json, threading, time
        go = threading.Event()
        def park():
            go.wait()
        threads = [threading.Thread(target=park, name=f"t{n}") for n in range(1000)]
        for thread in threads:
            thread.start()
        time.sleep(1.5)
        go.set()
        print(json.dumps([thread.name for thread in threads]))
    """)
    assert {wait["thread"] for wait in waits_in("park")} == set(json.loads(output))


def losses():
    return support.run_json("info")["losses"]


@pytest.mark.parametrize("offset", [86_400, -5])
def test_a_recorder_in_a_time_namespace_misses_nothing(offset):
    program = "import time\ndef spin():\n  while time.thread_time() < 0.3: pass\n"
    program += "def nap(): time.sleep(0.2)\nspin(); nap()"
    namespace = [support.tool("unshare"), "--time", f"--monotonic={offset}", "--fork"]
    command = [support.STACKLOOM, "record", "--capture", "kernel", "--", sys.executable]
    subprocess.run([*namespace, *command, "-c", program], check=True, timeout=60)
    samples = sum(count for stack, count in support.folded() if "spin (" in str(stack))
    assert samples > 100
    (nap,) = waits_in("nap")
    assert 0.2e9 <= nap["total_ns"] < support.run_json("info")["duration_ns"] < 60e9


def test_waits_that_begin_during_the_attach_have_their_python_frames(spawn):
    source = """if True:
        import threading, time
        def query(number):
            time.sleep(number * 0.002)
            while True:
                time.sleep(0.16)
        for number in range(80):
            threading.Thread(target=query, args=(number,), name="worker").start()
        print(flush=True)
    """
    target = spawn(sys.executable, "-c", source)
    target.stdout.readline()
    support.run("record", "--capture", "kernel", "--duration", 0.5, "--pid", target.pid)
    stacks = [
        str(event["stack"])
        for event in support.events()
        if event["name"] in ("CSwitch", "Waiting") and "nanosleep" in str(event.get("stack"))
    ]
    assert len(stacks) >= 80 and all("query (" in stack for stack in stacks)
    assert "missing_python_frames" not in losses()


def test_stacks_from_before_the_interpreter_is_found_are_made_good_or_counted():
    Path("program.py").write_text(
        textwrap.dedent(f"""
            import os, time
            while time.thread_time() < 0.15:
                pass
            if os.fork() == 0:
                time.sleep(0.1)
                os.kill(int(os.environ["RECORDER"]), {signal.SIGCONT})
                os._exit(0)
            def nap():
                time.sleep(1.5)
            nap()
        """)
    )
    wrapper = 'kill -STOP $PPID; sleep 0.1; RECORDER=$PPID exec "$0" program.py'
    support.run("record", "--capture", "kernel", "--", "sh", "-c", wrapper, sys.executable)
    (nap,) = waits_in("nap")
    assert nap["total_ns"] >= 1.5e9
    assert losses()["missing_python_frames"] > 50


def test_no_bystander_is_blamed_when_the_timers_hook_cannot_attach():
    Path("program.py").write_text(BESIDE_A_HOG)
    command = ["record", "--capture", "kernel", "--", sys.executable, "program.py"]
    said = support.run(*command, env=stingy_kernel(REFUSED_TRACEPOINT="hrtimer_expire_entry"))
    assert "wakers are not named" in said.stderr and "hrtimer_expire_entry" in said.stderr
    assert {wait["woken_by"] for wait in waits_in("nap")} <= {"unknown", "interrupt"}
    assert sum(wait["count"] for wait in waits_in("nap")) >= 18


@pytest.mark.parametrize("table", ["threads", "processes"])
def test_a_full_table_is_not_called_a_full_ring(table):
    source = """
        import os, time
        for _ in range(12):
            if os.fork() == 0:
                time.sleep(0.5)
                os._exit(0)
        for _ in range(12):
            os.wait()
    """
    record(source, env=stingy_kernel(SMALL_MAP=table))
    assert losses()["too_many_threads"] >= 5 and "kernel_buffer_full" not in losses()


def test_a_thread_that_is_woken_before_it_leaves_its_cpu_has_no_wait():
    record("""
        import ctypes, time
        PR_SET_TIMERSLACK = 29
        ctypes.CDLL(None).prctl(PR_SET_TIMERSLACK, 1, 0, 0, 0)
        for nanoseconds in range(1, 20_000, 4):
            time.sleep(nanoseconds / 1e9)
    """)
    assert not {"undecodable", "kernel_buffer_full"} & set(losses())
    names = collections.Counter(event["name"] for event in support.events())
    assert 0 < names["ReadyThread"] <= names["CSwitch"]
