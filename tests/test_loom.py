"""Every release must read a trace of each format version. Its events are made up."""

import json
from pathlib import Path

import loomfile
import support
from recording_support import PYTHON

FIXTURES = support.ROOT / "tests" / "fixtures"
# Every kind of event, in compressed chunks.
STORY = FIXTURES / "version-1.loom"
# What that lacks: two generations, a record's layout, timings of presents, notes and folded counts.
GENERATIONS = FIXTURES / "version-1-generations.loom"
MS = 1_000_000


def rows(trace, view, table, *columns):
    report = support.run_json("report", trace, "--view", view)
    return [tuple(row[column] for column in columns) for row in report[table]]


def test_version_1_gives_its_events():
    expected = map(json.loads, (FIXTURES / "version-1.jsonl").read_text().splitlines())
    for event, old in zip(support.events(STORY), expected, strict=True):
        # A later release may say more.
        assert old.pop("fields").items() <= event["fields"].items()
        assert old.items() <= event.items()


def test_version_1_gives_its_reports():
    info = support.run_json("info", STORY)
    assert (info["complete"], info["lost_events"], info["duration_ns"]) == (True, 3, 43 * MS)
    assert support.folded(STORY) == [(["app", "serve (app.py:12)", "deflate", "copy_page_[k]"], 3)]
    assert rows(STORY, "cpu", "functions", "name", "kind", "module", "self_ns") == [
        ("copy_page", "kernel", "", 3 * MS),
        ("serve", "python", "app.py", 0),
        ("deflate", "native", "libz.so", 0),
    ]
    assert rows(STORY, "marks", "marks", "name", "total_ns") == [("request", 38 * MS), ("naïve", 0)]
    assert rows(STORY, "calls", "functions", "name", "calls", "total_ns") == [("serve", 1, 3 * MS)]
    waits = rows(STORY, "waits", "waits", "reason", "blocked_ns", "runnable_ns", "woken_by")
    assert waits[0] == ("lock", 10 * MS, 5 * MS, "thread")
    assert ("pool", MS) in rows(STORY, "gil", "threads", "thread", "waited_ns")
    assert rows(STORY, "tasks", "tasks", "name", "awaiting_ns") == [("child", MS)]
    causes = support.run_json("why", STORY, "--mark", "request")["causes"]
    times = {cause["state"]: cause["total_ns"] for cause in causes}
    assert times == {"running": 23 * MS, "blocked": 10 * MS, "runnable": 5 * MS}


def test_version_1_joins_its_generations():
    opened, present, *_, sample = support.events(GENERATIONS)
    assert (opened["cpu"], opened["fields"]) == (2, {"ret": -2, "path": "/a", "ports": [80, 22]})
    timings = {
        "runtime": "DXGI",
        "fate": "displayed",
        "in_call_ns": MS,
        "until_displayed_ns": 4 * MS,
    }
    assert timings.items() <= present["fields"].items()
    assert (sample["thread"], sample["stack"]) == ("render", ["main", "draw"])
    frames = rows(GENERATIONS, "frames", "swapchains", "frames", "mean_ns", "max_ns")
    assert frames == [(3, 20 * MS, 30 * MS)]
    info = support.run_json("info", GENERATIONS)
    assert (info["complete"], info["events"], info["notes"]) == (True, 10, ["a note"])


def test_a_range_of_release_0_1_0_keeps_its_task():
    trace = loomfile.Trace()
    thread = trace.thread(1, 1, "app", "main")
    field = b"\x0bAsyncioTask\x05\x04\0\0\0mine"
    for time, phase in (0, 1), (20, 2):
        numbers = {21: trace.string("request"), 22: phase}
        trace.event(time, 7, "mark", thread, payload=field, numbers=numbers, deltas={23: 1})
    for time, name in (5, "mine"), (6, "other"):
        task = trace.row(72, trace.string(name), 0, 0, 0)
        stack = trace.stack(trace.frame(name))
        trace.event(time, 1, "sample", thread, stack, numbers={12: task}, deltas={10: MS})
    trace.write("old.loom")
    assert support.folded("old.loom", "--mark", "request") == [(["app", "mine"], 1)]


LONG = """
import stackloom, threading, time
def leaf():
    pass
def work():
    for _ in range(20_000):
        leaf()
def background():
    done.wait()
done = threading.Event()
threading.Thread(target=background).start()
for number in range(100):
    with stackloom.mark_range("request"):
        work()
        if number == 70:
            time.sleep(1)
done.set()
"""


def test_part_of_a_long_trace_gives_the_same_answers_without_the_rest():
    Path("app.py").write_text(LONG)
    support.run("record", "--instrument", "--", PYTHON, "app.py", env=support.python_env())
    slowest = support.run_json("why", "--mark", "request")
    window = ["--from", slowest["time_ns"] / 1e9 - 0.01, "--to", slowest["time_ns"] / 1e9 + 0.5]
    views = ["calls", "marks", "cpu"]
    questions = [["why", "--mark", "request"], *(["report", "--view", v, *window] for v in views)]

    def answer(question, source):
        with open("trace.loom") as stdin:
            result = support.run(question[0], source, *question[1:], "--json", stdin=stdin)
        found = json.loads(result.stdout)
        # Rows with equal times come in the order in which they were met.
        found.get("functions", []).sort(key=json.dumps)
        return found

    # A pipe has no index, and so is read whole.
    expected = [answer(question, "-") for question in questions]
    assert expected[0]["duration_ns"] > 1e9 and expected[2]["marks"][0]["max_ns"] > 1e9
    damaged = bytearray(Path("trace.loom").read_bytes())
    position = 12
    while position < len(damaged) // 5 or damaged[position] != 3 or not damaged[position + 13]:
        position += 36 + int.from_bytes(damaged[position + 4 : position + 8], "little")
    damaged[position + 40] ^= 1
    Path("damaged.loom").write_bytes(damaged)
    assert not support.run_json("info", "damaged.loom")["complete"]
    assert [answer(question, "damaged.loom") for question in questions] == expected
