"""The .loom format, the exports and the viewer, on large made-up traces."""

from __future__ import annotations

import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import ROOT, STACKLOOM, row, run, synthesize

sys.path.append(str(ROOT / "tests"))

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


# Each resolves when the page has drawn its answers.
SETTLED = """() => new Promise((done) => {
    const isIdle = () => summary.revision >= 0 && document.body.ariaBusy === "false";
    const look = () => (isIdle() && %s ? done() : setTimeout(look, 1));
    look();
})"""
TIMED = f"""async (change) => {{
    const began = performance.now();
    update(change);
    await ({SETTLED % "true"})();
    return performance.now() - began;
}}"""


def viewer(trace: Path) -> None:
    import browser  # type: ignore[import-not-found]

    with browser.chromium() as chromium:
        page = chromium.new_page(viewport={"width": 1600, "height": 1000})
        began = time.perf_counter()
        command = [STACKLOOM, "view", str(trace), "--no-open"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            try:
                assert server.stdout
                page.goto(server.stdout.readline().decode())
                page.evaluate(SETTLED % "rows.length > 0")
                first = time.perf_counter() - began
                page.evaluate(SETTLED % 'summary.progress === "done"')
                whole = time.perf_counter() - began
                end, choose = page.evaluate("summary.end"), random.Random(1)
                weight = "wall" if trace.name == "switches" else "cpu"
                page.evaluate(TIMED, {"weight": weight})
                times = []
                for change in ["zoom", "range"] * 20:
                    length = int(end * 10 ** choose.uniform(-5, 0))
                    start = choose.randrange(end - length + 1)
                    times.append(page.evaluate(TIMED, {change: [start, start + length]}))
            finally:
                server.kill()
    what = f"Viewer, 20M events of {trace.name}"
    row(f"{what}: first picture", f"{first:.2f} s (all of it: {whole:.2f} s)", "≤ 2 s", first <= 2)
    figure = f"{statistics.median(times):.0f} ms, at most {max(times):.0f} ms"
    row(f"{what}: a zoom or a selection", figure, "≤ 100 ms", max(times) <= 100)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        store(folder)
        exports(folder)
        if not shutil.which("chromium"):
            row("Viewer", "not measured: needs chromium")
            return
        for kind in ["samples", "switches", "calls"]:
            viewer(folder / kind)


if __name__ == "__main__":
    main()
