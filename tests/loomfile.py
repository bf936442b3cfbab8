"""Writes .loom files from the format's page alone, and one small trace whose truth is known."""

import json
import struct
import uuid
import zlib
from collections import defaultdict
from pathlib import Path

MS = 1_000_000
START = 5_000 * MS
NATIVE, PYTHON, KERNEL = range(3)
HOSTILE = '<img src=x onerror="window.hacked=1"></script>&;\n'


def number(value):
    out = bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


class Columns:
    def __init__(self):
        self.data = defaultdict(bytearray)
        self.previous = defaultdict(int)

    def put(self, column, value):
        self.data[column] += number(value)

    def delta(self, column, value):
        change, self.previous[column] = value - self.previous[column], value
        self.put(column, 2 * change if change >= 0 else -2 * change - 1)

    def text(self, column, text):
        self.data[column] += number(len(text.encode())) + text.encode()

    def body(self):
        return b"".join(number(key) + number(len(data)) + data for key, data in self.data.items())


def chunk(kind, body, flags=0, count=0, first=0, reached=0):
    head = struct.pack("<BBHIIIQQ", kind, 0, flags, len(body), len(body), count, first, reached)
    return head + struct.pack("<I", zlib.crc32(head + body)) + body


class Trace:
    """Times are milliseconds from the start."""

    def __init__(
        self, host="orchard-7.example", command="python /home/ada/shop/app.py --key s3cret"
    ):
        self.header = {
            "format": "loom",
            "capture": "kernel",
            "id": str(uuid.uuid5(uuid.NAMESPACE_DNS, host + command)),
            "host": host,
            "command": command,
            "clock": {"wall": 1_700_000_000_000_000_000, "cycles": None, "raw": None},
            "start": START,
            "sample_period": MS,
            "facts": [],
        }
        self.definitions, self.remarks = Columns(), Columns()
        self.ids = defaultdict(dict, {0: {"": 0}})
        self.events = []

    def string(self, text):
        if text not in self.ids[0]:
            self.definitions.text(0, text)
        return self.ids[0].setdefault(text, len(self.ids[0]))

    def row(self, first, *values):
        if values not in self.ids[first]:
            for column, value in enumerate(values, first):
                (self.definitions.text if isinstance(value, str) else self.definitions.delta)(
                    column, value
                )
        return self.ids[first].setdefault(values, len(self.ids[first]) + 1)

    def frame(self, name, kind=NATIVE, file="", line=0, module=""):
        if module:
            module = self.row(8, self.string(Path(module).name), self.string(module), 0)
        first_line = line and line // 10 * 10
        function = self.row(
            16, self.string(name), kind, module or 0, self.string(file), first_line, 0
        )
        return self.row(48, function, line, 0, 0)

    def stack(self, *frames):
        stack = 0
        for frame in frames:
            stack = self.row(56, stack, frame)
        return stack

    def thread(self, pid, tid, process, name):
        return self.row(64, pid, tid, self.string(process), self.string(name))

    def event(self, time, kind, name, thread, stack=0, payload=b"", numbers=(), deltas=()):
        layout = 3 if kind == 10 else 1
        event_type = self.row(80, 0, 0, int(kind == 1), layout, 0, "story", name, "", "")
        time = START + round(time * MS)
        self.events.append((time, kind, thread, event_type, stack, payload, numbers, deltas))

    def samples(self, start, end, thread, stack):
        for time in range(start + 1, end + 1):
            self.event(
                time,
                1,
                "sample",
                thread,
                stack,
                numbers={13: 1, 12: 0},
                deltas={10: MS, 11: 0, 31: 0},
            )

    def switch(self, time, thread, stack=0, reason=None):
        """With a reason the thread blocks, and without one it starts to run."""
        ends = {16: 0, 17: thread, 13: 0} if reason is None else {16: thread, 17: 0, 13: 2}
        numbers = {**ends, 14: 0, 15: reason or 0, 12: 0, 18: 1}
        self.event(time, 4, "switch", thread, stack, numbers=numbers, deltas={31: 0})

    def wake(self, time, thread, target, stack=0, by=1):
        self.event(time, 6, "wake", thread, stack, numbers={19: target, 20: by})

    def mark(self, start, end, thread, name):
        serial = len(self.events)
        for time, phase in [(start, 0)] if end is None else [(start, 1), (end, 2)]:
            self.event(
                time,
                7,
                "mark",
                thread,
                numbers={21: self.string(name), 22: phase},
                deltas={23: serial},
            )

    def call(self, start, end, thread, frame):
        self.event(start, 8, "call", thread, numbers={24: frame})
        self.event(end, 9, "return", thread)

    def lose(self, start, end, count):
        self.remarks.put(0, 0)
        self.remarks.put(1, count)
        self.remarks.delta(2, START + start * MS)
        self.remarks.delta(3, START + end * MS)

    def event_columns(self):
        self.events.sort(key=lambda event: event[0])
        columns = Columns()
        for time, kind, thread, event_type, stack, payload, numbers, deltas in self.events:
            columns.data[0] += bytes([kind, 1 | 4 | 8 | 16])
            columns.delta(1, time)
            columns.data[7] += payload
            for column, value in {
                2: thread,
                3: stack,
                4: event_type,
                6: len(payload),
                **dict(numbers),
            }.items():
                columns.put(column, value)
            for column, value in dict(deltas).items():
                columns.delta(column, value)
        return columns

    def event_chunks(self, shifts):
        """All events, once for each of these numbers of milliseconds that they are put off by."""
        columns = self.event_columns()
        times = [event[0] for event in self.events] or [START]
        later_times = columns.data[1][len(number(2 * times[0])) :]
        for shift in shifts:
            first, last = times[0] + shift * MS, times[-1] + shift * MS
            columns.data[1] = number(2 * first) + later_times
            yield chunk(3, columns.body(), 1, len(self.events), first, last)

    def write(self, path, event_chunks=None):
        chunks = [
            chunk(1, json.dumps(self.header).encode()),
            chunk(2, self.definitions.body()),
            chunk(4, self.remarks.body()),
            *(event_chunks or self.event_chunks([0])),
            chunk(6, b"\1"),
        ]
        Path(path).write_bytes(b"\x89LOOM\r\n\x1a" + struct.pack("<I", 1) + b"".join(chunks))
        return path


# The self time of each function of `story`, in milliseconds.
STORY_CPU = {"parse": 30, "hold_lock": 40, "deflate": 20, "copy_page": 10, HOSTILE: 10}


def story(source="/home/ada/shop/app.py", **header):
    """In a request of 100 ms, main parses, waits 50 ms for the holder's lock, and compresses."""
    trace = Trace(**header)
    main, holder = (
        trace.thread(10, 10, "shop", "MainThread"),
        trace.thread(10, 11, "shop", "holder"),
    )
    serve, parse, wait_lock, pack, hold_lock = (
        trace.frame(name, PYTHON, source, line)
        for name, line in [
            ("serve", 12),
            ("parse", 21),
            ("wait_lock", 31),
            ("pack", 41),
            ("hold_lock", 51),
        ]
    )
    deflate = trace.frame("deflate", module="/home/ada/lib/libz.so")
    copy_page = trace.frame("copy_page", KERNEL)

    trace.event(0, 11, "process", main, numbers={26: 1, 21: trace.string(trace.header["command"])})
    trace.switch(0, main)
    trace.mark(0, 100, main, "request")
    trace.mark(5, None, main, "read /home/ada/shop/orders.csv as ada on orchard-7")
    trace.call(0, 100, main, serve)
    trace.call(1, 29, main, parse)
    trace.samples(0, 30, main, trace.stack(serve, parse))
    trace.switch(30, main, trace.stack(serve, wait_lock), reason=2)
    trace.switch(30, holder)
    trace.samples(30, 70, holder, trace.stack(hold_lock))
    trace.samples(70, 80, holder, trace.stack(hold_lock, copy_page))
    trace.wake(79, holder, main, trace.stack(hold_lock))
    trace.switch(80, holder, trace.stack(hold_lock), reason=1)
    trace.switch(80, main)
    trace.samples(80, 100, main, trace.stack(serve, pack, deflate))
    trace.samples(100, 110, main, trace.stack(trace.frame(HOSTILE, PYTHON, source, 61)))
    trace.mark(101, 109, main, HOSTILE)
    for time in [0, 10, 20, 90, 100]:
        trace.event(time, 10, "Present", main, numbers={25: 1})
    path = b"/home/ada/shop/orders.csv"
    fields = b"\4path\5" + struct.pack("<I", len(path)) + path + b"\4size\0" + struct.pack("<Q", 42)
    trace.event(3, 0, "open", main, payload=fields)
    trace.lose(104, 106, 3)
    return trace
