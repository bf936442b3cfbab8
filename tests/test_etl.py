"""Assembled .etl files: layouts that no public trace has, symbols, and damage."""

import functools
import http.server
import os
import re
import struct
import subprocess
import threading
import zipfile
from pathlib import Path

import etl_writer as etl
import pytest
import support
from etl_writer import KERNEL, MS, python_event

APP, APP_BASE = 100, 0x140000000
NTOS = KERNEL + 0x100000
MACHINE = [
    etl.process(0, APP, "app.exe"),
    etl.thread(0, APP, 104, "main"),
    etl.thread(0, APP, 108, "worker"),
    etl.image(0, APP, APP_BASE, 0x10000, r"C:\app.exe"),
    etl.image(0, 0, NTOS, 0x10000, r"\SystemRoot\system32\ntoskrnl.exe"),
]


def save(*cpus, name="t.etl", **options):
    Path(name).write_bytes(etl.log(*cpus, **options))
    return name


def stacks(name, *flags):
    return [
        event.get("stack") for event in support.events(name, *flags) if "Sampled" in event["name"]
    ]


def app(*offsets):
    return [f"app.exe+{offset:#x}" for offset in offsets]


def kernel(*offsets):
    return [f"ntoskrnl.exe+{offset:#x}_[k]" for offset in offsets]


@pytest.mark.parametrize("compressed", [False, True])
def test_every_header_kind_is_read_and_cpus_merge(compressed):
    other = "11111111-2222-3333-4444-555555555555"
    wpp = struct.pack("<HBBHHI", 46, 0, 0x90, 300, 0x2B, 1) + etl.guid(other)
    wpp = etl.pad(wpp + struct.pack("<QII", etl.T0 + 6, 104, APP) + b"hi")
    first = [
        etl.system(1, 5, 72, etl.words(4, APP, 104) + etl.wide("a"), compact=True),
        etl.sample(3, 104, APP_BASE + 1, counters=2),
        etl.modern(5, other, 9, b"\x01\x02", pid=APP, tid=104, bits=32),
    ]
    second = [
        etl.classic(2, other, 7, b"\x03", pid=APP, tid=108, instance=True),
        etl.sample(4, 108, 0x1234, bits=32),
        wpp,
    ]
    events = support.events(save(MACHINE + first, second, compressed=compressed))[-6:]
    assert [(e["time_ns"], e["cpu"], e["tid"], e["name"]) for e in events] == [
        (100, 0, 104, "SetName"),
        (200, 1, 108, "Opcode(7)"),
        (300, 0, 104, "SampledProfile"),
        (400, 1, 108, "SampledProfile"),
        (500, 0, 104, "EventID(9)"),
        (600, 1, 104, "EventID(300)"),
    ]
    assert [events[n]["stack"] for n in (2, 3)] == [app(1), ["[unknown]+0x1234"]]
    assert [events[n]["fields"]["payload"] for n in (1, 4, 5)] == ["03", "0102", "6869"]


@pytest.mark.parametrize(("clock", "rate"), [(1, 3_579_545), (2, 10**7), (3, 2_400_000_000)])
def test_each_clock(clock, rate):
    name = save([etl.sample(3 * rate, 104, 1)], clock=clock, rate=rate)
    assert support.events(name)[-1]["time_ns"] == 3 * 10**9
    start = support.run_json("info", name)["start_time_ns"]
    assert start == (etl.START_FILETIME - 116444736000000000) * 100


def test_a_message_without_a_time_has_that_of_the_record_before():
    message = struct.pack("<HBBHH", 8, 0, 0x90, 5, 0)
    events = support.events(save([etl.sample(7, 104, 1), message, etl.sample(9, 104, 1)]))
    assert [event["time_ns"] for event in events] == [0, 700, 700, 900]


def test_a_wrapped_circular_log_comes_in_time_order():
    buffers = [etl.buffer([etl.sample(n // 2, 104, n)], sequence=n) for n in (7, 8, 3, 4, 5, 6)]
    Path("t.etl").write_bytes(etl.header(20, mode=2) + b"".join(buffers))
    assert stacks("t.etl") == [[f"[unknown]+{n:#x}"] for n in range(3, 9)]
    assert support.run_json("info", "t.etl")["complete"]


def test_stack_halves_and_reused_keys_find_their_events():
    in_kernel, second = NTOS + 1, 1000 * MS
    records = [
        # One stay in the kernel, whose user half comes once, and a second later.
        *(etl.sampled(time, APP, 104, [in_kernel, NTOS + time]) for time in (10, 20)),
        etl.sample(second // 2, 104, in_kernel),
        etl.stack(second // 2, second // 2, APP, 104, [77], opcode=37),
        etl.key_definition(second // 2 + 1, 77, [in_kernel, NTOS + 30]),
        etl.sample(second + 10, 104, APP_BASE + 5),
        etl.stack(second + 11, second + 10, APP, 104, [77], opcode=38),
        etl.sample(second + 20, 104, APP_BASE + 6),
        etl.stack(second + 21, second + 20, APP, 104, [99], opcode=38),
        etl.key_definition(9 * second, 77, [APP_BASE + 5, APP_BASE + 4], opcode=36),
    ]
    late = etl.stack(second, 10, APP, 104, [APP_BASE + 3, APP_BASE + 2])
    assert stacks(save(MACHINE + records, [late])) == [
        *(app(2, 3) + kernel(outer, 1) for outer in (10, 20, 30)),
        app(4, 5),
        app(6),
    ]
    assert "1 event lacks the stack" in support.run("report", "t.etl").stderr


def test_ids_and_addresses_mean_what_they_did_at_the_time():
    def life(start, name):
        return [
            etl.process(start, APP, name, opcode=1),
            etl.thread(start, APP, 104, opcode=1),
            etl.image(start, APP, APP_BASE, 0x1000, name, opcode=10),
            etl.sampled(start + 10, APP, 104, [APP_BASE + 1]),
            etl.thread(start + 20, APP, 104, opcode=2),
            etl.process(start + 20, APP, name, opcode=2),
        ]

    # This one is described only by the rundown at the end.
    old = [etl.sampled(5, 200, 204, [0x5001]), etl.process(900, 200, "old.exe", opcode=4)]
    old += [etl.thread(900, 200, 204, opcode=4), etl.image(900, 200, 0x5000, 9, "x.dll", opcode=4)]
    assert sorted(support.folded(save(life(10, "a.exe") + life(100, "b.exe"), old))) == [
        (["a.exe", "a.exe+0x1"], 1),
        (["b.exe", "b.exe+0x1"], 1),
        (["old.exe", "x.dll+0x1"], 1),
    ]


def test_waits_have_their_stacks_and_wakers():
    def wait(start, reason, site, waker):
        end = start + 50 * MS
        return [
            etl.switch(start, 104, 108, reason=reason),
            waker(end - MS),
            etl.stack(end - MS, end - MS, APP, 108, [APP_BASE + 9]),
            etl.switch(end, 108, 104, state=1),
            etl.stack(end, end, APP, 104, [APP_BASE + site]),
        ]

    records = [etl.switch(1, 0, 104)]
    records += wait(10 * MS, 37, 1, lambda time: etl.ready(time, 104, APP, 108))
    records += wait(70 * MS, 4, 2, lambda time: etl.ready(time, 104, APP, 108, flags=1))
    waits = support.run_json("report", save(MACHINE + records), "--view", "waits")["waits"]
    waits = {wait["reason"]: wait for wait in waits if wait["thread"] == "main"}
    lock, sleep = waits["lock"], waits["sleep"]
    assert (lock["stack"], lock["total_ns"], lock["woken_by"]) == (app(1), 50_000_000, "thread")
    assert (lock["waker"]["thread"], lock["waker"]["stack"]) == ("worker", app(9))
    assert (sleep["stack"], sleep["woken_by"], sleep["waker"]) == (app(2), "timer", None)


def test_compact_switches_expand_across_batches():
    def batch(written, first, *records):
        head = struct.pack("<Q16I16b", etl.T0 + first, 104, 108, *[0] * 14, *[8] * 16)
        return etl.perfinfo(written, 5, 37, head + b"".join(records))

    idle_short, idle = etl.words(2, 0 | 5 << 2), etl.words(4, 1 | 70_000 << 2)
    short = etl.words(4, 2 | 0 << 2 | 1 << 6 | 4 << 9 | 100 << 15)
    full = etl.words(8, 3 | 200_000 << 2 | 1 << 32 | (39 + 1) << 36 | 9 << 42)
    records = [
        etl.sample(50, 104, 1),
        batch(500_000, 10, idle_short, short),
        batch(600_000, 115, idle, full),
    ]
    events = support.events(save(MACHINE + records))
    assert [event["time_ns"] for event in events] == sorted(event["time_ns"] for event in events)
    fields = ["OldThreadID", "NewThreadID", "OldThreadState", "OldThreadWaitReason"]
    assert [
        (e["time_ns"] // 100, *map(e["fields"].get, fields))
        for e in events
        if e["name"] == "CSwitch"
    ] == [
        (15, 0, 104, 2, 0),
        (115, 104, 0, 5, 4),
        (70_115, 0, 108, 2, 0),
        (270_115, 108, 0, 1, 0),
    ]
    assert support.run_json("info", "t.etl")["events"] == 1 + len(MACHINE) + 3


def test_tracelogging_arrays_structs_and_an_unknown_type():
    provider = ("11111111-2222-3333-4444-555555555555", "Mine")
    good = [
        ("points", [24 | 0x40 | 0x80, 2], etl.words(2, 2) + b"\x01a\0\x02b\0"),
        ("n", [4], b""),
        ("label", [2], b""),
        ("pair", [5 | 0x20, 2, 0], struct.pack("<hh", -1, 2)),
        ("counted", [22], etl.words(2, 4) + "é€".encode("utf-16-le")),
        ("mask", [8 | 0x80, 4 | 0x80, 0x81, 1], etl.words(4, 255)),
    ]
    bad = [("first", [4], b"\x07"), ("odd", [31], b"\xaa\xbb")]
    records = [
        etl.tracelogging(1, provider, "Bad", bad),
        etl.tracelogging(2, provider, "Good", good),
    ]
    events = support.events(save(records))[1:]
    assert [(event["provider"], event["name"]) for event in events] == [
        ("Mine", "Bad"),
        ("Mine", "Good"),
    ]
    assert events[0]["fields"] == {"first": 7, "payload": "aabb"}
    assert int(str(events[1]["fields"].pop("mask")), 0) == 255
    assert events[1]["fields"] == {
        "points": [{"n": 1, "label": "a"}, {"n": 2, "label": "b"}],
        "pair": [-1, 2],
        "counted": "é€",
    }
    assert "1 record could not be decoded" in support.run("events", "t.etl").stderr


def test_python_etwtrace_gives_frames_marks_and_calls():
    thunks, interpreter = 0x7FF00000, 0x180000000
    records = [etl.image(0, APP, interpreter, 0x1000, r"C:\Python312\python312.dll")]
    for number, name in [(1, "main"), (2, "work")]:
        begin = thunks + 64 * number
        place = {"BeginAddress": begin, "EndAddress": begin + 64, "LineNumber": 10 * number}
        place |= {"SourceFile": r"C:\src\job.py", "Name": name, "IsPythonCode": 1}
        records.append(python_event(number, "PythonFunction", FunctionID=number, **place))
    frames = [APP_BASE + 1, interpreter + 1, thunks + 140, interpreter + 2, thunks + 70]
    records += [
        python_event(10 * MS, "PythonMark", opcode=1, Mark="step"),
        python_event(11 * MS, "PythonFunctionPush", FunctionID=1, Caller=0, CallerLine=0),
        python_event(12 * MS, "PythonFunctionPush", FunctionID=2, Caller=1, CallerLine=11),
        etl.sampled(13 * MS, APP, 104, frames),
        python_event(15 * MS, "PythonFunctionPop", FunctionID=2),
        python_event(16 * MS, "PythonFunctionPop", FunctionID=1),
        python_event(17 * MS, "PythonMark", opcode=2, Mark="step"),
    ]
    name = save(MACHINE + records)
    assert support.folded(name) == [
        (["app.exe", "main (job.py:10)", "work (job.py:20)", *app(1)], 1)
    ]
    [mark] = support.run_json("report", name, "--view", "marks")["marks"]
    assert (mark["name"], mark["count"], mark["total_ns"]) == ("step", 1, 7_000_000)
    calls = support.run_json("report", name, "--view", "calls")["functions"]
    assert {call["name"]: (call["self_ns"], call["total_ns"]) for call in calls} == {
        "main": (2_000_000, 5_000_000),
        "work": (3_000_000, 3_000_000),
    }


def test_files_open_together_from_a_zip_and_from_a_pipe():
    save(MACHINE, name="kernel.etl")
    # Its start time is as coarse as the system's timer, and only its counter is exact.
    later = {"time": 500 * MS, "start": etl.START_FILETIME + 510 * MS}
    save([etl.sampled(600 * MS, APP, 104, [APP_BASE + 1])], name="user.etl", **later)
    with zipfile.ZipFile("both.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("user.etl", "traces/user.ETL")
        archive.write("kernel.etl")
    for source in [["user.etl", "kernel.etl"], ["user.etl", "--with", "kernel.etl"], ["both.zip"]]:
        sample = support.events(*source)[-1]
        assert (sample["time_ns"], sample["pid"], sample["stack"]) == (600_000_000, APP, app(1))
    piped = support.run(
        "export", "-", "--format", "folded", input=Path("both.zip").read_bytes(), text=False
    )
    assert piped.stdout == b"app.exe;app.exe+0x1 1\n"


@pytest.mark.parametrize("compressed", [False, True])
def test_a_cut_file_gives_what_is_before_the_cut(compressed):
    whole = etl.log(
        [etl.sample(n, 104, n) for n in range(1, 301)], size=4096, compressed=compressed
    )
    counts = []
    for end in [4096, 4100, 4600, 5000, 5800]:
        Path("t.etl").write_bytes(whole[:end])
        info = support.run_json("info", "t.etl")
        assert not info["complete"]
        assert f"cut short: it ends at byte {end}" in info["notes"][0]
        assert stacks("t.etl") == [[f"[unknown]+{n + 1:#x}"] for n in range(info["samples"])]
        counts.append(info["samples"])
    assert 0 == counts[1] < counts[2] < counts[3] < counts[4]


@pytest.mark.parametrize(
    ("offset", "damage", "samples", "note"),
    [
        (48, b"\xff\xff\xff\x7f", 175, "the buffer at byte 8192 has an impossible size"),
        (72 + 32 * 25 + 4, b"\x01\x00", 200, "the buffer at byte 8192 has a damaged record"),
    ],
)
def test_damage_costs_only_its_own_buffer(offset, damage, samples, note):
    data = bytearray(etl.log([etl.sample(n, 104, n) for n in range(1, 301)], size=4096))
    data[8192 + offset : 8192 + offset + len(damage)] = damage
    Path("t.etl").write_bytes(data)
    info = support.run_json("info", "t.etl")
    assert (info["samples"], info["complete"]) == (samples, False)
    assert info["notes"][0].startswith(note)


def test_another_compression_is_named():
    data = bytearray(etl.log(MACHINE, size=4096, compressed=True))
    data[44], data[4096 + 72 : 4096 + 76] = 2, b"\xff" * 4
    Path("t.etl").write_bytes(data)
    assert "compressed by LZNT1" in support.run("info", "t.etl", status=1).stderr


class Dll:
    """CPython's own, as an independent reader of PE files sees it."""

    def __init__(self):
        self.path = support.CACHE / "winpy" / "python312.dll"
        if not self.path.with_name(".pdb-restored").exists():
            support.missing("Windows CPython: run .ci/setup.d/winpy.sh")
        self.pdb = self.path.with_suffix(".pdb")
        text = subprocess.check_output([support.tool("objdump"), "-p", self.path], text=True)
        self.size = int(re.search(r"SizeOfImage\s+(\w+)", text)[1], 16)
        self.signature, age = re.search(r"RSDS signature (\w+) age (\d+)", text).groups()
        self.age, self.key = int(age), f"{self.signature.upper()}{int(age):X}"
        data = self.path.read_bytes()
        self.timestamp = struct.unpack_from("<I", data, struct.unpack_from("<I", data, 60)[0] + 8)[
            0
        ]
        addresses = dict(re.findall(r"\[ *(\d+)\] \+base\[ *\d+\] (\w+) Export RVA", text))
        names = re.findall(r"^\t\[ *(\d+)\](?: \+base\[ *\d+\] +\w+)? (\w+)$", text, re.MULTILINE)
        self.exports = {name: int(addresses[index], 16) for index, name in names}

    def trace(self, age=None, merged=True):
        base = 0x180000000
        path = r"\Device\HarddiskVolume1\py\Python312.DLL"
        records = [etl.image(0, APP, base, self.size, path, timestamp=self.timestamp)]
        if merged:
            pdb = r"D:\build\python312.pdb"
            records.insert(0, etl.pdb_id(0, APP, base, self.signature, age or self.age, pdb))
        frames = [base + self.exports[name] + 1 for name in reversed(FUNCTIONS)]
        return save(MACHINE + records + [etl.sampled(5, APP, 104, frames)])

    def unnamed(self):
        return [[f"Python312.DLL+{self.exports[name] + 1:#x}" for name in FUNCTIONS]]


FUNCTIONS = ["Py_RunMain", "PyEval_EvalCode", "PyList_Sort"]
dll = functools.cache(Dll)


def link(path, target):
    Path(path).parent.mkdir(parents=True)
    Path(path).symlink_to(target)


def test_names_come_from_a_folder_a_store_a_zip_or_exports():
    name = dll().trace()
    assert stacks(name) == dll().unnamed()
    link("flat/PYTHON312.pdb", dll().pdb)
    link(f"store/python312.pdb/{dll().key.lower()}/python312.pdb", dll().pdb)
    link("images/python312.dll", dll().path)
    for folder in ["flat", "store", "images"]:
        assert stacks(name, "--symbols", folder) == [FUNCTIONS]
    with zipfile.ZipFile("t.etl.zip", "w") as archive:
        archive.write(name)
        archive.write(dll().pdb, f"symbols/python312.pdb/{dll().key}/python312.pdb")
    assert stacks("t.etl.zip") == [FUNCTIONS]


def test_an_unmerged_trace_finds_its_pdb_through_the_image():
    flags = ["--view", "cpu", "--by", "line", "--symbols", dll().path.parent]
    assert "listobject.c" in support.run("report", dll().trace(merged=False), *flags).stdout


def test_a_pdb_of_another_build_gives_no_names():
    name, flags = dll().trace(age=9), ["--symbols", dll().path.parent]
    assert stacks(name, *flags) == dll().unnamed()
    assert (
        "python312.pdb was not used: it is of another build"
        in support.run("events", name, *flags).stderr
    )
    assert (
        "no symbols are at nowhere"
        in support.run("info", name, "--symbols", "nowhere", status=1).stderr
    )


def test_a_symbol_server_is_asked_only_when_named_and_only_once(monkeypatch):
    support.tool("curl")
    path, asked = f"/python312.pdb/{dll().key}/python312.pdb", []
    link(f"served{path}", dll().pdb)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    server = http.server.HTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory="served")
    )
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    monkeypatch.setenv("_NT_SYMBOL_PATH", f"srv*{url}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    try:
        name = dll().trace()
        assert (stacks(name), asked) == (dll().unnamed(), [])
        for _ in range(2):
            assert (stacks(name, "--symbol-server", url), asked) == ([FUNCTIONS], [path])
        assert stacks(dll().trace(age=9), "--symbol-server", url) == dll().unnamed()
    finally:
        server.shutdown()
        server.server_close()
