"""Names, lines and order of frames, for every kind of interpreter."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import recording_support
import support
from stack_support import (
    BURN,
    calls_directly,
    names,
    nearly_all_in,
    python_frames,
    record,
    share,
    stacks_in,
)

spawn = recording_support.spawn

PROGRAMS = support.ROOT / "tests" / "programs"


def test_dump_agrees_with_python_itself(python, spawn):
    job = spawn(python, PROGRAMS / "places.py")
    truth = json.loads(job.stdout.readline())
    # The main thread may have lost its CPU within `print`, where it does not hold the GIL.
    schedule = Path(f"/proc/{job.pid}/schedstat")
    printed = int(schedule.read_text().split()[0])
    recording_support.until(lambda: int(schedule.read_text().split()[0]) > printed + 10**7)
    dump = support.run_json("dump", "--pid", job.pid)
    threads = {thread["name"]: thread for thread in dump["threads"]}
    for name, stack in truth.items():
        assert python_frames(threads[name]["stack"]) == stack
        assert threads[name]["stack"][0] == stack[0]
        assert threads[name]["state"] == "blocked"
        assert threads[name]["reason"] == name.replace("loop", "lock")
    calling = names(threads["sleep"]["stack"])
    start = next(index for index, name in enumerate(calling) if name.endswith("__init__"))
    assert "sorted" in calling[start + 1]

    main = threads["MainThread"]
    assert (main["state"], names(python_frames(main["stack"]))) == ("running", ["<module>", "main"])
    assert main["gil"] == ("unknown" if dump["python"].endswith("t") else "held")

    assert threads["loop"]["task"] == "blocker"
    tasks = {task["name"]: task for task in dump["tasks"]}
    ways = ["direct", "gathers", "waits", "limits", "shields"]
    for way in ways + ["groups"] * (dump["python"] not in ("3.9", "3.10")):
        assert tasks[f"under {way}"]["awaited_by"] == way
        assert names(tasks[f"under {way}"]["stack"]) == ["nested", "forever"]
        assert tasks[way]["awaited_by"] == "Task-1"

    text = support.run("dump", "--pid", job.pid).stdout
    assert '"pipe": blocked (pipe)' in text and "301 times" in text


def test_recorded_lines_and_names_agree_with_python_itself(python, capture, spawn):
    command = ["record", "--capture", capture, "--", python, PROGRAMS / "places.py"]
    recorder = spawn(support.STACKLOOM, *command)
    truth = json.loads(recorder.stdout.readline())
    os.killpg(recorder.pid, 15)
    recorder.wait(30)
    waits = support.run_json("report", "--view", "waits")["waits"]
    for name, stack in truth.items():
        assert (name, stack) in [(wait["thread"], python_frames(wait["stack"])) for wait in waits]


@pytest.mark.parametrize("python", ["3.9", "system", "3.13"], indirect=True)
@support.sampled
def test_gevent_shows_the_running_greenlet(python, libraries, capture):
    script = (
        "from gevent import monkey, spawn, joinall\nmonkey.patch_all()"
        + BURN
        + """
def first():
    for _ in range(5): burn(0.04), time.sleep(0)
def second():
    for _ in range(5): sorted([0.02], key=burn), time.sleep(0)
joinall([spawn(first), spawn(second)])
"""
    )
    record(capture, python, "-c", script)
    for function, milliseconds in [("first", 200), ("second", 100)]:
        assert stacks_in(function)[1] == pytest.approx(milliseconds, rel=0.25)
        assert nearly_all_in(function, lambda stack: not {"<module>", "[cut]"} & set(stack))
    assert nearly_all_in("second", lambda stack: calls_directly(stack, "second", "sorted"))


@pytest.mark.parametrize("python", ["3.9", "system", "3.13"], indirect=True)
@support.sampled
def test_uvloop_samples_carry_their_task(python, libraries, capture):
    script = (
        BURN
        + """
import asyncio, uvloop
async def worker():
    burn(0.2)
    await asyncio.sleep(0.1)
async def main():
    await asyncio.gather(asyncio.create_task(worker(), name="busy"))
uvloop.run(main())
"""
    )
    record(capture, python, "-c", script)
    report = support.run_json("report", "--view", "tasks")
    (busy,) = [task for task in report["tasks"] if task["name"] == "busy"]
    assert busy["coroutine"] == "worker"
    assert busy["running_ns"] == pytest.approx(200e6, rel=0.25)
    assert "busy" in [stall["task"] for stall in report["stalls"]]


GC = "[garbage collection]"
GC_CLOCK = """
import gc, os, time
spent = 0
def clock(phase, info):
    global spent
    spent += time.thread_time() * (-1 if phase == "start" else 1)
gc.callbacks.append(clock)
"""


@support.sampled
def test_garbage_collection_stands_below_the_line_that_began_it(python, capture):
    script = """
def fill():
    return [[i] for i in range(500_000)]
heap = fill()
for _ in range(5): gc.collect()
print(spent / time.thread_time(), flush=True)
os._exit(0)
"""
    truth = float(record(capture, python, "-c", GC_CLOCK + script).stdout)
    assert share(lambda stack: GC in stack) == pytest.approx(truth, abs=0.12)
    callers = {stack[stack.index(GC) - 1] for stack, _ in support.folded() if GC in stack}
    assert "<module> (<string>:12)" in callers
    assert any(caller.endswith("(<string>:10)") for caller in callers)


@support.sampled
def test_a_finalizer_runs_below_the_collection_and_other_threads_do_not(python, capture):
    script = """
import gc, threading
class Cycle:
    def __del__(self):
        burn(0.1)
        thread = threading.Thread(target=bystander)
        thread.start(), thread.join()
def bystander():
    kept = [[] for _ in range(1000)]
    burn(0.1)
def collect():
    gc.collect()
heap = [[i] for i in range(200_000)]
for _ in range(10): collect()
cycle = Cycle()
cycle.self = cycle
del cycle
collect()
"""
    record(capture, python, "-c", BURN + script)
    assert stacks_in("collect")[1] > 50
    assert nearly_all_in(
        "burn", lambda stack: "collect" not in stack or calls_directly(stack, "collect", GC)
    )
    assert stacks_in("bystander")[1] > 50
    assert nearly_all_in("bystander", lambda stack: GC not in stack)


@support.sampled
def test_threads_that_a_free_threaded_collection_stops_wait_in_it(capture):
    script = """
import gc, threading
heap = [[i] for i in range(500_000)]
done = False
def worker():
    while not done: pass
def sleeper():
    while not done: time.sleep(0.01)
for target in worker, sleeper: threading.Thread(target=target, name=target.__name__).start()
start = time.monotonic()
for _ in range(10): gc.collect(), time.sleep(0.01)
done = True
print(time.monotonic() - start - 0.1)
"""
    collecting = float(record(capture, support.interpreter("3.14t"), "-c", BURN + script).stdout)
    waits = support.run_json("report", "--view", "waits")["waits"]
    stopped = sum(w["total_ns"] for w in waits if w["thread"] == "worker" and GC in w["stack"])
    assert stopped > 0.3 * collecting * 1e9
    assert not [wait for wait in waits if GC in wait["stack"] and wait["reason"] == "sleep"]
    assert nearly_all_in("worker", lambda stack: GC not in stack)


GREENLETS = """
import gevent, sys
def slow_upstream(seconds): gevent.sleep(seconds)
def request(seconds): sorted([seconds], key=slow_upstream)
def busy():
    for _ in range(15): burn(0.02), gevent.sleep(0.001)
"""


@pytest.mark.parametrize("python", ["3.9", "system", "3.13"], indirect=True)
@support.sampled
def test_greenlets_are_tasks(python, libraries, capture):
    script = "gevent.joinall([gevent.spawn(request, 1), gevent.spawn(busy)])"
    record(capture, python, "-c", BURN + GREENLETS + script)
    report = support.run_json("report", "--view", "tasks")
    tasks = {task["coroutine"]: task for task in report["tasks"]}
    assert tasks["request"]["name"].startswith("Greenlet-")
    assert tasks["request"]["awaiting_ns"] == pytest.approx(1e9, rel=0.3)
    assert tasks["busy"]["running_ns"] == pytest.approx(300e6, rel=0.25)
    assert not {"run", "Hub.run"} & set(tasks)
    # One step of 300 ms would be a stall.
    assert all(stall["duration_ns"] < 250e6 for stall in report["stalls"])


@pytest.mark.parametrize("python", ["3.9", "system", "3.13"], indirect=True)
def test_dump_has_suspended_greenlets_of_any_age(python, libraries, spawn):
    script = """
old = [gevent.spawn(request, 100) for _ in range(3)]
gevent.sleep(0.01)
heap = [[i] for i in range(100_000)]
new = gevent.spawn(request, 100)
gevent.get_hub().loop.timer(0.01).start(lambda: print(flush=True))
new.join()
"""
    job = spawn(python, "-c", BURN + GREENLETS + script)
    job.stdout.readline()
    tasks = support.run_json("dump", "--pid", job.pid)["tasks"]
    stacks = sorted(names(task["stack"])[:2] for task in tasks)
    assert stacks == [["<module>"]] + [["request", "slow_upstream"]] * 4
    assert len({task["name"] for task in tasks}) == 5


@pytest.mark.parametrize("python", ["system"], indirect=True)
@support.sampled
def test_attaching_finds_old_greenlets_at_once(python, libraries, capture, spawn):
    script = """
old = gevent.spawn(request, 100)
gevent.get_hub().threadpool.apply(int)
heap = [[i] for i in range(300_000)]
print(flush=True)
old.join()
"""
    job = spawn(python, "-c", BURN + GREENLETS + script)
    job.stdout.readline()
    support.run("record", "--capture", capture, "--duration", 1, "--pid", job.pid)
    report = support.run_json("report", "--view", "tasks")
    awaiting = {task["coroutine"]: task["awaiting_ns"] for task in report["tasks"]}
    assert set(awaiting) == {"request", "<module>"} and not report["stalls"]
    assert awaiting["request"] > 0.7e9


@pytest.mark.parametrize("python", ["system", "3.13"], indirect=True)
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_anyio_tasks_have_names_and_know_their_group(python, libraries, backend, spawn):
    script = """
import anyio, sys
async def child():
    await anyio.sleep_forever()
async def busy():
    await anyio.sleep(0.05)
    print(flush=True)
    burn(100)
async def parent():
    async with anyio.create_task_group() as group:
        group.start_soon(child, name="child")
        group.start_soon(busy, name="busy")
async def main():
    async with anyio.create_task_group() as group:
        group.start_soon(parent, name="parent")
anyio.run(main, backend=sys.argv[1])
"""
    job = spawn(python, "-c", BURN + script, backend)
    job.stdout.readline()
    dump = support.run_json("dump", "--pid", job.pid)
    tasks = {task["name"]: task for task in dump["tasks"]}
    assert tasks["child"]["awaited_by"] == "parent" and "child" in names(tasks["child"]["stack"])
    assert "busy" not in tasks and dump["threads"][0]["task"] == "busy"


@support.sampled
def test_brief_tasks_keep_their_own_names(python, capture):
    script = """
import asyncio
def odd(): burn(0.001)
def even(): burn(0.001)
async def job(work): work()
async def main():
    for number in range(200):
        work = odd if number % 2 else even
        await asyncio.create_task(job(work), name=work.__name__)
    await asyncio.gather(*[job(odd) for _ in range(50)])
asyncio.run(main())
"""
    record(capture, python, "-c", BURN + script)
    tasks = support.run_json("report", "--view", "tasks")["tasks"]
    jobs = [task for task in tasks if task["coroutine"] == "job"]

    def running(prefix):
        return sum(task["running_ns"] for task in jobs if task["name"].startswith(prefix))

    assert running("[unknown]") < 0.1 * running("")
    assert running("even") == pytest.approx(stacks_in("even")[1] * 1e6, rel=0.2)
    assert running("Task-") > 0.05 * running("")


@support.sampled
@pytest.mark.parametrize("python", ["system", "3.13"], indirect=True)
def test_brief_tasks_of_trio_keep_their_own_names(python, libraries, capture):
    script = """
import trio
def odd(): burn(0.001)
def even(): burn(0.001)
async def job(work): work()
async def main():
    for work in [odd, even] * 100:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(job, work, name=work.__name__)
trio.run(main)
"""
    record(capture, python, "-c", BURN + script)
    tasks = support.run_json("report", "--view", "tasks")["tasks"]
    for name in "odd", "even":
        running = sum(task["running_ns"] for task in tasks if task["name"] == name)
        assert running == pytest.approx(stacks_in(name)[1] * 1e6, rel=0.2)


@pytest.mark.exhaustive
@support.sampled
def test_tasks_have_names_on_a_patch_release_with_other_offsets(capture):
    script = """
import asyncio
async def worker():
    for _ in range(10):
        burn(0.02)
        await asyncio.sleep(0.02)
async def main():
    await asyncio.to_thread(time.sleep, 0)
    await asyncio.create_task(worker(), name="my-worker")
asyncio.run(main())
"""
    record(capture, support.interpreter("3.14.0"), "-c", BURN + script)
    tasks = support.run_json("report", "--view", "tasks")["tasks"]
    (worker,) = [task for task in tasks if task["name"] == "my-worker"]
    assert worker["running_ns"] > 120e6 and worker["awaiting_ns"] > 120e6


SUBINTERPRETER = f"""
try:
    import _interpreters as interpreters
except ImportError:
    import _xxsubinterpreters as interpreters
import sys
CODE = {BURN!r} + "def inside(): print(flush=True), burn(%s)\\ninside()" % sys.argv[1]
def outside():
    interpreters.run_string(interpreters.create(), CODE)
outside()
"""
BOTH_INTERPRETERS = ["<module>", "outside", "<module>", "inside", "burn"]


@support.sampled
def test_a_subinterpreter_stands_below_the_code_that_entered_it(python, capture):
    record(capture, python, "-c", SUBINTERPRETER, 0.25)
    stacks = [names(python_frames(stack)) for stack, _ in support.folded()]
    assert {tuple(stack) for stack in stacks if "burn" in stack} == {tuple(BOTH_INTERPRETERS)}
    assert stacks_in("burn")[1] == pytest.approx(250, rel=0.25)


def test_dump_has_both_interpreters(python, spawn):
    job = spawn(python, "-c", SUBINTERPRETER, 100)
    job.stdout.readline()

    def stack():
        (thread,) = support.run_json("dump", "--pid", job.pid)["threads"]
        return names(python_frames(thread["stack"]))

    recording_support.until(lambda: stack() == BOTH_INTERPRETERS)


@support.sampled
def test_an_embedded_interpreter_under_another_name(capture):
    home = Path(support.interpreter("3.12")).parent.parent
    library = next(home.glob("lib/libpython3.12.so.1*"), None) or support.missing("libpython3.12")
    shutil.copy(library, "engine.bin")
    Path("host.c").write_text("""#include <dlfcn.h>
        #include <unistd.h>
        __attribute__((noinline)) int run_script(char *script) {
            void *engine = dlopen("./engine.bin", RTLD_NOW | RTLD_GLOBAL);
            ((void (*)(void))dlsym(engine, "Py_Initialize"))();
            unlink("engine.bin");
            return !!((int (*)(char *))dlsym(engine, "PyRun_SimpleString"))(script);
        }
        int main(int count, char **arguments) { return !!run_script(arguments[1]); }""")
    host = support.compile_program("host", "host.c", "-ldl")
    record(capture, "env", f"PYTHONHOME={home}", host, BURN + "burn()")
    assert stacks_in("burn")[1] == pytest.approx(250, rel=0.2)
    assert nearly_all_in("burn", lambda stack: calls_directly(stack, "run_script", "<module>"))


@support.sampled
def test_a_process_in_other_namespaces_from_outside(capture, spawn):
    support.need_root()
    Path("private").mkdir()
    python = Path(support.interpreter("system")).resolve()
    inside = f'mount -t tmpfs none private && cp {python} private/app && exec private/app -c "$0"'
    script = (
        BURN
        + """
import threading
threading.Thread(target=burn, args=(100,), name="burner").start()
print(flush=True)
"""
    )
    unshare = [support.tool("unshare"), "--mount", "--pid", "--fork", "--kill-child"]
    job = spawn(*unshare, "sh", "-c", inside, script)
    job.stdout.readline()
    support.run("record", "--capture", capture, "--duration", 0.5, "--pid", job.pid)
    assert stacks_in("burn")[1] > 20
    assert "burner" in support.run("report", "--view", "cpu", "--by", "thread").stdout


@support.sampled
def test_an_unknown_python_gets_native_frames_and_a_message(capture):
    Path("future.c").write_text("""#include <time.h>
        const unsigned long Py_Version = 0x036300f0;
        char _PyRuntime[4096] = {1};
        __attribute__((noinline)) void PyEval_EvalCode(void) { while (clock() < 100000) continue; }
        int main(void) { PyEval_EvalCode(); }""")
    result = record(capture, support.compile_program("future", "future.c", "-rdynamic"))
    assert "Python 3.99 is newer" in result.stderr
    assert stacks_in("PyEval_EvalCode")[1] > 50


@pytest.mark.parametrize("version", ["3.14", "3.15"])
@support.sampled
def test_the_code_of_the_jit_counts_as_the_evaluator(version, capture):
    script = """
import sys
assert sys._jit.is_enabled()
def leaf(i): return i * i % 7
def hot():
    total = 0
    for i in range(3_000_000): total += leaf(i)
sorted([1], key=lambda _: hot())
"""
    result = record(capture, "env", "PYTHON_JIT=1", support.interpreter(version), "-c", script)
    assert "generated" not in result.stderr and stacks_in("hot")[1] > 50
    assert nearly_all_in("hot", lambda stack: stack[1] == "<module>" and "sorted" in stack[2])
    assert nearly_all_in("hot", lambda stack: "[generated code]" not in stack)


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
@support.sampled
def test_a_path_is_read_as_utf_8_whatever_python_made_of_it(python, capture, locale):
    for name in b"caf\xe9.py", "caf\xe9.py".encode():
        Path(os.fsdecode(name)).write_text(BURN + "burn(0.05)")
        settings = [f"LC_ALL={locale}", "PYTHONUTF8=0"]
        record(capture, "env", *settings, python, os.fsdecode(name))
        frames = {frame for stack, _ in support.folded() for frame in stack}
        assert f"<module> ({name.decode(errors='replace')}:7)" in frames


@support.sampled
def test_a_replaced_libpython_is_read_from_memory(spawn):
    python = support.interpreter("3.12")
    home = Path(python).parent.parent
    library = next(home.glob("lib/libpython3.12.so.1*"), None) or support.missing("libpython3.12")
    shutil.copy(library, library.name)
    # Without these capabilities, even root cannot open a deleted file that a process has mapped.
    drop = [support.tool("setpriv"), "--bounding-set=-sys_admin,-checkpoint_restore"]
    ordinary = drop if os.geteuid() == 0 else []
    script = BURN + "print(flush=True), sorted([100], key=burn)"
    job = spawn("env", f"LD_PRELOAD={Path(library.name).resolve()}", python, "-c", script)
    job.stdout.readline()
    Path("upgrade").write_text("another file")
    os.replace("upgrade", library.name)
    assert f"{library.name} (deleted)" in Path(f"/proc/{job.pid}/maps").read_text()
    command = ["record", "--capture", "portable", "--duration", "0.3", "--pid", str(job.pid)]
    subprocess.run([*ordinary, support.STACKLOOM, *command], check=True)
    assert stacks_in("burn")[1] > 20
    assert nearly_all_in("burn", lambda stack: stack[1:3] == ["<module>", "sorted"])
