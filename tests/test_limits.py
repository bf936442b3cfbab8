"""Small files that ask for much, through the command, under a cap on memory and CPU time."""

import functools
import resource
import struct
import subprocess
import zipfile
import zlib
from pathlib import Path

import etl_writer as etl
import loomfile
import pytest
import support
from etl_writer import words

MB = 1 << 20
PROVIDER = "11111111-2222-3333-4444-555555555555"


def cap():
    # CPU time, unlike the clock's, is the same on a busy machine.
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    resource.setrlimit(resource.RLIMIT_DATA, (512 * MB, 512 * MB))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def capped(data, command, *flags, status=0):
    """All that the command says of a file with these bytes."""
    Path("input").write_bytes(data)
    result = support.run(command, "input", *flags, status=status, preexec_fn=cap, errors="replace")
    return result.stdout + result.stderr


def zstd(data):
    return support.package("pyarrow").compress(data, "zstd", asbytes=True)


def loom(*chunks):
    whole = Path(loomfile.Trace().write("empty.loom")).read_bytes()
    header_end = 48 + struct.unpack_from("<I", whole, 16)[0]
    return whole[:header_end] + b"".join(chunks)


def packed_chunk(kind, body, claim=None):
    packed = zstd(body)
    head = struct.pack("<BBHII20x", kind, 1, 0, len(packed), claim or len(body))
    return head + words(4, zlib.crc32(head + packed)) + packed


def column(number, data):
    return loomfile.number(number) + loomfile.number(len(data)) + data


@pytest.mark.parametrize(
    ("chunk", "cause"),
    [
        (lambda: struct.pack("<II28x", 3, 2**32 - 1), "a chunk is too large"),
        (lambda: packed_chunk(3, bytes(99), claim=2**32 - 1), "a chunk is too large"),
        (lambda: packed_chunk(3, bytes(8 * MB), claim=99), "does not decompress"),
        (lambda: packed_chunk(2, column(0, bytes(8 * MB))), "a chunk is too large"),
        (lambda: packed_chunk(3, column(0, bytes(8 * MB))), "too many events"),
    ],
)
def test_a_loom_chunk_that_claims_too_much_is_damage(chunk, cause):
    assert cause in capped(loom(chunk()), "info")


READERS = [
    ["report"],
    ["report", "--by", "tree", "--json"],
    ["report", "--by", "tree"],
    ["report", "--view", "calls", "--json"],
    ["events", "--json", "--limit", 2],
    ["why", "--tid", 1],
    *(
        ["export", "-o", "out", "--format", format]
        for format in "folded svg pprof speedscope firefox perfetto loom html parquet".split()
    ),
]


@functools.cache
def deep_trace(depth=30_000):
    trace = loomfile.Trace()
    thread, frames = trace.thread(1, 1, "app", "main"), [trace.frame("f"), trace.frame("g")]
    stack, task, name = trace.stack(*frames * depth), 0, trace.string("task")
    for _ in range(depth):
        task = trace.row(72, name, name, task, 0)
        trace.call(2, 3, thread, frames[0])
    trace.event(1, 1, "sample", thread, stack, numbers={12: task}, deltas={10: loomfile.MS})
    return Path(trace.write("deep.loom")).read_bytes()


@pytest.mark.parametrize("reader", READERS, ids=str)
def test_no_reader_recurses_into_stacks_tasks_or_calls(reader):
    assert "damaged" not in capped(deep_trace(), *reader)


def record(kind, *parts, misc=0):
    body = b"".join(parts)
    return struct.pack("<IHH", kind, misc, 8 + len(body)) + body


def attr(kind=1, sample_type=0b110, id=1):
    return record(64, words(8, 64 << 32 | kind, 0, 1000, sample_type, 0, 0, 0, 0, id))


def perf_pipe(*records):
    return b"PERFILE2" + words(8, 16) + b"".join(records)


def perf_formats(*formats, subsystem=b"sub"):
    data = b"\x17\x08\x44tracing0.6\0" + bytes(6) + (b"\0" + bytes(8)) * 2 + words(4, 0, 1)
    data += subsystem + b"\0" + words(4, len(formats))
    data += b"".join(words(8, len(format)) + format for format in formats)
    return record(66, words(8, len(data))) + data


SAMPLE = record(9, words(8, 1 << 32 | 1, 5))
# A record of an unknown kind, whose size is 0x4040.
FILLER = b"\x40" * 0x4040


def test_a_perf_record_that_explodes_ends_the_reading():
    bomb = record(81, zstd(FILLER * 500) * 40)
    assert "a compressed record holds more than" in capped(perf_pipe(attr(), SAMPLE, bomb), "info")


def test_compressed_perf_records_are_not_all_unpacked_at_once():
    filler = record(81, zstd(FILLER * 500) * 25)
    last = record(81, zstd(FILLER * 200 + SAMPLE))
    said = capped(perf_pipe(attr(), SAMPLE, filler * 4, last), "info", "--json")
    assert '"samples":2' in said and '"complete":true' in said


def test_perf_formats_of_gigabytes_end_the_reading():
    claim = record(66, words(8, 2**32 - 1))
    assert "take more than 64 MB" in capped(perf_pipe(attr(), SAMPLE, claim), "info")


@pytest.mark.parametrize("field", [2, 3, 5, 6])
def test_a_perf_header_with_a_huge_size(field):
    header = [0, 104, 80, 104, 80, 184, len(SAMPLE), 0, 0, *[0] * 4]
    header[field] = 2**64 - 8
    data = b"PERFILE2" + words(8, *header[1:]) + attr()[8:72] + bytes(16) + SAMPLE
    said = capped(data, "info", "--json", status=None)
    assert "header is damaged" in said or '"complete":false' in said


def test_a_perf_recording_of_endless_events_is_refused():
    events = record(81, zstd(attr() * 100_000) * 30)
    assert "more than 16384 events" in capped(perf_pipe(events, SAMPLE), "info")


def test_many_perf_events_take_linear_time():
    events = [attr(2, 1 << 16, id) for id in range(1, 16_001)]
    samples = [record(9, words(8, id)) for id in range(1, 16_001)]
    assert '"events":16000' in capped(perf_pipe(*events, *samples), "info", "--json")


def test_perf_counters_are_not_repeated_in_every_round():
    counts = [record(76, words(8, 1, thread << 32, 1, 1, 1)) for thread in range(5000)]
    per_thread = record(75, words(8, 1, 0, 0))
    rounds = [record(77, words(8, 0, 1))] * 5000
    assert '"events":10000' in capped(
        perf_pipe(attr(), per_thread, *counts, *rounds), "info", "--json"
    )


def test_a_long_name_is_not_copied_for_each_perf_format():
    formats = perf_formats(*(b"ID:%d" % id for id in range(5000)), subsystem=b"s" * MB)
    assert '"samples":1' in capped(perf_pipe(attr(), formats, SAMPLE), "info", "--json")


def test_fields_that_overlap_do_not_multiply_a_record():
    format = b"name: e\nID: 0\n" + b"field:u16 a[]; offset:0; size:60000;\n" * 1000
    sample = record(9, words(4, 60_004), bytes(60_004))
    said = capped(perf_pipe(attr(2, 1 << 10), perf_formats(format), sample), "events", "--json")
    assert '"a":[0,0,' in said and len(said) < MB


def test_a_zip_that_explodes_is_refused():
    with zipfile.ZipFile("bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.etl", etl.log([]))
        archive.filelist[0].file_size = 2**31
    assert "times the zip file's size" in capped(Path("bomb.zip").read_bytes(), "info", status=1)


def repeating_buffer(first, times, claim=None):
    """XPRESS for records, of 32 bytes or a multiple, and for `times` more of them."""
    stream = b"".join(bytes(4) + first[at : at + 32] for at in range(0, len(first), 32))
    stream += b"\xff" * 4 + words(2, len(first) - 1 << 3 | 7) + b"\x0f\xff\0\0"
    filled = claim or 72 + len(first) * (times + 1)
    stream = (stream + words(4, len(first) * times - 3)).ljust(min(filled, 16 * MB) // 1024, b"\0")
    return struct.pack("<I44xIH18x", 72 + len(stream), filled, 0x60) + stream


def test_an_etl_buffer_that_claims_too_much_is_damage():
    buffer = repeating_buffer(etl.sample(1, 1, 1), 2**26, claim=2**31)
    assert "has an impossible size" in capped(etl.header(2, mode=0x04000001) + buffer, "info")


def test_an_etl_buffer_that_explodes_into_switches_is_damage():
    batch = etl.perfinfo(1, 5, 37, words(8, etl.T0) + bytes(80) + words(2, 4) * 1996)
    data = etl.header(5, mode=0x04000001) + repeating_buffer(batch, 4000) * 4
    assert "expands to too many switches" in capped(data, "events")


def with_manifest(text, *records):
    parts = [text[at : at + 60_000] for at in range(0, len(text), 60_000)]
    chunks = [
        etl.modern(0, PROVIDER, 65534, words(2, 1, 0, len(parts), number) + part.encode())
        for number, part in enumerate(parts)
    ]
    return etl.log(chunks + list(records))


HOSTILE_XML = {
    "deep": ("<a>" * 200_000, "nest more than 32 deep"),
    "attributes": (
        "<a " + " ".join(f'a{n}=""' for n in range(200_000)) + "/>",
        "more than 64 attributes",
    ),
    "namespaces": (
        "".join("<a " + " ".join(f'xmlns:a{n}x{m}="u"' for m in range(60)) + ">" for n in range(30))
        + '<a xmlns:b="u"/>' * 100_000,
        "more than 256 namespaces",
    ),
    "entities": (
        '<!DOCTYPE a [<!ENTITY e0 "x">'
        + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
        + "]><a>&e9;</a>",
        "not well-formed",
    ),
}


@pytest.mark.parametrize("kind", HOSTILE_XML)
def test_hostile_xml_is_refused_wherever_xml_is_read(kind):
    text, cause = HOSTILE_XML[kind]
    assert cause in capped(text.encode(), "profiles", status=1)
    Path("tags").write_text(text)
    assert cause in capped(loom(), "report", "--stacktags", "tags", status=1)
    data = with_manifest(text, etl.modern(1, PROVIDER, 9, b"\7"))
    assert "EventID(9)" in capped(data, "events")


def test_a_profile_that_is_too_large_is_refused():
    assert "4 MB at most" in capped(b" " * (4 * MB + 1), "profiles", status=1)


def manifest(fields, entries="", text=""):
    return f"""<m><provider name="P"><event value="9" task="Named" template="t"/><template tid="t">
        {fields}</template><bitMap name="m">{entries}</bitMap></provider>
        <string id="s" value="{text}"/></m>"""


def test_a_manifest_does_not_multiply_its_texts():
    entries = "".join(f'<map value="{n}" message="$(string.s)"/>' for n in range(5000))
    text = manifest("", entries, "x" * MB)
    assert "Named" in capped(with_manifest(text, etl.modern(1, PROVIDER, 9, b"")), "events")


def test_a_manifest_is_not_copied_for_each_type():
    text = manifest('<data name="n" inType="win:UInt8"/>' * 20_000)
    events = [etl.modern(1, PROVIDER, 9, b"", opcode=n % 250, version=n // 250) for n in range(999)]
    assert "Named" in capped(with_manifest(text, *events), "info")


def test_names_of_values_do_not_multiply_an_event():
    entries = "".join(f'<map value="{1 << n}" message="$(string.s)"/>' for n in range(8))
    text = manifest('<data name="n" inType="win:UInt8" map="m" count="60000"/>', entries, "x" * 250)
    events = [etl.modern(1, PROVIDER, 9, b"\xff" * 60_000)] * 8
    assert "could not be decoded" in capped(with_manifest(text, *events), "events")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_endless_line_in_a_frame_log_is_refused(encoding):
    Path("head").write_text("Application,MsBetweenPresents\na,1\n", encoding)
    with subprocess.Popen(["cat", "head", "/dev/zero"], stdout=subprocess.PIPE) as endless:
        said = support.run("info", "-", stdin=endless.stdout, preexec_fn=cap, status=1).stderr
    assert "a line of over 512 KB" in said


def test_empty_lines_in_a_frame_log_take_no_memory():
    log = b"Application,MsBetweenPresents\na,1\n" + b"\n" * 8 * MB
    assert '"events":1' in capped(log, "info", "--json")
