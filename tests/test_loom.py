"""Every release must read a trace of each format version. Its events are made up."""

import json

import support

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
