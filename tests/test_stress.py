"""Hard cases for both captures. STACKLOOM_STRESS=full gives each its full size."""

import collections
import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

import leftovers
import pytest
import recording_support as recording
import support
from provider_support import PROGRAMS, script
from recording_support import NOBODY, PYTHON, until


def size(quick, full):
    return full if os.environ.get("STACKLOOM_STRESS") == "full" else quick


def record(capture, *command, **options):
    """Returns what the command printed."""
    output = support.run("record", "--capture", capture, "--", *command, **options).stdout
    assert support.run_json("info")["complete"]
    return output


def functions():
    return {frame.split(" (")[0] for stack, _ in support.folded() for frame in stack}


def test_many_threads_keep_their_names_and_stacks(capture, spawn):
    count = size(100, 1000)
    source = """
        import sys, threading
        go, results = threading.Event(), []
        def park():
            go.wait()
            results.append(sum(range(50_000)))
        threads = [threading.Thread(target=park, name=f"t{n}") for n in range(int(sys.argv[1]))]
        for thread in threads: thread.start()
        print(flush=True)
        input()
        go.set()
        for thread in threads: thread.join()
        print(results.count(sum(range(50_000))))
    """

    def parked():
        waits = support.run_json("report", "--view", "waits")["waits"]
        return {wait["thread"] for wait in waits if wait["function"] == "park"}

    job = spawn(support.STACKLOOM, "record", "--capture", capture, PYTHON, script(source), count)
    job.stdout.readline()
    names = {f"t{n}" for n in range(count)}
    until(lambda: Path("trace.loom").exists() and parked() == names, seconds=60)
    assert (job.communicate("\n")[0], job.returncode) == (f"{count}\n", 0)
    assert parked() == names and support.run_json("info")["lost_events"] == 0


def test_many_short_processes(capture):
    count = size(500, 5000)
    loop = f"for n in $(seq {count}); do /bin/true; done; echo done"
    assert record(capture, "sh", "-c", loop) == "done\n"
    info = support.run_json("info")
    assert info["lost_events"] == 0
    if capture == "kernel":
        assert sum(process["name"] == "true" for process in info["processes"]) == count
        stacks = [event["stack"] for event in support.events() if "stack" in event]
        assert sum(stack[0] == "[cut]" for stack in stacks) <= 0.02 * len(stacks)


def record_two_plugins(capture, install, pause=0):
    """Each in turn is put at one path by the function `install`, used and unloaded."""
    for name in ("first", "second"):
        Path("spin.c").write_text(
            f"void {name}_spin() {{ for (volatile long n = 0; n < 4e8; n++); }}"
        )
        support.compile_program(f"{name}.so", "spin.c", "-shared", "-fPIC")
    source = f"""
        import _ctypes, ctypes, os, shutil, time
        def use_first(library): library.first_spin()
        def use_second(library): library.second_spin()
        for name, use in (("first", use_first), ("second", use_second)):
            {install}(name + ".so", "plugin.so")
            library = ctypes.CDLL("./plugin.so")
            use(library)
            _ctypes.dlclose(library._handle)
            if {pause}: time.sleep({pause})
    """
    record(capture, PYTHON, script(source))


def test_a_library_that_is_unloaded_and_replaced_keeps_each_name(capture):
    record_two_plugins(capture, "os.replace")
    pairs = collections.Counter()
    for stack, count in support.folded():
        callers = [frame.split()[0] for frame in stack if frame.startswith("use_")]
        pairs.update({(*callers, frame): count for frame in stack if frame.endswith("_spin")})
    assert set(pairs) == {("use_first", "first_spin"), ("use_second", "second_spin")}
    assert min(pairs.values()) > 30


def test_a_library_that_is_overwritten_in_place_keeps_each_name(capture):
    record_two_plugins(capture, "shutil.copyfile", pause=0.3)
    stacks = [" ".join(stack) for stack, _ in support.folded()]
    pairs = {pair for stack in stacks for pair in re.findall(r"use_(\w+) .* (\w+)_spin\b", stack)}
    assert pairs == {("first", "first"), ("second", "second")}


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


def test_execs_from_threads_beside_busy_ones(capture):
    source = """
        import os, sys, threading, time
        left = int(sys.argv[1])
        def busy():
            while True: sum(range(1000))
        def last():
            end = time.thread_time() + 0.3
            while time.thread_time() < end: pass
        if not left:
            last()
            print("done")
            sys.exit(5)
        again = [sys.executable, "-S", __file__, str(left - 1)]
        threading.Thread(target=busy).start()
        threading.Thread(target=os.execv, args=(sys.executable, again)).start()
        busy()
    """
    assert record(capture, PYTHON, "-S", script(source), size(10, 150), status=5) == "done\n"
    assert "last" in functions()
    assert len({process["pid"] for process in support.run_json("info")["processes"]}) == 1


def test_the_programs_own_signals_and_timers(capture):
    source = """
        import collections, os, signal, sys, threading
        count, ticks = int(sys.argv[1]), collections.Counter()
        timers = {
            signal.ITIMER_REAL: signal.SIGALRM,
            signal.ITIMER_VIRTUAL: signal.SIGVTALRM,
            signal.ITIMER_PROF: signal.SIGPROF,
        }
        def tick(number, frame): ticks[number] += 1
        for timer, number in timers.items():
            signal.signal(number, tick)
            signal.setitimer(timer, 0.002, 0.002)
        # These queue, so each must arrive exactly once.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])
        def send():
            for _ in range(count): os.kill(os.getpid(), signal.SIGRTMIN)
        threading.Thread(target=send).start()
        for _ in range(count): signal.sigwait([signal.SIGRTMIN])
        def ticking():
            while min(ticks[number] for number in timers.values()) < count // 10: pass
        ticking()
        print({signal.setitimer(timer, 0)[1] for timer in timers})
        print(signal.SIGRTMIN in signal.sigpending())
    """
    assert record(capture, PYTHON, script(source), size(500, 5000)) == "{0.002}\nFalse\n"
    assert "ticking" in functions()


def test_a_parent_hears_of_each_stop_and_continuation(capture):
    source = """
        import os, random, signal, sys, threading, time
        def busy():
            while True: sum(range(1000))
        if not (child := os.fork()):
            threading.Thread(target=busy).start()
            busy()
        for _ in range(int(sys.argv[1])):
            time.sleep(random.uniform(0, 0.01))
            os.kill(child, signal.SIGSTOP)
            assert os.WSTOPSIG(os.waitpid(child, os.WUNTRACED)[1]) == signal.SIGSTOP
            time.sleep(random.uniform(0, 0.003))
            os.kill(child, signal.SIGCONT)
            assert os.WIFCONTINUED(os.waitpid(child, os.WCONTINUED)[1])
        time.sleep(0.3)
        os.kill(child, signal.SIGTERM)
        print(os.waitpid(child, 0)[1])
    """
    assert record(capture, PYTHON, script(source), size(30, 500)) == f"{signal.SIGTERM:d}\n"
    assert "busy" in functions()


def test_the_recorder_and_its_command_are_stopped_and_continued_together(capture, spawn):
    command = ["record", "--capture", capture, PYTHON, PROGRAMS / "patient.py"]
    job, moments = spawn(support.STACKLOOM, *command, env=support.python_env()), random.Random(1)
    pid = int(job.stdout.readline())
    for _ in range(size(10, 200)):
        for number in signal.SIGSTOP, signal.SIGCONT:
            time.sleep(moments.uniform(0, 0.02))
            os.killpg(job.pid, number)
        assert_well(job)
    job.stdin.close()
    assert job.wait(30) == 0 and recording.has_ended(pid)
    assert support.run_json("info")["complete"]


def test_a_command_in_namespaces_of_every_kind(capture):
    support.need_root()
    kinds = "--map-root-user --mount --pid --fork --mount-proc --net --ipc --uts --cgroup --time"
    family = [PYTHON, support.WORKLOADS / "family.py", size(0.3, 1)]
    record(capture, support.tool("unshare"), *kinds.split(), *family)
    assert {"fork_work", "spawn_work", "exec_work"} <= functions()


def assert_well(job):
    """The job is patient.py, which answers once all its threads have done a round of work."""
    print(file=job.stdin, flush=True)
    assert job.stdout.readline() == "well\n"


def start_patient(spawn):
    job = spawn(PYTHON, PROGRAMS / "patient.py", env=support.python_env())
    job.stdout.readline()
    return job


KILLS = size(3, 25)
SEEDS = range(size(1, 8))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("victim", ["recorder", "target", "reader"])
def test_a_kill_at_any_moment_harms_nothing_else(capture, victim, seed, spawn, runtime):
    moments = random.Random(seed)
    for _ in range(KILLS):
        with leftovers.none(runtime) as watch:
            target = start_patient(spawn)
            support.run("start", "s", "--capture", capture, "-o", "s.loom", "--pid", target.pid)
            recorder = recording.status("s")["pid"]
            assert watch(recorder) == (capture == "kernel")
            reader = spawn(support.STACKLOOM, "events", "live:s", stdout=subprocess.DEVNULL)
            time.sleep(moments.uniform(0, moments.choice([0.02, 0.15, 0.6])))
            pids = {"recorder": recorder, "target": target.pid, "reader": reader.pid}
            os.kill(pids[victim], signal.SIGKILL)
            if victim == "reader":
                support.run("stop", "s")
            until(lambda recorder=recorder: recording.has_ended(recorder))
            # A reader that comes too late finds no session.
            assert reader.wait(30) in ([-signal.SIGKILL] if victim == "reader" else [0, 1])

            assert support.run_json("info", "s.loom")["complete"] == (victim != "recorder")
            if victim != "target":
                until(lambda target=target: leftovers.runs_freely(target.pid))
                assert_well(target)
            target.communicate()
            assert target.returncode == (-signal.SIGKILL if victim == "target" else 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_kill_of_record_from_its_very_start(capture, seed, spawn, runtime):
    moments, trace = random.Random(seed), Path("trace.loom")
    command = ["record", "-q", "--capture", capture, PYTHON, PROGRAMS / "patient.py"]
    for _ in range(KILLS):
        with leftovers.none(runtime):
            trace.unlink(missing_ok=True)
            job = spawn(support.STACKLOOM, *command, env=support.python_env())
            time.sleep(moments.uniform(0, moments.choice([0.02, 0.15, 0.6])))
            job.kill()
            job.wait()
            if trace.exists():
                assert not support.run_json("info")["complete"]
            # A command that was still held back never runs.
            if pid := job.stdout.readline():
                until(lambda pid=pid: leftovers.runs_freely(int(pid)))
                assert_well(job)
            else:
                assert not trace.exists()
            job.stdin.close()


def test_a_killed_export_leaves_no_file(spawn, runtime, spinner):
    def is_writing():
        return any(f"{Path.cwd()}/out/" in name for name in leftovers.descriptors(job.pid).values())

    os.mkdir("out")
    support.run("start", "s", "--pid", spinner)
    job = spawn(support.STACKLOOM, "export", "live:s", "--format", "loom", "-o", "out/t.loom")
    until(is_writing)
    job.kill()
    job.wait()
    assert os.listdir("out") == []


@pytest.fixture
def disk():
    """A file system of 256 KB."""
    support.need_root()
    folder = Path("disk").absolute()
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "none", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk, spare_pages):
    (disk / "filler").write_bytes(b"")
    (disk / "filler").write_bytes(bytes((os.statvfs(disk).f_bavail - spare_pages) * 4096))


@pytest.mark.parametrize("pages", size([2], range(1, 9)))
def test_a_full_disk_ends_the_session_and_nothing_else(capture, pages, disk, spawn, runtime):
    with leftovers.none(runtime) as watch:
        target = start_patient(spawn)
        support.run("start", "s", "--capture", capture, "-o", "disk/s.loom", "--pid", target.pid)
        recorder = recording.status("s")["pid"]
        watch(recorder)
        fill(disk, pages)
        until(lambda: recording.has_ended(recorder), seconds=60)
        assert "No space left" in support.run("stop", "s", status=1).stderr
        assert not support.run_json("info", "disk/s.loom")["complete"]
        until(lambda: leftovers.runs_freely(target.pid))
        assert_well(target)
        target.communicate()


def test_a_ring_that_does_not_fit_the_disk_can_be_saved_elsewhere(capture, disk, runtime, spinner):
    support.run("start", "s", "--capture", capture, "--memory", "--pid", spinner)
    (disk / "s.loom").write_bytes(recording.A_TRACE)
    fill(disk, 0)
    for command in "snapshot", "stop":
        assert "No space left" in support.run(command, "s", "-o", "disk/s.loom", status=1).stderr
    assert sorted(os.listdir(disk)) == ["filler", "s.loom"]
    assert (disk / "s.loom").read_bytes() == recording.A_TRACE
    support.run("stop", "s", "-o", "s.loom")
    assert support.run_json("info", "s.loom")["complete"]


@pytest.mark.parametrize(
    ("link", "target", "output", "status"),
    [
        ("t.loom", "roots/t.loom", "t.loom", 0),
        ("t.loom.old", "roots/t.loom", "t.loom", 0),
        ("traces", "roots", "traces/t.loom", 1),
        ("latest", "roots/t.loom", "roots-link", 1),
    ],
)
def test_root_follows_no_link_of_another_users(capture, link, target, output, status):
    support.need_root()
    os.mkdir("roots")
    Path("roots/t.loom").write_text("precious")
    os.symlink("latest", "roots-link")
    os.symlink(target, link)
    os.lchown(link, NOBODY, NOBODY)
    for _ in range(2):
        result = support.run("record", "--capture", capture, "-o", output, "true", status=status)
        assert (f"{link} is another user's link" in result.stderr) == bool(status)
    assert os.listdir("roots") == ["t.loom"] and Path("roots/t.loom").read_text() == "precious"


@pytest.mark.parametrize("spoilt", ["perf_map", "binary", "ring", "memory"])
def test_garbage_in_the_target_spoils_nothing_else(capture, spoilt):
    support.need_root()
    Path("spin.c").write_text("void spin(void) { for (volatile int n = 0; n < 2e7; n++); }")
    support.compile_program("spin.so", "spin.c", "-g", "-shared", "-fPIC")
    Path("secret").write_text("0 7fffffffffff only_root_may_read_this\n")
    os.chmod("secret", 0o600)
    command = [PYTHON, PROGRAMS / "garbage.py", spoilt, size(6, 200)]
    assert record(capture, *command, env=support.python_env()) == "done\n"
    support.run("report")
    assert "honest" in functions()
    assert "only_root" not in support.run("events", "--json").stdout
