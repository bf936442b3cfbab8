"""What recording costs the traced program, beside perf, py-spy and austin. Needs root.

Usage: recording.py [PART...], where the parts are those of `PARTS`. servers.py has the cost to a
saturated server.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from harness import (
    ROOT,
    STACKLOOM,
    WORKLOADS,
    Ratio,
    interleaved,
    paired_ratio,
    percent_row,
    row,
    run,
)

PROGRAMS = ROOT / "bench" / "programs"
ROUNDS = int(os.environ.get("STACKLOOM_BENCH_ROUNDS", 15))
PY_SPY = "py-spy record --rate 1000 --format raw -o out".split()
TOOLS: dict[str, list[str]] = {
    "bare": [],
    "floor": "perf record -q -B -N --no-bpf-event -e cpu-clock -F 1000 -o out --".split(),
    "kernel": [STACKLOOM, *"record --capture kernel -o out.loom --".split()],
    "portable": [STACKLOOM, *"record --capture portable -o out.loom --".split()],
    "py-spy": [*PY_SPY, "--"],
    "py-spy --native": [*PY_SPY, "--native", "--"],
    "austin": "austin -i 1000 -o out".split(),
    "perf sched": (
        "perf record -q -B -N -e sched:sched_switch -e sched:sched_waking --call-graph dwarf"
        " -o out --"
    ).split(),
}
OURS = ["floor", "kernel", "portable"]
ABOVE_FLOOR = "kernel, above the floor"


def measure(tool: str, program: Sequence[object]) -> tuple[float, float]:
    command = [*TOOLS[tool], sys.executable, PROGRAMS / "measured.py", *program]
    # A peer's status says little, and now and then it fails to attach.
    for _ in range(1 if tool in OURS else 5):
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if found := re.search(r"^measured (.*)", result.stdout, re.MULTILINE):
            seconds, cpu = json.loads(found[1])
            return seconds, cpu
        print(f"{tool} failed: {result.stderr}", file=sys.stderr)
    raise RuntimeError(f"{tool} did not run the program")


def costs(
    program: Sequence[object], tools: Sequence[str], rounds: int = ROUNDS
) -> tuple[dict[str, Ratio], dict[str, float]]:
    """Each tool's slowdown, and its own use of a core, in percent."""
    runs = interleaved({tool: partial(measure, tool, program) for tool in ["bare", *tools]}, rounds)
    seconds = {tool: [each[0] for each in runs[tool]] for tool in runs}
    slowdown = {tool: paired_ratio(seconds[tool], seconds["bare"]).percent_more() for tool in tools}
    slowdown[ABOVE_FLOOR] = paired_ratio(seconds["kernel"], seconds["floor"]).percent_more()
    return slowdown, {tool: 100 * median(cpu / s for s, cpu in runs[tool]) for tool in tools}


def slowdown_row(
    what: str, slowdown: dict[str, Ratio], limits: tuple[float | None, float | None]
) -> None:
    """The limits are those of the kernel capture above the floor, and of the portable one."""
    targets = dict(zip([ABOVE_FLOOR, "portable"], limits))
    others = (f"{tool} {percent:.1f}%" for tool, percent in slowdown.items() if tool not in targets)
    row(f"Slowdown, {what}", ", ".join(others))
    for tool, limit in targets.items():
        percent_row(f"Slowdown, {what}, {tool}", slowdown[tool], limit)


def samplers() -> None:
    peers = ["py-spy", "py-spy --native", *(["austin"] if shutil.which("austin") else [])]
    slowdown, cpu = costs([WORKLOADS / "split.py", 0.5], OURS + peers)
    slowdown_row("split", slowdown, (1, 4))
    figures = ", ".join(f"{tool} {cpu[tool]:.1f}%" for tool in OURS[1:] + peers)
    row("Recorder's use of a core, split", figures, "kernel ≤ 1.5%", cpu["kernel"] <= 1.5)

    slowdown, cpu = costs([WORKLOADS / "calls.py", 1], OURS + peers)
    slowdown_row("calls", slowdown, (1, 4))
    for capture, target in (("kernel", 20), ("portable", 8)):
        ours, theirs = (slowdown[tool] + cpu[tool] for tool in (capture, "py-spy --native"))
        what = f"Slowdown plus recorder CPU, calls, {capture}, against `py-spy --native`"
        figure = f"{ours:.1f} against {theirs:.1f} points"
        row(what, figure, f"≤ 1/{target}", ours * target <= theirs)


def deep() -> None:
    slowdown_row("deep", costs([WORKLOADS / "deep.py", 0.5], OURS)[0], (5, 10))


def crowded() -> None:
    split = [WORKLOADS / "split.py", 0.5]
    slowdown_row(
        "split beside 200 idle threads", costs(["--idle-threads", 200, *split], OURS)[0], (2, 10)
    )
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            slowdown_row("split with both cores busy", costs(split, OURS)[0], (2, 10))
        finally:
            hog.kill()


def mypy() -> None:
    """py-spy is left out: with `--native` it takes minutes for what mypy does in a second."""
    checked = [
        "-m",
        "mypy",
        "--no-incremental",
        "--no-fast-exit",
        "--cache-dir=/dev/null",
        ROOT / "examples",
    ]
    slowdown_row("mypy", costs(checked, OURS)[0], (2, None))


def pandas() -> None:
    slowdown_row("a pandas job", costs([PROGRAMS / "sales.py"], OURS, ROUNDS // 2)[0], (None, None))


def info() -> dict[str, int]:
    said = run([STACKLOOM, "info", "out.loom", "--json"], keep_output=True).stdout
    facts: dict[str, int] = json.loads(said)
    return facts


def pingpong() -> None:
    def elapsed(tool: str) -> tuple[float, int]:
        pinned = ["taskset", "-c", 0, sys.executable, WORKLOADS / "pingpong.py"]
        truth = json.loads(run([*TOOLS[tool], *pinned], True).stdout)
        return truth["elapsed"], truth["switches"]

    runs = interleaved({t: partial(elapsed, t) for t in ("bare", "kernel", "perf sched")}, 7)
    bare, ours, perf = (median(each[0] for each in results) for results in runs.values())
    figure = f"{ours - bare:.3f} s against perf's {perf - bare:.3f} s, on {bare:.3f} s"
    row("Time added to pingpong", figure, "≤ 1/3 of perf's", 3 * (ours - bare) <= perf - bare)
    switches = elapsed("kernel")[1]
    size, lost = os.path.getsize("out.loom") / switches, info()["lost_events"]
    row(
        "File size, pingpong",
        f"{size:.1f} bytes a switch, {lost} lost",
        "≤ 16, none lost",
        size <= 16 and not lost,
    )


def one_minute() -> None:
    scale = 60 / measure("bare", [WORKLOADS / "split.py"])[0]
    recorder = run([*TOOLS["kernel"], sys.executable, WORKLOADS / "split.py", scale])
    size, memory = os.path.getsize("out.loom") / info()["samples"], recorder.peak_bytes / 1e6
    row("File size, a minute of split", f"{size:.1f} bytes a sample", "≤ 16", size <= 16)
    row("Recorder's peak memory in that minute", f"{memory:.0f} MB", "≤ 100 MB", memory <= 100)


PARTS: list[Callable[[], None]] = [
    samplers,
    deep,
    crowded,
    mypy,
    pandas,
    pingpong,
    one_minute,
]


def main() -> None:
    os.environ["PATH"] += f":{Path.home()}/.cache/stackloom/austin/bin"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in PARTS:
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part()


if __name__ == "__main__":
    main()
