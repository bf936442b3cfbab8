"""What --heap costs, beside the same recording without it and beside memray.

Usage: heap.py [ROUNDS [SECONDS_OF_CHURN]]

Times are the program's own CPU time, which leaves out the recorder's and varies least.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from harness import ROOT, STACKLOOM, WORKLOADS, interleaved, paired_ratio, percent_row, row, run

sys.path.append(str(ROOT / "tests"))
from support import CACHE

PROGRAMS = ROOT / "bench" / "programs"
LIBRARY = Path(sysconfig.get_path("stdlib"))
MEMRAY = ["-m", "memray", "run", "--native", "--trace-python-allocators", "-q", "-f", "-o"]
# Runs a command, and leaves the CPU time that it took in the file `cpu`.
TIMED = """
import os, sys
usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
open("cpu", "w").write(str(usage[2].ru_utime + usage[2].ru_stime))
sys.exit(os.waitstatus_to_exitcode(usage[1]))
"""
CHURN = """
import collections, itertools
recent = collections.deque(maxlen=2000)
for turn in itertools.count():
    recent.append([str(number) * (turn % 50) for number in range(100)])
"""
# The arguments of Python, and the most that --heap may add, in percent.
JOBS: dict[str, tuple[list[object], float]] = {
    "pygments": (["-m", "pygments", "-f", "html", LIBRARY / "_pydecimal.py"], 10),
    "mypy": (["-m", "mypy", "--cache-dir=/dev/null", "-c", "import json"], 10),
    "pandas": ([PROGRAMS / "sales.py"], 10),
    "Django": ([PROGRAMS / "django_loop.py", 1000], 10),
    "split": ([WORKLOADS / "split.py", 0.25], 25),
}


def cpu_time(before: Sequence[object], arguments: Sequence[object]) -> float:
    run([*before, sys.executable, "-S", "-c", TIMED, sys.executable, *arguments])
    return float(Path("cpu").read_text())


def compare(name: str, arguments: list[object], most: float, rounds: int) -> None:
    ways = {
        "bare": [],
        "dormant": [STACKLOOM, "preload", "--"],
        "recorded": [STACKLOOM, "record", "-o", "plain.loom", "--"],
        "heap": [STACKLOOM, "record", "--heap", "-o", "heap.loom", "--"],
    }
    times = interleaved({way: partial(cpu_time, ways[way], arguments) for way in ways}, rounds)
    ratio = paired_ratio(times["heap"], times["recorded"])
    percent_row(f"`--heap` on {name}", ratio.percent_more(), most)
    dormant = paired_ratio(times["dormant"], times["bare"])
    percent_row(f"The dormant sampler in {name}", dormant.percent_more(), 1)
    added = ratio - 1

    theirs = (
        cpu_time([], [*MEMRAY, "memray.bin", *arguments]) / statistics.median(times["bare"]) - 1
    )
    if name != "split":
        figure = f"{added / theirs:.3f} of its {theirs:+.0%}"
        row(f"Time added to {name}, beside memray", figure, "≤ 0.05", added <= theirs / 20)
    ours, size = (Path(file).stat().st_size for file in ["heap.loom", "memray.bin"])
    figure = f"{ours / size:.3f} of its {size / 1e6:.0f} MB"
    row(f"File size for {name}, beside memray", figure, "≤ 0.05", ours <= size / 20)


def resident_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def recorder_memory(seconds: float) -> None:
    command = [STACKLOOM, "record", "--heap", "-o", "churn.loom", "--", sys.executable, "-c", CHURN]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as recorder:
        readings = []
        for _ in range(2):
            time.sleep(seconds / 2)
            readings.append(resident_megabytes(recorder.pid))
        recorder.terminate()
    figure = f"{readings[0]:.0f} MB halfway, {readings[1]:.0f} MB at the end"
    is_flat = readings[1] <= readings[0] * 1.05 + 1
    row(f"The recorder's memory over {seconds:.0f} s of churn", figure, "flat", is_flat)


def main(rounds: int = 10, seconds: int = 20) -> None:
    # Django is among the frameworks of the incident suite.
    (services,) = Path(CACHE, "services", "lib").glob("*/site-packages")
    os.environ["PYTHONPATH"] = os.pathsep.join([*sys.path[1:], str(services)])
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, (arguments, most) in JOBS.items():
            compare(name, arguments, most, rounds)
        recorder_memory(seconds)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
