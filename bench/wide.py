"""Every way of reading on every kind of source: a tiny input, a usual one and ten times that.

Needs root. Usage: wide.py [WORD...] times only the rows that hold one of the words.
"""

from __future__ import annotations

import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import etl
import frame_logs
from harness import ROOT, STACKLOOM, run, view

PROGRAMS = ROOT / "bench" / "programs"
HANDLER = ROOT / "tests" / "handlers" / "count_by_symbol.py"
# Ten times the input may take this many times as long, which allows for noise and for caches.
LINEAR = 13


def make_loom(path: Path, scale: float) -> None:
    program = [sys.executable, PROGRAMS / "service.py", max(5, int(4000 * scale))]
    run([STACKLOOM, "record", "--rate", 5000, "--capture", "kernel", "-o", path, "--", *program])


def make_perf_data(path: Path, scale: float) -> None:
    perf = "perf record -q -N --no-bpf-event -g --switch-events -e cpu-clock -F 20000".split()
    program = [sys.executable, PROGRAMS / "service.py", int(3000 * scale)] if scale else ["ls"]
    run([*perf, "-o", path, "--", *program])


def make_etl(path: Path, scale: float) -> None:
    etl.assemble(path, int(24 * scale)) if scale else etl.assemble(path, 1, buffer=1 << 16)


def make_frame_log(path: Path, scale: float) -> None:
    path.with_suffix("").mkdir()
    logs = frame_logs.write_logs(path.with_suffix(""), max(100, int(30_000 * scale)))
    logs["PresentMon 2"].rename(path)


@dataclass
class Source:
    name: str
    make: Callable[[Path, float], None]
    has_stacks: bool
    has_frames: bool
    # What `why` is asked about, by the command and by the API; {} is the first process.
    why: tuple[str, str]


THREAD = ("--tid {}", "filter(tid={}).why()")
SOURCES = [
    Source(".loom", make_loom, True, True, ("--mark request", "why('request')")),
    Source("perf.data", make_perf_data, True, False, THREAD),
    Source(".etl", make_etl, True, False, ("--tid 104", "filter(tid=104).why()")),
    Source("Frame log", make_frame_log, False, True, ("", "")),
]
VIEWS = ["requests", "outbound", "memory", "imports"]
STACK_FORMATS = ["folded", "svg", "speedscope", "pprof", "firefox"]


def commands(source: Source) -> dict[str, str | None]:
    """By row: the command's arguments, or an expression of the API that starts with `>`."""

    def stacks(job: str) -> str | None:
        return job if source.has_stacks else None

    def export(kind: str) -> str:
        return f"export SOURCE --format {kind} -o out.{kind}"

    first_view = "cpu" if source.has_stacks else "frames"
    table = "samples" if source.has_stacks else "presents"
    return {
        "`info`": "info SOURCE",
        "`events`": "events SOURCE",
        "`events --json`": "events SOURCE --json",
        "`report`": "report SOURCE",
        "`report --json`": "report SOURCE --json",
        "`report --by tree`": stacks("report SOURCE --view cpu --by tree"),
        "`report --by line`": stacks("report SOURCE --view cpu --by line"),
        "`report --by tag`": stacks("report SOURCE --view cpu --by tag"),
        **{f"`report --view {view}`": stacks(f"report SOURCE --view {view}") for view in VIEWS},
        "`why`": stacks(f"why SOURCE {source.why[0]}"),
        "`diff`": stacks("diff SOURCE SOURCE"),
        "`top`": stacks("top SOURCE"),
        "`script`": f"script -i SOURCE -s {HANDLER}",
        **{f"`export`, {kind}": stacks(export(kind)) for kind in STACK_FORMATS},
        **{f"`export`, {kind}": export(kind) for kind in ("perfetto", "parquet", "html", "loom")},
        "`export`, presentmon-csv": export("presentmon-csv") if source.has_frames else None,
        "Python `info()`": ">trace.info()",
        "Python `events()`": ">drain(event.time_ns for event in trace.events())",
        "Python `report()`": ">trace.report()",
        "Python `report()`, one view": f">trace.report('{first_view}')",
        **{f"Python `report()`, {view}": stacks(f">trace.report('{view}')") for view in VIEWS},
        "Python `why()`": stacks(f">trace.{source.why[1]}"),
        "Python `table()`": f">drain(pyarrow_batches(trace.table('{table}')))",
        "Python `flame_graph()`": stacks(">trace.flame_graph().svg"),
        "`view`, until it has findings": "view",
    }


def measure(job: str, path: Path, pid: int, rounds: int) -> tuple[float, int]:
    job = job.format(pid)
    if job.startswith(">"):
        command = [sys.executable, PROGRAMS / "asked.py", path, job[1:]]
        runs = [run(command, keep_output=True) for _ in range(rounds)]
        times = [float(each.stdout) for each in runs]
    elif job == "view":
        runs = [view(path).loaded for _ in range(rounds)]
        times = [each.seconds for each in runs]
    else:
        words = [path if word == "SOURCE" else word for word in job.split()]
        runs = [run([STACKLOOM, *words]) for _ in range(rounds)]
        times = [each.seconds for each in runs]
    return statistics.median(times), runs[0].peak_bytes


def cell(job: str | None, inputs: list[tuple[Path, int]]) -> str:
    if job is None:
        return ""
    (tiny, _), (usual, _), (large, peak) = (
        measure(job, *each, rounds) for each, rounds in zip(inputs, (3, 1, 1))
    )
    limit = 0.08 if job.startswith((">", "script", "view")) else 0.02
    first = f"{1000 * tiny:.0f}" if tiny < limit else f"**{1000 * tiny:.0f}**"
    last = f"{1000 * large:.0f}" if large < LINEAR * usual else f"**{1000 * large:.0f}**"
    return f"{first} / {1000 * usual:.0f} / {last}, {peak >> 20}"


def prepare(source: Source, folder: Path) -> tuple[list[tuple[Path, int]], str]:
    """The three inputs, each with its first process, and their numbers of events."""
    inputs, events = [], []
    for scale in (0, 1, 10):
        path = folder / f"{source.make.__name__}-{scale}.trace"
        if not path.exists():
            # Apart, since a child's peak memory starts at that of this process.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(source.make, path, scale).result()
        info = json.loads(run([STACKLOOM, "info", path, "--json"], keep_output=True).stdout)
        inputs.append((path, max(process["pid"] for process in info["processes"])))
        events.append(f"{info['events']:,}")
    return inputs, " / ".join(events)


def main() -> None:
    os.environ["PYTHONPATH"] = str(Path(STACKLOOM).parent / "python")
    os.environ["STACKLOOM_PYTHON"] = sys.executable
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        folder = Path(os.environ.get("STACKLOOM_BENCH_INPUTS", name))
        inputs, events = zip(*(prepare(source, folder) for source in SOURCES))
        print("| |", " | ".join(source.name for source in SOURCES), "|")
        print("|---" * (1 + len(SOURCES)) + "|")
        print("| Events |", " | ".join(events), "|")
        for what in commands(SOURCES[0]):
            if any(word in what for word in sys.argv[1:] or [""]):
                cells = (cell(commands(it)[what], paths) for it, paths in zip(SOURCES, inputs))
                print(f"| {what} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
