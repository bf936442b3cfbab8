"""The index and the readers' memory, on the made-up trace of a busy server.

Usage: long_traces.py [EVENTS [EXPORTED]], where the exports that write every event get EXPORTED.
It needs 5 bytes of disk for each event, and 50 in TMPDIR for the viewer and for `why --tid`.
"""

from __future__ import annotations

import json
import statistics
import sys
import tempfile
from pathlib import Path

from harness import STACKLOOM, Run, row, run, synthesize, view

MOST_BYTES = 300e6


def memory(what: str, done: Run, events: int) -> None:
    figure = f"{done.peak_bytes / 1e6:.0f} MB and {done.seconds:.1f} s for {events / 1e6:g}M events"
    row(what, figure, "< 300 MB", done.peak_bytes < MOST_BYTES)


def beside_full(what: str, seconds: float, full: float) -> None:
    figure = f"{1000 * seconds:.0f} ms, 1/{full / seconds:.0f} of a full read"
    row(what, figure, "≤ 1/20", seconds <= full / 20)


def index(trace: Path, events: int) -> None:
    full = run([STACKLOOM, "report", trace])
    memory("`report`", full, events)
    info = run([STACKLOOM, "info", trace, "--json"], keep_output=True)
    middle = json.loads(info.stdout)["duration_ns"] / 2e9
    for what, arguments in [
        ("`why`, on the slowest request", ["why"]),
        ("`report` of one second", ["report", "--from", middle, "--to", middle + 1]),
    ]:
        times = [run([STACKLOOM, *arguments, trace]).seconds for _ in range(5)]
        beside_full(what, statistics.median(times), full.seconds)
    viewing = view(trace, zooms=10)
    beside_full("The viewer's first picture", viewing.first_picture_seconds, full.seconds)
    memory("`view`", viewing.loaded, events)
    first, *later = (1000 * seconds for seconds in viewing.zoom_seconds)
    figure = f"{statistics.median(later):.0f} ms, at most {max(later):.0f}; the first {first:.0f}"
    row("A zoom with its flame graph", figure)
    memory("`why --tid`, over the whole trace", run([STACKLOOM, "why", trace, "--tid", 2]), events)


def exports(trace: Path, events: int, folder: Path) -> None:
    for kind in ["html", "parquet", "perfetto", "firefox", "speedscope", "loom"]:
        output = folder / kind if kind == "parquet" else "-"
        done = run([STACKLOOM, "export", trace, "--format", kind, "-o", output])
        memory(f"`export --format {kind}`", done, events)


def main() -> None:
    events = int(sys.argv[1]) if sys.argv[1:] else 100_000_000
    exported = int(sys.argv[2]) if sys.argv[2:] else events // 5
    with tempfile.TemporaryDirectory() as name:
        trace = Path(name, "server.loom")
        synthesize("server", events, trace)
        index(trace, events)
        synthesize("server", exported, trace)
        exports(trace, exported, Path(name))


if __name__ == "__main__":
    main()
