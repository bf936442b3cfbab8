"""How often the gate fails on equal programs, and how often a function 10% slower is listed."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import harness

RUNS = 5
TRIALS = int(os.environ.get("STACKLOOM_BENCH_ROUNDS", "20"))
JOB = harness.ROOT / "bench" / "programs" / "report_job.py"
SCALES = {"before": 1.0, "same": 1.0, "slower": 1.1}


def diff(folder: Path, after: str) -> subprocess.CompletedProcess[bytes]:
    sides = [sorted(folder.glob(f"{side}-*.loom")) for side in ("before", after)]
    flags = ["--before", *sides[0], "--after", *sides[1], "--fail-above", "5", "--json"]
    return subprocess.run([harness.STACKLOOM, "diff", *map(str, flags)], capture_output=True)


def trial(folder: Path) -> tuple[bool, bool]:
    for run in range(RUNS):
        for side, scale in SCALES.items():
            trace = folder / f"{side}-{run}.loom"
            command = [sys.executable, JOB, scale]
            harness.run([harness.STACKLOOM, "record", "-o", trace, "--", *command])
    changes = json.loads(diff(folder, "slower").stdout)["functions"]
    is_caught = any(row["name"] == "render" and row["total_delta_ns"] > 0 for row in changes)
    return diff(folder, "same").returncode != 0, is_caught


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        trials = [trial(Path(folder)) for _ in range(TRIALS)]
    failed, caught = (sum(column) for column in zip(*trials))
    harness.row(
        "Equal programs that fail `--fail-above 5`",
        f"{failed} of {TRIALS}",
        "≤ 1 in 20",
        failed * 20 <= TRIALS,
    )
    harness.row(
        "A function 10% slower that is listed",
        f"{caught} of {TRIALS}",
        "≥ 9 in 10",
        caught * 10 >= 9 * TRIALS,
    )


if __name__ == "__main__":
    main()
