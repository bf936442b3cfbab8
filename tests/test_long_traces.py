"""The index, and the readers' memory, on an assembled trace of millions of events."""

import json
import os
import subprocess
import sys

import loomfile
import pytest
import support

MS = 1_000_000
PARTS, PART_MS, SLOW_PART = 90, 50_000, 40
SLEEP, PIPE = 1, 6


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    """The same events without an index and with one. Jobs take 3 to 5 ms, but for one of 900."""
    folder, trace = tmp_path_factory.mktemp("long"), loomfile.Trace()
    thread = trace.thread(7, 7, "python", "worker")
    fetch, nap = (trace.stack(trace.frame(name)) for name in ("fetch", "nap"))

    def job(start, length, stack, reason):
        trace.mark(start, start + length, thread, "job")
        trace.switch(start + 1, thread, stack, reason)
        trace.switch(start + length - 1, thread)

    job(10, 900, nap, SLEEP)
    slow = list(trace.event_chunks([SLOW_PART * PART_MS]))
    trace.events.clear()
    for number in range(PART_MS // 5 - 1):
        job(5 * number, 3 + number % 3 * 0.9, fetch, PIPE)
    chunks = list(trace.event_chunks(range(0, PARTS * PART_MS, PART_MS)))
    chunks[SLOW_PART : SLOW_PART + 1] = slow
    plain, indexed = trace.write(folder / "plain.loom", chunks), folder / "indexed.loom"
    support.run("export", plain, "--format", "loom", "-o", indexed)
    return plain, indexed


def damaged_far_from_the_slow_job(indexed):
    data = bytearray(indexed.read_bytes())
    position, events = 12, []
    while position < len(data):
        events += [position + 40] * (data[position] == 3)
        position += 36 + int.from_bytes(data[position + 4 : position + 8], "little")
    data[events[2]] ^= 1
    damaged = indexed.with_name("damaged.loom")
    damaged.write_bytes(data)
    return damaged


def test_questions_about_one_stretch_read_no_events_far_from_it(traces):
    plain, indexed = traces
    damaged = damaged_far_from_the_slow_job(indexed)
    assert not support.run_json("info", damaged)["complete"]
    why = support.run_json("why", damaged)
    assert (why["duration_ns"], why["causes"][0]["stack"]) == (900 * MS, ["nap"])
    assert why == support.run_json("why", plain)
    window = ["--from", 3000.002, "--to", 3001]
    report = support.run_json("report", damaged, *window)
    assert report["marks"]["marks"][0]["count"] == 200
    assert report == support.run_json("report", plain, *window)


def test_a_long_trace_that_was_cut_short_still_has_its_index(traces):
    damaged = damaged_far_from_the_slow_job(traces[1])
    os.truncate(damaged, damaged.stat().st_size - 500)
    assert support.run_json("why", damaged)["duration_ns"] == 900 * MS


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux moves long lists to a file")
def test_a_whole_threads_waits_are_explained_from_a_temporary_file(traces, tmp_path):
    def explain(file_size_limit):
        script = f'ulimit -f {file_size_limit}; exec "$@"'
        command = [
            "sh",
            "-c",
            script,
            "-",
            support.STACKLOOM,
            "why",
            traces[1],
            "--tid=7",
            "--json",
        ]
        measured = [sys.executable, "-c", MEASURE, *map(str, command)]
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        done = subprocess.run(measured, env=environment, capture_output=True, check=True)
        return json.loads(done.stdout), int(done.stderr.split()[-1])

    (spilled, small), (held, large) = explain("unlimited"), explain(1000)
    assert spilled == held and small < large
    waits = {part["stack"][0]: part["count"] for part in spilled["parts"] if part["stack"]}
    assert waits == {"fetch": (PARTS - 1) * (PART_MS // 5 - 1), "nap": 1}
    assert not list(tmp_path.iterdir())


# A child's peak memory starts at that of its parent, so the parent must be small.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""
