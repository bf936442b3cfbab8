"""WPR profiles: how they resolve, and what a recording under each holds."""

import json
import os
import uuid
import xml.etree.ElementTree as ElementTree
from collections import Counter
from pathlib import Path

import pytest
import support
from recording_support import PYTHON, profile
from support import events, run, run_json

ETWTRACE = "corpus/wprp/python-etwtrace__python.wprp"
BUSY = """
import os, threading, time
def work():
    for _ in range(10):
        sum(range(200_000))
        time.sleep(0.002)
thread = threading.Thread(target=work)
thread.start()
thread.join()
if os.fork() == 0:
    os._exit(0)
os.wait()
import zlib, _json
"""


def record(path, script=BUSY):
    support.need_root()
    said = run("record", "--profile", path, "--", PYTHON, "-c", script).stderr
    return events(), said


def test_every_real_profile_resolves():
    for path in support.shared("corpus/wprp").glob("*.wprp"):
        if "rejected" in path.name:
            continue
        root = ElementTree.parse(path).getroot()
        result = run("profiles", path, "--json")
        assert result.stderr == "", path
        resolved = json.loads(result.stdout)
        assert [(p["id"], p["name"], p["detail"], p["mode"]) for p in resolved] == [
            tuple(p.get(key) for key in ("Id", "Name", "DetailLevel", "LoggingMode"))
            for p in root.iter("Profile")
        ]
        # Without inheritance, the providers can be read straight off the file.
        names = {p.get("Id"): p.get("Name") for p in root.iter("EventProvider")}
        for ours, theirs in zip(resolved, root.iter("Profile")):
            expected = {names[used.get("Value")] for used in theirs.iter("EventProviderId")}
            if not theirs.get("Base") and None not in expected:
                assert {p["name"] for p in ours["providers"]} == {n.lstrip("*") for n in expected}
            for provider in ours["providers"]:
                if provider["name"].strip("{}").count("-") == 4 and len(provider["name"]) in (
                    36,
                    38,
                ):
                    if provider["guid"]:
                        assert provider["guid"] == str(uuid.UUID(provider["name"]))


def test_the_file_that_wpr_rejects():
    path = support.shared("corpus/wprp/busiotools__BluetoothStack-rejected-duplicate-id.wprp")
    first = path.read_text(errors="replace").splitlines()[533]
    error = run("profiles", path, status=1).stderr
    assert f"{path}:669:" in error and "line 534" in error
    assert first.split('Id="')[1].split('"')[0] in error


def test_the_built_in_profiles_mean_what_python_etwtraces_do():
    def meaning(profiles):
        keys = ("name", "detail", "mode", "system_keywords", "stacks", "buffer_bytes")
        return {
            p["id"]: [*(p[key] for key in keys), [{**v, "id": ""} for v in p["providers"]]]
            for p in profiles
        }

    theirs = run_json("profiles", support.shared(ETWTRACE))
    ours = [profile for profile in run_json("profiles") if profile["name"] != "Requests"]
    ours = [profile for profile in ours if profile["detail"] == "Verbose"]
    assert meaning(ours) == meaning(theirs)


def test_python_etwtraces_file_drives_a_recording():
    recorded, said = record(f"{support.shared(ETWTRACE)}!Default")
    with_stacks = {event["name"] for event in recorded if event.get("stack")}
    assert with_stacks >= {"SampledProfile", "CSwitch", "ReadyThread"}
    assert "unavailable" not in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_encodings_and_line_ends_change_nothing(encoding):
    text = run("profiles", "--source").stdout.replace("Copy this", "Copié")
    Path("saved.wprp").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert run_json("profiles", "saved.wprp") == run_json("profiles")


KEYWORDS = ["ProcessThread", "Loader", "SampledProfile", "CSwitch", "ReadyThread"]
EVENTS = {"SampledProfile", "CSwitch", "ReadyThread", "ProcessCreate", "ThreadCreate", "ImageLoad"}


@pytest.mark.parametrize(
    "stacks",
    [
        [],
        ["SampledProfile", "ThreadCreate", "ImageLoad"],
        ["CSwitch", "ProcessCreate"],
        ["ReadyThread", "ThreadDelete", "ProcessDelete"],
    ],
    ids="+".join,
)
def test_an_event_has_a_stack_if_and_only_if_it_is_listed(stacks):
    recorded, _ = record(profile(KEYWORDS, stacks))
    assert {event["name"] for event in recorded} >= EVENTS
    with_stacks = {event["name"] for event in recorded if event.get("stack")}
    assert with_stacks - ({"Waiting"} if "CSwitch" in stacks else set()) == set(stacks)


def test_profiles_merge_and_leave_out_the_rest():
    support.need_root()
    flags = ["--profile", profile(["CSwitch"], name="a.wprp"), "--profile", "Minimal"]
    run("record", *flags, "--", PYTHON, "-c", BUSY)
    names = {event["name"] for event in events()}
    assert names & EVENTS == {"CSwitch", "ProcessCreate", "ThreadCreate", "ImageLoad"}


def test_providers_name_tracepoints():
    filtered = """Name="sched:sched_process_*">
        <EventNameFilters FilterIn="false">
        <EventName Value="sched_process_fork"/></EventNameFilters>"""
    providers = [
        filtered,
        'Name="syscalls:sys_enter_kill" Stack="true"',
        'Name="sched:sched_swich"',
    ]
    script = "import os, subprocess; os.kill(os.getpid(), 0); subprocess.run(['/bin/true'])"
    recorded, said = record(profile(providers=providers), script)
    assert 'did you mean "sched:sched_switch"' in said
    by_name = {event["name"]: event for event in recorded}
    assert by_name["sched_process_exec"]["fields"]["filename"] == "/bin/true"
    assert "sched_process_fork" not in by_name and not by_name["sched_process_exec"].get("stack")
    kill = by_name["sys_enter_kill"]
    assert kill["fields"]["pid"] == kill["pid"] and "<module> (<string>:1)" in kill["stack"]


def test_windows_keywords_have_linux_events():
    script = """
import mmap, os
with open("data", "wb", buffering=0) as file:
    for _ in range(25):
        file.write(b"x" * 12345)
    os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
with open("data", "rb") as file:
    mmap.mmap(file.fileno(), 123_456, prot=mmap.PROT_READ)[0]
"""
    keywords = ["SystemCall", "FileIO", "VirtualAllocation", "HardFaults", "DiskIOInit", "Registry"]
    recorded, said = record(profile(keywords, ["FileWrite"]), script)
    assert "unavailable: Registry" in said and "approximated: FileIO" in said
    writes = [e for e in recorded if e["name"] == "sys_enter_write"]
    assert [(e["fields"]["count"], bool(e["stack"])) for e in writes] == [(12345, True)] * 25
    assert any(e["name"] == "sys_enter_mmap" and e["fields"]["len"] == 123_456 for e in recorded)
    counts = Counter(event["name"] for event in recorded)
    assert counts["sys_enter"] > counts["sys_enter_write"]
    if os.major(os.stat("data").st_dev):
        assert counts["HardFaults"] > 0 and counts["block_bio_queue"] > 0


def test_a_profile_with_nothing_to_record_is_refused():
    path = profile(["Registry"], providers=['Name="Microsoft-Windows-DNS-Client"'])
    (listed,) = run_json("profiles", path)
    assert listed["unsupported"] == ["Registry", "Microsoft-Windows-DNS-Client"]
    assert (
        "nothing in the profile" in run("record", "--profile", path, "--", "true", status=1).stderr
    )


@pytest.mark.parametrize("mode", ["Circular", "Sequential"])
def test_maximum_file_size(mode):
    support.need_root()
    script = """
import os, random, time
for _ in range(400_000):
    os.lseek(0, random.getrandbits(40), 0)
time.sleep(0.3)
os.lseek(0, 777, 0)
"""
    limit = f'<MaximumFileSize Value="1" FileMode="{mode}"/>'
    path = profile(
        ["ProcessThread"], providers=['Name="syscalls:sys_enter_lseek"'], collector=limit
    )
    with open(path) as seekable:
        said = run("record", "--profile", path, "--", PYTHON, "-c", script, stdin=seekable).stderr
    info = run_json("info")
    assert info["complete"] and info["processes"] and info["events"] < 400_000
    assert 500_000 < os.path.getsize("trace.loom") <= 1 << 20
    has_last = "offset=777 " in run("events").stdout
    assert has_last == (mode == "Circular")
    assert ("MaximumFileSize" in said) == (mode == "Sequential")
