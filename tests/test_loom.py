"""Every release must read a trace of each format version. Its events are made up."""

import json

import support

FIXTURES = support.ROOT / "tests" / "fixtures"


def test_version_1_gives_its_events():
    expected = map(json.loads, (FIXTURES / "version-1.jsonl").read_text().splitlines())
    for event, old in zip(support.events(FIXTURES / "version-1.loom"), expected, strict=True):
        # A later release may say more.
        assert old.pop("fields").items() <= event["fields"].items()
        assert old.items() <= event.items()


def test_version_1_gives_its_reports():
    trace = FIXTURES / "version-1.loom"
    info = support.run_json("info", trace)
    assert (info["complete"], info["lost_events"], info["duration_ns"]) == (True, 3, 43_000_000)
    assert support.folded(trace) == [(["app", "serve (app.py:12)", "deflate", "copy_page_[k]"], 3)]
    assert (
        support.run_json("report", trace, "--view", "marks")["marks"][0]["total_ns"] == 38_000_000
    )
