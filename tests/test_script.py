"""`stackloom script`, with the installed perf as the oracle."""

import ast
import os
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
import support
from perf_oracle import (
    HANDLERS,
    assert_same,
    handler,
    handler_python,  # noqa: F401 (a fixture)
    ours,
    theirs,
    with_allowances,
)
from recordings import perf, record
from support import run

pytestmark = pytest.mark.usefixtures("handler_python")


def stock(name):
    folder = perf("--exec-path").decode().strip()
    path = Path(folder, "scripts", "python", f"{name}.py")
    return path if path.exists() else support.missing("perf's own scripts")


@pytest.mark.parametrize("kind", ["plain", "fp", "dwarf", "cut", "zstd", "group", "tracepoints"])
def test_every_key_equals_perfs(recording, kind):
    assert_same(recording(kind), HANDLERS / "every_key.py")


@pytest.mark.parametrize(
    "kind, flags",
    [
        ("fp", "-G"),
        ("fp", "--max-stack 2"),
        ("dwarf", "--max-stack 2"),
        ("dwarf", "--no-inline"),
        ("plain", "--symbols spin,main"),
        ("plain", "--dsos native"),
        ("plain", "--cpu 1"),
        ("plain", "--time 10%/2,10%/5"),
        ("plain", "--time 50%-70%"),
        ("tracepoints", "--comms answerer"),
    ],
)
def test_flags_do_what_perfs_do(recording, kind, flags):
    assert_same(recording(kind), HANDLERS / "every_key.py", flags=flags.split())


def test_times_and_threads_select_what_perf_selects(recording):
    script = handler("def process_event(e): print(e['sample']['tid'], e['sample']['time'])")
    rows = [line.split() for line in theirs(recording("fp"), script).splitlines()]
    start, stop = (f"{time[:-9]}.{time[-9:]}" for _, time in (rows[10], rows[30]))
    for flags in f"--time {start},{stop}", f"--time ,{stop}", f"--tid {rows[0][0]}":
        assert_same(recording("fp"), script, flags=flags.split())


def test_a_stack_that_perf_stops_early_is_whole_here():
    Path("deep.c").write_text(
        # perf stops at code that has no unwind tables, although it keeps a frame pointer.
        "volatile long sum;\n"
        "void leaf(void) { for (long i = 0; i < 50000000; i++) sum += i; }\n"
        "void bare(void);\n"
        "int main(void) { bare(); return 0; }\n"
    )
    Path("bare.c").write_text("void leaf(void); void bare(void) { leaf(); leaf(); }")
    flags = ["-c", "-fno-omit-frame-pointer", "-fno-asynchronous-unwind-tables"]
    bare = support.compile_program("bare.o", "bare.c", *flags)
    program = support.compile_program("deep", "deep.c", bare)
    record("deep.data", "-e cpu-clock -c 1000000 --call-graph dwarf", program)
    folded = ours("deep.data", HANDLERS / "fold_callchain.py").splitlines()
    in_leaf = [line for line in folded if ";leaf " in line]
    assert in_leaf and all(re.match(r"deep;_start;.*;main;bare;leaf ", line) for line in in_leaf)
    assert_same("deep.data", HANDLERS / "every_key.py", most_stopped=1)


def test_cpp_names_equal_perfs():
    program = support.compile_program(
        "templates", support.ROOT / "tests/programs/templates.cc", "-O0"
    )
    record("cpp.data", "-e cpu-clock -c 1000000 -g", program)
    assert "Pipe::run<Phase>" in ours("cpp.data", HANDLERS / "fold_callchain.py")
    assert_same("cpp.data", HANDLERS / "fold_callchain.py")


def test_counters_of_perf_stat_equal_perfs(native):
    support.need_root()
    perf("stat", "record", "-o", "stat.data", "-I", 50, "-e", "cpu-clock,faults:u", native, "cpu")
    assert_same("stat.data", HANDLERS / "every_key.py")


def test_a_handler_that_keeps_and_changes_events_sees_what_it_would_under_perf(
    recording, python, monkeypatch
):
    modules = Path(support.python_env()["PYTHONPATH"], "stackloom").glob("_native.cpython-314t*")
    if "3.14t" in python and not any(module.exists() for module in modules):
        support.missing("free-threaded Python's module: run python/develop.sh")
    monkeypatch.setenv("STACKLOOM_PYTHON", python)
    assert_same(recording("fp"), HANDLERS / "meddle.py")


def test_data_sources_are_described_as_by_perf(recording):
    data, chance = recording("group").read_bytes(), Random(1)
    first, *rest = data.split(struct.pack("<Q", 128933429281))
    # With many bits set, the text overflows a buffer of perf's.
    sources = [sum(1 << bit for bit in chance.sample(range(45), 4)) for _ in rest]
    assert sources
    Path("patched").write_bytes(
        first + b"".join(struct.pack("<Q", s) + r for s, r in zip(sources, rest))
    )
    assert_same("patched", handler("def process_event(e): print(e['sample']['datasrc_decode'])"))


def test_the_context_gives_lines_and_instructions_as_perf_does(recording):
    script = handler(
        "from perf_trace_context import *\n"
        "def process_event(event):\n"
        "    if event.get('symbol') == 'spin':\n"
        "        for ask in perf_sample_srcline, perf_sample_srccode, perf_sample_insn:\n"
        "            print(ask(perf_script_context))\n"
    )
    assert_same(recording("plain"), script)


@pytest.mark.parametrize(
    "name, kind, args",
    [
        ("stackcollapse", "fp", ""),
        ("stackcollapse", "dwarf", "-- --include-tid --kernel"),
        ("flamegraph", "fp", "-- -f json -o -"),
        ("syscall-counts", "tracepoints", ""),
        ("syscall-counts-by-pid", "tracepoints", "native"),
        ("failed-syscalls-by-pid", "tracepoints", ""),
        ("futex-contention", "tracepoints", ""),
        ("compaction-times", "tracepoints", ""),
        ("mem-phys-addr", "group", ""),
    ],
)
def test_stock_scripts_print_what_they_print_under_perf(recording, name, kind, args):
    assert_same(recording(kind), stock(name), *args.split())


def test_the_stock_script_that_uses_event_classes(recording):
    text = stock("event_analyzing_sample").read_text()
    assert_same(recording("plain"), handler(text.replace("/dev/shm/perf.db", ":memory:")))


@pytest.mark.parametrize("name", ["count_by_symbol", "fold_callchain"])
@pytest.mark.parametrize("kind", ["fp", "dwarf"])
def test_the_benchmarks_handlers_print_what_they_print_under_perf(recording, name, kind):
    assert_same(recording(kind), HANDLERS / f"{name}.py")


@pytest.mark.parametrize(
    "name, expected",
    [("net_dropmonitor", "udp"), ("netdev-times", "  lo "), ("check-perf-trace", "GFP_")],
)
def test_stock_scripts_survive_new_fields(recording, name, expected):
    assert expected in ours(recording("tracepoints"), stock(name))


@pytest.mark.parametrize("last", ["", ", perf_sample_dict"])
def test_fields_go_to_parameters_by_name(recording, last):
    common = "name, context, cpu, s, ns, pid, comm, chain"
    by_name = (
        f"def sched__sched_switch({common}, next_pid, prev_comm{last}): print(next_pid, prev_comm)"
    )
    found = ours(recording("tracepoints"), handler(by_name))
    by_position = f"def sched__sched_switch({common}, *fields): print(fields[5], fields[0])"
    assert found == theirs(recording("tracepoints"), handler(by_position)) != ""


def test_a_parameter_that_fits_no_field_is_named(recording):
    script = handler("def sched__sched_switch(a, b, c, d, e, f, g, h, colour): pass")
    message = run("script", "-i", recording("tracepoints"), "-s", script, status=1).stderr
    assert "colour" in message and "prev_comm" in message


def test_arguments_arrive_as_under_perf(recording):
    script = handler("import sys; print(sys.argv, __name__, sys.path[0])")
    for args in ["a", "b"], ["--", "-x"], ["a", "--", "-b"], ["a", "-G"]:
        assert_same(recording("plain"), script, *args)


def test_an_exception_gives_a_traceback_and_the_event(recording):
    script = handler("def process_event(event):\n    1 / 0\ndef trace_end(): print('end')")
    result = run("script", "-i", recording("plain"), "-s", script, status=1)
    assert re.findall(r'File "(.*)", line (\d+)', result.stderr) == [("handler.py", "2")]
    assert "ZeroDivisionError" in result.stderr and not result.stdout
    assert re.search(r"cpu-clock at \d+\.\d{9} in native \(pid \d+", result.stderr)


@pytest.mark.parametrize(
    "text, status, message",
    [
        ("def process_event(event): raise SystemExit(7)", 7, ""),
        ("def broken(:", 1, "SyntaxError"),
        ("perf_db_export_mode = True", 1, "parquet"),
    ],
)
def test_endings(recording, text, status, message):
    assert message in run("script", "-i", recording("plain"), handler(text), status=status).stderr


def test_a_missing_source_or_handler_is_named(recording):
    result = run("script", "-s", handler("print('ran')"), status=1)
    assert "trace.loom" in result.stderr and not result.stdout
    assert "gone.py" in run("script", "-i", recording("plain"), "-s", "gone.py", status=1).stderr
    run("script", status=2)


def test_an_interrupt_ends_the_reading_but_not_the_handler(recording):
    script = handler(
        "import os\n"
        f"def process_event(event): print('event'); os.kill(os.getpid(), {signal.SIGINT.value})\n"
        "def trace_end(): print('end')"
    )
    restore = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    assert ours(recording("plain"), script, **restore) == "event\nend\n"


def test_a_closed_pipe_ends_it_quietly(recording):
    command = [support.STACKLOOM, "script", "-i", recording("fp"), HANDLERS / "every_key.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        job.stdout.close()
        assert (job.stderr.read(), job.wait()) == (b"", 0)


def test_a_thread_name_that_is_not_utf8(recording):
    output = ours(recording("latin-1"), handler("def process_event(e): print(ascii(e['comm']))"))
    assert r"'caf\ufffd'" in output


def test_a_pipe_from_perf(native):
    data = record("-", "-e cpu-clock -c 1000000 -g", native, "cpu")
    script = with_allowances(stock("stackcollapse"), {})
    expected = perf("script", "-i", "-", "-s", script, input=data)
    assert ours("-", script, input=data, text=False) == expected


def test_the_starting_script_runs_here_and_under_perf(recording):
    Path("perf-script.py").write_text("mine")
    run("script", "-i", recording("tracepoints"), "-g", "python")
    assert Path("perf-script.py.old").read_text() == "mine"
    assert "def sched__sched_switch(" in Path("perf-script.py").read_text()
    assert_same(recording("tracepoints"), "perf-script.py")


def test_handlers_run_in_the_active_environment(recording, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "own"], check=True)
    monkeypatch.delenv("STACKLOOM_PYTHON")
    monkeypatch.setenv("VIRTUAL_ENV", os.path.abspath("own"))
    prefix = ours(recording("plain"), handler("import sys; print(sys.prefix)"))
    assert prefix.strip() == os.path.abspath("own")


def test_public_recordings_give_the_calls_that_perf_makes():
    corpus = support.shared("corpus/perf-data")
    for name in "branch-4.14", "branch_stack_spec", "weight_struct", "piped.target.throttled-3.4":
        # The kernel symbols of this machine are not the recording's, though perf uses them.
        script = handler(
            "def process_event(e):\n"
            "    sample = {k: v for k, v in e['sample'].items() if k != 'values'}\n"
            "    print(e['ev_name'], e['comm'], sample, e['iregs'])\n"
            "    print([{k: v for k, v in b.items() if 'dso' not in k} for b in e['brstack']])\n"
            "    print([(b['pred'], b['in_tx'], b['abort']) for b in e['brstacksym']])\n"
            "def throttle(*arguments): print(arguments)\n"
        )
        assert_same(corpus / f"quipper/perf.data.{name}", script, flags=["-f"])


def test_a_loom_trace_gives_python_frames_with_their_lines():
    support.record_workload(sys.executable, "split", scale=0.3)
    workload = ast.parse((support.WORKLOADS / "split.py").read_text())
    functions = {node.name: node for node in workload.body if isinstance(node, ast.FunctionDef)}
    script = handler(
        "def process_event(event):\n"
        "    for frame in event['callchain']:\n"
        "        if frame.get('sym_srcline', '').startswith('split.py:'):\n"
        "            print(frame['sym']['name'], frame['sym_srcline'][9:])\n"
    )
    rows = {tuple(line.split()) for line in run("script", script).stdout.splitlines()}
    lines = [(functions[name], int(line)) for name, line in rows if name in functions]
    assert lines and all(node.lineno <= line <= node.end_lineno for node, line in lines)
    assert f";{lines[0][0].name}" in ours("trace.loom", stock("stackcollapse"))


def test_a_loom_traces_switches_and_wakes_suit_the_schedulers_handlers(native):
    support.need_root()
    run("record", "--capture", "kernel", "--", native, "waits")
    script = handler(
        "def sched__sched_switch(n, c, cpu, s, ns, pid, comm, chain, prev_comm, prev_state):\n"
        "    print('switch', prev_comm, prev_state)\n"
        "def sched__sched_wakeup(n, c, cpu, s, ns, pid, waker, chain, comm):\n"
        "    print(waker, 'woke', comm)\n"
        "def context_switch(*arguments): print('out' if arguments[7] else 'in')\n"
    )
    lines = set(ours("trace.loom", script).splitlines())
    assert {"switch answerer 1", "answerer woke native", "out", "in"} <= lines
    run("script", "-g", "python")
    assert "System__CSwitch" in ours("trace.loom", "perf-script.py")


def test_fields_that_only_some_events_have_go_by_name():
    source = "import stackloom as s; s.mark('a', rows=1); s.mark('b', cost=2); s.mark('c')"
    run("record", "--", sys.executable, "-c", source, env=support.python_env())
    (mark,) = {(e["provider"], e["name"]) for e in support.events() if "phase" in e["fields"]}
    script = handler(
        f"def {'__'.join(mark)}(n, c, cpu, s, ns, pid, comm, chain, name, cost, rows):\n"
        "    print(name, cost, rows)\n"
    )
    assert ours("trace.loom", script) == "a None 1\nb 2 None\nc None None\n"
    run("script", "-g", "python")
    assert re.search(r"rows=1\b.*cost=None", ours("trace.loom", "perf-script.py"))


def test_a_live_session_gives_its_events_as_they_happen(live_native):
    script = handler(
        "def process_event(event):\n"
        "    if event.get('symbol') == 'spin': print(event['comm']); raise SystemExit\n"
    )
    assert ours(live_native, script) == "native\n"


def test_an_etl_file_gives_its_samples_and_events():
    source = support.shared("corpus/etl/net.4.5.2.x64.etl")
    script = handler(
        "counts = [0, 0]\n"
        "def process_event(event): counts[0] += 1\n"
        "def trace_unhandled(name, context, fields): counts[1] += len(fields) > 6\n"
        "def trace_end(): print(counts[0], counts[1] > 0)\n"
    )
    assert ours(source, script) == f"{support.run_json('info', source)['samples']} True\n"
