"""export --redact."""

import re
from pathlib import Path

import loomfile
import pytest
import support
from provider_support import mark_counts, record, script
from test_exports import FILE_FORMATS, everything_in, export

SECRETIVE = """
    import asyncio, sys, threading, time, stackloom
    sys.path.insert(0, "zorblax")
    import orders.utils, users.utils
    for name in ["clients/zorblax/q3.csv", "cp;/srv/zorblax/one.txt", "zorblax", "a@zorblax.io"]:
        with stackloom.mark_range(name, path=name, zorblax_rows=3, rows=4):
            time.sleep(0.002)
    async def serve():
        with stackloom.mark_range("request"): await asyncio.sleep(0.03)
    async def main(): await asyncio.create_task(serve(), name="job for zorblax")
    asyncio.run(main())
    threading.Thread(target=orders.utils.spin, name="zorblax-worker").start()
    users.utils.spin()
    exec(compile("sum(range(2_000_000))", "<report for zorblax>", "exec"))
"""
SPIN = """
    import time
    def spin():
        end = time.thread_time() + 0.05
        while time.thread_time() < end: pass
"""


@pytest.fixture
def story():
    return loomfile.story().write("story.loom")


@pytest.mark.parametrize("kind", [*FILE_FORMATS, "parquet"])
def test_no_format_keeps_a_secret(story, kind):
    secrets = r"\bada\b|orchard|s3cret|/home|/shop"
    if kind != "folded":
        assert re.search(secrets, everything_in(export(story, kind)))
    redacted = everything_in(export(story, kind, "--redact"))
    assert re.findall(secrets, redacted) == []
    assert "hold_lock" in redacted


def test_numbers_file_names_and_plain_words_are_kept(story):
    copy = export(story, "loom", "--redact")
    assert support.folded(copy, "--weight", "wall") == support.folded(story, "--weight", "wall")
    assert {"size": 42} in [event["fields"] for event in support.events(copy)]
    assert mark_counts(copy) == {"request": 1, "read [mark 1]": 1, "[mark 2]": 1}


def test_a_mark_is_selected_by_its_original_name(story):
    selection = [story, "--mark", loomfile.HOSTILE]
    assert support.folded(*selection, "--redact") == support.folded(*selection) != []


def test_nothing_that_a_program_names_gets_through_and_nothing_is_merged():
    for package in "orders", "users":
        Path("zorblax", package).mkdir(parents=True)
        script(SPIN, f"zorblax/{package}/utils.py")
    record(SECRETIVE, "--instrument", "--include=./", "--ignore=zorblax_db", profile="Default")
    assert "zorblax" in " ".join(support.run_json("info")["notes"])
    copy = export("trace.loom", "loom", "--redact")
    assert "zorblax" not in everything_in(copy)
    assert mark_counts(copy) == {"request": 1, **{f"[mark {n}]": 1 for n in range(1, 5)}}
    fields = [event["fields"] for event in support.events(copy)]
    assert sum(field.items() >= {"[field 1]": 3, "rows": 4}.items() for field in fields) == 4
    called = support.run_json("report", copy, "--view", "calls")["functions"]
    assert [function["calls"] for function in called if function["name"] == "spin"] == [1, 1]


def test_the_init_files_of_two_packages_stay_two():
    trace = loomfile.Trace()
    thread = trace.thread(10, 10, "shop", "MainThread")
    for start, package in [(0, "orders"), (30, "users")]:
        frame = trace.frame("<module>", loomfile.PYTHON, f"/srv/{package}/__init__.py", 1)
        trace.samples(start, 2 * start + 10, thread, trace.stack(frame))
    copy = export(trace.write("packages.loom"), "loom", "--redact")
    functions = support.run_json("report", copy, "--view", "cpu")["functions"]
    assert [function["self_ns"] // loomfile.MS for function in functions] == [40, 10]


def test_a_snapshots_trigger_is_redacted_like_its_mark():
    trace = loomfile.story()
    trace.mark(110, 120, trace.thread(10, 10, "shop", "MainThread"), "zorblax")
    trace.header["trigger"] = {
        "rule": "mark:zorblax>5ms",
        "range": "zorblax",
        "pid": 10,
        "tid": 10,
        "from": loomfile.START + 110 * loomfile.MS,
        "to": loomfile.START + 120 * loomfile.MS,
    }
    copy = export(trace.write("snapshot.loom"), "loom", "--redact")
    assert "zorblax" not in everything_in(copy) and "mark:[mark 1]>5ms" in everything_in(copy)
    assert support.run_json("why", copy, "--mark", "[mark 1]")["duration_ns"] == 10 * loomfile.MS
