"""The Windows build records real Windows builds of CPython, under Wine."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
import support
from cross import platforms
from cross.platforms import on_windows, run, windows_path, windows_python
from test_accuracy import assert_native_time_sits_under, name, python_names, total, under

every_python = pytest.mark.parametrize("version", platforms.WINDOWS_PYTHONS)
# These figures come from samples, and a moment of load on the machine can spoil one run.
sampled = pytest.mark.flaky(reruns=4)

SPIN = """
import os, sys, time
def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(20_000))
"""


def stacks():
    return [(stack[1:], count) for stack, count in support.folded()]


def record_workload(workload, scale, version="3.12"):
    script = windows_path(support.WORKLOADS / f"{workload}.py")
    return platforms.record("--", windows_python(version), script, scale), stacks()


def program(text):
    Path("program.py").write_text(SPIN + text)
    return "program.py"


@sampled
def test_split():
    # Wine allows under half the rate, so this runs three times as long as on Linux.
    truth, found = record_workload("split", 6)
    functions = support.run_json("report", "--view", "cpu")["functions"]
    own = {row["name"]: row["self_ns"] / 1e9 for row in functions if row["name"] in truth["cpu"]}
    # The program's own clock moves in ticks here, so its true shares are those it is built with.
    for function, share in {"sixty": 0.6, "thirty": 0.3, "ten": 0.1}.items():
        assert own[function] / sum(own.values()) == pytest.approx(share, abs=0.02)
        callers = {tuple(python_names(stack)) for stack, _ in under(found, function)}
        assert callers == {("<module>", "main", function)}
    assert sum(own.values()) == pytest.approx(sum(truth["cpu"].values()), rel=0.1)
    assert total(found, lambda stack: stack and stack[0] != "[cut]") >= 0.99 * total(found)


@sampled
@every_python
def test_mixed(version):
    # The workload opens /dev/urandom, which under Wine is on the working folder's drive.
    _, found = record_workload("mixed", 0.4, version)
    assert_native_time_sits_under(found, "in_zlib", r"deflate")
    assert_native_time_sits_under(found, "in_sha256", r"(?i)sha256_(update|block)|DigestUpdate")
    for caller, builtin, callback in [
        ("via_sorted", "sorted", "sort_key"),
        ("via_map", "map", "map_item"),
        ("via_reduce", "reduce", "reduce_step"),
    ]:

        def is_in_order(stack, caller=caller, builtin=builtin, callback=callback):
            names = list(map(name, stack))
            between = names[names.index(caller) + 1 : names.index(callback)]
            return any(builtin in frame for frame in between)

        calling = under(found, callback)
        assert total(calling, is_in_order) >= 0.98 * total(calling) > 0, caller
    working = under(found, "main")
    assert not [stack for stack, _ in working if "_PyEval_EvalFrameDefault" in stack]
    assert total(working, lambda stack: stack[0] == "[cut]") <= 0.01 * total(working)


@sampled
@every_python
def test_deep(version):
    _, found = record_workload("deep", 0.3, version)
    for leaf, phase, step, depth in [
        ("recursion_leaf", "run_recursion", "descend", 900),
        ("produce", "run_generators", "relay", 20),
        ("fail", "run_exceptions", "unwind", 50),
    ]:
        callers = {tuple(python_names(stack)) for stack, _ in under(found, leaf)}
        assert callers == {("<module>", "main", phase, *[step] * depth, leaf)}
    if version not in ["3.9", "3.10"]:
        working = under(found, "main")
        assert total(working, lambda stack: stack[0] == "[cut]") <= 0.01 * total(working)


@sampled
def test_churn():
    truth, found = record_workload("churn", 1)
    seen = Counter()
    for stack, count in found:
        names = python_names(stack)
        for caller, callee in zip(names, names[1:]):
            if re.fullmatch(r"(red|tan)_\d+", callee):
                assert caller == f"call_{callee[:3]}"
                seen[callee] += count
    # On a fast machine the tan functions, a third as long, can fit between two of Wine's looks.
    assert sum(name.startswith("red") for name in seen) >= 0.95 * truth["functions"] / 2
    assert len(seen) >= 0.75 * truth["functions"]
    assert max(seen.values()) < 0.05 * sum(seen.values())


@sampled
def test_children_threads_and_waits():
    script = program("""
import subprocess, threading
def in_child(): spin(0.4)
def in_thread(): spin(0.4)
def nap(): time.sleep(0.5)
if sys.argv[1:]:
    in_child()
else:
    subprocess.run([sys.executable, __file__, "child"], check=True)
    thread = threading.Thread(target=in_thread, name="worker")
    thread.start(), thread.join()
    nap()
    sys.exit(7)
""")
    run(on_windows(), "record", "--", windows_python(), script, status=7)
    for function in ["in_child", "in_thread"]:
        assert total(under(stacks(), function)) == pytest.approx(400, rel=0.3)
    assert total(under(stacks(), "nap")) < 30
    events = support.events()
    assert "worker" in {event["thread"] for event in events}
    waited = support.folded("--weight", "off-cpu")
    assert total(under(waited, "nap")) == pytest.approx(500, rel=0.2)


def test_attaching_leaves_the_process_running():
    script = program("""
import threading
print(os.getpid(), flush=True)
threading.Thread(target=spin, args=[200], daemon=True).start()
print(input())
""")
    with platforms.start(platforms.python_on_windows(), script) as target:
        run(on_windows(), "record", "--pid", target.stdout.readline().strip(), "--duration", "2")
        assert target.communicate("alive\n")[0] == "alive\n"
    assert total(under(stacks(), "spin")) >= 0.9 * total(stacks()) > 0


@every_python
def test_dump(version):
    script = program("""
import asyncio, ctypes, threading
def nap(): time.sleep(200)
def frozen():
    kernel = ctypes.windll.kernel32
    kernel.SuspendThread(ctypes.c_void_p(-2))
async def awaits(): await asyncio.Event().wait()
async def serve():
    task = asyncio.create_task(awaits(), name="idle task")
    await asyncio.sleep(1)
    print(os.getpid(), flush=True)
    print(input())
for target in [nap, frozen]:
    threading.Thread(target=target, name=target.__name__, daemon=True).start()
asyncio.run(serve())
""")
    with platforms.start(platforms.python_on_windows(version), script) as target:
        pid = target.stdout.readline().strip()
        time.sleep(0.5)
        dump = json.loads(run(on_windows(), "dump", "--pid", pid, "--json").stdout)
        assert target.communicate("alive\n")[0] == "alive\n"
    threads = {thread["name"]: thread for thread in dump["threads"]}
    found = {
        name: (python_names(thread["stack"])[-1], thread["state"], thread["reason"])
        for name, thread in threads.items()
        if python_names(thread["stack"])
    }
    assert found == {
        "MainThread": ("serve", "blocked", "io"),
        "nap": ("nap", "blocked", "sleep"),
        "frozen": ("frozen", "stopped", None),
    }
    tasks = {task["name"]: python_names(task["stack"])[0] for task in dump["tasks"]}
    assert (dump["python"], tasks) == (version, {"idle task": "awaits"})


def test_paths_with_spaces_and_other_scripts():
    folder = Path("Zoë's 項目 folder")
    folder.mkdir()
    script = folder / "größe 1.py"
    script.write_text(SPIN + "def größe(): spin(0.3)\ngröße()\nprint(ascii(sys.argv[1:]))")
    command = ["wine", shutil.copy(platforms.WINDOWS / "stackloom.exe", folder)]
    trace, words = f"{folder}\\spür 1.loom", ['a "b" c', "é\\", ""]
    for _ in range(2):
        said = run(command, "record", "-o", trace, "--", windows_python(), script, *words)
    assert said.stdout.strip() == ascii(words) and f"wrote {trace}" in said.stderr
    assert (folder / "spür 1.loom.old").exists()
    assert "größe (größe 1.py" in run(command, "export", trace, "-o-", "--format=folded").stdout
    run(command, "export", trace, "--format=svg", "-o", f"{folder}\\图.svg")
    assert "größe" in (folder / "图.svg").read_text()
    run(command, "export", trace, "--format=svg", "-o", "NUL")


def test_a_console_shows_names_in_any_script():
    script = program("def größe_λ(): spin(0.3)\ngröße_λ()")
    run(on_windows(), "record", "--", windows_python(), script)
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    shown = b""
    with platforms.start(on_windows(), "report", "--view", "cpu", "--by", "tree", **streams):
        os.close(terminal)
        with contextlib.suppress(OSError):
            while more := os.read(screen, 4096):
                shown += more
    os.close(screen)
    assert "größe_λ" in shown.decode()


def test_a_command_is_found_as_in_a_shell_and_keeps_its_status():
    for folder in ["own", "on path"]:
        Path(folder).mkdir()
    command = ["wine", shutil.copy(platforms.WINDOWS / "stackloom.exe", "own")]
    shutil.copy(command[1], "own/build.exe")
    Path("on path/build.cmd").write_text("@echo built %1\r\n@exit 70000\r\n")
    environment = {**platforms.wine_environment(), "WINEPATH": windows_path("on path")}
    # Linux keeps only a byte of a status, so a Windows program must read it.
    caller = "import subprocess, sys; print(subprocess.run(sys.argv[1:]).returncode)"
    words = [windows_path(command[1]), "record", "--", "build", "all"]
    said = run(platforms.python_on_windows(), "-c", caller, *words, env=environment).stdout
    assert said.split() == ["built", "all", "70000"]


def test_a_killed_recorder_leaves_no_thread_suspended():
    script = program("""
import threading
def work():
    while not done:
        pass
done, thread = False, threading.Thread(target=work)
thread.start()
print(os.getpid(), flush=True)
input()
done = True
thread.join()
""")
    with platforms.start(platforms.python_on_windows(), script) as target:
        try:
            flags = [
                "--control-stdio",
                "--rate",
                "100000",
                "--pid",
                target.stdout.readline().strip(),
            ]
            # About one kill in three comes while a thread is suspended.
            for _ in range(10):
                with platforms.start(on_windows(), "record", *flags) as recorder:
                    assert recorder.stdout.readline() == "recording\n"
                    time.sleep(1)
                    recorder.kill()
            target.communicate("\n", timeout=30)
        finally:
            target.kill()
    assert target.returncode == 0


@every_python
def test_marks_and_calls(version):
    script = program("""
import stackloom
def leaf(): pass
with stackloom.mark_range("work"):
    for number in range(1000):
        leaf()
stackloom.mark("done", number=number)
print("{}")
""")
    platforms.record("--instrument", "--", windows_python(version), script)
    calls = support.run_json("report", "--view", "calls")["functions"]
    assert [row["calls"] for row in calls if row["name"] == "leaf"] == [1000]
    marks = [event["fields"] for event in support.events() if "Mark" in event["fields"]]
    assert [fields["Mark"] for fields in marks] == ["work", "work", "done"]
    assert marks[-1]["number"] == 999


def test_recording_from_the_inside():
    script = program("""
import json, stackloom
stackloom.mark("before")
with stackloom.record("trace.loom") as recording:
    stackloom.mark("inside")
    spin(0.5)
events = recording.open().events()
print(json.dumps([event.fields["Mark"] for event in events if event.kind == "mark"]))
""")
    assert json.loads(run(platforms.python_on_windows(), script).stdout) == ["inside"]
    assert total(under(stacks(), "spin")) == pytest.approx(500, rel=0.3)


def test_etw_that_only_claims_to_work_is_found_out():
    assert "not ETW, as" in run(on_windows(), "record", "--", "cmd", "/c", "exit").stderr
    assert support.run_json("info")["capture"] == "portable"
    works = {
        row["name"]: row["works"]
        for row in json.loads(run(on_windows(), "doctor", "--json").stdout)
    }
    assert works == {"ETW capture": False, "portable capture": True, "Python package": True}


def test_ctrl_c_finishes_the_trace():
    script = program("""
try:
    spin(0.3), print(flush=True), spin(100)
except KeyboardInterrupt:
    sys.exit(3)
""")
    command = ["record", "--", windows_python(), script]
    with platforms.start(on_windows(), *command, start_new_session=True) as recorder:
        recorder.stdout.readline()
        os.killpg(recorder.pid, signal.SIGINT)
        assert "until it was stopped" in recorder.communicate(timeout=60)[1]
    assert support.run_json("info")["complete"]
    assert total(under(stacks(), "spin")) > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("record -- no-such-program", "not found"),
        ("record --pid 999996", "no process has the pid"),
        ("dump --pid 999996", "no process has the pid"),
        ("record --system --capture portable", "whole system"),
        ("record --sudo -- cmd", "administrator"),
        ("record --capture kernel -- cmd", "only Linux"),
        ("record --capture etw -- cmd", "cannot use the ETW capture"),
        ("report live:web", "only Linux"),
    ],
)
def test_refusals_name_their_cause(arguments, cause):
    assert cause in run(on_windows(), *arguments.split(), status=1).stderr
    assert not Path("trace.loom").exists()


def test_the_wheel_installs_and_records(monkeypatch):
    (wheel,) = platforms.built(support.ROOT / "target" / "cross-wheel").glob("*-win_amd64.whl")
    bare = {k: v for k, v in platforms.wine_environment().items() if "PYTHON" not in k}
    monkeypatch.setattr(platforms, "wine_environment", lambda: bare)
    # From 3.12, pip makes a WMI query that Wine 8 cannot answer.
    run(platforms.python_on_windows("3.11"), "-m", "venv", "venv")
    python, command = (["wine", f"venv/Scripts/{name}.exe"] for name in ["python", "stackloom"])
    run(python, "-m", "pip", "install", "--no-index", windows_path(wheel))
    run(command, "record", "--instrument", "--", windows_path(python[1]), program("spin(0.3)"))
    report = "import stackloom; print(stackloom.open('trace.loom').report('calls').to_dict())"
    assert "spin" in run(python, "-c", report).stdout
    assert total(under(stacks(), "spin")) > 0
