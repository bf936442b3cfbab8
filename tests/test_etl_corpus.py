"""Public .etl files, against what other readers make of them."""

import functools
import json
import re
from collections import Counter

import pytest
import support

FILES = sorted(path.stem for path in support.SHARED.glob("corpus/etl/*.etl")) or ["absent"]


def etl(name):
    return support.shared(f"corpus/etl/{name}.etl")


def expected(name):
    return json.loads(support.shared(f"corpus/etl/{name}.expected.json").read_text())


@functools.cache
def events(name):
    return support.events(etl(name))


@pytest.mark.parametrize("name", FILES)
def test_info_equals_the_other_readers(name):
    info, truth = support.run_json("info", etl(name)), expected(name)
    assert (info["format"], info["capture"]) == ("etl", "etw")
    assert info["complete"] == (truth["header"]["buffers_written"] > 0)
    assert info["events"] == truth["total_events"]["expected"]
    assert info["samples"] == truth["samples"]["total"]
    assert info["lost_events"] == truth["header"]["events_lost"]
    assert "undecodable" not in info["losses"]

    counts = Counter()
    for kind in info["event_types"]:
        key = f"id={kind['id']}," if "id" in kind else ""
        counts[kind["guid"], f"{key}op={kind['opcode']}"] += kind["count"]
    providers = truth["counts"]["providers"]
    assert counts == {(g, k): n for g, of in providers.items() for k, n in of["counts"].items()}

    facts = dict(info["facts"])
    for fact in truth["header"].keys() - {"oracle", "start_utc", "end_utc"}:
        assert facts[fact] == str(truth["header"][fact]), fact
    if span := truth.get("raw_timestamps"):
        rate = truth["header"]["perf_freq"] if truth["header"]["clock_type"] == 1 else 10**7
        assert abs(info["duration_ns"] - (span["max"] - span["min"]) * 10**9 // rate) <= 1
    if stacks := truth.get("stacks"):
        assert int(facts["frames_in_stack_walks"]) == stacks["frames_in_stack_events"]
        assert int(facts.get("frames_in_stack_keys", 0)) == stacks["frames_in_key_definitions"]

    names = {str(process["pid"]): process["name"] for process in info["processes"]}
    if processes := truth.get("processes"):
        assert len(names) == processes["distinct_pids"]
        assert all(names[pid] in options for pid, options in processes["some"].items())
    assert truth.get("upstream_tests", {}).get("processes", names) == names


@pytest.mark.parametrize("name", FILES)
def test_every_record_decodes_and_events_are_in_order(name):
    result = support.run("export", etl(name), "--format", "loom", "-o", "copy.loom")
    assert "could not be decoded" not in result.stderr
    assert (
        support.run_json("info", "copy.loom")["events"]
        == expected(name)["total_events"]["expected"]
    )
    lines = support.run("events", etl(name), "--json").stdout
    times = [int(time) for time in re.findall(r'^{"time_ns":(\d+)', lines, re.MULTILINE)]
    assert times and times == sorted(times)


@pytest.mark.parametrize("name", ["filtrace_diskio", "filtrace_etw", "net.4.5.2.x64"])
def test_samples_and_switches(name):
    truth = expected(name)
    samples = [event for event in events(name) if event["name"] == "SampledProfile"]
    decoded = truth["samples"]["decoded"]
    addresses = (int(str(event["fields"]["InstructionPointer"]), 0) for event in samples)
    assert sum(addresses) % 2**64 == decoded["ip_sum_mod_2_64"]
    assert decoded["top_threads"].items() <= Counter(str(s["tid"]) for s in samples).items()
    switches = [event["fields"] for event in events(name) if event["name"] == "CSwitch"]
    for side, field in [("incoming", "NewThreadID"), ("outgoing", "OldThreadID")]:
        top = truth.get("context_switches", {}).get(f"top_{side}_threads", {})
        assert top.items() <= Counter(str(switch[field]) for switch in switches).items()


@pytest.mark.parametrize("name", ["net.4.5.2.x64", "net.4.5.x86-2016"])
def test_the_profile_has_the_busy_samples_and_dotnet_names(name):
    stacks = support.folded(etl(name))
    busy = expected(name)["samples"]["not_idle_or_in_dpc_isr"]["value"]
    assert sum(count for _, count in stacks) == busy
    # The test program spends its time in its own Main, called from the thread's start in ntdll.
    own = [(stack, count) for stack, count in stacks if stack[0].lower().startswith("test.")]
    in_main = [
        (stack, count) for stack, count in own if {"Test.Program.Main", "Test.Main"} & {*stack}
    ]
    assert sum(count for _, count in in_main) > 0.7 * sum(count for _, count in own)
    assert all(stack[1].startswith("ntdll.dll+0x") for stack, _ in in_main)


def test_disk_writes():
    truth = expected("filtrace_diskio")["upstream_tests"]
    kinds = ((event["provider"], event["name"], event) for event in events("filtrace_diskio"))
    sizes = [
        event["fields"]["TransferSize"] for *kind, event in kinds if kind == ["DiskIO", "Write"]
    ]
    assert (len(sizes), sum(sizes)) == (truth["disk_writes"], truth["disk_write_bytes"])


def test_a_clock_that_is_not_ten_megahertz_is_right_to_the_tick():
    start = support.run_json("info", etl("Tx_HTTP_Server"))["start_time_ns"]
    filetime = (start + events("Tx_HTTP_Server")[1]["time_ns"]) // 100 + 116444736000000000
    assert filetime == expected("Tx_HTTP_Server")["upstream_tests"]["first_event"]["filetime"]


@pytest.mark.parametrize("version", [0, 1, 2])
def test_old_image_layouts(version):
    name = f"sawbuck_image_data_32_v{version}"
    fields = [event["fields"] for event in events(name) if event["provider"] == "Image"]
    images = {(int(str(of["ImageBase"]), 0), of["ImageSize"], of["FileName"]) for of in fields}
    for image in expected(name)["upstream_tests"]["images"]:
        assert (int(image["base"], 0), int(image["size"], 0), image["path"]) in images


def test_the_files_of_one_recording_open_together():
    names = ["diaghub", "diaghub.kernel.1", "diaghub.user_paged.1"]
    total = sum(expected(name)["total_events"]["expected"] for name in names)
    assert support.run_json("info", *map(etl, names))["events"] == total
    # Only the kernel's file knows the modules and processes of the user file's stacks.
    lines = support.run("events", *map(etl, names), "--json").stdout.splitlines()
    stacks = [event for event in map(json.loads, lines) if "stack" in event]
    assert len(stacks) > 100
    assert sum(event["stack"][0].startswith("ntdll.dll+") for event in stacks) > 0.9 * len(stacks)


def agrees(ours, theirs):
    """None where TraceEvent shows a number by a name of its own."""
    if isinstance(ours, bool):
        return str(ours) == theirs
    if re.fullmatch(r"\d\d/\d\d/\d\d \d\d:.*", theirs):
        return ours[2:22].translate(str.maketrans("-T", "/ ")) == theirs[:20]
    if isinstance(ours, float):
        return abs(ours - float(theirs.replace(",", ""))) < 0.001
    if isinstance(ours, int) or re.fullmatch(r"0x[0-9a-f]+", str(ours)):
        if not re.fullmatch(r"-?[\d,]+|0x[0-9a-f]+", theirs):
            return None
        difference = int(str(ours), 0) - int(theirs.replace(",", ""), 0)
        return difference in (0, 2**32, 2**64)
    return (
        str(ours)
        .strip()
        .replace("|", ", ")
        .startswith(theirs.removesuffix("...").strip().replace("|", ", "))
    )


# What TraceEvent rewrites, looks up elsewhere, names otherwise or, for the SYSTEMTIME, misreads:
# that has the milliseconds of the FILETIME beside it.
REWRITTEN = {
    ("Kernel-File/Create", "CreateOptions"),
    ("Kernel-File/Create", "FileName"),
    ("KernelTraceControl/ImageID", "ProcessID"),
    ("Image/Load", "FileName"),
    ("Image/Unload", "FileName"),
    ("SystemConfig/Services", "ProcessName"),
    ("ThreadCreated", "Flags"),
    ("KernelEnableParameters", "keywords"),
    ("KernelEnableParameters", "stacks"),
    ("PrimitiveTypesTest", "system_time_type"),
}


@pytest.mark.parametrize(
    "name", ["gcevents", "primitive-types", "net.4.5.2.x64", "net.4.5.x86-2016"]
)
def test_fields_agree_with_traceevent(name):
    by_place = {}
    for event in events(name):
        by_place.setdefault((round(event["time_ns"] / 1000), event["cpu"]), []).append(event)
    baseline = support.shared(f"corpus/etl/{name}.baseline.txt").read_text(encoding="utf-8-sig")
    pattern = r"^EVENT ([\d,.]+): (.*?) PID=.*ProceNum=(\d+); DataLen=\d+; (.*)"
    agreed, differing = 0, set()
    for time, kind, cpu, text in re.findall(pattern, baseline, re.MULTILINE):
        theirs = dict(re.findall(r"(\w+)=(.*?); (?=\w+=|$)", text))
        microsecond = int(re.sub("[,.]", "", time))
        near = (by_place.get((microsecond + off, int(cpu)), []) for off in (-1, 0, 1))
        verdicts = [
            {
                key: agrees(value, theirs[key])
                for key, value in event["fields"].items()
                if key in theirs
            }
            for events_there in near
            for event in events_there
        ]
        best = max(verdicts, key=lambda of: list(of.values()).count(True))
        agreed += list(best.values()).count(True)
        differing |= {(kind, key) for key, verdict in best.items() if verdict is False}
    assert [
        (kind, key)
        for kind, key in differing
        if not any(kind.endswith(end) and key == field for end, field in REWRITTEN)
    ] == []
    assert agreed > 2 * baseline.count("EVENT ")
