"""What recording costs the traced program, beside perf, py-spy and austin. Needs root.

Usage: recording.py [PART...], where the parts are those of `PARTS`.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any

from harness import ROOT, STACKLOOM, WORKLOADS, interleaved, paired_ratio, row, run

PROGRAMS = ROOT / "bench" / "programs"
ROUNDS = int(os.environ.get("STACKLOOM_BENCH_ROUNDS", 15))
PY_SPY = "py-spy record --rate 1000 --format raw -o out".split()
TOOLS: dict[str, list[str]] = {
    "bare": [],
    "floor": "perf record -q -B -N --no-bpf-event -e cpu-clock -F 1000 -o out --".split(),
    "kernel": [STACKLOOM, *"record --capture kernel -o out --".split()],
    "portable": [STACKLOOM, *"record --capture portable -o out --".split()],
    "py-spy": [*PY_SPY, "--"],
    "py-spy --native": [*PY_SPY, "--native", "--"],
    "austin": "austin -i 1000 -o out".split(),
    "perf sched": (
        "perf record -q -B -N -e sched:sched_switch -e sched:sched_waking --call-graph dwarf"
        " -o out --"
    ).split(),
}
OURS = ["floor", "kernel", "portable"]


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
) -> tuple[dict[str, float], dict[str, float]]:
    """Each tool's slowdown, and its own use of a core, in percent."""
    runs = interleaved({tool: partial(measure, tool, program) for tool in ["bare", *tools]}, rounds)
    seconds = {tool: [each[0] for each in runs[tool]] for tool in runs}
    slowdown = {tool: 100 * paired_ratio(seconds[tool], seconds["bare"]) - 100 for tool in tools}
    return slowdown, {tool: 100 * median(cpu / s for s, cpu in runs[tool]) for tool in tools}


def slowdown_row(what: str, slowdown: dict[str, float], limits: tuple[int, int] | None) -> None:
    figures = ", ".join(f"{tool} {percent:.1f}%" for tool, percent in slowdown.items())
    if limits is None:
        return row(f"Slowdown, {what}", figures)
    met = slowdown["kernel"] - slowdown["floor"] <= limits[0] and slowdown["portable"] <= limits[1]
    row(f"Slowdown, {what}", figures, f"kernel ≤ floor + {limits[0]}, portable ≤ {limits[1]}%", met)


def samplers() -> None:
    peers = ["py-spy", "py-spy --native", *(["austin"] if shutil.which("austin") else [])]
    slowdown, cpu = costs([WORKLOADS / "split.py", 0.5], OURS + peers)
    slowdown_row("split", slowdown, (1, 5))
    figures = ", ".join(f"{tool} {cpu[tool]:.1f}%" for tool in OURS[1:] + peers)
    row("Recorder's use of a core, split", figures, "kernel ≤ 1.5%", cpu["kernel"] <= 1.5)

    slowdown, cpu = costs([WORKLOADS / "calls.py", 1], OURS + peers)
    slowdown_row("calls", slowdown, (1, 5))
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


def real_programs() -> None:
    """py-spy is left out: with `--native` it takes minutes for what mypy does in a second."""
    checked = [
        "-m",
        "mypy",
        "--no-incremental",
        "--no-fast-exit",
        "--cache-dir=/dev/null",
        ROOT / "examples",
    ]
    for what, program in (("mypy", checked), ("a pandas job", [PROGRAMS / "sales.py"])):
        slowdown_row(what, costs(program, OURS, ROUNDS // 3 + 1)[0], None)


def info() -> dict[str, int]:
    facts: dict[str, int] = json.loads(run([STACKLOOM, "info", "out", "--json"], True).stdout)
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
    size, lost = os.path.getsize("out") / switches, info()["lost_events"]
    row(
        "File size, pingpong",
        f"{size:.1f} bytes a switch, {lost} lost",
        "≤ 16, none lost",
        size <= 16 and not lost,
    )


@contextlib.contextmanager
def running(command: Sequence[object], **options: Any) -> Iterator[int]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet, **options) as job:
        try:
            yield job.pid
        finally:
            job.terminate()


def throughput(recorder: Sequence[object], load: int) -> float:
    """Requests a second, by the writes of the process that makes them."""

    def sent() -> tuple[int, float]:
        writes = re.findall(r"syscw: (\d+)", Path(f"/proc/{load}/io").read_text())
        return int(writes[0]), time.perf_counter()

    with running(recorder):
        # By then the recorder has read its symbols.
        time.sleep(0.4)
        before, start = sent()
        time.sleep(0.6)
        after, end = sent()
    return (after - before) / (end - start)


def serve(what: str, arguments: str, rounds: int) -> None:
    """One server under one load, with each recorder attached in turn."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        # uvicorn does not set this on a socket that it is handed, and would wait for each ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port, descriptor = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, "-m", *arguments.format(descriptor).split()]
        environment = {**os.environ, "PYTHONPATH": str(PROGRAMS)}
        server = stack.enter_context(running(command, pass_fds=[descriptor], env=environment))
        wrk = ["wrk", "-t1", "-c8", "-d1h", f"http://127.0.0.1:{port}/"]
        load, idle = (stack.enter_context(running(job)) for job in (wrk, ["sleep", "1h"]))
        timers = ["--profile", PROGRAMS / "timers.wprp"]
        recorders: dict[str, list[object]] = {
            "bare": ["sleep", "1h"],
            "floor": [*TOOLS["kernel"][:-1], *timers, "--pid", idle],
            "kernel": [*TOOLS["kernel"][:-1], "--pid", server],
            "portable": [*TOOLS["portable"][:-1], "--pid", server],
        }
        time.sleep(2)
        runs = interleaved({t: partial(throughput, recorders[t], load) for t in recorders}, rounds)
    bare = mean(runs["bare"])
    lost = {tool: [100 * (b - r) / bare for b, r in zip(runs["bare"], runs[tool])] for tool in OURS}
    figure = ", ".join(
        f"{t} {mean(lost[t]):.1f} ± {stdev(lost[t]) / rounds**0.5:.1f}%" for t in OURS
    )
    figure += f" of {bare:,.0f} requests a second"
    row(f"Throughput lost, {what}", figure, "kernel ≤ 5%", mean(lost["kernel"]) <= 5)


def servers() -> None:
    # Threads that share a GIL fall into faster and slower ways of sharing two cores.
    gunicorn = "gunicorn --threads 4 --graceful-timeout 1 --bind fd://{} web:wsgi"
    serve("gunicorn with 4 threads", gunicorn, 4 * ROUNDS)
    serve("uvicorn", "uvicorn --no-access-log --lifespan off --fd {} web:asgi", ROUNDS)


def one_minute() -> None:
    scale = 60 / measure("bare", [WORKLOADS / "split.py"])[0]
    recorder = run([*TOOLS["kernel"], sys.executable, WORKLOADS / "split.py", scale])
    size, memory = os.path.getsize("out") / info()["samples"], recorder.peak_bytes / 1e6
    row("File size, a minute of split", f"{size:.1f} bytes a sample", "≤ 16", size <= 16)
    row("Recorder's peak memory in that minute", f"{memory:.0f} MB", "≤ 100 MB", memory <= 100)


PARTS: list[Callable[[], None]] = [
    samplers,
    deep,
    crowded,
    real_programs,
    pingpong,
    servers,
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
