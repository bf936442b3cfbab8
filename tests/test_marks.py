"""Marks, and how sessions and processes find each other."""

import os
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import support
from provider_support import mark_counts, marks, python_events, record, run_python, script
from recording_support import NOBODY, profile, until

GUID = "99a10640-320d-4b37-9e26-c311d86da7ab"
# Marks each line of its input, and answers whether anybody listened.
ECHO = """
    import sys, time, stackloom
    for line in sys.stdin:
        name, _, pause = line.strip().partition(" ")
        with stackloom.mark_range(name):
            time.sleep(float(pause or 0))
        print(stackloom.is_recording(), flush=True)
"""
FAMILY = """
    import os, threading, stackloom
    stackloom.mark("main")
    thread = threading.Thread(target=stackloom.mark, args=["thread"])
    thread.start()
    thread.join()
    if os.fork() == 0:
        stackloom.mark("child")
        os._exit(0)
    os.wait()
"""


def say(job, line):
    print(line, file=job.stdin, flush=True)
    return job.stdout.readline() == "True\n"


@pytest.fixture
def echo(spawn):
    return lambda *before, **options: spawn(
        *before, sys.executable, script(ECHO), env=support.python_env(), **options
    )


def attach(name, job, *flags):
    support.run("start", name, "--profile=Minimal", "-o", f"{name}.loom", *flags, "--pid", job.pid)


def test_marks_carry_their_fields_and_process(python):
    source = r"""
        import os, stackloom
        class Hostile:
            def __str__(self): raise ValueError
        stackloom.mark("é", n=-3, big=2**63, huge=2**70, x=0.5, on=True, raw=b"\1", name="own",
                       text="\udc80", nothing=None, hostile=Hostile())
        stackloom.mark("n" * 5000, **{f"k{n}": "v" * 5000 for n in range(20)})
        stackloom.mark(name=7)
        print(os.getpid())
    """
    pid = int(record(source, python=python).stdout)
    first, long, keyword = [event for event in python_events() if event["name"] == "PythonMark"]
    assert (first["pid"], first["tid"], "stack" in first) == (pid, pid, False)
    assert first["fields"].items() >= {
        "Mark": "é", "n": -3, "big": 2**63, "huge": str(2**70), "x": 0.5, "on": True, "raw": "01",
        "name": "own", "text": "\\udc80", "nothing": "None", "hostile": "<unprintable>",
    }.items()  # fmt: skip
    assert long["fields"]["Mark"].endswith("n…") and long["fields"]["fields_cut"]
    assert keyword["fields"]["Mark"] == "7"
    types = [kind for kind in support.run_json("info")["event_types"] if kind.get("guid") == GUID]
    assert {kind["name"] for kind in types} == {"PythonThread", "PythonMark"}


def test_ranges_pair_up_across_await_and_decorators():
    source = """
        import asyncio, inspect, json, time, stackloom
        shared = stackloom.mark_range("shared")

        async def user(start, seconds):
            await asyncio.sleep(start)
            before = time.monotonic_ns()
            with shared:
                await asyncio.sleep(seconds)
            return time.monotonic_ns() - before

        @stackloom.mark_range("coroutine")
        async def coroutine():
            await asyncio.sleep(0.05)
            return [item async for item in stream()]

        @stackloom.mark_range("stream")
        async def stream():
            yield 1
            await asyncio.sleep(0.02)
            yield 2

        @stackloom.mark_range("generator")
        def generator():
            yield time.sleep(0.02)

        @stackloom.mark_range("recursive")
        def recursive(depth):
            return recursive(depth - 1) if depth else 1 / 0

        async def main():
            return await asyncio.gather(user(0, 0.2), user(0.1, 0.2), coroutine(), coroutine())

        assert inspect.iscoroutinefunction(coroutine) and coroutine.__name__ == "coroutine"
        *longest, one, two = asyncio.run(main())
        assert one == two == [1, 2] and list(generator()) == [None]
        try:
            recursive(2)
        except ZeroDivisionError:
            print(max(longest))
    """
    longest = int(record(source).stdout)
    found = marks()
    assert mark_counts() == {
        "shared": 2,
        "coroutine": 2,
        "stream": 2,
        "generator": 1,
        "recursive": 3,
    }
    # Paired like brackets, they would take 0.1 s and 0.3 s.
    assert 0.199e9 < found["shared"]["p50_ns"] <= found["shared"]["max_ns"] <= longest
    assert found["coroutine"]["p50_ns"] > 0.069e9 and found["generator"]["max_ns"] > 0.019e9


def test_a_mark_narrows_a_report(capture):
    source = """
        import time, stackloom
        def spin():
            end = time.thread_time() + 0.1
            while time.thread_time() < end: pass
        def inside(): spin()
        def outside(): spin()
        outside()
        with stackloom.mark_range("request"):
            inside()
    """
    record(source, "--capture", capture, profile="Default")
    report = support.run_json("report", "--view", "cpu", "--mark", "request")
    samples = Counter({row["name"]: row["total_samples"] for row in report["functions"]})
    # The portable capture dates a sample to the end of its period, which may lie in the range.
    assert samples["outside"] <= (capture == "portable") < samples["inside"]
    assert not any(event["name"].startswith("PythonFunction") for event in python_events())


def test_a_mark_leaves_out_interleaved_tasks(capture):
    source = """
        import asyncio, time, stackloom
        async def work():
            for _ in range(15):
                end = time.thread_time() + 0.005
                while time.thread_time() < end: pass
                await asyncio.sleep(0)
        async def helper(): await work()
        @stackloom.mark_range("a")
        async def first():
            await work()
            await asyncio.gather(helper(), helper())
        @stackloom.mark_range("b")
        async def second(): await work()
        async def main(): await asyncio.gather(first(), second())
        asyncio.run(main())
    """
    record(source, "--capture", capture, profile="Default")
    for mark, expected in ("a", {"first", "helper"}), ("b", {"second"}):
        functions = support.run_json("report", "--view", "cpu", "--mark", mark)["functions"]
        # The loop's steps between tasks belong to both.
        names = {function["name"] for function in functions if function["total_ns"] > 10e6}
        assert names & {"first", "second", "helper"} == expected


@pytest.mark.parametrize(
    ("provider", "expected"),
    [
        ('Level="4"', {"PythonThread": False}),
        ('><Keywords><Keyword Value="0x800"/></Keywords>', {"PythonMark": False}),
        (
            '><StackKeywordLevelFilter FilterIn="true"><Keyword Value="0x800"/>'
            "</StackKeywordLevelFilter>",
            {"PythonThread": False, "PythonMark": True, "PythonStackSample": False},
        ),
        (None, {"PythonThread": False, "PythonMark": False, "PythonStackSample": True}),
    ],
)
def test_the_profile_picks_the_events_and_their_stacks(provider, expected):
    source = """
        import stackloom
        def inner():
            with stackloom.mark_range("range"): stackloom._mark_stack("sample")
        with stackloom.StackSamplingTracer():
            inner()
    """
    custom = provider and profile(["ProcessThread"], providers=[f'Name="{GUID}" {provider}'])
    record(source, profile=custom or "Minimal")
    assert {event["name"]: "stack" in event for event in python_events()} == expected
    for event in python_events():
        assert event.get("stack") in (None, ["<module> (program.py:6)", "inner (program.py:4)"])


def test_threads_forks_execs_and_orphans_are_all_heard():
    source = """
        import os, subprocess, sys, threading, stackloom
        def burst():
            for _ in range(1000): stackloom.mark("thread")
        threads = [threading.Thread(target=burst) for _ in range(100)]
        for thread in threads: thread.start()
        for _ in range(20):
            if os.fork() == 0:
                stackloom.mark("child")
                os._exit(0)
            os.wait()
        for thread in threads: thread.join()
        orphan = "import time, stackloom; time.sleep(0.05); stackloom.mark('orphan')"
        subprocess.check_output(["sh", "-c", '"$0" -c "$1" &', sys.executable, orphan])
        os.execv(sys.executable, ["python", "-c", "import stackloom; stackloom.mark('exec')"])
    """
    record(source)
    assert mark_counts() == {"thread": 100_000, "child": 20, "orphan": 1, "exec": 1}
    assert support.run_json("info")["lost_events"] == 0


def test_sessions_attach_late_overlap_and_switch_the_provider(runtime, echo):
    job, bystander = echo(), echo()
    assert not say(job, "before")
    attach("first", job)
    assert say(job, "one") and not say(bystander, "unrelated")
    attach("second", job)
    assert say(job, "both")
    support.run("disable", "first", "Python")
    assert say(job, "while-disabled")
    support.run("stop", "second")
    assert not say(job, "unheard")
    support.run("enable", "first", GUID)
    until(lambda: say(job, "again"))
    support.run("stop", "first")
    assert not say(job, "after")
    assert mark_counts("first.loom") == {"one": 1, "both": 1, "again": 1}
    assert mark_counts("second.loom") == {"both": 1, "while-disabled": 1}


def test_a_program_outlives_its_recorder(runtime, spawn):
    source = """
        import stackloom
        input()
        while stackloom.is_recording():
            stackloom.mark("flood")
        print("quiet", flush=True)
        input()
        stackloom.mark("heard")
        print("done", flush=True)
        input()
    """
    job = spawn(sys.executable, script(source), env=support.python_env())
    flags = ["--profile=Minimal", "--control-stdio", "-q", f"--pid={job.pid}"]
    recorder = spawn(support.STACKLOOM, "record", *flags)
    assert recorder.stdout.readline() == "recording\n"
    print(file=job.stdin, flush=True)
    until(lambda: "stackloom-provider" in Path(f"/proc/{recorder.pid}/maps").read_text())
    recorder.send_signal(signal.SIGKILL)
    assert job.stdout.readline() == "quiet\n"
    attach("successor", job)
    say(job, "")
    support.run("stop", "successor")
    assert mark_counts("successor.loom") == {"heard": 1}


@pytest.mark.parametrize(
    "namespace", ["--pid --fork --mount-proc", "--net", "--time --monotonic 999"]
)
def test_a_command_may_enter_other_namespaces(namespace):
    support.need_root()
    # The thread must live until the recorder has looked up its id.
    source = FAMILY.replace(
        'stackloom.mark, args=["thread"]',
        'lambda: [stackloom.mark("thread"), __import__("time").sleep(0.3)]',
    )
    record(source, before=[support.tool("unshare"), *namespace.split()])
    assert mark_counts() == {"main": 1, "thread": 1, "child": 1}
    events = support.events()
    threads = {(event["pid"], event["tid"]) for event in events if event["provider"] == "System"}
    assert {(event["pid"], event["tid"]) for event in python_events()} <= threads


def test_root_attaches_to_another_user_in_a_container(guest, spawn):
    package = Path(support.python_env()["PYTHONPATH"], "stackloom")
    (guest / "modules" / "stackloom").mkdir(parents=True)
    for name in "__init__.py", "_ranges.py", "_provider.so":
        shutil.copy(package / name, guest / "modules" / "stackloom")
    identity = [support.tool("setpriv"), f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    python = [support.interpreter("system"), script(ECHO, guest / "echo.py")]
    env = {**os.environ, "PYTHONPATH": str(guest / "modules")}
    job = spawn(support.tool("unshare"), "--net", "--mount", *identity, *python, env=env, cwd=guest)
    until(lambda: "python" in Path(f"/proc/{job.pid}/comm").read_text())
    attach("outside", job)
    assert say(job, "first")
    support.run("stop", "outside")
    assert mark_counts("outside.loom") == {"first": 1}

    own = [
        *identity,
        guest / "stackloom",
        "record",
        "--",
        python[0],
        script(FAMILY, guest / "f.py"),
    ]
    assert spawn(*own, env=env, cwd=guest).wait() == 0
    assert mark_counts(guest / "trace.loom") == {"main": 1, "thread": 1, "child": 1}


def test_a_process_that_cannot_share_memory_is_named():
    record("""
        import resource, stackloom
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        stackloom.mark("unheard")
    """)
    assert "cannot make shared memory" in " ".join(support.run_json("info")["notes"])


def test_address_space_is_taken_only_once_somebody_listens(runtime, spawn):
    source = """
        import sys, stackloom
        for _ in sys.stdin:
            stackloom.mark("turn")
            lines = [line for line in open("/proc/self/maps") if "memfd" in line]
            spans = [line.split()[0].split("-") for line in lines]
            print(sum(int(end, 16) - int(start, 16) for start, end in spans), flush=True)
    """
    job = spawn(sys.executable, script(source), env=support.python_env())

    def mapped_bytes():
        print(file=job.stdin, flush=True)
        return int(job.stdout.readline())

    assert mapped_bytes() == os.sysconf("SC_PAGESIZE")
    attach("late", job)
    assert 256 << 10 < mapped_bytes() < 512 << 10


def test_a_mark_never_waits_for_a_stalled_recorder(spawn):
    source = """
        import os, resource, stackloom
        def sleeps_in(count):
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
            for _ in range(count): stackloom.mark("x" * 1000)
            return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before
        print(stackloom.is_recording(), flush=True); input()
        if os.fork() == 0:
            os._exit(min(sleeps_in(1), 255))
        print(os.waitstatus_to_exitcode(os.wait()[1]), sleeps_in(30_000), flush=True); input()
    """
    command = ["record", "-q", "--profile=Minimal", "--", sys.executable, script(source)]
    job = spawn(support.STACKLOOM, *command, env=support.python_env())
    assert job.stdout.readline() == "True\n"
    job.send_signal(signal.SIGSTOP)
    until(lambda: ") T " in Path(f"/proc/{job.pid}/stat").read_text())
    print(file=job.stdin, flush=True)
    sleeps = [int(count) for count in job.stdout.readline().split()]
    job.send_signal(signal.SIGCONT)
    print(file=job.stdin, flush=True)
    assert job.wait() == 0 and max(sleeps) < 20
    info = support.run_json("info")
    assert 0 < info["lost_events"] == 30_000 - sum(mark_counts().values())
    assert "ended before the recorder could answer" in " ".join(info["notes"])


def test_too_many_threads_are_named_as_the_cause():
    record("""
        import threading, stackloom
        threading.stack_size(128 << 10)
        everyone = threading.Barrier(2100)
        for _ in range(2100):
            threading.Thread(target=lambda: [stackloom.mark("one"), everyone.wait()]).start()
    """)
    assert mark_counts() == {"one": 2048}
    warnings = support.run("report", "--view", "marks").stderr
    assert "52 events were lost because the program has too many threads" in warnings


def test_the_ring_grows_after_a_program_has_closed_its_descriptors():
    record("""
        import os, threading, stackloom
        stackloom.mark("before")
        os.closerange(3, 100)
        victims = [open(f"victim{n}", "w+") for n in range(5)]
        everyone = threading.Barrier(100)
        for _ in range(100):
            threading.Thread(target=lambda: [stackloom.mark("after"), everyone.wait()]).start()
    """)
    assert mark_counts() == {"before": 1, "after": 100}
    assert [path.stat().st_size for path in Path().glob("victim*")] == [0] * 5


def test_a_long_range_saves_the_ring(runtime, echo):
    job = echo()
    rule = ["--memory", "--snapshot-on", "mark:request>200ms", "--profile=Minimal"]
    support.run("start", "watch", *rule, "--pid", job.pid)
    assert say(job, "before") and say(job, "request 0") and say(job, "other 0.25")
    time.sleep(0.2)
    assert not list(Path().glob("watch-*"))
    say(job, "request 0.25")
    until(Path("watch-0001.loom").exists)
    assert mark_counts("watch-0001.loom").keys() == {"before", "request", "other"}


def test_import_is_light_and_touches_nothing(python):
    source = """
        import os, sys
        modules, files = set(sys.modules), os.listdir("/proc/self/fd")
        import stackloom
        assert os.listdir("/proc/self/fd") == files
        stackloom.mark("nobody"); stackloom.frame()
        assert not stackloom.is_recording() and getattr(sys, "_is_gil_enabled", bool)() == (
            sys.version_info >= (3, 13) and "t" not in sys.abiflags)
        print(*sorted(set(sys.modules) - modules))
    """
    loaded = run_python(script(source), python=python).stdout.split()
    assert loaded == ["stackloom", "stackloom._provider", "stackloom._ranges"]


def test_a_range_belongs_to_its_greenlet(capture):
    support.package("gevent")
    source = """
        import gevent, time, stackloom
        def work():
            for _ in range(15):
                end = time.thread_time() + 0.005
                while time.thread_time() < end: pass
                gevent.sleep(0)
        def first():
            with stackloom.mark_range("a"): work()
        def second(): work()
        gevent.joinall([gevent.spawn(first), gevent.spawn(second)])
    """
    record(source, "--capture", capture, profile="Default")
    functions = support.run_json("report", "--view", "cpu", "--mark", "a")["functions"]
    names = {function["name"] for function in functions if function["total_ns"] > 20e6}
    assert names & {"first", "second"} == {"first"}


def test_a_loop_declares_its_frames():
    record("""
        import stackloom
        for _ in range(5): stackloom.frame()
    """)
    presents = [event for event in support.events() if event["name"] == "Present"]
    assert [event["fields"]["runtime"] for event in presents] == ["Python"] * 5


def test_why_names_the_await_of_a_slow_task_among_others(capture):
    source = """
        import asyncio, stackloom
        async def query(): await asyncio.sleep(1)
        async def chatter():
            while True:
                with stackloom.mark_range("request"): await asyncio.sleep(0.002)
        @stackloom.mark_range("request")
        async def search(): await query()
        async def main():
            other = asyncio.create_task(chatter())
            await asyncio.create_task(search(), name="slow")
        asyncio.run(main())
    """
    record(source, "--capture", capture, profile="Default")
    why = support.run_json("why", "--mark", "request")
    assert {(seen["task"], seen["function"]) for seen in why["awaits"][:1]} == {("slow", "query")}
    assert sum(seen["total_ns"] for seen in why["awaits"]) <= why["duration_ns"]
    said = support.run("why", "--mark", "request").stdout
    assert "the task slow was suspended in query (program.py:3) › asyncio sleep" in said
