"""Call tracing: --instrument and InstrumentedTracer."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import support
from provider_support import PROGRAMS, calls, python_events, record, run_python, script

MINIMAL = ["-q", "--profile=Minimal"]


def is_balanced():
    counts = {kind["name"]: kind["count"] for kind in support.run_json("info")["event_types"]}
    return counts["PythonFunctionPush"] == counts["PythonFunctionPop"]


def test_counts_equal_those_of_setprofile(python):
    program = PROGRAMS / "call_kinds.py"
    truth = json.loads(run_python(program, "count", python=python).stdout)
    # This interpreter has no stackloom to import.
    support.run("record", *MINIMAL, "--instrument", "--", python, program)
    assert calls(module=program.name).items() >= truth.items() and is_balanced()
    support.run("record", *MINIMAL, "--", python, program, "late", env=support.python_env())
    assert calls(module=program.name) == truth and is_balanced()


def test_many_calls_are_exact_small_and_sampled_too(capture):
    flags = ["--instrument", "--capture", capture]
    truth = support.record_workload(sys.executable, "calls", *flags, scale=0.1)
    functions = support.run_json("report", "--view", "calls")["functions"]
    (fib,) = [function for function in functions if function["name"] == "fib"]
    assert fib["calls"] == truth["calls"]["fib"]
    assert fib["total_ns"] <= truth["elapsed"] * 1e9 < fib["total_ns"] * 1.5
    assert Path("trace.loom").stat().st_size < 6 * fib["calls"]
    stacks = [stack for stack, _ in support.folded() if stack[-1].startswith("fib ")]
    assert stacks and not any("stackloom" in frame or "_provider" in frame for frame in stacks[-1])


def test_deep_recursion_still_works(python):
    source = """
        import json, sys, threading
        sys.setrecursionlimit(60_000)
        def down(depth):
            return down(depth - 1) + 1 if depth else len(json.loads("[" * 300 + "]" * 300))
        assert down(50_000) == 50_001
        threading.stack_size(512 << 10)
        thread = threading.Thread(target=down, args=[50_000])
        thread.start()
        thread.join()
        def endless(): endless()
        try:
            endless()
        except RecursionError:
            print("stopped")
    """
    assert record(source, "--instrument", python=python).stdout == "stopped\n"
    assert calls()["down"] == 100_002 and is_balanced()


def limit_address_space(megabytes):
    return [support.tool("prlimit"), f"--as={megabytes << 20}"]


def test_deep_recursion_of_every_kind_works(python):
    support.run(
        "record", *MINIMAL, "--instrument", "--", python, PROGRAMS / "recursions.py", "sound"
    )


def test_a_runaway_recursion_through_c_is_stopped_early(python):
    program = [*limit_address_space(1000), python, PROGRAMS / "recursions.py", "runaway"]
    peaks = support.run("record", *MINIMAL, "--instrument", "--", *program).stdout.split()
    assert len(peaks) >= 3 and int(peaks[-1]) < 70


@pytest.mark.parametrize("python", ["3.12", "3.13"], indirect=True)
def test_cpythons_own_test_of_deep_recursion_passes(python):
    test = [python, "-m", "unittest", "test.test_call.TestRecursion.test_super_deep"]
    assert "Ran 1 test" in support.run("record", *MINIMAL, "--instrument", "--", *test).stderr


def test_no_memory_for_a_new_stack_is_a_recursion_error(python):
    source = """
        import resource, sys
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (18 << 20),) * 2)
        sys.setrecursionlimit(10**9)
        def endless(): endless()
        try:
            endless()
        except RecursionError:
            print("stopped")
    """
    result = record(source, "--instrument", python=python)
    assert (result.stdout, result.stderr) == ("stopped\n", "")


def test_a_program_that_runs_out_of_memory_may_go_on():
    source = """
        import ctypes, resource, stackloom
        def fresh(): pass
        libc = ctypes.CDLL(None)
        sizes = [1 << 20, 1 << 12, *range(1024, 0, -16)]
        spare = [[None] * 4 for _ in range(50_000)][::100]
        limits = resource.getrlimit(resource.RLIMIT_AS)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size, limits[1]))
        for size in sizes:
            while libc.malloc(size): pass
        stackloom.mark("starved", text="x")
        fresh()
        resource.setrlimit(resource.RLIMIT_AS, limits)
        print("alive")
    """
    result = record(source, "--instrument")
    assert (result.stdout, result.stderr) == ("alive\n", "")
    assert "ran out of memory" in " ".join(support.run_json("info")["notes"])


def test_a_deep_greenlet_can_switch():
    support.package("gevent")
    source = """
        import gevent, sys
        sys.setrecursionlimit(10**6)
        def down():
            try:
                down()
            except RecursionError:
                gevent.sleep(0.01)
        gevent.joinall([gevent.spawn(down), gevent.spawn(down)], raise_error=True)
    """
    record(source, "--instrument")


def test_daemon_threads_end_quietly_at_the_exit(python):
    source = """
        import sys, threading, time, stackloom
        class Slow:
            def __str__(self):
                while True: time.sleep(0.001)
            def __del__(self, sleep=time.sleep): sleep(0.05)
        def down(depth): down(depth - 1) if depth else str(Slow.__str__(None))
        sys.setrecursionlimit(10**6)
        for work in lambda: down(0), lambda: down(30_000), lambda: stackloom.mark(Slow()):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.2)
        sys.last = Slow()
    """
    assert record(source, "--instrument", python=python).stderr == ""


def test_c_calls_come_on_request(python):
    source = """
        import math, threading
        def key(value): return abs(value)
        def work():
            for _ in range(50):
                sorted([1, 2], key=key).append(math.sqrt(4))
                try:
                    math.sqrt(-1)
                except ValueError:
                    pass
        work()
        threading.Thread(target=work).start()
    """
    record(source, "--instrument", "--c-calls", "--ignore", "_thread", python=python)
    assert calls(module="math") == {"sqrt": 200} and calls(module="_thread") == {}
    assert calls()["key"] == 200 and calls(module="builtins")["abs"] == 200 and is_balanced()


FILTERED = """
    import json, helper
    def own(): return helper.help(callback)
    def callback(): return json.dumps({})
"""


@pytest.mark.parametrize("by_flags", [True, False])
def test_include_and_ignore(by_flags):
    script("def help(function): return function()", "helper.py")
    if by_flags:
        record(FILTERED + "    own()", "--instrument", "--include", "./", "--ignore", "helper.py")
    else:
        record(f"""{FILTERED}
    import stackloom as etwtrace
    tracer = etwtrace.InstrumentedTracer()
    tracer.include("./")
    tracer.ignore(helper.__file__)
    with tracer:
        assert etwtrace.is_active()
        own()
    assert not etwtrace.is_active()
    own()
        """)
    assert {**calls(module=None), "<module>": 1} == {"own": 1, "callback": 1, "<module>": 1}
    named = [event["fields"] for event in python_events() if event["name"] == "PythonFunction"]
    assert (named[-1]["Name"], named[-1]["LineNumber"]) == ("callback", 4)


def test_filters_take_packages_and_say_when_they_match_nothing():
    Path("elsewhere/space").mkdir(parents=True)
    script("def inside(): pass", "elsewhere/space/part.py")
    source = """
        import json, subprocess, sys
        sys.path.append("elsewhere")
        import space.part
        space.part.inside(), json.dumps(json.loads("1"))
        subprocess.run([sys.executable, "-c", "import shlex; shlex.quote('')"])
    """
    filters = [f"--include={name}" for name in ["json", "space", "shlex", "jsom"]]
    record(source, "--instrument", *filters, "--ignore=json.decoder")
    called = calls(module=None).keys()
    assert called >= {"inside", "dumps", "loads", "quote"} and not called & {"raw_decode", "run"}
    (note,) = support.run_json("info")["notes"]
    assert note.startswith("--include jsom matched no function")


def test_a_recording_from_inside_warns_of_its_notes():
    source = """
        import stackloom
        tracer = stackloom.InstrumentedTracer()
        tracer.include("absent")
        with stackloom.record(instrument=tracer): pass
    """
    warning = 'program.py:5: RuntimeWarning: include("absent") matched no function'
    assert warning in run_python(script(source)).stderr


@pytest.mark.parametrize("by_flag", [True, False])
def test_children_are_traced(by_flag):
    source = f"""
        import multiprocessing, os
        def in_child(): pass
        if __name__ == "__main__":
            import stackloom
            before = dict(os.environ)
            with stackloom.{"StackSamplingTracer" if by_flag else "InstrumentedTracer"}():
                for method in "fork", "spawn", "forkserver":
                    child = multiprocessing.get_context(method).Process(target=in_child)
                    child.start()
                    child.join()
            assert os.environ == before
    """
    record(source, *["--instrument"] * by_flag)
    assert calls()["in_child"] == 3 and is_balanced()


def test_the_programs_own_sitecustomize_and_path_are_kept():
    Path("own").mkdir()
    script("print('customized')", "own/sitecustomize.py")
    source = "import sys, sitecustomize; print(sys.path, sitecustomize.__file__)"
    plain = run_python(script(source), PYTHONPATH="own")
    traced = record(source, "--instrument", env={**os.environ, "PYTHONPATH": "own"})
    assert (traced.stdout, traced.stderr) == (plain.stdout, "") and "customized" in plain.stdout
    assert calls() == {"<module>": 1}


def test_a_python_that_ignores_the_environment_is_explained():
    result = support.run("record", "--instrument", "--", sys.executable, "-I", "-c", "pass")
    assert "no calls were traced" in result.stderr and "-I" in result.stderr


def test_coverage_a_debugger_and_a_profiler_work_beside_it():
    script("def used():\n    return 1\ndef unused():\n    return 2\nused()\nused()", "subject.py")
    traced = ["record", *MINIMAL, "--instrument", "--", sys.executable, "-m"]
    support.run(*traced, "coverage", "run", "subject.py")
    assert calls(module="subject.py")["used"] == 2
    assert "83%" in run_python("-m", "coverage", "report", "--include=subject.py").stdout

    output = support.run(*traced, "pdb", "subject.py", input="b used\nc\nw\nc\nc\nq\n").stdout
    assert "subject.py(2)used()" in output and calls(module="subject.py")["used"] == 2

    output = support.run(*traced, "cProfile", "subject.py").stdout
    assert "subject.py:1(used)" in output and calls(module="subject.py")["used"] == 2


def test_calls_survive_sigkill():
    source = """
        import os
        def small(): pass
        def fatal(): os.kill(os.getpid(), 9)
        for _ in range(200_000): small()
        fatal()
    """
    record(source, "--instrument", status=128 + signal.SIGKILL)
    assert calls() == {"<module>": 1, "small": 200_000, "fatal": 1} and is_balanced()


def test_a_stalled_recorder_leaves_a_counted_gap(spawn):
    source = """
        import time
        def small(): pass
        print("ready", flush=True); input()
        for _ in range(1_500_000): small()
        print("flooded", flush=True); input()
        def after(): pass
        time.sleep(0.5)
        after()
    """
    flags = [*MINIMAL, "--instrument", "--include=./"]
    job = spawn(support.STACKLOOM, "record", *flags, "--", sys.executable, script(source))
    for expected, signum in ("ready\n", signal.SIGSTOP), ("flooded\n", signal.SIGCONT):
        assert job.stdout.readline() == expected
        job.send_signal(signum)
        print(file=job.stdin, flush=True)
    assert job.wait() == 0
    lost = support.run_json("info")["lost_events"]
    assert lost > 0 and 2 * sum(calls().values()) + lost == 2 * 1_500_002 and is_balanced()


def test_a_running_program_is_traced_from_its_next_mark(runtime, spawn):
    source = """
        import sys, stackloom
        def work(): pass
        for line in sys.stdin:
            stackloom.mark("turn")
            work()
            print(flush=True)
    """
    job = spawn(sys.executable, script(source), env=support.python_env())

    def turn():
        print(file=job.stdin, flush=True)
        assert job.stdout.readline()

    turn()
    support.run("start", "plain", "--profile=Minimal", "-o", "plain.loom", "--pid", job.pid)
    for name in "first", "second":
        support.run("start", name, "--instrument", "-o", f"{name}.loom", "--pid", job.pid)
        turn()
        support.run("stop", name)
        turn()
        assert calls(f"{name}.loom") == {"work": 1}
    support.run("stop", "plain")
    assert calls("plain.loom") == {}
