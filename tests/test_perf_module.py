"""Scripts that import `perf`. Their oracle is a handler of the older kind, under the real perf."""

import ast
import errno
import json
import os
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import support
from perf_oracle import HANDLERS, assert_same_lines, handler, handler_python, ours, theirs  # noqa: F401
from recordings import perf, record
from support import run

pytestmark = pytest.mark.usefixtures("handler_python")


def program(text, callbacks="sample=on_sample", after=""):
    """A script that reads the source given with -i."""
    Path("program.py").write_text(
        f"import sys\nimport perf\n{text}\n"
        f"session = perf.session(perf.data(sys.argv[2]), {callbacks})\n"
        f"session.process_events()\n{after}\n"
    )
    return "program.py"


def python(text, *args, **options):
    command = [sys.executable, "-c", f"import stackloom.perf as perf\n{text}", *map(str, args)]
    result = subprocess.run(command, env=support.python_env(), capture_output=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.decode()


@pytest.mark.parametrize("kind", ["plain", "fp", "group", "tracepoints"])
def test_a_samples_attributes_equal_perfs_values_even_after_the_session(recording, kind):
    expected = theirs(recording(kind), HANDLERS / "handler_values.py")
    for args in [], ["--late"]:
        assert_same_lines(ours(recording(kind), HANDLERS / "module_values.py", *args), expected)


def test_dwarf_chains_are_a_handlers_without_inlined_frames(recording):
    expected = ours(recording("dwarf"), HANDLERS / "handler_values.py", flags=["--no-inline"])
    assert_same_lines(ours(recording("dwarf"), HANDLERS / "module_values.py"), expected)


def test_branch_stacks_equal_perfs():
    source = support.shared("corpus/perf-data/quipper/perf.data.branch-4.14")
    found = ours(source, HANDLERS / "module_values.py")
    expected = theirs(source, HANDLERS / "handler_values.py", flags=["-f"])
    branches = re.compile(r"^  \d+ \d+ (?:True|False).*", re.MULTILINE)
    assert branches.findall(found) == branches.findall(expected) != []


def test_a_tracepoints_fields_are_attributes_that_hide_the_samples_own(recording):
    script = handler(
        "import perf_trace_context as context\n"
        "def trace_unhandled(name, current, fields):\n"
        "    own = {k: v for k, v in fields.items() if not k.startswith('common_')}\n"
        "    own.update(common_pid=fields['common_pid'])\n"
        "    own.update(common_flags=context.common_flags(current))\n"
        "    print(own)\n"
    )
    expected = theirs(recording("tracepoints"), script)
    Path("expected").write_text(expected)
    script = program(
        "rows = map(eval, open('expected'))\n"
        "def on_sample(sample):\n"
        "    assert not hasattr(sample, 'colour')\n"
        "    print({name: getattr(sample, name) for name in next(rows)})"
    )
    assert ours(recording("tracepoints"), script) == expected
    assert "'prev_comm'" in expected


def test_samples_name_their_counters(recording):
    script = program("def on_sample(s): print(s.sample_id in s.evsel.ids, s.sample_stream_id)")
    assert set(ours(recording("group"), script).splitlines()) == {f"True {2**64 - 1}"}


def test_context_switches_equal_perfs(recording):
    script = handler(
        "def context_switch(time, cpu, pid, tid, a, b, c, is_out, is_preempted, *rest):\n"
        "    print(time, cpu, pid, tid, is_out, is_preempted, None)"
    )
    expected = theirs(recording("tracepoints"), script)
    script = program(
        "def on_switch(e):\n"
        "    assert e.type == perf.RECORD_SWITCH and isinstance(e, perf.switch_event)\n"
        "    flags = bool(e.misc & perf.RECORD_MISC_SWITCH_OUT), bool(e.misc & 1 << 14)\n"
        "    origin = e.sample_time, e.sample_cpu, e.sample_pid, e.sample_tid\n"
        "    print(*origin, *flags, e.next_prev_tid)",
        "context_switch=on_switch",
    )
    assert ours(recording("tracepoints"), script) == expected != ""


def test_counter_readings_are_those_that_perf_stored(native):
    support.need_root()
    perf("stat", "record", "-o", "stat.data", "-I", 50, "-e", "cpu-clock,faults:u", native, "cpu")
    data = Path("stat.data").read_bytes()

    def stored(kind, layout):
        header = re.escape(struct.pack("<IHH", kind, 0, 8 + struct.calcsize(layout)))
        found = (struct.unpack_from(layout, data, at.end()) for at in re.finditer(header, data))
        return [list(map(str, fields)) for fields in found]

    script = program(
        "def on_stat(e, name):\n"
        "    if e.type == perf.RECORD_STAT:\n"
        "        print(name, e.id, e.cpu, e.thread, e.val, e.ena, e.run)\n"
        "    else:\n"
        "        print(name, e.stat_round_type, e.time)",
        "stat=on_stat",
    )
    rows = [line.split() for line in ours("stat.data", script).splitlines()]
    assert [row[1:] for row in rows if row[0] != "None"] == stored(76, "<QIIQQQ") != []
    assert [row[1:] for row in rows if row[0] == "None"] == stored(77, "<QQ")
    assert {row[0] for row in rows} == {"cpu-clock", "faults:u", "None"}


def test_threads_are_found_as_they_are_at_the_event(recording):
    script = program(
        "seen = {}\ndef on_sample(s): seen[s.sample_tid] = session.find_thread(s.sample_tid)",
        after="print({t.comm(): (t.pid, t.tid, t.ppid) for t in seen.values()})\n"
        "assert session.find_thread(1, 1) is None and session.find_thread(0).comm() == 'swapper'",
    )
    threads = ast.literal_eval(ours(recording("tracepoints"), script))
    pid = threads["native"][0]
    assert threads["native"][1] == pid != threads["answerer"][1]
    assert threads["answerer"][::2] == (pid, pid)


def test_source_code_and_instructions_equal_perfs(recording):
    script = handler(
        "from perf_trace_context import *\n"
        "def process_event(event):\n"
        "    if event.get('symbol') == 'spin':\n"
        "        context = perf_script_context\n"
        "        print(perf_sample_srccode(context), perf_sample_insn(context))"
    )
    expected = theirs(recording("fp"), script)
    script = program(
        "def on_sample(s):\n"
        "    if s.symbol == 'spin':\n"
        "        print(s.srccode(), s.insn())\n"
        "        assert s.srccode(1) == (None, 0, None)\n"
        "        start = s.srccode(s.sample_ip - s.sym_offset)\n"
        "        assert start[0].endswith('native.c') and start[1] > 0"
    )
    assert ours(recording("fp"), script) == expected != ""


def test_the_tables_and_constants_are_those_of_the_kernels_headers():
    def defined(header, prefix):
        command = [support.tool("cc"), "-dM", "-E", "-include", header, "-"]
        macros = subprocess.check_output(command, input="", text=True)
        return {k: int(v) for k, v in re.findall(rf"#define {prefix}(\w+) (\d+)\n", macros)}

    calls = defined("asm/unistd.h", "__NR_")
    calls.pop("syscalls", None)
    errors = {"E" + name: number for name, number in defined("asm/errno.h", "E").items()}
    found = python(
        f"print({{name: perf.syscall_id(name) for name in {calls}}})\n"
        f"print({{perf.syscall_name(number): number for number in {list(calls.values())}}})\n"
        f"print({{perf.arch_strerrno(-number): number for number in {list(errors.values())}}})\n"
        "print({name: value for name, value in vars(perf).items() if name.isupper()})"
    )
    by_name, by_number, found_errors, constants = map(ast.literal_eval, found.splitlines())
    assert by_name == by_number == calls != {} and found_errors == errors
    assert errors["ENOENT"] == errno.ENOENT

    # These are perf's own, and no header of the kernel has them.
    known = [name for name in constants if not re.match("TYPE_CHECK|RECORD_STAT|CALL_RET|_", name)]
    checks = "".join(f'_Static_assert(PERF_{k} == {constants[k]}, "{k}");' for k in known)
    command = [support.tool("cc"), "-fsyntax-only", "-xc", "-include", "linux/perf_event.h", "-"]
    subprocess.run(command, input=checks, text=True, check=True)
    assert len(known) > 60


def test_other_machines_have_their_own_tables():
    found = python(
        "calls = (3, 3), (3, 62), (79, 183), (-1, 62), (1, 9)\n"
        "print([perf.syscall_name(*call) for call in calls])\n"
        "print(perf.arch_strerrno(9999), perf.arch_strerrno(0))"
    )
    assert found == "['read', 'close', 'newfstatat', None, None]\nNone None\n"


@pytest.mark.parametrize(
    "args, expected",
    [
        ("-s new.py -i x --help -G -- y", "-i x --help -G -- y"),
        ("-G --script=new.py --pid 3", "--pid 3"),
        ("-i a.data -s new.py -h", "-i a.data -h"),
        ("-s new.py -- -v", "-v"),
        ("new.py -i x", "-i x"),
        ("-s indirect.py -i x", "-i x"),
    ],
)
def test_a_script_gets_every_argument_after_its_name(args, expected):
    Path("new.py").write_text(
        "import sys, perf\ndef trace_begin(): perf.session().process_events()\nprint(*sys.argv[1:])"
    )
    Path("indirect.py").write_text("import new")
    assert run("script", *args.split()).stdout == expected + "\n"


def test_a_handler_that_imports_perf_keeps_its_rules(recording):
    script = handler(
        "import stackloom.perf as perf\ndef trace_end(): print(perf.arch_strerrno(2))\n"
    )
    assert run("script", "-s", script, "-i", recording("plain")).stdout == "ENOENT\n"


def test_the_commands_filters_apply_to_a_session(recording):
    script = program("def on_sample(s): print(s.symbol, s.callchain)")
    output = ours(recording("fp"), script, flags=["-G", "--symbols", "spin"])
    assert set(output.splitlines()) == {"spin None"}


@pytest.mark.parametrize(
    "call, message",
    [
        ("perf.evlist(perf.cpu_map(), perf.thread_map()).open()", "evlist.open needs live"),
        ("perf.evsel(type=perf.TYPE_SOFTWARE).open()", "evsel.open needs live"),
        ("perf.parse_metrics('TopdownL1')", "parse_metrics needs live"),
        ("perf.session(perf.data('-'), itrace='cr')", "instruction traces"),
        ("perf.session(perf.data('handler.py'))", "cannot read handler.py"),
    ],
)
def test_what_cannot_be_done_is_refused_in_one_line(call, message):
    error = run("script", "-s", handler(f"import perf\n{call}"), status=1).stderr
    assert message in error and error.count("\n") == 1


def test_call_return_is_refused_only_for_an_instruction_trace(recording):
    script = program("", "call_return=print")
    assert run("script", "-i", recording("plain"), "-s", script).stdout == ""
    traced = next(support.shared("corpus/perf-data").rglob("*intel_pt*"))
    assert "instruction traces" in run("script", "-i", traced, "-s", script, status=1).stderr


@pytest.mark.parametrize("job", ["symbols", "depths", "chains"])
def test_the_benchmarks_two_scripts_print_the_same(recording, job):
    expected = run("script", "-i", recording("fp"), "-s", HANDLERS / "handler_jobs.py", job).stdout
    result = run("script", "-i", recording("fp"), "-s", HANDLERS / "module_jobs.py", job)
    assert result.stdout == expected != ""


def test_an_exception_or_an_interrupt_leaves_process_events(recording):
    script = program("def on_sample(s): print('sample'); 1 / 0")
    result = run("script", "-i", recording("plain"), "-s", script, status=1)
    assert result.stdout == "sample\n" and "ZeroDivisionError" in result.stderr
    script = handler(
        "import os, sys, perf\n"
        f"def interrupt(sample): os.kill(os.getpid(), {signal.SIGINT.value})\n"
        "try: perf.session(perf.data(), sample=interrupt).process_events()\n"
        "except KeyboardInterrupt: print('interrupted')"
    )
    assert ours(recording("plain"), script) == "interrupted\n"


def test_any_program_can_import_it_and_read_a_pipe(native):
    data = record("-", "-e cpu-clock -c 1000000", native, "cpu")
    Path("pipe.data").write_bytes(data)
    samples = support.run_json("info", "pipe.data")["samples"]
    found = python(
        "import importlib.util, sys\n"
        "assert not importlib.util.find_spec('perf')\n"
        "for source, readings in (perf.data(fd=0), 1), (perf.data('pipe.data'), 2):\n"
        "    seen = []\n"
        "    session = perf.session(source, sample=seen.append)\n"
        "    for _ in range(readings): session.process_events()\n"
        "    print(len(seen), session.is_64_bit)",
        input=data,
    )
    assert found == f"{samples} True\n{2 * samples} True\n"


def test_a_loom_trace_gives_python_frames_and_only_the_events_that_are_named():
    source = (
        "import stackloom, time\n"
        "def busy():\n"
        "    while time.process_time() < 0.3: pass\n"
        "stackloom.mark('start', rows=[1, 2]); busy(); time.sleep(0.05)\n"
    )
    Path("app.py").write_text(source)
    run("record", "--", sys.executable, "app.py", env=support.python_env())
    Path("count.py").write_text(
        "import collections, json, perf\n"
        "counts, frames, marks = collections.Counter(), set(), []\n"
        "def on_sample(s):\n"
        "    counts[str(s.evsel)] += 1\n"
        "    frames.update((n.symbol, n.dso, n.line) for n in s.callchain or ())\n"
        "    if hasattr(s, 'rows'): marks.append([s.name, s.rows])\n"
        "perf.session(perf.data('perf.data'), sample=on_sample).process_events()\n"
        "print(json.dumps([counts, list(frames), marks]))"
    )
    counts, frames, _ = json.loads(run("script", "-s", "count.py").stdout)
    assert counts == {"evsel(cpu-clock)": support.run_json("info")["samples"]}
    assert ["busy", os.path.abspath("app.py"), 3] in frames
    (mark,) = {f"{e['provider']}:{e['name']}" for e in support.events() if "rows" in e["fields"]}
    marks = json.loads(run("script", "-s", "count.py", mark).stdout)[2]
    assert [name for name, _ in marks] == ["start"]


def test_a_loom_traces_switches_suit_a_script_for_the_schedulers_tracepoints(native):
    support.need_root()
    run("record", "--capture", "kernel", "--", native, "waits")
    script = program(
        "def on_sample(s):\n"
        "    if str(s.evsel) == 'evsel(sched:sched_switch)': print(s.prev_comm, s.prev_state)\n"
        "    if str(s.evsel) == 'evsel(sched:sched_waking)':\n"
        "        print(session.find_thread(s.sample_tid).comm(), 'woke', s.comm)",
        "on_sample, context_switch=lambda e: print(e.misc & perf.RECORD_MISC_SWITCH_OUT != 0)",
    )
    lines = set(ours("trace.loom", script).splitlines())
    assert {"answerer 1", "answerer woke native", "True", "False"} <= lines


def test_an_etl_file_gives_its_samples_and_on_request_all_events():
    source = support.shared("corpus/etl/net.4.5.2.x64.etl")
    samples = support.run_json("info", source)["samples"]
    counts = [
        int(ours(source, program("n = []", f"sample=lambda s: n.append(1){more}", "print(len(n))")))
        for more in ("", ", all_events=True")
    ]
    assert samples == counts[0] < counts[1]


def test_a_live_session_gives_its_samples_as_they_happen(live_native):
    script = program(
        "def on_sample(s):\n"
        "    if s.symbol == 'spin': print(session.find_thread(s.sample_tid).comm()); sys.exit()"
    )
    assert ours(live_native, script) == "native\n"
