"""What a hook adds to a present, and what recording frames with stacks does to the frame rate."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from harness import ROOT, STACKLOOM, WORKLOADS, interleaved, paired_ratio, row

sys.path.append(str(ROOT / "tests"))
import displays

ROUNDS = int(os.environ.get("ROUNDS", "7"))
GAMES = {
    "2 ms of Python a frame": "pyglet --side 256 --work 0.002 --frames 300",
    "empty frames": "pyglet --side 256 --frames 3000",
}


def output(command: Sequence[object], env: dict[str, str] | None = None) -> str:
    words = list(map(str, command))
    return subprocess.check_output(words, env=env, stderr=subprocess.DEVNULL, text=True)


def hook_cost(folder: Path) -> None:
    driver = displays.build("null_egl.c", folder / "libnull.so")
    loop = displays.build("swap_loop.c", folder / "loop", driver)
    record = [STACKLOOM, "record", "--frames", "-o", folder / "hook.loom", "--"]
    jobs = {"bare": lambda: int(output([loop])), "hooked": lambda: int(output([*record, loop]))}
    costs = interleaved(jobs, 3)
    added = statistics.median(costs["hooked"]) - statistics.median(costs["bare"])
    row("The hook, for each present", f"{added:.0f} ns", "at most 1 µs", added <= 1000)


def seconds_a_frame(command: Sequence[object], env: dict[str, str]) -> float:
    """Over the last four fifths of the frames, when everything has been loaded."""
    times: list[int] = json.loads(output(command, env).splitlines()[-1])["times"]
    times = times[len(times) // 5 :]
    return (times[-1] - times[0]) / (len(times) - 1) / 1e9


def frame_rate(folder: Path, env: dict[str, str], what: str, arguments: str) -> None:
    game = [sys.executable, WORKLOADS / "game.py", *arguments.split()]
    record = [STACKLOOM, "record", "--frames", "-o", folder / "game.loom", "--capture"]
    logging = {**env, "MANGOHUD_CONFIG": displays.mangohud_settings(folder, 3600)}
    hidden = {**logging, "MANGOHUD_CONFIG": logging["MANGOHUD_CONFIG"] + ",no_display"}
    jobs = {
        "hidden": partial(seconds_a_frame, ["mangohud", "--dlsym", *game], hidden),
        "bare": partial(seconds_a_frame, game, env),
        "MangoHud": partial(seconds_a_frame, ["mangohud", "--dlsym", *game], logging),
    }
    captures = ["portable", "kernel"] if os.geteuid() == 0 else ["portable"]
    for capture in captures:
        jobs[capture] = partial(seconds_a_frame, [*record, capture, "--", *game], env)
    times = interleaved(jobs, ROUNDS)
    fall = {name: paired_ratio(times["bare"], times[name]).percent_less() for name in times}
    rate = 1 / statistics.median(times["bare"])
    for capture in captures:
        row(
            f"Fall in frame rate with stacks, {capture} capture, {what} ({rate:.0f} FPS)",
            f"{fall[capture]:.1f}%; MangoHud logging {fall['MangoHud']:.1f}% "
            f"({fall['hidden']:.1f}% with its overlay hidden)",
            "half of MangoHud's, or under 2%",
            fall[capture] < max(2, fall["MangoHud"] / 2),
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, displays.xvfb() as env:
        hook_cost(Path(folder))
        for what, arguments in GAMES.items():
            frame_rate(Path(folder), env, what, arguments)


if __name__ == "__main__":
    main()
