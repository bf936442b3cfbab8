"""The command, the Python API, the viewer and the exports give one answer to one question."""

# ruff: noqa: F811 (imported fixtures are named again as arguments)

import os
import re
import socket
import subprocess
import sys
import time
import warnings
import xml.etree.ElementTree as ET
from collections import Counter
from pathlib import Path

import loomfile
import pytest
import support
import viewer_traces
from assembled import Program
from loomfile import MS, PYTHON
from test_python_api import stackloom  # noqa: F401 (fixture)
from viewer_support import WHOLE, ask, function_named, loaded_summary, viewing

SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(4, 24))]


def why_in_viewer(address, place):
    span = ask(address, "span", **place)
    interval = [span["start"], span["end"]]
    return ask(address, "why", track=span["owner"], range=interval, lane=place["lane"][0])


@pytest.mark.parametrize("seed", SEEDS)
def test_the_command_python_and_the_viewer_agree(stackloom, seed):
    path = viewer_traces.generated(seed).write("generated.loom")
    filters = [{}, {"tid": 10}, {"start": 0.1, "end": 0.45}, {"mark": "job"}][seed % 4]
    names = {"start": "from", "end": "to"}
    flags = [f"--{names.get(name, name)}={value}" for name, value in filters.items()]
    trace = stackloom.open(path).filter(**filters)

    def agreed(report, *command):
        """What the command and Python both answer."""
        source = os.path.abspath(path)
        assert report.to_dict() == support.run_json(*command, source, *flags)
        assert str(report) == support.run(*command, source, *flags).stdout.rstrip("\n")
        return report

    with viewing(path, "--no-open", *flags) as address:
        page = loaded_summary(address)
        findings = [finding["text"] for finding in agreed(trace.report(), "report").findings]
        assert findings and [finding["text"] for finding in page["findings"]] == findings

        for weight in "cpu", "off-cpu", "wall":
            cpu = agreed(trace.report(weight=weight), "report", "--weight", weight)
            expected = sorted((it.name, it.file, it.self_ns, it.total_ns) for it in cpu.functions)
            for inverted in False, True:
                selected = {**WHOLE, "weight": weight}
                rows = ask(address, "profile", selected=selected, inverted=inverted)["functions"]
                assert expected and expected == sorted(
                    (row["name"], row["file"], row["own"], row["total"]) for row in rows
                )

        groups = {group["name"]: group for group in page["slowest"]}
        marks = agreed(trace.report("marks"), "report", "--view", "marks").marks
        assert {mark.name for mark in marks} == groups.keys() - {"frames of shop"} != set()
        for mark in marks:
            figures = [groups[mark.name][key] for key in ("count", "total", "p50", "p99")]
            assert figures == [mark.count, mark.total_ns, mark.p50_ns, mark.p99_ns]

        # With --mark, `why` has its subject already.
        for name in groups if "mark" not in filters else ["job"]:
            if name == "frames of shop":
                why = agreed(trace.why(frame="worst"), "why", "--frame=worst")
            elif "mark" in filters:
                why = agreed(trace.why(), "why")
            else:
                why = agreed(trace.why(name), "why", f"--mark={name}")
            shown = why_in_viewer(address, groups[name]["place"])
            assert shown["nanos"] == why.duration_ns
            causes = re.findall(r"^(?:Cause|Also): (.*): [^:]*%$", str(why), re.MULTILINE)
            assert causes and [sentence for sentence, _ in shown["causes"]] == causes


def test_the_inverted_graph_keeps_a_wide_function_beside_a_thicket():
    trace = viewer_traces.Trace()
    main, wide, leaf = trace.python("main", "wide", "leaf")
    trace.burn(230, main, wide)
    for number in range(770):
        trace.burn(1, main, *[trace.frame(f"f{number}")] * 40, leaf)
    with viewing(trace.write("thicket.loom"), "--no-open") as address:
        profile = ask(address, "profile", selected=WHOLE, inverted=True)
    leaves = [
        (profile["functions"][box[1]]["name"], box[2]) for box in profile["boxes"] if not box[0]
    ]
    assert leaves == [("leaf", 770 * MS), ("wide", 230 * MS)]


def test_overlapping_requests_are_all_counted_and_the_slowest_is_found():
    with viewing(viewer_traces.overlapping_requests().write("many.loom"), "--no-open") as address:
        (group,) = loaded_summary(address)["slowest"]
        assert (group["count"], group["nanos"]) == (400, 75 * MS)
        assert ask(address, "span", **group["place"])["fields"] == [["id", "219"]]
        listed = ask(address, "ranges", key=group["key"], order="longest")
    assert listed["rows"][0]["description"] == "id=219"
    assert [bucket["count"] for bucket in listed["histogram"] if bucket["count"]] == [399, 1]


def test_the_worst_frame_of_a_presentmon_2_log_is_the_reports():
    # A frame's own time is its CPU's, which need not be the time between two rows.
    rows = [(0, 10), (10, 10), (20, 90), (30, 10), (90, 10), (100, 10)]
    heading = "Application,ProcessID,SwapChainAddress,CPUStartTime,FrameTime,CPUBusy,CPUWait\n"
    Path("log.csv").write_text(
        heading + "".join(f"game.exe,7,0x10,{at},{ms},1,{ms - 1}\n" for at, ms in rows)
    )
    (chain,) = support.run_json("report", "log.csv", "--view", "frames")["swapchains"]
    with viewing("log.csv", "--no-open") as address:
        (group,) = loaded_summary(address)["slowest"]
        frame = ask(address, "span", **group["place"])
    assert group["nanos"] == frame["nanos"] == chain["max_ns"] == 90 * MS
    assert frame["title"] == f"frame {chain['longest'][0]['frame']}"
    assert "worst 90.0 ms" in support.run("top", "log.csv").stdout


def namesakes(path, orders, users, folder="/srv/v1", line=11):
    """A script that calls `process` in orders/utils.py, and `process` in users/utils.py."""
    trace = viewer_traces.Trace(host=path, command="./run")
    script = trace.python("<module>", file=f"{folder}/main.py")
    for package, millis in ("orders", orders), ("users", users):
        file = f"{folder}/{package}/utils.py"
        trace.burn(millis, *script, *trace.python("process", file=file, line=line))
    return trace.write(path)


def test_files_of_one_name_stay_apart_in_reports_and_flame_graphs():
    path = namesakes("a.loom", 900, 100)
    modules = support.run_json("report", path, "--by", "module")["modules"]
    assert {row["module"]: row["self_ns"] // MS for row in modules} == {
        "orders/utils.py": 900,
        "users/utils.py": 100,
        "main.py": 0,
    }
    assert {stack[-1]: count for stack, count in support.folded(path)} == {
        "process (orders/utils.py:11)": 900,
        "process (users/utils.py:11)": 100,
    }


@pytest.mark.parametrize(("much", "little"), [(900, 100), (1000, 0)])
def test_diff_tells_files_of_one_name_apart_across_release_folders(stackloom, much, little):
    before = namesakes("a.loom", much, little)
    after = namesakes("b.loom", little, much, folder="/opt/v2", line=31)
    diff = stackloom.open(before).diff(after)
    assert diff.to_dict() == support.run_json("diff", os.path.abspath(before), after)
    changes = {change.module: change.self_delta_ns // MS for change in diff.functions}
    assert changes == {"orders/utils.py": little - much, "users/utils.py": much - little}


def test_sql_ids_tell_files_of_one_name_apart_and_agree_between_hosts():
    for path in namesakes("a", 900, 100), namesakes("b", 100, 900, folder="/opt/v2"):
        support.run("export", path, "-f", "parquet", "-o", "tables")
    rows = support.package("duckdb").sql("""
        SELECT s.host, file, stack_id, count(*) FROM 'tables/samples/*.parquet' s
        JOIN 'tables/stacks/*.parquet' USING (trace_id, stack_id)
        JOIN 'tables/frames/*.parquet' USING (trace_id, frame_id)
        WHERE depth = 0 GROUP BY ALL ORDER BY ALL""")
    hosts, files, ids, counts = zip(*rows.fetchall())
    assert (hosts, counts) == (("a", "a", "b", "b"), (900, 100, 100, 900))
    assert files[:2] == ("/srv/v1/orders/utils.py", "/srv/v1/users/utils.py")
    assert ids[0] == ids[2] != ids[1] == ids[3]


def test_the_diff_graph_shows_a_faster_function_as_shrunk_though_its_line_moved():
    before, after = namesakes("a.loom", 1000, 500), namesakes("b.loom", 270, 500, line=21)
    support.run("diff", before, after, "-o", "diff.svg")
    box = ET.parse("diff.svg").find(".//{*}g[@data-name='process (orders/utils.py)']")
    assert re.search(r"270 ms.*before: 1.00 s", box.find("{*}title").text)
    assert box.find("{*}rect").get("fill").startswith("hsl(215,")


def static_namesakes(path, *times):
    trace = viewer_traces.Trace()
    for file, millis in times:
        trace.burn(millis, trace.frame("work", file=file, line=5, module="/bin/app"))
    return trace.write(path)


def test_diff_tells_static_c_functions_apart_where_both_traces_can():
    before = static_namesakes("a.loom", ("/v1/a.c", 700), ("/v1/b.c", 300))
    after = static_namesakes("b.loom", ("/v2/b.c", 700), ("/v2/a.c", 300))
    changes = support.run_json("diff", before, after)["functions"]
    changes = {change["module"]: change["self_delta_ns"] // MS for change in changes}
    assert changes == {"app (a.c)": -400, "app (b.c)": 400}
    without_debug_info = static_namesakes("c.loom", ("", 1000))
    assert support.run_json("diff", without_debug_info, after)["functions"] == []


def test_two_static_c_functions_of_one_name_are_two_functions():
    trace = viewer_traces.Trace()
    for file, millis in ("/src/a.c", 70), ("/src/b.c", 30):
        trace.burn(millis, trace.frame("work", file=file, line=5, module="/bin/app"))
    # One function, though its debug info came late and some of its lines are in a header.
    for file, millis in ("", 1), ("/src/a.c", 2), ("/src/cases.h", 3):
        trace.burn(millis, trace.frame("run", file=file, module="/bin/app"))
    path = trace.write("static.loom")
    report = support.run_json("report", path, "--by", "line")
    functions = [(function["name"], function["self_ns"]) for function in report["functions"]]
    assert functions == [("work", 70 * MS), ("work", 30 * MS), ("run", 6 * MS)]
    lines = {(line["file"], line["line"], line["self_ns"]) for line in report["lines"]}
    assert lines >= {("/src/a.c", 5, 70 * MS), ("/src/b.c", 5, 30 * MS)}
    text = support.run("report", path, "--view", "cpu").stdout
    assert "app (a.c)" in text and "app (b.c)" in text
    with viewing(path, "--no-open") as address:
        rows = ask(address, "search", selected=WHOLE, text="work")["functions"]
        details = [ask(address, "function", selected=WHOLE, id=row["id"]) for row in rows]
    shown = [
        [(it["file"], line["line"], line["total"]) for it in one["files"] for line in it["lines"]]
        for one in details
    ]
    assert sorted(shown) == [[("/src/a.c", 5, 70 * MS)], [("/src/b.c", 5, 30 * MS)]]


def test_a_process_goes_by_its_last_title_but_each_program_by_its_own_name():
    program = Program()
    program.run(0, 10, "main:11")
    shell = program.process(20, parent=10, name="sh", command="sh -c tool")
    program.run(0, 2, "main", shell)
    program.run(2, 6, "main", program.process(20, parent=10, name="tool", command="tool"))
    for start, title in (10, "web: starting"), (20, "web: master"):
        program.run(start, start + 10, "main:11", program.thread(10, 10, title, "MainThread"))
    path = program.write("titles.loom")
    listed = support.run_json("info", path)["processes"]
    assert [process["name"] for process in listed] == ["web: master", "tool"]
    rows = support.run_json("report", path, "--by", "process")["processes"]
    expected = [("web: master", 30 * MS), ("tool", 4 * MS), ("sh", 2 * MS)]
    assert [(row["name"], row["total_ns"]) for row in rows] == expected


def test_a_counters_events_weigh_reports_and_exports(stackloom):
    trace = viewer_traces.Trace()
    trace.burn(5, *trace.python("idle"))
    for name, events in ("touch", 30), ("peek", 10):
        for number in range(events):
            count = b"\5count\0" + (64).to_bytes(8, "little")
            trace.event(
                number, 0, "CacheMisses", trace.main, trace.stack(*trace.python(name)), count
            )
    path, weight = trace.write("counter.loom"), "event:CacheMisses"
    report = stackloom.open(path).report(weight=weight)
    assert (report.unit, report.total_amount, report.total_ns) == ("events", 2560, 0)
    assert [(it.name, it.self_amount) for it in report.functions] == [
        ("touch", 1920),
        ("peek", 640),
    ]
    assert [count for _, count in support.folded(path, "--weight", weight)] == [640, 1920]
    assert "1,920 events" in support.run("export", path, "-f", "svg", "--weight", weight).stdout
    assert "CacheMisses" in support.run("report", path, "--weight=event:x", status=1).stderr


def test_recorded_page_faults_lead_to_the_line_that_touched_the_pages():
    support.need_root()
    Path("faults.wprp").write_text("""<WindowsPerformanceRecorder Version="1.0"><Profiles>
      <SystemCollector Id="C" Name="NT Kernel Logger"/>
      <SystemProvider Id="P"><Keywords><Keyword Value="AllFaults"/></Keywords>
        <Stacks><Stack Value="PagefaultDemandZero"/></Stacks></SystemProvider>
      <Profile Id="F.Verbose.File" Name="F" Description="" LoggingMode="File" DetailLevel="Verbose">
        <Collectors><SystemCollectorId Value="C"><SystemProviderId Value="P"/></SystemCollectorId>
      </Collectors></Profile></Profiles></WindowsPerformanceRecorder>""")
    Path("touch.py").write_text(
        "import mmap, time\n"
        "pages = mmap.mmap(-1, 2000 * mmap.PAGESIZE)\n"
        "for page in range(2000): time.sleep(0.0002); pages[page * mmap.PAGESIZE] = 1\n"
    )
    support.run("record", "--profile", "faults.wprp", "--", sys.executable, "touch.py")
    report = support.run_json("report", "--weight", "event:AllFaults", "--by", "own-line")
    (line,) = (line for line in report["own_lines"] if line["line"] == 3)
    assert line["self_amount"] == pytest.approx(2000, rel=0.05)


@pytest.mark.parametrize(("cut", "is_told"), [(9, False), (10, True)])
def test_cut_stacks_under_one_percent_are_left_to_info(stackloom, cut, is_told):
    trace = viewer_traces.Trace()
    trace.burn(1000, *trace.python("main"))
    trace.lose(0, 1, cut)
    trace.remarks.data[0][0] = 6
    path = trace.write("cut.loom")
    assert ("outer frames" in support.run("report", path).stderr) == is_told
    assert re.search(rf"cut stacks +{cut}\n", support.run("info", path).stdout)


@pytest.mark.parametrize("loss", range(13))
def test_python_warns_of_all_that_the_command_does(stackloom, loss):
    trace = loomfile.story()
    trace.remarks.data[0][0] = loss
    path = trace.write("lossy.loom")
    told = support.run("report", path, "--pid", 99).stderr.splitlines()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stackloom.open(path).filter(pid=99).report()
    assert len(told) == 2 and [f"stackloom: {it.message}" for it in caught] == told
    assert {it.filename for it in caught} == {__file__}


def test_source_is_quoted_only_while_its_file_is_unchanged():
    source = Path("app.py").absolute()
    source.write_text("def hot():\n    total = 1\n    return total\n\nother = 2\n")
    trace = viewer_traces.Trace(host=socket.gethostname())
    trace.header["clock"]["wall"] = time.time_ns() + 10**9
    function = trace.row(16, trace.string("hot"), PYTHON, 0, trace.string(str(source)), 1, 0)
    trace.burn(100, trace.row(48, function, 2, 0, 0))
    path = trace.write("hot.loom")

    def shown():
        with viewing(path, "--no-open") as address:
            (file,) = function_named(address, "hot")["files"]
        return support.run("report", path).stdout, file

    report, file = shown()
    assert re.search(r"app.py:2 +hot\n +total = 1\n", report)
    assert [(line["text"], line["total"]) for line in file["lines"]] == [
        ("def hot():", 0),
        ("    total = 1", 100 * MS),
        ("    return total", 0),
    ]
    os.utime(source, (time.time() + 5,) * 2)
    report, file = shown()
    assert "total = 1" not in report and "has changed" in file["caveat"]
    assert file["lines"] == [{"line": 2, "total": 100 * MS, "text": None}]


def test_top_opens_with_the_reports_first_finding():
    path = loomfile.story().write("story.loom")
    first = support.run_json("report", path)["findings"][0]["text"]
    assert f"1. {first}" in " ".join(support.run("top", path).stdout.split())


def test_python_takes_the_symbol_options(stackloom):
    support.need_root()
    Path("spin.c").write_text(
        "void spin(void) { for (volatile long i = 0; i < 100000000; i++); }\n"
        "int main(void) { spin(); }\n"
    )
    program = Path("spin").absolute()
    support.compile_program(program, Path("spin.c").absolute(), "-O0")
    record = [
        support.tool("perf"),
        "record",
        "-N",
        "-o",
        "perf.data",
        "-e",
        "cpu-clock",
        "--",
        program,
    ]
    subprocess.run(record, check=True, capture_output=True)
    moved = Path(f"root{program}")
    moved.parent.mkdir(parents=True)
    program.rename(moved)

    def names(**options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return Counter(
                it.name for it in stackloom.open("perf.data", **options).report("cpu").functions
            )

    assert "spin" not in names() and "spin" in names(symfs="root")
