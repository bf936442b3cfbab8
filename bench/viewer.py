"""How soon the viewer's page answers, in Chromium, on large made-up traces.

`viewer.py [EVENTS [TRACE…]]` takes another size, or traces of your own in their place.
"""

from __future__ import annotations

import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import ROOT, STACKLOOM, row, synthesize

sys.path.append(str(ROOT / "tests"))

EVENTS = 20_000_000
LIMIT_MS = 100
ROUNDS = 20
# Each resolves when the page has drawn its answers.
SETTLED = """() => new Promise((done) => {
    const isIdle = () => summary.revision >= 0 && document.body.ariaBusy === "false";
    const look = () => (isIdle() && %s ? done() : setTimeout(look, 1));
    look();
})"""
TIMED = f"""async (change) => {{
    const began = performance.now();
    await (change.span ? chooseSpan(change.span, true) : update(change));
    await ({SETTLED % "true"})();
    return performance.now() - began;
}}"""


def report(what: str, times: list[float]) -> None:
    figure = f"{statistics.median(times):.0f} ms, at most {max(times):.0f} ms"
    row(what, figure, f"≤ {LIMIT_MS} ms", max(times) <= LIMIT_MS)


def zoom_and_select(page: Any) -> list[float]:
    """Stretches of every scale, from the whole trace down to a hundred-thousandth of it."""
    end, choose, times = page.evaluate("summary.end"), random.Random(1), []
    for change in ["zoom", "range"] * ROUNDS:
        length = int(end * 10 ** choose.uniform(-5, 0))
        start = choose.randrange(end - length + 1)
        times.append(page.evaluate(TIMED, {change: [start, start + length]}))
    return times


def list_and_explain(page: Any) -> list[float]:
    """Lists the requests or calls of each name, and explains the longest."""
    times = []
    for group in page.evaluate("summary.slowest")[:ROUNDS]:
        cleared: dict[str, object] = {"span": None, "range": None, "tracks": []}
        times.append(page.evaluate(TIMED, {**cleared, "group": group["key"]}))
        times.append(page.evaluate(TIMED, {"span": group["place"]}))
    return times


def measure(trace: Path, what: str) -> None:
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
                has_waits = trace.name not in ("samples", "calls")
                page.evaluate(TIMED, {"weight": "wall" if has_waits else "cpu"})
                moves, clicks = zoom_and_select(page), list_and_explain(page)
            finally:
                server.kill()
    row(f"{what}: first picture", f"{first:.2f} s (all of it: {whole:.2f} s)", "≤ 2 s", first <= 2)
    report(f"{what}: a zoom or a selection", moves)
    if clicks:
        report(f"{what}: a list of ranges, or the explanation of one", clicks)


def main() -> None:
    if not shutil.which("chromium"):
        return row("Viewer", "not measured: needs chromium")
    events = int(sys.argv[1]) if sys.argv[1:] else EVENTS
    for trace in map(Path, sys.argv[2:]):
        measure(trace, f"Viewer, {trace.name}")
    for kind in [] if sys.argv[2:] else ["samples", "switches", "calls", "server"]:
        with tempfile.TemporaryDirectory() as folder:
            synthesize(kind, events, Path(folder) / kind)
            noun = "requests" if kind == "server" else kind
            measure(Path(folder) / kind, f"Viewer, {events / 1e6:g}M events of {noun}")


if __name__ == "__main__":
    main()
