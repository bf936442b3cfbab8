"""Paired, interleaved timing, and the table that every benchmark prints."""

from __future__ import annotations

import functools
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


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators))


@functools.cache
def print_heading() -> None:
    print("| What | Measured | Target |\n|---|---|---|")


def row(what: str, figure: str, target: str = "", met: bool | None = None) -> None:
    """Prints one line of the table in docs/reference/performance.md."""
    print_heading()
    print(f"| {what} | {figure} | {target}{' (**missed**)' if met is False else ''} |", flush=True)
