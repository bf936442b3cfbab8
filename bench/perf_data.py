"""Reading perf.data and running handlers, beside perf and samply. Needs root."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from harness import ROOT, STACKLOOM, Run, interleaved, paired_ratio, row, run

HANDLERS = ROOT / "tests" / "handlers"
MAKE_RECORDINGS = ROOT / "bench" / "programs" / "make-recordings.sh"
SAMPLY = shutil.which("samply") or Path.home() / ".cache/stackloom/samply/bin/samply"
RECORD = ["perf", "record", "-q", "--no-buildid-cache", "--no-bpf-event", "-e", "cpu-clock"]
PERF_REPORT = ["perf", "report", "--stdio", "--no-children", "-i"]
PATIENCE_SECONDS = 20
# perf takes seconds for a script, so those get fewer rounds.
ROUNDS, SCRIPT_ROUNDS = 5, 2


def compare(what: str, ours: Sequence[object], theirs: Sequence[object], target: float) -> None:
    rounds = SCRIPT_ROUNDS if "script" in theirs else ROUNDS
    # The first run may fill a cache of symbols.
    run(ours)
    runs = interleaved({"ours": partial(run, ours), "theirs": partial(run, theirs)}, rounds)
    seconds = {name: [one.seconds for one in each] for name, each in runs.items()}
    ratio = paired_ratio(seconds["theirs"], seconds["ours"])
    figure = f"{ratio:.1f}x: {describe(runs['ours'])} against {describe(runs['theirs'])}"
    row(what, figure, f"{target:g}x", ratio >= target)


def describe(runs: Sequence[Run]) -> str:
    seconds = statistics.median(one.seconds for one in runs)
    return f"{seconds:.2f} s, {max(one.peak_bytes for one in runs) / 1e6:.0f} MB"


def handlers(folder: Path) -> None:
    exec_path = subprocess.check_output(["perf", "--exec-path"], text=True).strip()
    stock = Path(exec_path, "scripts", "python")
    for script, kind, target in [
        (HANDLERS / "count_by_symbol.py", "fp", 10),
        (HANDLERS / "fold_callchain.py", "fp", 4),
        (HANDLERS / "fold_callchain.py", "dwarf", 8),
        (stock / "stackcollapse.py", "fp", 2),
        (stock / "syscall-counts-by-pid.py", "tp", 3),
    ]:
        job = ["script", "-i", folder / f"{kind}.data", "-s", script]
        compare(
            f"`{script.name}` on {kind}, against perf", [STACKLOOM, *job], ["perf", *job], target
        )


def perf_module(folder: Path) -> None:
    """perf has the module only from 7.4 on, so it runs a handler that prints the same."""
    script = ["script", "-i", folder / "fp.data", "-s"]
    for job, what, target in [
        ("symbols", "counts symbols", 15),
        ("depths", "also takes each chain's length and the thread's name", 8),
        ("chains", "walks the call chains", 5),
    ]:
        compare(
            f"A `perf.session` script that {what}, against a handler under perf",
            [STACKLOOM, *script, HANDLERS / "module_jobs.py", job],
            ["perf", *script, HANDLERS / "handler_jobs.py", job],
            target,
        )


def tiny(folder: Path) -> None:
    """The first run fills the cache with the kernel's symbols and libc's debug information."""
    data = folder / "tiny.data"
    run([*RECORD, "-g", "-o", data, "--", "ls", "-lR", "/usr/include"])
    first, *later = (1000 * run([STACKLOOM, "report", data]).seconds for _ in range(16))
    figure = f"{statistics.median(later):.0f} ms, after a first run of {first:.0f} ms"
    row("`report` on a tiny recording", figure, "20 ms", statistics.median(later) <= 20)


def reports(folder: Path) -> None:
    for kind, target, against_samply in ("fp", 8, 2), ("dwarf", 12, 3):
        data = folder / f"{kind}.data"
        report = [STACKLOOM, "report", data]
        compare(f"`report` on {kind}, against perf", report, [*PERF_REPORT, data], target)
        if not os.path.exists(SAMPLY):
            row(f"{kind}, against samply", "not measured: samply is not installed")
            continue
        samply = [SAMPLY, "import", "--save-only", "-o", folder / "profile.json.gz", data]
        folded = [STACKLOOM, "export", data, "--format", "folded", "-o", "-"]
        compare(f"`report` on {kind}, against samply", report, samply, against_samply)
        compare(f"Folded export of {kind}, against samply", folded, samply, against_samply)


def growth(folder: Path) -> None:
    """The small recording has a tenth of the large one's samples."""
    small, large = folder / "small.data", folder / "large.data"
    for data, seconds in (small, 1), (large, 10):
        job = [folder / "workload", "cpu", seconds]
        run([*RECORD, "-c", 200_000, "--call-graph", "dwarf", "-o", data, "--", *job])
    before, after = (run([STACKLOOM, "report", data]).peak_bytes / 1e6 for data in (small, large))
    figure = f"{before:.0f} MB, then {after:.0f} MB for {large.stat().st_size / 1e6:.0f} MB of data"
    row("Memory of `report` on ten times the samples", figure, "flat", after < 1.5 * before)


def large_binary(folder: Path) -> None:
    """A development build of stackloom records itself at work."""
    binary, data = ROOT / "target" / "debug" / "stackloom", folder / "binary.data"
    what = "Folded stacks with inlined frames, of a DWARF recording of a debug build"
    if not binary.exists():
        row(what, "not measured: run `cargo build` first")
        return
    job = [binary, "export", folder / "fp.data", "--format", "speedscope", "-o", "-"]
    run([*RECORD, "-c", 200_000, "--call-graph", "dwarf,32768", "-o", data, "--", *job])
    script = ["script", "-i", data, "-s", HANDLERS / "fold_callchain.py"]
    ours = run([STACKLOOM, *script])
    try:
        theirs = run(["timeout", PATIENCE_SECONDS, "perf", *script])
        figure = (
            f"{theirs.seconds / ours.seconds:.1f}x: {describe([ours])} against {describe([theirs])}"
        )
    except subprocess.CalledProcessError:
        figure = f"{describe([ours])}; perf did not finish in {PATIENCE_SECONDS} s"
    row(f"{what} ({binary.stat().st_size / 1e6:.0f} MB)", figure)


def main() -> None:
    # perf embeds the system's Python, so the handlers run in that one on both sides.
    os.environ["STACKLOOM_PYTHON"] = "/usr/bin/python3"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        subprocess.run([MAKE_RECORDINGS, folder], check=True, stdout=sys.stderr)
        for part in tiny, handlers, perf_module, reports, growth, large_binary:
            part(folder)


if __name__ == "__main__":
    main()
