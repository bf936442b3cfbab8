"""Prints the seeds of the `etl` target. Each is a list of records, or one whole file."""

import io
import json
import re
import struct
import zipfile
from pathlib import Path

import etl_graphics as graphics
import etl_writer as etl
from etl_writer import KERNEL, MS, guid, wide, words

PID, TID, BASE = 100, 104, 0x140000000
OTHER = "11111111-2222-3333-4444-555555555555"
SOURCE = Path("crates/read/etl/src/providers.rs").read_text()
PROVIDERS = dict(re.findall(r'const (\w+): Uuid = uuid!\("(.*)"', SOURCE))
MACHINE = [
    etl.process(0, PID, "app.exe"),
    etl.thread(0, PID, TID, "main"),
    etl.image(0, PID, BASE, 0x10000, r"\Device\V1\app.exe"),
]


def kernel() -> list[bytes]:
    batch = struct.pack("<Q16I16b", etl.T0 + 20, TID, 108, *[0] * 14, *[8] * 16)
    batch += words(2, 5 << 2) + words(4, 2 | 100 << 15) + words(8, 3 | 200 << 2 | 1 << 32)
    return [
        *MACHINE,
        etl.image(0, 0, KERNEL, 0x10000, "ntoskrnl.exe"),
        etl.pdb_id(0, PID, BASE, OTHER, 1, "app.pdb"),
        etl.classic(0, PROVIDERS["SYSTEM_CONFIG_EX"], 35, wide(r"\Device\V1") + wide("C:")),
        etl.sample(2, TID, KERNEL + 1),
        etl.stack(2, 2, PID, TID, [KERNEL + 1, BASE + 1]),
        etl.switch(3, TID, 108),
        etl.stack(3, 3, PID, 108, [7], 38),
        etl.key_definition(5, 7, [BASE + 2]),
        b"",
        etl.ready(4, TID, PID, 108),
        etl.switch(9, 108, TID),
        etl.perfinfo(30, 5, 37, batch),
        etl.perfinfo(31, 0x0F, 34, b"step\0"),
        etl.perfinfo(32, 0x0F, 73, words(4, 0, 5000, 0)),
        etl.system(33, 4, 0, words(8, 9) + wide(r"\Device\V1\file")),
        etl.pad(struct.pack("<HBBHHI", 46, 0, 0x90, 300, 0x2B, 1) + guid(OTHER) + bytes(18)),
        etl.stack(900 * MS, 2, PID, TID, [BASE + 3]),
        etl.process(901 * MS, PID, "app.exe", opcode=2),
    ]


def python() -> list[bytes]:
    place = {"BeginAddress": 0x7000, "EndAddress": 0x7040, "LineNumber": 1, "IsPythonCode": 1}
    return [
        etl.image(0, PID, BASE, 0x1000, "python312.dll"),
        etl.python_event(1, "PythonFunction", FunctionID=1, SourceFile="a.py", Name="f", **place),
        etl.python_event(2, "PythonMark", opcode=1, Mark="step"),
        etl.python_event(3, "PythonFunctionPush", FunctionID=1, Caller=0, CallerLine=0),
        etl.sample(4, TID, BASE + 1),
        etl.stack(4, 4, PID, TID, [BASE + 1, 0x7001]),
        etl.python_event(5, "PythonFunctionPop", FunctionID=1),
        etl.python_event(6, "PythonMark", opcode=2, Mark="step"),
    ]


def tracelogging() -> list[bytes]:
    fields = [
        ("points", [24 | 0x40 | 0x80, 2], words(2, 2) + b"\x01a\0\x02b\0"),
        ("n", [4], b""),
        ("label", [2], b""),
        ("pair", [5 | 0x20, 2, 0], words(2, 1, 2)),
        ("address", [14 | 0x80, 10], words(2, 8, 2, 80, 1, 1)),
        ("rest", [22], words(2, 4) + bytes(range(40))),
    ]
    return [etl.tracelogging(1, (OTHER, "Mine"), "Event", fields, stack=[BASE], pid=PID, tid=TID)]


def event_info() -> list[bytes]:
    """A count with a map of names, and that many structs of one string."""
    names = 112 + 3 * 24
    info = (guid(OTHER) * 2 + words(2, 9)).ljust(52, b"\0") + words(4, *[names] * 12, 3, 2, 0)
    for flags, in_type, out_type in [(0, 8, 0), (5, 2, 1), (0, 1, 0)]:
        info += words(4, flags, names) + words(2, in_type, out_type) + words(4, names, 0, 0)
    value_map = guid(OTHER) + words(4, 24, 1, 1, 0, 24, 2) + wide("n")
    return [
        etl.classic(0, PROVIDERS["EVENT_METADATA"], 32, info + wide("n")),
        etl.classic(0, PROVIDERS["EVENT_METADATA"], 33, value_map),
        etl.modern(1, OTHER, 9, words(4, 2) + wide("a") + wide("b")),
    ]


def dotnet() -> list[bytes]:
    manifest = b"""<m><provider name="P"><event value="9" task="T" opcode="win:Start" template="t"/>
        <bitMap name="m"><map value="0x1" message="$(string.s)"/></bitMap><template tid="t">
        <data name="n" inType="win:UInt32" map="m"/><data name="b" inType="win:Binary" length="n"/>
        </template></provider><string id="s" value="one"/></m>"""
    method = words(8, 1, 1, 0x9000) + words(4, 64, 0, 0) + wide("Class") + wide("Method")
    return [
        etl.modern(0, OTHER, 65534, words(2, 1, 0, 1, 0) + manifest),
        etl.modern(1, OTHER, 9, words(4, 1, 7), PID, TID),
        etl.modern(2, PROVIDERS["DOTNET"], 143, method + wide(""), PID, TID, version=1),
        etl.modern(3, PROVIDERS["DOTNET"], 82, words(4, 0, 1) + words(8, 0x9001), PID, TID),
    ]


def built_in_layouts() -> list[bytes]:
    payload = bytes(range(1, 72))
    records = [etl.system(1, group, 10, payload, version=3) for group in (1, 2, 4, 6, 8, 9, 11)]
    return [*records, etl.modern(2, PROVIDERS["KERNEL_PROCESS"], 1, payload)]


def presents() -> list[list[bytes]]:
    ways = [graphics.legacy_flip, graphics.legacy_copy, graphics.composed_flip, graphics.gpu_copy]
    ways += [graphics.independent_flip, graphics.cpu_copy]
    stories = [graphics.frames(way, 2) for way in ways]
    stories.append(graphics.contexts() + graphics.frames(graphics.queued_work, 2))
    return [[record for _, record in sorted(story)] for story in stories]


def whole_files() -> list[bytes]:
    log = etl.log(kernel(), size=2048, compressed=True)
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        for name in ("a.etl", "b.etl"):
            archive.writestr(zipfile.ZipInfo(name), etl.log(MACHINE, size=512))
    return [log, zipped.getvalue()]


if __name__ == "__main__":
    header = etl.header(2, size=432)[72:]
    stories = [kernel(), python(), tracelogging(), event_info(), dotnet(), built_in_layouts()]
    seeds = [[header, MACHINE[0], *records] for records in stories + presents()]
    seeds += [[file] for file in whole_files()]
    print(json.dumps([[list(piece) for piece in seed] for seed in seeds]))
