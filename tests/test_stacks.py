"""Names, lines and order of frames, for every kind of interpreter and of native program."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import recording_support
import support

spawn = recording_support.spawn

PROGRAMS = support.ROOT / "tests" / "programs"
BURN = """
import time
def burn(seconds=0.25):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        for _ in range(1000): pass
"""


def python_frames(stack):
    return [frame for frame in stack if re.search(r" \(.*:\d+\)$", frame)]


def names(stack):
    return [frame.split(" (")[0] for frame in stack]


def record(capture, *command):
    return support.run("record", "--capture", capture, "--", *command)


def stacks_in(function):
    """The names in each stack that has `function`, without the process, and their total count."""
    found = [(names(stack[1:]), count) for stack, count in support.folded()]
    found = [(stack, count) for stack, count in found if function in stack]
    return [stack for stack, _ in found], sum(count for _, count in found)


def nearly_all_in(function, condition):
    """A sample that falls into a switch of stacks may be torn, and stand for several periods."""
    strays = [
        count
        for stack, count in support.folded()
        if function in names(stack) and not condition(names(stack))
    ]
    return sum(strays) <= 0.05 * stacks_in(function)[1]


def calls_directly(stack, caller, callee):
    return any(outer == caller and callee in inner for outer, inner in zip(stack, stack[1:]))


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


def share(condition):
    stacks = support.folded()
    return sum(count for stack, count in stacks if condition(stack)) / sum(n for _, n in stacks)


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
    finalizing = [stack for stack in stacks_in("burn")[0] if "collect" in stack]
    assert finalizing and all(calls_directly(stack, "collect", GC) for stack in finalizing)
    assert stacks_in("bystander")[1] > 50
    assert nearly_all_in("bystander", lambda stack: GC not in stack)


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


@pytest.mark.exhaustive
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
    stacks, count = stacks_in("burn")
    assert count == pytest.approx(250, rel=0.2)
    assert all(stack[stack.index("run_script") + 1] == "<module>" for stack in stacks)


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


def test_an_unknown_python_gets_native_frames_and_a_message(capture):
    Path("future.c").write_text("""#include <time.h>
        const unsigned long Py_Version = 0x036300f0;
        char _PyRuntime[4096] = {1};
        __attribute__((noinline)) void PyEval_EvalCode(void) { while (clock() < 100000) continue; }
        int main(void) { PyEval_EvalCode(); }""")
    result = record(capture, support.compile_program("future", "future.c", "-rdynamic"))
    assert "Python 3.99 is newer" in result.stderr
    assert stacks_in("PyEval_EvalCode")[1] > 50


NATIVE = """#include <time.h>
namespace app {
static inline __attribute__((always_inline)) void inlined() {
    for (volatile int i = 0; i < 1000000; i = i + 1) continue;
}
template <class T> __attribute__((noinline)) void work() { while (clock() < 200000) inlined(); }
}
int main() { app::work<int>(); }
"""


def test_cpp_with_a_separate_debug_file_is_demangled_and_has_inlined_frames(capture):
    Path("app.cc").write_text(NATIVE)
    app = support.compile_program("app", "app.cc", "-g")
    subprocess.run(["objcopy", "--only-keep-debug", app, "app.debug"], check=True)
    subprocess.run(["objcopy", "--strip-all", "--add-gnu-debuglink=app.debug", app], check=True)
    record(capture, app)
    stack, count = max(support.folded(), key=lambda entry: entry[1])
    assert count > 150 and stack[1] == "_start"
    assert re.search(r"main;(void )?app::work<int>.*;(app::)?inlined", ";".join(stack))


def test_a_static_musl_program(capture):
    Path("app.c").write_text("""#include <time.h>
        __attribute__((noinline)) void work(void) {
            while (clock() < 200000) for (volatile int i = 0; i < 1000000; i++) continue;
        }
        int main(void) { work(); }""")
    subprocess.run([support.tool("musl-gcc"), "-O1", "-static", "app.c", "-o", "app"], check=True)
    record(capture, "./app")
    stack, count = max(support.folded(), key=lambda entry: entry[1])
    assert count > 150 and stack[-2:] == ["main", "work"]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="has x86-64 machine code")
@pytest.mark.parametrize("kind", ["perf map", "jitdump"])
def test_generated_code_is_named_anew_at_a_reused_address(capture, kind):
    script = """
import ctypes, mmap, os, struct, sys, time
page = mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE, prot=7)
page.write(bytes.fromhex("b9 00001000 ffc9 75fc c3"))  # Counts down from a million, and returns.
address, pid = ctypes.addressof(ctypes.c_char.from_buffer(page)), os.getpid()
is_dump = sys.argv[1] == "jitdump"
log = open(f"jit-{pid}.dump" if is_dump else f"/tmp/perf-{pid}.map", "w+b", buffering=0)
if is_dump:
    log.write(struct.pack("6I2Q", 0x4A695444, 1, 40, 62, 0, pid, 0, 0))
    notice = mmap.mmap(log.fileno(), 0, flags=mmap.MAP_PRIVATE, prot=5)
for name in b"countdown", b"successor":
    load = struct.pack("2IQ2I4Q", 0, 76, time.monotonic_ns(), pid, pid, address, address, 10, 0)
    log.write(load + name + bytes(11) if is_dump else b"%x a %s\\n" % (address, name))
    end = time.thread_time() + 0.3
    while time.thread_time() < end:
        ctypes.CFUNCTYPE(None)(address)()
    time.sleep(0.2)
os.unlink(log.name)
"""
    record(capture, sys.executable, "-c", script, kind)
    for name in "countdown", "successor":
        stacks, count = stacks_in(name)
        assert count > 100 and all("<module>" in stack for stack in stacks)
