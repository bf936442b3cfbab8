"""Assembles .etl files, for what no public trace shows. Times are in ticks."""

import struct
import uuid

START_FILETIME = 133_000_000_000_000_000
T0 = 1_000_000
MS = 10_000
KERNEL = 0xFFFFF80000000000
IMAGE_ID = "b3e675d7-2554-4f18-830b-2762732560de"


def guid(text):
    return uuid.UUID(text).bytes_le


def wide(text):
    return text.encode("utf-16-le") + b"\0\0"


def pad(record):
    return record + bytes(-len(record) % 8)


def words(size, *values):
    return b"".join(value.to_bytes(size, "little") for value in values)


def system(time, group, opcode, payload, version=2, pid=0, tid=0, bits=64, compact=False):
    kind = (3 if compact else 1) + (bits == 64)
    size = (24 if compact else 32) + len(payload)
    head = struct.pack("<HBBHBBIIQ", version, kind, 0xC0, size, opcode, group, tid, pid, T0 + time)
    return pad(head + (b"" if compact else bytes(8)) + payload)


def perfinfo(time, group, opcode, payload, version=2, bits=64, counters=0):
    size, kind = 16 + 8 * counters + len(payload), 0x10 + (bits == 64)
    head = struct.pack("<BBBBHBBQ", version, counters, kind, 0xC0, size, opcode, group, T0 + time)
    return pad(head + b"\xee" * 8 * counters + payload)


def classic(time, provider, opcode, payload, pid=0, tid=0, instance=False):
    size, kind = (72, 0x15) if instance else (48, 0x14)
    head = struct.pack(
        "<HBBBBHIIQ", size + len(payload), kind, 0xC0, opcode, 0, 2, tid, pid, T0 + time
    )
    return pad((head + guid(provider)).ljust(size, b"\0") + payload)


def modern(time, provider, id, payload, pid=0, tid=0, opcode=0, version=0, items=(), bits=64):
    extended = b""
    for number, (kind, data) in enumerate(items, 1):
        more = number < len(items)
        extended += struct.pack("<HHHH", 8 + len(pad(data)), kind, more, len(data)) + pad(data)
    size, kind = 80 + len(extended) + len(payload), 0x12 + (bits == 64)
    head = struct.pack("<HBBHHIIQ", size, kind, 0xC0, bool(items), 0, tid, pid, T0 + time)
    descriptor = struct.pack("<HBBBBHQ", id, version, 0, 4, opcode, 0, 0)
    return pad(head + guid(provider) + descriptor + bytes(24) + extended + payload)


def tracelogging(time, provider, name, fields, stack=(), **header):
    """`provider` is a GUID and a name; a field is a name, its type bytes and its value's bytes."""
    schema = b"\0" + name.encode() + b"\0"
    schema += b"".join(field.encode() + b"\0" + bytes(types) for field, types, _ in fields)
    traits = provider[1].encode() + b"\0"
    items = [(kind, words(2, len(data) + 2) + data) for kind, data in [(12, traits), (11, schema)]]
    items += [(6, words(8, 0, *stack))] if stack else []
    payload = b"".join(value for _, _, value in fields)
    return modern(time, provider[0], 0, payload, items=items, **header)


def python_event(time, name, opcode=0, **values):
    fields = [
        (key, [1], wide(value))
        if isinstance(value, str)
        else (key, [7], words(4, value))
        if key in ("LineNumber", "IsPythonCode")
        else (key, [21], words(8, value))
        for key, value in values.items()
    ]
    provider = ("99a10640-320d-4b37-9e26-c311d86da7ab", "Python")
    return tracelogging(time, provider, name, fields, pid=100, tid=104, opcode=opcode)


def process(time, pid, name, opcode=3, parent=4, status=0):
    sid = bytes([1, 1, 0, 0, 0, 0, 0, 5, 18, 0, 0, 0])
    payload = struct.pack("<QIIIiQI", 1, pid, parent, 1, status, 0, 0) + words(8, 1, 0) + sid
    payload += name.encode() + b"\0" + wide(f"{name} --flag") + wide("") * 2
    return system(time, 3, opcode, payload, version=4)


def thread(time, pid, tid, name="", opcode=3):
    return system(time, 5, opcode, words(4, pid, tid) + bytes(64) + wide(name), version=3)


def image(time, pid, base, size, path, opcode=3, timestamp=0, bits=64):
    payload = words(bits // 8, base, size) + words(4, pid, 0, timestamp, 0)
    payload += words(bits // 8, base) + bytes(16) + wide(path)
    return system(time, 3 if opcode == 10 else 0x14, opcode, payload, version=3, bits=bits)


def pdb_id(time, pid, base, signature, age, path):
    payload = words(8, base) + words(4, pid) + guid(signature) + words(4, age)
    return classic(time, IMAGE_ID, 36, payload + path.encode() + b"\0")


def sample(time, tid, address, bits=64, **header):
    payload = words(bits // 8, address) + struct.pack("<IHBB", tid, 1, 0, 0)
    return perfinfo(time, 0x0F, 46, payload, bits=bits, **header)


def stack(time, owner, pid, tid, frames, opcode=32, bits=64):
    """Leaf first. With opcode 37 or 38 the one frame is a key."""
    payload = struct.pack("<QII", T0 + owner, pid, tid) + words(bits // 8, *frames)
    return perfinfo(time, 0x18, opcode, payload, bits=bits)


def sampled(time, pid, tid, frames):
    return sample(time, tid, frames[0]) + stack(time, time, pid, tid, frames)


def key_definition(time, key, frames, opcode=35):
    return perfinfo(time, 0x18, opcode, words(8, key, *frames))


def switch(time, old, new, state=5, reason=6):
    payload = struct.pack("<II4xBxBx8x", new, old, reason, state)
    return perfinfo(time, 5, 36, payload)


def ready(time, target, pid, tid, flags=0):
    return system(time, 5, 50, struct.pack("<IbbBB", target, 0, 0, flags, 0), pid=pid, tid=tid)


def xpress(data):
    """A plain LZ77 stream, with a match wherever the last eight bytes repeat."""
    tokens, at = [], 0
    while at < len(data):
        length = 0
        while (
            at >= 8
            and length < 9
            and data[at + length : at + length + 1] == data[at + length - 8 : at + length - 7]
        ):
            length += 1
        tokens.append(words(2, 7 << 3 | length - 3) if length >= 3 else data[at : at + 1])
        at += length if length >= 3 else 1
    stream = b""
    for first in range(0, len(tokens) + 1, 32):
        group = tokens[first : first + 32]
        flags = "".join(str(len(token) - 1) for token in group).ljust(32, "1")
        stream += words(4, int(flags, 2)) + b"".join(group)
    return stream


def buffer(records, cpu=0, sequence=0, size=65536, compressed=False, kind=0):
    body = b"".join(records)
    filled = 72 + len(body)
    assert filled <= size
    body = xpress(body) if compressed else body.ljust(size - 72, b"\xff")
    flags = 0x60 if compressed else 0x20
    head = struct.pack(
        "<I20xq8xHHIIHH16x", 72 + len(body), sequence, cpu, 0, 0, filled, flags, kind
    )
    return head + body


def header(buffers, size=65536, mode=1, clock=1, rate=10_000_000, time=0, start=START_FILETIME):
    """The first buffer. `buffers` counts it too, and is 0 in a log that was never closed."""
    end = start + 1 if buffers else 0
    payload = struct.pack("<IIIIQIIII", size, 10, 19045, 4, end, 156250, 0, mode, buffers)
    payload += struct.pack("<IIII", 1, 8, 0, rate // 10**6) + bytes(16 + 176)
    payload += struct.pack("<QQQII", 0, rate if clock == 1 else 1, start, clock, 0)
    return buffer(
        [system(time, 0, 0, payload + wide("test") + wide("test.etl"))], size=size, kind=4
    )


def log(*cpus, compressed=False, size=65536, **options):
    """A whole file, from each CPU's records."""
    buffers = []
    for cpu, records in enumerate(cpus):
        groups, used = [[]], 72
        for record in records:
            if used + len(record) > size:
                groups, used = [*groups, []], 72
            groups[-1].append(record)
            used += len(record)
        buffers += [buffer(group, cpu, n, size, compressed) for n, group in enumerate(groups)]
    mode = 0x04000001 if compressed else 1
    return header(len(buffers) + 1, size, mode, **options) + b"".join(buffers)
