"""The .loom format and the exports, on large made-up traces."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path

from harness import STACKLOOM, row, run, synthesize

EVENTS = 20_000_000
EXPORTED = 2_000_000


def seconds(*arguments: object) -> float:
    return statistics.median(run([STACKLOOM, *arguments]).seconds for _ in range(3))


def store(folder: Path) -> None:
    for kind, unit, events_each, limit in [
        ("samples", "sample", 1, 16),
        ("switches", "switch and its wake", 2, 16),
        ("calls", "call and its return", 2, 6),
    ]:
        rate = EVENTS / synthesize(kind, EVENTS, folder / kind) / 1e6
        size = (folder / kind).stat().st_size / EVENTS * events_each
        row(f"`.loom` size of a made-up {unit}", f"{size:.1f} bytes", f"≤ {limit}", size <= limit)
        if kind == "calls":
            row("Encoding calls", f"{rate:.0f}M events/s", "≥ 30M", rate >= 30)
    rate = EVENTS / seconds("report", folder / "samples", "--view", "cpu") / 1e6
    row("`report` of 20M samples in 19,000 stacks", f"{rate:.0f}M samples/s", "≥ 20M", rate >= 20)
    spent = synthesize("snapshot", EVENTS, folder / "snapshot")
    size = (folder / "snapshot").stat().st_size / 2**20
    row(f"Snapshot of a ring of {size:.0f} MB", f"{spent:.3f} s", "≤ 0.5 s", spent <= 0.5)


def exports(folder: Path) -> None:
    synthesize("samples", EXPORTED, folder / "some")
    for kind in ["perfetto", "firefox", "speedscope", "pprof", "folded", "svg", "parquet", "html"]:
        rate = EXPORTED / seconds("export", folder / "some", "-f", kind, "-o", folder / kind) / 1e6
        has_target = kind in ("perfetto", "firefox", "speedscope", "pprof")
        target, met = ("≥ 2M", rate >= 2) if has_target else ("", None)
        row(f"`export --format {kind}`", f"{rate:.1f}M samples/s", target, met)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store(folder)
        exports(folder)


if __name__ == "__main__":
    main()
