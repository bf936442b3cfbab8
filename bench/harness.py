"""Paired, interleaved timing, and the table that every benchmark prints."""

from __future__ import annotations

import functools
import itertools
import json
import math
import os
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parent.parent
WORKLOADS = ROOT / "tests" / "workloads"
STACKLOOM = os.environ.get("STACKLOOM_TEST_COMMAND", str(ROOT / "target" / "release" / "stackloom"))
SHARED = Path(os.environ.get("STACKLOOM_SHARED", ROOT.parent / "shared"))

T = TypeVar("T")


@dataclass
class Run:
    """One whole process. `cpu` and `peak_bytes` include the children that it waited for."""

    seconds: float
    cpu: float
    peak_bytes: int
    stdout: bytes


def run(command: Sequence[object], keep_output: bool = False) -> Run:
    start = time.perf_counter()
    output = subprocess.PIPE if keep_output else subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=output, stderr=subprocess.DEVNULL) as job:
        stdout = job.stdout.read() if job.stdout else b""
        _, status, usage = os.wait4(job.pid, 0)
        job.returncode = os.waitstatus_to_exitcode(status)
    seconds = time.perf_counter() - start
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, job.args)
    return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, stdout)


@dataclass
class Viewing:
    first_picture_seconds: float
    # Until it had read everything. The peak includes the zooms.
    loaded: Run
    zoom_seconds: list[float]


def view(source: Path, zooms: int = 0) -> Viewing:
    """Asks the viewer's server what its page would."""
    start = time.perf_counter()
    command = [STACKLOOM, "view", str(source), "--no-open"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            assert server.stdout
            address = server.stdout.readline().decode().strip()
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def ask(name: str, **question: object) -> Any:
                with opener.open(f"{address}ask", json.dumps({name: question}).encode()) as reply:
                    return json.load(reply)

            def draw(summary: Any, span: list[int]) -> None:
                tracks = [track["id"] for track in summary["tracks"]]
                ask("timeline", range=span, width=1600, tracks=tracks)
                selected = {"range": span, "tracks": [], "weight": "wall"}
                ask("profile", selected=selected, inverted=False)

            summary = ask("summary")
            while not summary["tracks"] and summary["progress"] != "done":
                summary = ask("summary")
            draw(summary, [0, summary["end"]])
            first = time.perf_counter() - start
            while (summary := ask("summary"))["progress"] != "done":
                time.sleep((time.perf_counter() - start) / 20)
            seconds, times, end = time.perf_counter() - start, [], summary["end"]
            for number in range(zooms):
                length, began = end // 3**number, time.perf_counter()
                draw(summary, [(end - length) // 3, (end - length) // 3 + length])
                times.append(time.perf_counter() - began)
        finally:
            server.kill()
            _, status, usage = os.wait4(server.pid, 0)
            server.returncode = os.waitstatus_to_exitcode(status)
    cpu = usage.ru_utime + usage.ru_stime
    return Viewing(first, Run(seconds, cpu, usage.ru_maxrss * 1024, b""), times)


def synthesize(kind: str, events: int, path: Path) -> float:
    """Writes a made-up trace, and returns the seconds that the store took."""
    cargo = ["cargo", "run", "--quiet", "--release", "--manifest-path", ROOT / "Cargo.toml"]
    cargo += ["--package", "stackloom-store", "--example", "synthesize", "--"]
    built = os.environ.get("STACKLOOM_BENCH_SYNTHESIZE")
    return float(run([*([built] if built else cargo), kind, events, path], keep_output=True).stdout)


def interleaved(jobs: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Runs every job once a round, in a rotating order, so that drift hits all alike."""
    results: dict[str, list[T]] = {name: [] for name in jobs}
    names = list(jobs)
    for number in range(rounds):
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            results[name].append(jobs[name]())
    return results


class Ratio(float):
    """An estimate with its 95% interval, which a format such as `.1f` prints too."""

    low: float
    high: float
    # With fewer than six rounds the interval is their whole range, and less sure than 95%.
    is_sure: bool

    def __new__(cls, value: float, low: float, high: float, is_sure: bool) -> Ratio:
        ratio = super().__new__(cls, value)
        ratio.low, ratio.high = min(low, high), max(low, high)
        ratio.is_sure = is_sure
        return ratio

    def __format__(self, spec: str) -> str:
        return f"{float(self):{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def percent_more(self) -> Ratio:
        return Ratio(100 * self - 100, 100 * self.low - 100, 100 * self.high - 100, self.is_sure)

    def percent_less(self) -> Ratio:
        return Ratio(100 - 100 * self, 100 - 100 * self.low, 100 - 100 * self.high, self.is_sure)

    def is_at_most(self, limit: float) -> bool | None:
        """None if the rounds do not tell."""
        return None if not self.is_sure or self.low <= limit < self.high else self.high <= limit


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """Hodges and Lehmann's estimate, with the interval of Wilcoxon's signed-rank test.

    It is almost as sharp as a mean, but a few disturbed rounds do not move it.
    """
    ratios = [a / b for a, b in zip(numerators, denominators)]
    means = sorted((a + b) / 2 for a, b in itertools.combinations_with_replacement(ratios, 2))
    deviation = math.sqrt(len(means) * (2 * len(ratios) + 1) / 12)
    outside = max(0, math.floor(len(means) / 2 - 1.96 * deviation - 0.5))
    return Ratio(statistics.median(means), means[outside], means[-1 - outside], len(ratios) >= 6)


@functools.cache
def print_heading() -> None:
    print("| What | Measured | Target |\n|---|---|---|")


def row(what: str, figure: str, target: str = "", met: bool | None = None) -> None:
    """Prints one line of the table in docs/reference/performance.md."""
    print_heading()
    print(f"| {what} | {figure} | {target}{' (**missed**)' if met is False else ''} |", flush=True)


def percent_row(what: str, percent: Ratio, limit: float | None = None, beside: str = "") -> None:
    """A cost in percent. Its target counts as met or missed only if the whole interval says so."""
    figure = f"{percent:.1f}%{beside}"
    if limit is None:
        return row(what, figure)
    met = percent.is_at_most(limit)
    row(what, figure, f"≤ {limit:g}%{' (not resolved)' if met is None else ''}", met)
