"""How fast the reports and `why` read a large trace and a tiny one. Needs root.

The large trace is a real one: two threads that wake each other, in mark ranges of one length but
for a slow one in the middle.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from harness import ROOT, STACKLOOM, WORKLOADS, Run, row, run

EVENTS = 10_000_000
# A round makes at least two switches, and a wake for one or both.
ROUNDS = EVENTS // 3


def timed(*arguments: object) -> tuple[float, Run]:
    runs = [run([STACKLOOM, *arguments]) for _ in range(5)]
    return statistics.median(each.seconds for each in runs), runs[0]


def large(trace: Path) -> None:
    program = ["taskset", "-c", 0, sys.executable, ROOT / "bench" / "programs" / "requests_loop.py"]
    # With no profile, these switches would be summed.
    flags = ["--capture", "kernel", "--profile", "Default"]
    run([STACKLOOM, "record", *flags, "-o", trace, "--", *program, ROUNDS])
    info = json.loads(run([STACKLOOM, "info", trace, "--json"], keep_output=True).stdout)
    events, pid = info["events"], info["processes"][0]["pid"]
    for what, arguments, limit in [
        ("`why --mark`", ["why", "--mark", "request"], 1),
        ("`why --tid`, over the whole trace", ["why", "--tid", pid], 1),
        ("`report --view waits`", ["report", "--view", "waits"], None),
        ("`report`, all views", ["report"], None),
    ]:
        seconds, first = timed(*arguments, trace)
        seconds *= EVENTS / events
        figure = f"{seconds:.2f} s for 10M events, {first.peak_bytes / 2**20:.0f} MB"
        row(what, figure, f"≤ {limit} s" if limit else "", seconds <= limit if limit else None)
    seconds = timed("events", trace, "--json", "--limit", 1_000_000)[0]
    row("`events --json`", f"{1 / seconds:.1f}M events/s")


def tiny(trace: Path) -> None:
    run([STACKLOOM, "record", "-o", trace, "--", sys.executable, WORKLOADS / "waits.py", 0.2])
    seconds = timed("report", trace)[0]
    row("`report` of a tiny trace", f"{1000 * seconds:.1f} ms", "≤ 20 ms", seconds <= 0.02)


def main() -> None:
    # The recorded program makes marks, with the package that lies beside the command.
    os.environ["PYTHONPATH"] = str(Path(STACKLOOM).parent / "python")
    with tempfile.TemporaryDirectory() as folder:
        large(Path(folder) / "large.loom")
        tiny(Path(folder) / "tiny.loom")


if __name__ == "__main__":
    main()
