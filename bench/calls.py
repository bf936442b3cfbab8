"""Call tracing beside viztracer and cProfile, and the costs of marks, import and tables."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from harness import ROOT, STACKLOOM, WORKLOADS, interleaved, paired_ratio, row, run

sys.path.append(str(ROOT / "tests"))
from support import CACHE, interpreter

CALLS = WORKLOADS / "calls.py"
ROUNDS = 5
# viztracer needs 2 GB to save this many calls, so it is timed without saving.
SCALE = 0.1
UNDER_VIZTRACER = f"""
import os, runpy, sys, viztracer
sys.argv = ["calls.py", "{SCALE}"]
viztracer.VizTracer(tracer_entries=3_000_000, verbose=0).start()
runpy.run_path({str(CALLS)!r}, run_name="__main__")
sys.stdout.flush()
os._exit(0)
"""
UNTIL_EXIT = f"""
import runpy, sys, time
sys.argv = ["calls.py", sys.argv[1]]
runpy.run_path({str(CALLS)!r}, run_name="__main__")
print(time.monotonic())
"""
MARKS = """
import gc, json, time, timeit, stackloom
def cost(statement, function):
    timer = timeit.Timer(statement, "f = function", globals={"function": function})
    # The pauses keep the ring from filling, which would time the recorder instead.
    return sorted(time.sleep(0.05) or timer.timeit(100_000) for _ in range(9))[4] * 1e4
print(json.dumps({
    "empty": cost("f()", gc.isenabled),
    "mark": cost("f('loaded')", stackloom.mark),
    "range": cost("with f('request'): pass", stackloom.mark_range),
}))
"""
IMPORT = """
import time
start = time.perf_counter()
import stackloom
print(time.perf_counter() - start)
"""
TABLE = """
import sys, time, pyarrow, stackloom
start = time.perf_counter()
rows = sum(map(len, pyarrow.RecordBatchReader.from_stream(stackloom.open(sys.argv[1]).table())))
print(rows / (time.perf_counter() - start), rows)
"""


def printed(*command: object) -> list[Any]:
    return [json.loads(line) for line in run(command, keep_output=True).stdout.splitlines()]


def nanoseconds_a_call(*command: object) -> float:
    truth = printed(*command)[0]
    return float(truth["elapsed"] * 1e9 / truth["calls"]["fib"])


def viztracer_for(python: str, version: str) -> Path:
    folder = Path(CACHE, "viztracer", version)
    if not (folder / "viztracer").exists():
        pip = [python, "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, f"--target={folder}", "viztracer"], stdout=subprocess.DEVNULL)
    return folder


def compare(version: str) -> None:
    python = interpreter(version)
    commands: dict[str, list[object]] = {
        "untraced": [python, CALLS, SCALE],
        "stackloom": [STACKLOOM, "record", "--instrument", "--", python, CALLS, SCALE],
        "cProfile": [python, "-m", "cProfile", "-o", os.devnull, CALLS, SCALE],
    }
    if ((folder := viztracer_for(python, version)) / "viztracer").exists():
        commands["viztracer"] = ["env", f"PYTHONPATH={folder}", python, "-c", UNDER_VIZTRACER]
    jobs = {name: partial(nanoseconds_a_call, *command) for name, command in commands.items()}
    times = interleaved(jobs, ROUNDS)
    untraced = times.pop("untraced")
    added = {name: [a - b for a, b in zip(own, untraced)] for name, own in times.items()}
    figures = ", ".join(f"{name} {statistics.median(own):.0f} ns" for name, own in added.items())
    what, target = f"Time added per call, Python {version}", "≤ 0.5 of viztracer's"
    if "viztracer" in added:
        ratio = paired_ratio(added["stackloom"], added["viztracer"])
        row(what, f"{figures}: {ratio:.2f} of viztracer's", target, ratio <= 0.5)
    else:
        row(what, f"{figures}; viztracer does not install", target)


def full_run() -> None:
    record = [STACKLOOM, "record", "--instrument", "--", sys.executable, "-c", UNTIL_EXIT]
    small = run([*record, 0.25])
    whole = run([*record, 1], keep_output=True)
    ready = time.monotonic()
    truth, exited = map(json.loads, whole.stdout.splitlines())
    made = truth["calls"]["fib"]
    (report,) = printed(STACKLOOM, "report", "--view=calls", "--json")
    kept = sum(function["calls"] for function in report["functions"] if function["name"] == "fib")
    size = os.path.getsize("trace.loom") / made
    row("Calls kept", f"{kept:,} of {made:,}", "all", kept == made)
    row("File size", f"{size:.2f} bytes a call", "≤ 6", size <= 6)
    row("File ready after the exit", f"{ready - exited:.2f} s", "≤ 0.3 s", ready - exited <= 0.3)
    peaks = f"{small.peak_bytes >> 20} MB for a quarter, {whole.peak_bytes >> 20} MB for all"
    row("Peak memory", peaks, "flat", whole.peak_bytes < small.peak_bytes + (32 << 20))


def marks_and_import() -> None:
    (idle,) = printed(sys.executable, "-c", MARKS)
    (heard,) = printed(STACKLOOM, "record", "--", sys.executable, "-c", MARKS)
    extra = idle["mark"] - idle["empty"]
    row("`mark()` while recording", f"{heard['mark']:.0f} ns", "≤ 100 ns", heard["mark"] <= 100)
    row("`mark()` otherwise, over an empty builtin", f"{extra:.1f} ns", "≤ 10 ns", extra <= 10)
    row("`mark_range()`", f"{heard['range']:.0f} ns while recording, else {idle['range']:.0f} ns")
    cost = statistics.median(printed(sys.executable, "-c", IMPORT)[0] for _ in range(15)) * 1e3
    row("`import stackloom`", f"{cost:.2f} ms", "≤ 5 ms", cost <= 5)


def table() -> None:
    run([STACKLOOM, "record", "--rate=50000", "--", sys.executable, WORKLOADS / "split.py", 4])
    command = [sys.executable, "-c", TABLE, "trace.loom"]
    results = sorted(list(map(float, run(command, True).stdout.split())) for _ in range(ROUNDS))
    rate, rows = results[ROUNDS // 2]
    figure = f"{rate / 1e6:.1f}M rows a second, over {rows:,.0f} rows"
    row('`trace.table("samples")`', figure, "≥ 10M", rate >= 10e6)


def main() -> None:
    os.environ["PYTHONPATH"] = str(Path(STACKLOOM).parent / "python")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for version in "3.11", "3.13", "3.15":
            compare(version)
        full_run()
        marks_and_import()
        table()


if __name__ == "__main__":
    main()
