"""Paired, interleaved timing, and the table that every benchmark prints."""

from __future__ import annotations

import functools
import itertools
import math
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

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

    def __new__(cls, value: float, low: float, high: float) -> Ratio:
        ratio = super().__new__(cls, value)
        ratio.low, ratio.high = min(low, high), max(low, high)
        return ratio

    def __format__(self, spec: str) -> str:
        return f"{float(self):{spec}} [{self.low:{spec}}, {self.high:{spec}}]"

    def percent_more(self) -> Ratio:
        return Ratio(100 * self - 100, 100 * self.low - 100, 100 * self.high - 100)

    def percent_less(self) -> Ratio:
        return Ratio(100 - 100 * self, 100 - 100 * self.low, 100 - 100 * self.high)

    def is_at_most(self, limit: float) -> bool | None:
        """None if the limit lies within the interval."""
        return None if self.low <= limit < self.high else self.high <= limit


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """Hodges and Lehmann's estimate, with the interval of Wilcoxon's signed-rank test.

    It is almost as sharp as a mean, but a few disturbed rounds do not move it. With fewer than six
    rounds the interval is their whole range, and less sure than 95%.
    """
    ratios = [a / b for a, b in zip(numerators, denominators)]
    means = sorted((a + b) / 2 for a, b in itertools.combinations_with_replacement(ratios, 2))
    deviation = math.sqrt(len(means) * (2 * len(ratios) + 1) / 12)
    outside = max(0, math.floor(len(means) / 2 - 1.96 * deviation - 0.5))
    return Ratio(statistics.median(means), means[outside], means[-1 - outside])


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
