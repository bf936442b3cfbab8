"""Reporting on frame logs of a million frames, in the narrowest and in the widest layout."""

from __future__ import annotations

import random
import statistics
import tempfile
from pathlib import Path

from harness import STACKLOOM, row, run

FRAMES = 1_000_000
HEADING = (
    "Application,ProcessID,SwapChainAddress,Runtime,SyncInterval,PresentFlags,AllowsTearing,"
    "PresentMode,Dropped,TimeInSeconds,msBetweenPresents,msInPresentAPI,msUntilRenderComplete,"
    "msUntilDisplayed,msBetweenDisplayChange,msUntilRenderStart,msGPUActive,msGPUVideoActive\n"
)


def write_logs(folder: Path, frames: int) -> dict[str, Path]:
    chance, now = random.Random(1), 0.0
    paths = {name: folder / f"{name}.csv" for name in ("MangoHud", "PresentMon 1", "PresentMon 2")}
    with paths["MangoHud"].open("w") as mangohud, paths["PresentMon 1"].open("w") as presentmon:
        mangohud.write("fps,frametime,cpu_load,gpu_load,cpu_temp,gpu_temp,ram_used,elapsed\n")
        presentmon.write(HEADING)
        for _ in range(frames):
            time = round(chance.lognormvariate(2, 0.3), 4)
            now += time
            mangohud.write(f"{1000 / time:.3f},{time},42.8571,97,61,70,7.1827,{now * 1e6:.0f}\n")
            # PresentMon 1.10 writes fourteen decimals.
            times = [now / 1000, time, time / 9, time / 2, 12, time, -time / 3, time / 2, 0]
            presentmon.write("game.exe,9208,0x00000259DAE0BCF0,DXGI,0,0,0,Composed: Flip,0,")
            presentmon.write(",".join(f"{value:.14f}" for value in times) + "\n")
    export = ["export", paths["PresentMon 1"], "--format", "presentmon-csv"]
    run([STACKLOOM, *export, "-o", paths["PresentMon 2"]])
    return paths


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, path in write_logs(Path(folder), FRAMES).items():
            runs = [run([STACKLOOM, "report", path, "--view", "frames"]) for _ in range(5)]
            time = statistics.median(each.seconds for each in runs)
            what = f"`report --view frames`, 1M frames of {name} ({path.stat().st_size >> 20} MB)"
            row(what, f"{time:.2f} s, {runs[0].peak_bytes >> 20} MB", "≤ 0.5 s", time <= 0.5)


if __name__ == "__main__":
    main()
