"""`--heap`: sampled allocations and page faults, against programs whose bytes are known."""

import glob
import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import cgroups
import pytest
import support
from provider_support import PROGRAMS
from recording_support import PYTHON, until

MB = 1 << 20
HOARD = support.WORKLOADS / "hoard.py"
# It keeps 8 MB of strings for each line that it is sent, and says when it has.
ON_REQUEST = """
import sys
kept = []
def grow():
    kept.append([str(number).zfill(200) for number in range(32_000)])
def churn():
    for _ in range(400):
        bytes(200_000)
print("up", flush=True)
for line in sys.stdin:
    {"grow": grow, "churn": churn, "clear": kept.clear}[line.strip()]()
    print("done", flush=True)
"""
GROWN = 32_000 * (sys.getsizeof("0" * 200) + 8)


def by_function(weight, *args):
    """The bytes under each function."""
    totals = Counter()
    for frames, count in support.folded(*args, "--weight", weight):
        totals.update(dict.fromkeys({frame.split(" (")[0] for frame in frames}, count))
    return totals


def record(*command, flags=(), **options):
    return support.run("record", "--heap", *flags, "--", *command, **options)


def heap_of(pid, *args):
    processes = support.run_json("report", *args, "--view", "memory")["processes"]
    return next(process for process in processes if process["pid"] == pid)


def ask(process, *requests):
    for request in requests:
        print(request, file=process.stdin, flush=True)
        assert process.stdout.readline() == "done\n"


@pytest.fixture
def start_program(spawn):
    """Starts ON_REQUEST, behind some other words."""

    def start(*before):
        program = spawn(*before, PYTHON, "-c", ON_REQUEST)
        assert program.stdout.readline() == "up\n"
        return program

    return start


@pytest.fixture(scope="module")
def hoard(tmp_path_factory):
    """A recording of the workload by the kernel capture, and its truth."""
    support.need_root()
    path = tmp_path_factory.mktemp("hoard") / "hoard.loom"
    result = record(support.interpreter("system"), HOARD, flags=["--capture", "kernel", "-o", path])
    return path, json.loads(result.stdout)


@pytest.fixture(scope="module")
def allocators(tmp_path_factory):
    path = tmp_path_factory.mktemp("allocators") / "allocators"
    return support.compile_program(path, PROGRAMS / "allocators.cc", "-std=c++17", "-pthread")


def jemalloc():
    found = glob.glob("/usr/lib/*/libjemalloc.so.2")
    return found[0] if found else support.missing("libjemalloc2")


def check_hoard(truth, *args):
    live = by_function("live", *args, "--pid", truth["pid"])
    for name, size in truth["leaked"].items():
        assert live[name] == pytest.approx(size, rel=0.15), name
    # Its header and the object that owns it may be sampled too.
    assert 0 <= live["keep_table"] - truth["keep_table"] < 0.01 * truth["keep_table"]
    assert live["churn"] < 0.03 * (live["<module>"] - live["reserve"])
    assert live["spike"] < MB
    return live


@support.sampled
@pytest.mark.parametrize("python", ["3.9", "3.12", "3.14t"], indirect=True)
def test_live_bytes_are_those_that_the_program_holds(python):
    result = record(python, HOARD, 0.75, flags=["--capture", "portable"])
    check_hoard(json.loads(result.stdout))
    assert "allocat" not in result.stderr


@pytest.mark.exhaustive
@support.sampled
@pytest.mark.parametrize("flags", ["-Xutf8", "-Xdev"])
def test_every_interpreter_and_allocator(python, flags):
    check_hoard(json.loads(record(python, flags, HOARD, 0.75).stdout))


@pytest.mark.exhaustive
@support.sampled
def test_tracemalloc_beside_it(python):
    truth = json.loads(record(python, "-Xtracemalloc", HOARD, 0.5).stdout)
    live, leaked = by_function("live", "--pid", truth["pid"]), truth["leaked"]
    assert live["keep_table"] == pytest.approx(truth["keep_table"], rel=0.02)
    assert live["leak_buffer"] == pytest.approx(leaked["leak_buffer"], rel=0.15)
    # For each string of 105 or 113 bytes, tracemalloc itself allocates 48 and some buckets.
    assert leaked["leak_objects"] < live["leak_objects"] < 1.8 * leaked["leak_objects"]


def test_the_peak_and_the_allocated_bytes_include_what_was_freed(hoard):
    path, truth = hoard
    peak, allocated = by_function("peak", path), by_function("allocated", path)
    assert peak["spike"] == pytest.approx(truth["spike"], rel=0.01)
    assert peak["leak_objects"] == 0
    assert allocated["churn"] > 5 * allocated["leak_objects"] > 0


def test_the_memory_view_names_the_leaks_and_calls_no_reservation_resident(hoard):
    path, truth = hoard
    process = heap_of(truth["pid"], path)
    heap = process["heap"]
    assert [line["function"] for line in heap["lines"] if line["is_mapping"]][0] == "reserve"
    assert heap["mapped_bytes"] >= truth["reserve"] > process["peak_resident_bytes"]
    assert {leak["place"].split()[0] for leak in heap["leaks"]} == set(truth["leaked"])
    explanation = heap["explanation"]
    assert explanation["heap_bytes"] < truth["reserve"]
    assert explanation["unexplained_bytes"] < 0.3 * explanation["resident_bytes"]
    assert "perhaps untouched" in support.run("report", path, "--view", "memory").stdout


def test_faults_tell_who_touched_and_who_copied(hoard):
    path, truth = hoard
    touched, copied = by_function("touched", path), by_function("copied", path)
    assert copied["read_inherited"] == pytest.approx(truth["copied"], rel=0.15)
    assert touched["keep_table"] == pytest.approx(truth["keep_table"], rel=0.15)
    assert touched["reserve"] < MB and touched["read_inherited"] < MB
    assert copied["keep_table"] < MB


def test_a_huge_page_counts_for_its_size():
    support.need_root()
    program = """
import mmap, os
def touch(pages):
    for offset in range(0, len(pages), 4096):
        pages[offset] = 1
pages = mmap.mmap(-1, 64 << 20, flags=mmap.MAP_PRIVATE)
if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
    pages.madvise(mmap.MADV_HUGEPAGE)
touch(pages)
"""
    record(PYTHON, "-c", program, flags=["--capture", "kernel"])
    assert by_function("touched")["touch"] == pytest.approx(64 * MB, rel=0.1)


def test_the_weights_agree_in_every_reader(hoard):
    path, truth = hoard
    live = by_function("live", path)["leak_buffer"]
    lines = support.run_json("report", path, "--weight", "live", "--by", "own-line")["own_lines"]
    assert sum(line["self_amount"] for line in lines if line["name"] == "leak_buffer") == live

    support.run("export", path, "-f", "parquet", "-o", "tables")
    query = (
        "SELECT sum(live_bytes) FROM 'tables/memory/*.parquet' WHERE own_function = 'leak_buffer'"
    )
    assert support.package("duckdb").sql(query).fetchall() == [(live,)]

    record(PYTHON, "-c", "pass", flags=["-o", "idle.loom"])
    diff = support.run_json("diff", "idle.loom", path, "--weight", "live")
    grown = {change["name"]: change["total_delta_ns"] for change in diff["functions"]}
    assert (diff["unit"], grown["leak_buffer"]) == ("bytes", live)


def test_a_trace_without_them_names_the_flag():
    old = support.ROOT / "tests" / "fixtures" / "version-1.loom"
    for weight in ["live", "copied"]:
        assert "--heap" in support.run("report", old, "--weight", weight, status=1).stderr


@support.sampled
@pytest.mark.parametrize("allocator", ["glibc", "jemalloc"])
def test_each_way_to_allocate_in_a_program_without_python(allocators, allocator):
    environment = {**os.environ, "LD_PRELOAD": jemalloc() if allocator == "jemalloc" else ""}
    bare = subprocess.run([allocators], capture_output=True, text=True, env=environment, check=True)
    result = record(allocators, env=environment)
    assert result.stdout == bare.stdout
    kept, live = json.loads(result.stdout)["kept"], by_function("live")
    exact = "calloc memalign aligned_alloc posix_memalign realloc mmap mremap".split()
    for name in [*(f"by_{name}" for name in exact), "on_small_stack", "in_coroutine"]:
        assert kept <= live[name] < 1.02 * kept, name
    for name in ["by_malloc", "by_new"]:
        assert live[name] == pytest.approx(kept, rel=0.15), name
    assert live["hand_over"] < kept / 4
    # The allocator's own mappings are not counted beside its blocks.
    assert live["main"] < 9.5 * kept


def test_numpy_has_native_frames_below_the_line_that_called_it(libraries, python):
    record(python, "-c", "import numpy\ndef load(): return numpy.ones(4 << 20)\narray = load()")
    rows = [row for row in support.folded("--weight", "live") if "load (<string>:2)" in row[0]]
    frames, size = max(rows, key=lambda row: row[1])
    names = [frame.split(" (")[0] for frame in frames]
    assert size == 32 * MB
    assert names.index("load") < names.index("ones") < len(names) - 1
    assert not any("stackloom" in frame for frame in frames)


@pytest.mark.exhaustive
@support.sampled
def test_a_leak_of_tensors_is_named_although_the_import_takes_most_samples(job_python):
    Path("train.py").write_text(
        "import os, time, torch\n"
        "def remember(): return torch.ones(MB // 4)\n"
        "MB, kept = 1 << 20, []\n"
        "for _ in range(100): kept.append(remember()), time.sleep(0.02)\n"
        "os._exit(3)"
    )
    record(job_python, "train.py", status=3)
    assert by_function("live")["remember"] == pytest.approx(100 * MB, rel=0.02)
    (process,) = support.run_json("report", "--view", "memory")["processes"]
    assert [leak["function"] for leak in process["heap"]["leaks"]] == ["remember"]


def test_a_private_allocator_is_named():
    support.package("pyarrow")
    program = "import pyarrow; buffer = pyarrow.allocate_buffer(64 << 20)"
    assert "ARROW_DEFAULT_MEMORY_POOL=system" in record(PYTHON, "-c", program).stderr


def test_exec_frees_the_heap_and_the_new_program_is_sampled():
    later = "def after(): return bytes(8 << 20)\nkept = after()"
    first = "import os, sys\ndef before(): return bytes(16 << 20)\nkept = before()\n"
    record(PYTHON, "-c", first + f"os.execv(sys.executable, ['python', '-c', {later!r}])")
    live = by_function("live")
    assert (live["before"], live["after"] // MB) == (0, 8)
    assert by_function("peak")["before"] // MB == 16


@support.sampled
def test_tracemalloc_works_beside_it(python):
    program = """
import tracemalloc
def keep(): return [str(number).zfill(200) for number in range(32_000)]
tracemalloc.start()
first = keep()
print(tracemalloc.get_traced_memory()[0])
tracemalloc.stop()
second = keep()
"""
    traced = int(record(python, "-c", program).stdout)
    assert traced == pytest.approx(GROWN, rel=0.1)
    # tracemalloc's own tables are allocated under the same line, and are gone once it stops.
    assert by_function("live")["keep"] == pytest.approx(2 * traced, rel=0.2)


@support.sampled
def test_a_program_samples_itself_with_what_it_imports_later(libraries, python):
    program = """
import stackloom
def before(): return bytes(16 << 20)
def freed(): return bytes(24 << 20)
def objects(): return [str(number).zfill(200) for number in range(32_000)]
def array():
    import numpy
    return numpy.ones(4 << 20)
kept = [before()]
with stackloom.record(heap=True):
    freed()
    kept += [objects(), array()]
"""
    environment = support.python_env()
    environment["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    subprocess.run([python, "-c", program], env=environment, check=True)
    live = by_function("live")
    assert (live["before"], live["freed"] // MB, live["ones"] // MB) == (0, 0, 32)
    assert live["objects"] == pytest.approx(GROWN, rel=0.25)
    assert by_function("allocated")["freed"] // MB == 24


@support.sampled
@pytest.mark.parametrize("way", ["--heap", "enable"])
def test_a_dormant_sampler_is_switched_on_and_off(start_program, runtime, way):
    program = start_program(support.STACKLOOM, "preload", "--")
    ask(program, "grow")
    flags = ["--heap"] if way == "--heap" else []
    support.run("start", "heap", "-o", "trace.loom", *flags, "--pid", program.pid)
    if way == "enable":
        support.run("enable", "heap", "Heap")
    # It notices the recorder as it allocates.
    ask(program, "churn", "grow", "clear", "grow")
    support.run("disable", "heap", "Heap")
    ask(program, "grow")
    support.run("stop", "heap")
    assert by_function("live")["grow"] == pytest.approx(GROWN, rel=0.25)
    # Twice, with the numbers, their digits and the growing list, which come and go.
    assert 2 * GROWN < by_function("allocated")["grow"] < 4.5 * GROWN
    ask(program, "clear", "grow")


@support.sampled
def test_a_process_without_the_sampler_gets_faults_and_advice(start_program, runtime):
    support.need_root()
    program = start_program()
    support.run("start", "heap", "-o", "trace.loom", "--heap", "--pid", program.pid)
    ask(program, "grow")
    support.run("stop", "heap")
    assert by_function("touched")["grow"] == pytest.approx(GROWN, rel=0.25)
    assert "stackloom preload" in support.run("report", "--weight", "live", status=1).stderr


@support.sampled
def test_a_wrapped_ring_knows_what_is_alive(start_program, runtime):
    program = start_program(support.STACKLOOM, "preload", "--")
    ring = ["--memory", "--ring-size", "0.0625"]
    support.run("start", "heap", *ring, "--heap", "--pid", program.pid)
    ask(program, "churn", "grow")

    def has_wrapped():
        ask(program, *["churn"] * 5)
        support.run("snapshot", "heap", "-o", "trace.loom")
        return by_function("allocated")["grow"] == 0

    until(has_wrapped)
    assert by_function("live")["grow"] == pytest.approx(GROWN, rel=0.25)


@support.sampled
def test_the_oom_rule_saves_what_held_the_memory(start_program, runtime):
    program = start_program(support.STACKLOOM, "preload", "--")
    with cgroups.limited("memory", [program.pid], 64 * MB):
        flags = ["--memory", "--snapshot-on", "oom", "--heap"]
        support.run("start", "heap", *flags, "--pid", program.pid)
        ask(program, "churn")
        program.stdin.write("grow\n" * 100)
        program.stdin.flush()
        assert program.wait() == -signal.SIGKILL
        (snapshot,) = until(lambda: list(Path().glob("heap-*.loom")))
    assert 48 * MB < by_function("live", snapshot)["grow"] < 80 * MB
    finding = support.run_json("report", snapshot)["findings"][0]
    assert finding["kind"] == "killed"
    assert "OOM killer" in finding["text"] and "grow (<string>:5) held" in finding["text"]


def test_a_profile_s_heap_collector_turns_it_on():
    Path("heap.wprp").write_text("""<WindowsPerformanceRecorder Version="1.0"><Profiles>
<HeapEventCollector Id="C" Name="Heap"/><HeapEventProvider Id="P"/>
<Profile Id="Heap.Verbose.File" Name="Heap" DetailLevel="Verbose" LoggingMode="File">
<Collectors><HeapEventCollectorId Value="C"><HeapEventProviders>
<HeapEventProviderId Value="P"/></HeapEventProviders></HeapEventCollectorId></Collectors>
</Profile></Profiles></WindowsPerformanceRecorder>""")
    program = "def keep(): return bytes(8 << 20)\nkept = keep()"
    support.run("record", "--profile", "heap.wprp", "--", PYTHON, "-c", program)
    assert by_function("live")["keep"] // MB == 8


@pytest.mark.exhaustive
def test_some_of_cpython_s_own_tests_pass_as_they_do_without_it():
    names = "tracemalloc mmap fork1 gc weakref generators threading_local ctypes bytes exceptions"
    command = [support.interpreter("3.13"), "-m", "test", *(f"test_{n}" for n in names.split())]
    bare = subprocess.run(command, capture_output=True, text=True)
    sampled = record(*command, status=bare.returncode, timeout=600)
    totals = [line for line in bare.stdout.splitlines() if line.startswith("Total test")]
    assert totals and all(line in sampled.stdout for line in totals)
