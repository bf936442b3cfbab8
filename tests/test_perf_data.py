"""perf.data as a source, checked against perf and against what the workload does."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import support
from recordings import compile_native, perf, record
from support import folded, run, run_json


def samples_by_perf(path):
    return int(re.search(rb"SAMPLE events: +(\d+)", perf("report", "--stats", "-i", path))[1])


def share(stacks, *names):
    """Of the samples, those in which these frames follow one another."""
    wanted = f";{';'.join(names)};"
    matching = sum(count for stack, count in stacks if wanted in f";{';'.join(stack)};")
    return matching / sum(count for _, count in stacks)


@pytest.mark.parametrize(
    "kind", ["plain", "fp", "dwarf", "zstd", "threads", "group", "tracepoints"]
)
def test_samples_are_counted_as_perf_counts_them(recording, kind):
    info = run_json("info", recording(kind))
    assert (info["format"], info["complete"]) == ("perf.data", True)
    assert info["samples"] == samples_by_perf(recording(kind))
    assert "native" in [process["name"] for process in info["processes"]]


@pytest.mark.parametrize("kind", ["fp", "dwarf", "zstd", "threads"])
def test_stacks_have_their_callers_and_inlined_frames(recording, kind):
    stacks = folded(recording(kind))
    assert share(stacks, "main", "heavy", "spin", "inlined_loop") == pytest.approx(0.75, abs=0.15)
    assert share(stacks, "main", *["light"] * 4, "spin") == pytest.approx(0.25, abs=0.15)
    assert share(folded(recording(kind), "--no-inline"), "inlined_loop") == 0


def test_unwinding_crosses_a_signal_frame_to_the_root(recording):
    in_handler = [stack for stack, _ in folded(recording("signal")) if "on_signal" in stack]
    assert in_handler
    assert all(stack[1] == "_start" and "send_signal" in stack for stack in in_handler)


def test_a_stack_that_outgrew_its_copy_is_marked_and_counted(recording):
    assert share(folded(recording("cut")), "native", "[cut]") > 0.9
    assert "lack their outer frames" in run("report", recording("cut")).stderr


def test_a_32_bit_program_is_unwound():
    Path("small.c").write_text(
        "volatile long n; __attribute__((noinline)) void inner(void) { while (n < 3e7) n++; }"
        "__attribute__((noinline)) void outer(void) { inner(); n++; }"
        'void _start(void) { outer(); __asm__("mov $1, %eax; xor %ebx, %ebx; int $0x80"); }'
    )
    built = subprocess.run("cc -m32 -O2 -nostdlib -static -o small small.c".split())
    try:
        subprocess.run(["./small"], check=built.returncode == 0)
    except OSError:
        pytest.skip("this machine runs no 32-bit x86 programs")
    record("perf.data", "-e cpu-clock -c 1000000 --call-graph dwarf", "./small")
    assert share(folded("perf.data"), "_start", "outer", "inner") > 0.8


@pytest.mark.parametrize("flags", ["", "-z"])
def test_a_pipe_gives_what_its_saved_copy_gives(native, flags):
    data = record("-", f"-e cpu-clock -c 1000000 -g {flags}", native, "cpu")
    Path("saved").write_bytes(data)
    export = ["export", "--format", "folded", "-o", "-"]
    piped = run(*export, "-", input=data, text=False).stdout.decode()
    assert piped == run(*export, "saved").stdout
    assert "main;heavy;spin" in piped


def test_a_file_can_come_through_a_pipe(recording):
    info = run("info", "-", "--json", input=recording("fp").read_bytes(), text=False).stdout
    assert json.loads(info) == run_json("info", recording("fp"))


def test_what_a_killed_perf_wrote_is_read(native):
    support.need_root()
    command = [
        "perf",
        "record",
        "-e",
        "cpu-clock",
        "-c",
        "200000",
        "-g",
        "-m",
        "2",
        native,
        "endless",
    ]
    with subprocess.Popen(command, start_new_session=True) as recorder:
        deadline = time.monotonic() + 60
        while not (os.path.exists("perf.data") and os.path.getsize("perf.data") > 30000):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        os.killpg(recorder.pid, 9)
    assert not run_json("info", "perf.data")["complete"]
    assert share(folded("perf.data"), "main", "spin") > 0.8


def test_a_file_cut_anywhere_gives_its_start_or_a_message(recording):
    data, counts = recording("fp").read_bytes(), []
    for end in [8, 16, 100, 200, *range(1001, len(data), len(data) // 9)]:
        Path("cut").write_bytes(data[:end])
        result = run("info", "cut", "--json", status=None)
        if result.returncode:
            assert (result.returncode, "cut short" in result.stderr) == (1, True)
        else:
            assert not json.loads(result.stdout)["complete"]
            counts.append(json.loads(result.stdout)["samples"])
    assert counts == sorted(counts) and counts[-1] == samples_by_perf(recording("fp"))


@pytest.mark.parametrize("magic, kind", [(b"PERFFILE", "first-generation"), (b"2ELIFREP", "big-")])
def test_a_kind_of_file_that_cannot_be_read_is_named(magic, kind):
    Path("old.data").write_bytes(magic + bytes(200))
    assert kind in run("report", "old.data", status=1).stderr


@pytest.fixture
def program(monkeypatch):
    """A recorded program that the test may replace."""
    monkeypatch.setenv("PERF_BUILDID_DIR", os.path.abspath("cache"))
    path = compile_native("program")
    record("perf.data", "-e cpu-clock -c 1000000 -g", path, "cpu")
    return Path(path)


def test_a_rebuilt_binary_gives_no_names_until_the_recorded_one_is_found(program):
    copy = Path(f"root{program}")
    copy.parent.mkdir(parents=True)
    shutil.copy(program, copy)
    compile_native(program, "-O1")
    names = {frame for stack, _ in folded("perf.data") for frame in stack}
    assert not names & {"main", "spin", "heavy"}
    assert any(name.startswith("program+0x") for name in names)
    assert f"{program} is not the file that was recorded" in run("report", "perf.data").stderr

    assert share(folded("perf.data", "--symfs", "root"), "heavy") > 0.5
    perf("--buildid-dir", os.path.abspath("cache"), "buildid-cache", "--add", copy)
    assert share(folded("perf.data"), "heavy") > 0.5


def test_a_binary_rebuilt_since_a_recording_without_build_ids_gives_no_names():
    record("perf.data", "-e cpu-clock -c 1000000 -g -B", compile_native("program"), "cpu")
    assert share(folded("perf.data"), "heavy") > 0.5
    compile_native("program", "-O1")
    assert not {"main", "spin", "heavy"} & {frame for s, _ in folded("perf.data") for frame in s}


def test_a_stripped_function_is_one_row_until_its_debug_file_is_there(program):
    symbols = subprocess.check_output(["nm", program], text=True)
    start = int(re.search(r"(\w+) T spin$", symbols, re.M)[1], 16)
    subprocess.run(["objcopy", "--only-keep-debug", program, "names"], check=True)
    subprocess.run(["objcopy", "--strip-all", "--add-gnu-debuglink=names", program], check=True)
    os.rename("names", "elsewhere")
    assert share(folded("perf.data"), f"program+{start:#x}") > 0.8
    os.rename("elsewhere", "names")
    assert share(folded("perf.data"), "spin", "inlined_loop") > 0.8


@pytest.mark.parametrize(
    "version, option, graph",
    [("3.12", "perf", "dwarf,32768"), ("3.13", "perf_jit", "dwarf,32768"), ("3.15", "perf", "fp")],
)
def test_python_frames_come_from_perf_maps_and_jitdump(version, option, graph):
    Path("job.py").write_text(
        "import os\n"
        "def inner():\n    for _ in range(10**7): pass\n"
        "def outer(): inner()\n"
        "outer(); print(os.getpid())\n"
    )
    flags = f"-e cpu-clock -c 2000000 -k mono --call-graph {graph}"
    pid = int(record("perf.data", flags, support.interpreter(version), "-X", option, "job.py"))
    try:
        stacks = folded("perf.data")
    finally:
        for path in f"/tmp/perf-{pid}.map", f"/tmp/jit-{pid}.dump":
            Path(path).unlink(missing_ok=True)
    python = [([f.split(" (")[0] for f in stack if "(job.py" in f], n) for stack, n in stacks]
    assert share(python, "<module>", "outer", "inner") > 0.4


def test_waits_have_their_reasons_and_wakers(recording):
    waits = run_json("report", recording("waits"), "--view", "waits")["waits"]
    [read] = [wait for wait in waits if wait["reason"] == "pipe"]
    assert "ask" in read["stack"] and read["total_ns"] > 45e6
    assert read["waker"]["thread"] == "answerer" and "answer" in read["waker"]["stack"]
    sleeps = [wait for wait in waits if wait["reason"] == "sleep"]
    assert sum(wait["total_ns"] for wait in sleeps) > 59e6
    assert all(wait["woken_by"] != "thread" for wait in sleeps)


def test_only_one_of_several_events_stands_for_cpu_time(native):
    record("perf.data", "-e page-faults/period=1/,cpu-clock/period=1000000/", native, "cpu")
    counts = {
        t["name"].split("/")[0]: t["count"] for t in run_json("info", "perf.data")["event_types"]
    }
    cpu = ["report", "perf.data", "--view", "cpu"]
    assert run_json(*cpu)["total_ns"] == counts["cpu-clock"] * 1000000
    assert run_json(*cpu, "--event", "page-faults")["total_ns"] == counts["page-faults"]
    assert "cpu-clock" in run(*cpu, "--event", "cycles", status=1).stderr


def test_a_loom_copy_has_the_same_stacks(recording):
    run("export", recording("dwarf"), "--format", "loom", "-o", "copy.loom")
    assert folded("copy.loom") == folded(recording("dwarf"))


def test_every_public_recording_opens_with_the_counts_of_perf():
    corpus = support.shared("corpus/perf-data")
    for name, expected in json.loads((corpus / "expected.json").read_text())["files"].items():
        result = run("info", corpus / name, "--json")
        info = json.loads(result.stdout)
        assert expected["samples"] in (None, info["samples"]), name
        counts = {}
        for row in info["event_types"]:
            key = f"{row['provider']}:{row['name']}".removeprefix("perf:")
            counts[key] = counts.get(key, 0) + row["count"]
        assert all(counts.get(e["event"]) == e["samples"] for e in expected["events"] or []), name
        assert ("hardware trace" in result.stderr) == ("intel_pt" in name or "etm" in name), name


def test_the_cache_changes_no_name_and_is_private(recording, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    expected = folded(recording("dwarf"))
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    assert folded(recording("dwarf")) == expected
    tables = Path("cache/stackloom/tables")
    (kernel,) = tables.glob("kallsyms*")
    assert all(path.stat().st_mode & 0o077 == 0 for path in [tables, *tables.iterdir()])
    whole, inode = kernel.read_bytes(), kernel.stat().st_ino
    assert folded(recording("dwarf")) == expected
    # Any device that comes or goes meanwhile makes a new table.
    assert kernel.stat().st_ino == inode or kernel.read_bytes() != whole

    for path in tables.iterdir():
        path.write_bytes(path.read_bytes().replace(b"sys", b"bad"))
    assert folded(recording("dwarf")) == expected
    assert b"do_badcall" not in kernel.read_bytes()
